"""Watching over the child process: its time, its memory, its log, and how it died."""

import itertools
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import psutil

from pipeline.scheduler.execution import Execution, Failure
from pipeline.scheduler.inputs.code import codes_in
from pipeline.scheduler.ray.child import STACK_SIGNAL, WORTH_PRELOADING, Reply, Request
from pipeline.scheduler.ray.fork_server import ForkServer
from pipeline.scheduler.ray.launching import stage_environment
from pipeline.scheduler.usercode.beside import Ask, Question
from pipeline.scheduler.usercode.secrets import UNMISTAKABLE, Masks

_POLL_S = 0.1
_MAX_LOG_BYTES = 256 << 10
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSWORD|ACCESS_KEY|API_KEY")


class Supervisor:
    """Keeps one child warm until it fails or runs a user's code, whose traces must reach no other model."""

    def __init__(self, threads: int, ask_driver: Ask, *, uses_gpu: bool) -> None:
        self._threads = threads
        self._ask_driver = ask_driver
        self._uses_gpu = uses_gpu
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the worker
        self._child: psutil.Process | None = None
        self._libraries: list[str] = []

    def run(self, request: Request, timeout: float, memory_limit: int) -> Execution:
        self._log.truncate(self._log.seek(0))  # the child shares the offset
        outcome = Execution(Failure("lost", "it was not run"), started_at=time.time())
        # The server will need these for the next child in any case, so this one does not import them too.
        if self._want(name for code in codes_in(request.stage) for name in code.packages):
            self._stop_child()
        reply = self._serve(request, outcome, timeout, memory_limit)
        result = reply.result
        self._want(reply.libraries)
        if reply.ran_users_code or (isinstance(result, Failure) and result.kind == "error"):
            self._stop_child()
        without_secrets = _secrets(reply.variables_read)
        if isinstance(result, Failure):
            result = replace(result, message=without_secrets(result.message))
        outcome.result, outcome.log = result, without_secrets(self._read_log())
        outcome.gpu_s = outcome.wall_s if self._uses_gpu else 0.0
        return outcome

    def _serve(self, request: Request, outcome: Execution, timeout: float, memory_limit: int) -> Reply:
        with suppress(EOFError, OSError, psutil.Error):
            child = self._warm_child()
            _reset_peak_memory(child)
            started, cpu_before = time.monotonic(), _cpu_seconds(child)
            self._connection.send(request)
            polls = itertools.count()
            while self._server.child_status() is None:
                answered, poll = self._connection.poll(_POLL_S), next(polls)
                outcome.wall_s = time.monotonic() - started
                if answered or poll % 5 == 0:  # a child that dies can no longer be asked
                    outcome.cpu_s = _cpu_seconds(child) - cpu_before
                    outcome.peak_rss_bytes = max(outcome.peak_rss_bytes or 0, _peak_memory(child))
                message = self._connection.recv() if answered else None
                if isinstance(message, Question):
                    self._connection.send(self._ask_driver(message))
                elif message:
                    return message
                if _private_memory(child, with_children=poll % 10 == 9) > memory_limit:
                    cause = f"It passed its memory limit of {memory_limit / 2**30:.1f} GiB"
                    remedy = "Raise the model's `resources.memory`, or lower the `max` of its dims."
                    return _cut_short(Failure("error", f"{cause}. {remedy}"))
                if outcome.wall_s > timeout:
                    child.send_signal(STACK_SIGNAL)
                    time.sleep(_POLL_S)
                    remedy = "The log shows where; if it needs longer, raise `timeout`."
                    return _cut_short(Failure("error", f"It timed out after {timeout:g} s. {remedy}"))
        return _cut_short(_death(self._server.child_status(5)))

    def _want(self, libraries: Iterable[str]) -> bool:
        """Have the server import those that are worth it. Whether any is new."""
        # On a GPU, an import may start CUDA, which no fork of that process could then use.
        if self._uses_gpu or sys.platform != "linux":
            return False
        before, wanted = self._libraries, {*self._libraries, *libraries}
        self._libraries = [name for name in WORTH_PRELOADING if name in wanted]
        return self._libraries != before

    @cached_property
    def _server(self) -> ForkServer:
        return ForkServer(self._threads, stage_environment(self._threads, uses_gpu=self._uses_gpu), self._log)

    def _warm_child(self) -> psutil.Process:
        if self._server.process.poll() is not None:
            del self._server
            self._child = None
        if self._child is None or self._server.child_status() is not None:
            self._child, self._connection = self._server.fork(self._libraries)
        return self._child

    def _stop_child(self) -> None:
        if self._child:
            kill_tree(self._child)
            self._server.child_status(None)
            self._connection.close()
            self._child = None

    def _read_log(self) -> str:
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _MAX_LOG_BYTES, 0))
        start = f"[the first {size - _MAX_LOG_BYTES:,} bytes are left out]\n" if size > _MAX_LOG_BYTES else ""
        return start + self._log.read().decode(errors="replace")


def kill_tree(root: psutil.Process) -> list[psutil.Process]:
    processes = [root]
    with suppress(psutil.Error):
        processes += root.children(recursive=True)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    return processes


def _cut_short(failure: Failure) -> Reply:
    """In place of a child's own reply. Any code may have run, and have read any variable."""
    return Reply(failure, ran_users_code=True, variables_read=set(os.environ), libraries=[])


def _secrets(read_by_users_code: set[str]) -> Masks:
    """Any variable that the code read may be one, unless it is a path. Libraries read the others."""
    return Masks(
        (name, value)
        for name, value in os.environ.items()
        if len(value) >= UNMISTAKABLE
        and (_SECRET_NAME.search(name) or (name in read_by_users_code and not os.path.exists(value)))  # noqa: PTH110
    )


def _death(status: int | None) -> Failure:
    if status is None:
        return Failure("error", "Its process closed its connection to the worker. See the log.")
    if status >= 0:
        return Failure("error", f"Its process exited with status {status} in mid-stage. See the log.")
    name = signal.Signals(-status).name
    if -status in (signal.SIGKILL, signal.SIGTERM):  # these come from outside
        return Failure("lost", f"its process was ended by {name}, perhaps for want of memory")
    return Failure(
        "error", f"Its process crashed with {name} ({signal.strsignal(-status)}). The log shows where."
    )


def _cpu_seconds(child: psutil.Process) -> float:
    return sum(child.cpu_times()[:4])


def _private_memory(child: psutil.Process, *, with_children: bool) -> int:
    """Mapped files are left out, since the kernel can drop them. Finding children is slow."""
    memory = child.memory_info()
    total = memory.rss - getattr(memory, "shared", 0)
    for process in child.children(recursive=True) if with_children else ():
        with suppress(psutil.Error):
            total += process.memory_full_info().uss  # a fork shares most of its pages
    return total


def _reset_peak_memory(child: psutil.Process) -> None:
    with suppress(OSError):
        Path(f"/proc/{child.pid}/clear_refs").write_text("5")


def _peak_memory(child: psutil.Process) -> int:
    with suppress(OSError):
        if peak := re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{child.pid}/status").read_text()):
            return int(peak[1]) << 10
    return child.memory_info().rss
