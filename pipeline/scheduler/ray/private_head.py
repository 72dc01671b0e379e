"""The program that is a private Ray's head: it ends, with all that it started, when its stdin does."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from pipeline.scheduler.ray.launching import FORK_SERVER_VARIABLE, command_for, preload, stage_settings

# Leaving helpers out goes through Ray's private API, so any other release starts them all.
LEAN_RELEASE = "2.61."


def _leave_out_helpers() -> None:
    """One node has no use for the autoscaler, the dashboard or the log tailer: each is slow to start."""
    from ray._private.node import Node

    for name in ("start_monitor", "start_api_server", "start_log_monitor"):
        setattr(Node, name, lambda *_, **__: None)


def _start_fork_server(address: Path, modules: tuple[str, ...]) -> None:
    """Its socket listens from now on, so a worker that is early waits for the imports."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen(socket.SOMAXCONN)
        subprocess.Popen(
            command_for("pipeline.scheduler.ray.fork_server", str(listener.fileno()), *modules),
            pass_fds=[listener.fileno()],
            env=os.environ | stage_settings(1, uses_gpu=False),
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
    os.environ[FORK_SERVER_VARIABLE] = str(address)


def main(scratch: str, options: str, *preloaded: str) -> None:
    try:
        if sys.platform == "linux":  # elsewhere, system libraries do not survive a fork
            _start_fork_server(Path(scratch, "fork"), preloaded)
        preload(["ray"])
        import ray

        if ray.__version__.startswith(LEAN_RELEASE):
            _leave_out_helpers()
        context = ray.init(**json.loads(options))
        print("address", context.address_info["gcs_address"], flush=True)
        sys.stdin.read()
    finally:
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                process.kill()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Ray's own exit would wait for the processes that are gone
