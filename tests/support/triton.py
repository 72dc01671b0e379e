"""Writing a Triton repository, and reading it as Triton would."""

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as schema

from tests.support.reports import command


def ship(output, repository, *flags, target="t", precision="fp32"):
    return command("triton", output, "--target", target, "--precision", precision, "--to", repository, *flags)


def config_in(data):
    return text_format.Parse(data.decode(), schema.ModelConfig())


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def served(store, model="net"):
    """The files of the version that Triton would load, and the config's `max_batch_size`."""
    config = config_in(store.read(f"{model}/config.pbtxt"))
    present = [int(name) for name in store.folders(model) if name.isdecimal()]
    (version,) = config.version_policy.specific.versions or [max(present)]
    files = {entry.path.rpartition("/")[2]: entry.path for entry in store.list(f"{model}/{version}")}
    files.pop("release.json", None)
    return {name: store.read(path) for name, path in files.items()}, config.max_batch_size
