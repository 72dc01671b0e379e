import shutil
import subprocess
import sys

import numpy as np
import pytest

from pipeline.core import hardware
from pipeline.core.errors import UnschedulableError, UsageError
from pipeline.core.signature import DimRange
from pipeline.runtime.manifest import read_manifest, write_validation
from pipeline.runtime.sealed import DamagedError, seal, unseal
from tests.support.backend_graphs import graph, normal
from tests.support.gpu import stand_in
from tests.support.releases import flip, linear, rewritten
from tests.support.reports import command


def test_an_output_any_folder_of_its_models_and_a_renamed_copy_all_verify(publish, out, tmp_path):
    release = out / publish()
    for path in (out, *release.parents[:4], release, shutil.copytree(release, tmp_path / "served")):
        result = command("verify", path, "--strict")
        assert result.exit_code == 0
        assert "Its 3 golden cases pass on onnxruntime" in result.stdout


def test_one_flipped_byte_in_any_file_is_exit_1_and_names_the_file(publish, out):
    publish(linear(1))
    release = publish(backend="tensorrt-rtx", name="engine")
    write_validation(publish.store, release[-64:], read_manifest(publish.store, release))
    publish(linear(2))
    files = [file for file in (out / "models").rglob("*") if file.is_file()]
    assert {"current.json", "manifest.json", "model.plan", "min.tensor2.bin"} < {file.name for file in files}
    for file in files:
        flip(file)
        result = command("verify", out, "--no-strict")
        assert result.exit_code == 1 and str(file) in result.stdout, file
        flip(file)
    assert command("verify", out, "--no-strict").exit_code == 0


@pytest.mark.parametrize("name", ["current.json", "manifest.json"])
def test_no_byte_of_a_sealed_file_can_change_unseen(publish, out, name):
    publish()
    data = next(out.rglob(name)).read_bytes()
    for position in range(len(data)):
        with pytest.raises(DamagedError):
            unseal(
                data[:position] + bytes([data[position] ^ (1 << position % 8)]) + data[position + 1 :], name
            )


@pytest.mark.parametrize("name", ["model.onnx", "manifest.json", "golden/opt.tensor1.bin", "../current.json"])
def test_a_missing_file_is_exit_1(publish, out, name):
    file = (out / publish() / name).resolve()
    file.unlink()
    result = command("verify", out)
    assert result.exit_code == 1 and str(file) in result.stdout


def test_a_file_that_was_added_is_not_passed_unchecked(publish, out):
    (out / publish() / "extra.bin").touch()
    result = command("verify", out)
    assert result.exit_code == 1 and "extra.bin is not in the manifest" in result.stdout


def test_a_release_in_another_variants_folder_fails(publish, out):
    shutil.copytree((out / publish()).parent, out / "models/other/t/fp32")
    for path in (out, out / "models/other/t/fp32"):
        result = command("verify", path)
        assert result.exit_code == 1 and "is a release of net/t/fp32" in result.stdout


def test_nothing_to_check_is_never_a_pass(publish, out, tmp_path):
    with pytest.raises(UsageError, match="holds no release"):
        command("verify", out)
    release = shutil.copytree(out / publish(), tmp_path / "bare")
    manifest = unseal((release / "manifest.json").read_bytes(), "")
    shutil.rmtree(release / "golden")
    manifest["files"] = {"model.onnx": manifest["files"]["model.onnx"]}
    (release / "manifest.json").write_bytes(seal(manifest))
    result = command("verify", release)
    assert result.exit_code == 1 and "no golden cases" in result.stdout


@pytest.mark.parametrize(
    ("precision", "when_released", "here", "code"),
    [
        ("fp32", 1.0, 1.005, 0),
        ("fp32", 1.0, 1.02, 1),
        ("int8", 1.14, 1.2, 0),  # past the tolerance of 0.15, on a case that was always noisy
        ("int8", 1.14, 1.3, 1),
        ("int8", 1.02, 1.2, 1),
    ],
)
def test_whole_files_that_compute_otherwise_fail_the_replay(
    publish, out, precision, when_released, here, code
):
    publish(linear(scale=here), precision=precision, truth=linear(), measured=linear(scale=when_released))
    result = command("verify", out)
    assert result.exit_code == code
    assert ("golden/min.json on onnxruntime" in result.stdout) == bool(code)


