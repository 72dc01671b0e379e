"""Taking a retired model out of a repository. Triton tries every folder, and so the folder has to go."""

from pipeline.core.errors import FleetError
from pipeline.operations.triton.model_folder import CONFIG_FILE, RECORD_FILE, TritonModel
from pipeline.store import Store


def remove(repository: Store, model: TritonModel, name: str) -> list[str]:
    """Removes a folder that `model` wrote, and returns what to say. Records go last, so it can be resumed."""
    paths = [entry.path for entry in repository.list(f"{name}/")]
    configs = [path for path in paths if path.startswith(f"{name}/{CONFIG_FILE}") and path.count("/") == 1]
    own = model.written_files(name)
    if strangers := sorted(set(paths) - {*own, *configs}):
        raise FleetError(
            f"It is retired, and still served: {repository.uri(strangers[0])} was not written from it",
            f"Delete {repository.uri(name)} yourself.",
        )
    kept = []
    for path in configs:
        if path != f"{name}/{CONFIG_FILE}" or model.has_an_edited_config(name):
            kept.append(f"{path.replace('/', '.')}.retired")  # beside the folders, where Triton does not look
            repository.write(kept[-1], repository.read(path))
    records = [path for path in own if path.endswith(f"/{RECORD_FILE}")]
    for group in (configs, [path for path in own if path not in records], records):
        repository.delete(group)
    for version in repository.folders(name):
        repository.tidy(f"{name}/{version}")
    repository.tidy(name)
    return [f"your config is kept as {repository.uri(path)}" for path in kept]
