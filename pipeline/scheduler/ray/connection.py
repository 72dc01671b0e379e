"""Joining a Ray cluster, or starting a private one. Ray is imported only then."""

import ctypes
import faulthandler
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import pipeline
from pipeline.core.errors import UsageError
from pipeline.scheduler.ray.nodes import NODE_ID_LABEL, Node
from pipeline.scheduler.ray.private_ray import PrivateRay, driver_settings

_REMEDY = "Give the head's HOST:PORT (as in 10.0.0.5:6379) and its RAY_AUTH_TOKEN, or use `ray job submit`."
_ANSWER_S = 60
# Read when Ray is imported. Its native handler aborts the process three seconds after SIGTERM.
_NO_NATIVE_HANDLER = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}


class Connection:
    def __init__(self, address: str | None) -> None:
        self._is_callers = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        self._address = address or os.environ.get("RAY_ADDRESS") or "local"
        self._undo = ExitStack()

    @property
    def is_private(self) -> bool:
        return self._address == "local" and not self._is_callers

    def open(self) -> list[Node]:
        """Blocks for seconds. Off the main thread, it also keeps Ray from taking over SIGTERM."""
        # Read when Ray is imported. Under `uv run`, Ray would give each worker a new, empty environment.
        self._set_environment({"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"})
        if self.is_private:
            self._open_private()
        elif not self._is_callers:
            self._set_environment(_NO_NATIVE_HANDLER)
            self._join()
        return live_nodes()

    def close(self) -> None:
        self._undo.close()

    def _open_private(self) -> None:
        # Ray puts the working directory first on its workers' import path.
        other = PathFinder.find_spec(pipeline.__name__, [str(Path.cwd())])
        if other and other.origin and not Path(other.origin).samefile(pipeline.__file__):
            raise UsageError(
                f"Ray's workers would import {other.origin} in place of convert-fleet's own `pipeline`",
                "Run the command from another folder.",
            )
        head = PrivateRay()
        self._undo.callback(head.stop)
        self._set_environment(driver_settings() | _NO_NATIVE_HANDLER)
        import ray  # while the head starts

        if ray.util.get_node_ip_address() != "127.0.0.1":  # Ray would look for the head at that address
            raise UsageError(
                "This program imported Ray before the run, so it cannot join a private Ray on 127.0.0.1",
                "Call `ray.init()` first, or set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before importing Ray.",
            )
        self._init(head.address())

    def _join(self) -> None:
        if self._address.startswith(("http://", "https://")):
            raise UsageError(f"{self._address} is a dashboard's address, which a driver cannot join", _REMEDY)
        host, _, port = self._address.removeprefix("ray://").rpartition(":")
        if self._address != "auto" and not (host and port.isdigit()):
            raise UsageError(f"The address {self._address} has no port", _REMEDY)
        try:
            if self._address != "auto":  # Ray itself would keep trying for minutes
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            # The workers get this very code, whatever is installed on their nodes.
            submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
            self._init(
                self._address,
                runtime_env=None if submitted else {"py_modules": [str(Path(pipeline.__file__).parent)]},
            )
        except Exception as error:  # Ray raises many types, some of them private
            raise UsageError(f"Cannot join the Ray cluster at {self._address}: {error}", _REMEDY) from error

    def _init(self, address: str, **options: Any) -> None:
        import ray

        if not faulthandler.is_enabled():  # Ray enables it
            self._undo.callback(faulthandler.disable)
        with _keeping_sigterm():
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        self._undo.callback(_keeping_sigterm()(ray.shutdown))

    def _set_environment(self, settings: dict[str, str]) -> None:
        for name, value in settings.items():
            if name in os.environ:
                self._undo.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                self._undo.callback(os.environ.pop, name, None)
            os.environ[name] = value


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """For a program that imported Ray before the setting was made. `signal` works only on the main thread."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    put = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(("PyOS_setsig", ctypes.pythonapi))
    known, native = signal.getsignal(signal.SIGTERM), get(signal.SIGTERM)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) == known:  # or else the run is over, and has given it back
            put(signal.SIGTERM, native)


def live_nodes() -> list[Node]:
    import ray

    return [
        Node(
            node["NodeID"],
            node["NodeManagerHostname"],
            node["Resources"].get("CPU", 0),
            node["Resources"].get("GPU", 0),
            node["Resources"].get("memory", 0),
            node.get("Labels", {}),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


def require_visible(marker: str, output: str, nodes: list[Node]) -> None:
    """Every node must see a local output. One that does not answer is let through: each stage looks again."""
    import ray

    exists = ray.remote(num_cpus=0, max_retries=0)(lambda path: os.access(path, os.F_OK))
    workers = [node for node in nodes if node.cpus or node.gpus]
    asked = {exists.options(label_selector={NODE_ID_LABEL: node.id}).remote(marker): node for node in workers}
    answered, _ = ray.wait(list(asked), num_returns=len(asked), timeout=_ANSWER_S)
    blind = []
    for answer in answered:
        with suppress(ray.exceptions.RayError):
            blind += [] if ray.get(answer) else [str(asked[answer])]
    if blind:
        raise UsageError(
            f"The output {output} is a local folder that these nodes cannot see: {', '.join(blind)}",
            "Use an s3:// output, or a folder that is mounted at the same path on every node.",
        )
