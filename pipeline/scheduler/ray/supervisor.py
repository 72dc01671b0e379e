"""Watching over the child process: its time, its memory, its log, and how it died."""

import itertools
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from pipeline.scheduler.execution import Execution, Failure
from pipeline.scheduler.ray.child import STACK_SIGNAL, Request
from pipeline.scheduler.ray.fork_server import ForkedChild
from pipeline.scheduler.ray.launching import FORK_SERVER_VARIABLE, command_for, stage_settings
from pipeline.scheduler.results import Result
from pipeline.scheduler.usercode.beside import Ask, Question
from pipeline.scheduler.usercode.secrets import UNMISTAKABLE, Masks

_POLL_S = 0.1
_MAX_LOG_BYTES = 256 << 10
_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSWORD|ACCESS_KEY|API_KEY")

_Child = psutil.Popen | ForkedChild


class Supervisor:
    """Keeps one child warm, since importing PyTorch costs more than most stages."""

    def __init__(self, threads: int, ask_driver: Ask, *, uses_gpu: bool) -> None:
        self._threads = threads
        self._ask_driver = ask_driver
        self._uses_gpu = uses_gpu
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the worker
        self._child: _Child | None = None
        self._variables_read: set[str] = set()

    def run(self, request: Request, timeout: float, memory_limit: int) -> Execution:
        self._log.truncate(0)
        child = self._child if self._child and self._child.poll() is None else self._start()
        _reset_peak_memory(child)
        outcome = Execution(Failure("lost", "it was not run"), started_at=time.time())
        started, cpu_before = time.monotonic(), _cpu_seconds(child)
        result = self._wait(child, request, outcome, started + timeout, timeout, memory_limit)
        outcome.wall_s = time.monotonic() - started
        outcome.cpu_s = max(outcome.cpu_s - cpu_before, 0.0)
        outcome.gpu_s = outcome.wall_s if self._uses_gpu else 0.0
        without_secrets = _secrets(self._variables_read)
        outcome.log = without_secrets(self._read_log())
        if isinstance(result, Failure):
            result = Failure(result.kind, without_secrets(result.message), result.digest)
            if result.kind == "error":
                self._stop()  # whatever state the failure left must not reach the next model
        outcome.result = result
        return outcome

    def _wait(
        self,
        child: _Child,
        request: Request,
        outcome: Execution,
        deadline: float,
        timeout: float,
        memory_limit: int,
    ) -> Result | Failure:
        with suppress(EOFError, OSError, psutil.Error):
            self._connection.send(request)
            polls = itertools.count()
            while child.poll() is None:
                answered = self._connection.poll(_POLL_S)
                poll = next(polls)
                if answered or poll % 5 == 0:  # a child that dies can no longer be asked
                    outcome.cpu_s = _cpu_seconds(child)
                    outcome.peak_rss_bytes = max(outcome.peak_rss_bytes or 0, _peak_memory(child))
                message = self._connection.recv() if answered else None
                if isinstance(message, Question):
                    self._connection.send(self._ask_driver(message))
                elif message:
                    answer, is_tainted, self._variables_read = message
                    if is_tainted:
                        self._stop()
                    return answer
                if _private_memory(child, with_children=poll % 10 == 9) > memory_limit:
                    cause = f"It passed its memory limit of {memory_limit / 2**30:.1f} GiB"
                    return Failure("error", f"{cause}. Raise resources.memory, or lower its max dims.")
                if time.monotonic() > deadline:
                    child.send_signal(STACK_SIGNAL)
                    time.sleep(_POLL_S)
                    cause = f"It timed out after {timeout:g} s"
                    return Failure(
                        "error", f"{cause}. The log shows where; if it needs longer, raise `timeout`."
                    )
        with suppress(psutil.TimeoutExpired):
            child.wait(5)
        return _death(child.returncode)

    def _start(self) -> _Child:
        ours, theirs = socket.socketpair()
        with theirs:
            self._child = self._forked(theirs) or psutil.Popen(
                command_for("pipeline.scheduler.ray.child", str(theirs.fileno()), str(self._threads)),
                pass_fds=[theirs.fileno()],
                env=os.environ | stage_settings(self._threads, uses_gpu=self._uses_gpu),
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
            )
        self._connection = Connection(ours.detach())
        return self._child

    def _forked(self, connection: socket.socket) -> ForkedChild | None:
        """The server's libraries were set up for one thread and no GPU."""
        if (address := os.environ.get(FORK_SERVER_VARIABLE)) and self._threads == 1 and not self._uses_gpu:
            with suppress(OSError, psutil.Error):
                return ForkedChild(address, connection, self._log)
        return None

    def _stop(self) -> None:
        if self._child:
            kill_tree(self._child)
            self._child.wait()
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
