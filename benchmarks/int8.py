"""Our int8 beside ModelOpt's and ONNX Runtime's, on the same ONNX files and samples: make bench-int8.

Each job (a model and a tool) leaves a result in --work, and only missing results are measured, so the
benchmark can be run in parts. Ours are measured again when pipeline/conversion has changed. `--again`
measures the selected jobs anew.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.int8_models import MODELS, prepare_model, zoo_model  # noqa: E402
from benchmarks.int8_report import print_report  # noqa: E402
from benchmarks.int8_tools import TOOLS  # noqa: E402
from pipeline.store.artifact import digest_of  # noqa: E402

# ModelOpt pins an older onnx and ONNX Runtime, so it gets a venv of its own that sees the rest of ours.
_MODELOPT_VENV = ROOT / ".tools" / "modelopt"
_MODELOPT_PACKAGES = [
    "nvidia-modelopt==0.47.0",
    "onnx==1.21.0",
    "onnxruntime==1.24.4",
    "onnx-graphsurgeon==0.6.1",
    "onnxconverter-common==1.16.0",
    "onnxslim==0.1.98",
    "lief==1.0.0",
    "cppimport==26.4.17",
    "omegaconf==2.4.0",
    "pulp==3.3.2",
    "antlr4-python3-runtime==4.9.3",
    "nvidia-ml-py==13.620.70",
    "colorama==0.4.6",
]
# Memory is compared at 640 samples on these. The peers' histogram methods would need tens of gigabytes.
_MEMORY_MODELS = ("resnet18", "minilm")
_MEMORY_JOBS = ("ours@640", "ort-minmax@640", "modelopt-max@640")


def modelopt_python() -> Path:
    python = _MODELOPT_VENV / "bin" / "python"
    link = Path(sysconfig.get_path("purelib", vars={"base": str(_MODELOPT_VENV)})) / "project.pth"
    if not link.exists():
        venv.create(_MODELOPT_VENV, clear=True, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, *_MODELOPT_PACKAGES], check=True)
        link.write_text(sysconfig.get_path("purelib"))
    return python


def run_tool(job: str, folder: Path, out: Path) -> dict[str, Any]:
    """The CPU seconds and peak memory of the whole process, imports included."""
    tool, _, many = job.partition("@")
    samples = folder / ("samples-640/calibration" if many else "samples/calibration")
    python = modelopt_python() if tool.startswith("modelopt") else sys.executable
    command = [python, "-m", "benchmarks.int8_tools", tool, folder, samples, out, "1"]
    with (folder / f"{job}.log").open("w") as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        child = subprocess.Popen(command, stdout=log, stderr=log, cwd=out, env=environment)
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        return {"failed": f"see {log.name}"}
    cost = {"cpu_s": usage.ru_utime + usage.ru_stime, "peak_mb": usage.ru_maxrss / 1024}
    return cost | json.loads((out / "info.json").read_text())


def accuracy(name: str, folder: Path, out: Path, threads: int) -> dict[str, Any]:
    """Against PyTorch on the held-out samples, with every tool's graph run as it is written."""
    from pipeline.conversion.validate.measure import measure
    from pipeline.runtime.judging.verdict import headline, judge
    from pipeline.runtime.runners.emulation import faithful_session

    logits = json.loads((folder / "logits.json").read_text())
    metrics = measure(faithful_session(out, out, threads), folder / "samples", folder / "reference", logits)
    return vars(headline(metrics)) | {"missed": judge(metrics, zoo_model(name, 64).tolerance["int8"].limits)}


def engine_bytes(folder: Path, out: Path) -> int:
    from pipeline.conversion.engine import builders
    from pipeline.conversion.engine.request import BuildRequest
    from pipeline.core.signature import Signature

    request = BuildRequest(
        out / "model.onnx", Signature.load(folder / "signature"), out, compute_capability=89
    )
    builders.build("tensorrt-rtx", request)
    return (out / "model.plan").stat().st_size


def run_job(name: str, job: str, folder: Path, threads: int, steps: list[str]) -> None:
    """The steps run in processes of their own, since a child's peak memory starts at its parent's."""
    file, out = folder / f"{job}.json", folder / job
    code = "" if job.startswith(("ort", "modelopt")) else code_digest()
    is_current = file.exists() and json.loads(file.read_text()).get("code", "") == code
    if not is_current and "quantize" in steps:
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        file.write_text(json.dumps(run_tool(job, folder, out) | {"code": code}))
    result = json.loads(file.read_text()) if file.exists() else {}
    if "judge" in steps and "@" not in job and (out / "model.onnx").exists() and "missed" not in result:
        result |= in_child(accuracy, name, folder, out, threads)
        if job.startswith("ours"):
            result["engine_bytes"] = in_child(engine_bytes, folder, out)
        file.write_text(json.dumps(result))
        shutil.rmtree(out)


def code_digest() -> str:
    return digest_of([file.read_text() for file in sorted((ROOT / "pipeline" / "conversion").rglob("*.py"))])


def in_child(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--jobs", nargs="*", choices=[*TOOLS, *_MEMORY_JOBS])
    parser.add_argument("--steps", nargs="*", choices=["quantize", "judge"], default=["quantize", "judge"])
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "bench-int8")
    parser.add_argument(
        "--threads", type=int, default=os.cpu_count(), help="for the steps that are not timed"
    )
    parser.add_argument("--again", action="store_true")
    options = parser.parse_args()
    work = options.work.resolve()
    for name in options.models:
        if not (work / name / "logits.json").exists():
            in_child(prepare_model, name, work / name, options.threads)
        every_job = [*TOOLS, *(_MEMORY_JOBS if name in _MEMORY_MODELS else ())]
        for job in every_job if options.jobs is None else options.jobs:
            print(name, job, file=sys.stderr, flush=True)
            if options.again:
                (work / name / f"{job}.json").unlink(missing_ok=True)
            run_job(name, job, work / name, options.threads, options.steps)
    files = {
        name: sorted(set((work / name).glob("*.json")) - {work / name / "logits.json"}) for name in MODELS
    }
    print_report({name: {file.stem: json.loads(file.read_text()) for file in files[name]} for name in MODELS})


if __name__ == "__main__":
    main()
