"""A Ray of our own, on loopback, in a process that ends when the driver does, however the driver ends."""

import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from pipeline.core import hardware
from pipeline.core.errors import UnschedulableError, UsageError
from pipeline.scheduler.jobs import Pin
from pipeline.scheduler.node_cache import FOLDER_VARIABLE
from pipeline.scheduler.ray.launching import command_for
from pipeline.scheduler.ray.supervisor import kill_tree

_MAX_SCRATCH_ROOT = 20  # Ray's socket paths below it must fit in 107 bytes


@cache
def driver_settings() -> dict[str, str]:
    """What the head and the driver must agree on. Ray reads a process's token only once."""
    return {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every OS, this makes the node's address 127.0.0.1
    }


def quiet_home(folder: Path) -> str:
    """A HOME for a Ray head. Without this file in it, the head asks cloud metadata addresses where it is."""
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return str(folder)


@cache
def local_gpu() -> hardware.Device | None:
    try:
        return hardware.probe_device()
    except UnschedulableError:
        return None


def has_locally(pin: Pin) -> bool:
    """A private Ray's one node has no labels of the user's."""
    device = local_gpu()
    return bool(device and not pin.labels and (not pin.gpu or hardware.device_matches(device, pin.gpu)))


def usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class PrivateRay:
    def __init__(self) -> None:
        root = tempfile.gettempdir()
        self.folder = Path(
            tempfile.mkdtemp(prefix="cf-", dir=root if len(root) <= _MAX_SCRATCH_ROOT else "/tmp")
        )
        device = local_gpu()
        options = {
            "address": "local",
            "labels": {hardware.CAPABILITY_LABEL: f"sm{device.compute_capability}"} if device else {},
            "object_store_memory": 80 << 20,  # the least it takes: only digests travel through Ray
            "include_dashboard": False,
            "log_to_driver": False,
        }
        if usable_cpus() < (os.cpu_count() or 1):  # Ray honours a container's quota, but not taskset
            options["num_cpus"] = usable_cpus()
        environment = {
            FOLDER_VARIABLE: str(self.folder / "node"),  # unless the user has chosen one
            **os.environ,
            **driver_settings(),
            "CONVERT_FLEET_WORKER_HOME": str(Path.home()),
            "HOME": quiet_home(self.folder),
            "PYTHONUSERBASE": site.getuserbase(),
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_TMPDIR": str(self.folder),
        }
        with (self.folder / "head.log").open("wb") as log:
            self._head = psutil.Popen(
                command_for(__name__, str(self.folder), json.dumps(options)),
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # Ctrl-C is the driver's to handle
            )
        self._log = (self.folder / "head.log").open(errors="replace")

    def address(self) -> str:
        """Waits until the head is up."""
        for line in self._head.stdout:
            if line.startswith("address "):
                return line.split()[1]
        raise UsageError(
            f"The private Ray did not start:\n{self._log.read()[-2000:]}", "Try `convert-fleet doctor`."
        )

    def stop(self) -> None:
        processes = kill_tree(self._head)
        with suppress(OSError):  # if the head was killed, what it started is no longer under it
            os.killpg(self._head.pid, signal.SIGKILL)
        self._head.communicate()
        psutil.wait_procs(processes, timeout=1)
        self._log.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def main(scratch: str, options: str) -> None:
    """The head's process. It ends, with all that it started, when its stdin does."""
    try:
        import ray

        ray.init(**json.loads(options))
        print("address", ray.get_runtime_context().gcs_address, flush=True)
        sys.stdin.read()
    finally:
        for process in psutil.Process().children():
            kill_tree(process)
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)  # Ray's own exit would wait for the processes that are gone
