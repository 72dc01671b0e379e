"""The command and the environment of the processes that we start."""

import os
import sys
from pathlib import Path

import pipeline

_QUIET_AND_OFFLINE = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONUNBUFFERED": "1",
}


def command_for(module: str, *arguments: str) -> list[str]:
    """Calls the module's `main` with the arguments, in this very copy of the package."""
    start = (
        "import sys; sys.path.insert(0, sys.argv.pop()); import pipeline; del sys.path[0];"
        f"from {module} import main; main(*sys.argv[1:])"
    )
    # -P keeps the working directory off the import path: a file there could hide a library.
    return [sys.executable, "-P", "-c", start, *arguments, str(Path(pipeline.__file__).parents[1])]


def stage_environment(threads: int, *, uses_gpu: bool) -> dict[str, str]:
    settings = _QUIET_AND_OFFLINE | os.environ
    settings |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    if home := os.environ.get("CONVERT_FLEET_WORKER_HOME"):  # a private Ray runs under another
        settings["HOME"] = home
    if not uses_gpu:
        settings["CUDA_VISIBLE_DEVICES"] = ""  # Ray lets a CPU task see its node's GPUs
    return settings
