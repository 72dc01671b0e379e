"""Timing commands in turns of a few seconds, so that a machine whose speed drifts slows them all alike."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_S = 0.5
_FIRST_TURN_CORE_S = 28.0  # a Ray that is stopped while it starts gives up


class Contender:
    """A command with all its descendants, which are stopped outside its turns."""

    def __init__(
        self,
        command: list[str | Path],
        cores: list[int],
        log: Path,
        turn_s: float,
        settings: dict[str, str] | None = None,
    ) -> None:
        self._environment = os.environ | (settings or {})
        self._command, self._cores, self._log, self._turn_s = command, cores, log, turn_s
        self._process: subprocess.Popen | None = None
        self._seconds: dict[psutil.Process, float] = {}  # by polling: Ray reaps without accounting
        self.wall_s = 0.0

    @property
    def cpu_s(self) -> float:
        return sum(self._seconds.values())

    def take_turn(self) -> bool:
        """Whether it needs another."""
        start = time.perf_counter()
        turn_s = max(self._turn_s, 0 if self._process else _FIRST_TURN_CORE_S / len(self._cores))
        self._process = self._process or self._start()
        self._each("resume")
        while self._process.poll() is None and time.perf_counter() - start < turn_s:
            self._poll()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_S)
        is_running = self._process.returncode is None
        self._each("suspend" if is_running else "kill")
        self._poll()
        self._each("suspend" if is_running else "kill")  # those that started meanwhile
        self.wall_s += time.perf_counter() - start
        if self._process.returncode:
            sys.exit(f"{self._command} failed:\n{self._log.read_text()[-4000:]}")
        return is_running

    def kill(self) -> None:
        self._each("kill")

    def _start(self) -> subprocess.Popen:
        with self._log.open("w") as stream:
            return subprocess.Popen(
                self._command,
                env=self._environment,
                stdout=stream,
                stderr=stream,
                preexec_fn=lambda: os.sched_setaffinity(0, self._cores),
            )

    def _poll(self) -> None:
        assert self._process is not None
        with suppress(psutil.Error):
            root = psutil.Process(self._process.pid)
            for process in (root, *root.children(recursive=True)):
                self._seconds.setdefault(process, 0.0)
        for process in self._seconds:
            with suppress(psutil.Error):
                if process.is_running():
                    self._seconds[process] = sum(process.cpu_times()[:2])

    def _each(self, action: str) -> None:
        for process in self._seconds:
            with suppress(psutil.Error):
                getattr(process, action)()


def race(contenders: Sequence[Contender]) -> None:
    os.sync()  # so that nobody waits for what was written before
    running = list(contenders)
    try:
        while running:
            running = [contender for contender in running if contender.take_turn()]
    finally:
        for contender in contenders:
            contender.kill()