@pytest.mark.parametrize(("error", "result", "code"), [(0.25, "passed", 0), (0.4, "inconclusive", 1)])
def test_an_older_made_up_case_proves_nothing_if_it_was_far_off(publish, out, tmp_path, error, result, code):
    release = out / publish(linear(scale=1 + error), precision="int8", truth=linear())
    (figures,) = unseal((release / "manifest.json").read_bytes(), "")["metrics"]["outputs"].values()

    def as_it_once_was(case):
        del case["signal_errors"]
        case["measured"] = {"y": figures | {"rms_reference": 10, "rms_error": 10 * error}}

    older = rewritten(release, tmp_path / "older", change=as_it_once_was)
    verified = command("verify", older)
    assert verified.exit_code == code and verified.stdout.startswith(result)
    assert command("verify", older, "--no-strict").exit_code == 0


def test_cases_of_real_samples_show_a_signal_that_is_lost_on_an_offset(publish, out):
    def kelvin(scale):
        text = "g (float[batch, 32] x) => (float[batch, 16] y) { h = MatMul(x, w) y = Add(h, level) }"
        return graph(text, w=normal(32, 16) * scale / 8, level=np.float32(290))

    publish(kelvin(1), name="sound", precision="int8")
    publish(kelvin(0), name="deaf", precision="int8", truth=kelvin(1), measured=kelvin(1))
    assert command("verify", out / "models/sound").exit_code == 0
    result = command("verify", out / "models/deaf")
    assert result.exit_code == 1 and "output y has signal error" in result.stdout


def test_a_large_maximum_is_left_out(publish):
    model = graph("same (float[n] x) => (float[n] y) { y = Neg(x) }")
    release = publish(model, profiles=({"n": DimRange(1, 4, 2**21 + 1)},))
    cases = [path for path in read_manifest(publish.store, release).files if path.endswith(".json")]
    assert sorted(cases) == ["golden/min.json", "golden/opt.json"]


def test_an_engine_that_cannot_load_is_said_first_and_its_graph_is_replayed(publish, out, monkeypatch):
    def no_gpu():
        raise UnschedulableError("There is no GPU")

    publish(backend="tensorrt-rtx")
    monkeypatch.setattr(hardware, "probe_device", no_gpu)
    first, second, *_ = command("verify", out).stdout.splitlines()
    assert "cannot load the artifact. There is no GPU" in first
    assert second.startswith("graph only") and "the artifact itself was not run" in second
    assert [command("verify", out, *flag).exit_code for flag in ([], ["--strict"], ["--no-strict"])] == [
        1,
        1,
        0,
    ]

    stand_in(monkeypatch, "NVIDIA A100:80")
    assert "built for sm89, and this machine has NVIDIA A100" in command("verify", out).stdout.splitlines()[0]
    stand_in(monkeypatch, "NVIDIA L4:89")
    result = command("verify", out, "--strict")
    assert result.exit_code == 0 and "pass on tensorrt-rtx" in result.stdout


@pytest.mark.gpu
def test_an_engine_proves_itself_on_a_real_gpu(publish, out):
    try:
        publish.compute_capability = hardware.probe_device().compute_capability
    except UnschedulableError as no_gpu:
        pytest.skip(str(no_gpu))
    if publish.compute_capability == 90:
        pytest.skip("TensorRT-RTX does not build for sm90")
    publish(backend="tensorrt-rtx")
    result = command("verify", out, "--strict")
    assert result.exit_code == 0, result.stdout


def test_verify_needs_neither_torch_nor_ray(publish, out):
    publish()
    publish(backend="tensorrt-rtx", name="engine")
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'ray', 'transformers', 'timm']))"
    script = f"{absent}; from pipeline.cli import main; main()"
    words = [sys.executable, "-c", script, "verify", out, "--no-strict"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
