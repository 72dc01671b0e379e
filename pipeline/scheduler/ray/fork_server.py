"""The parent of a worker's children. It runs no stage, so each child that it forks starts clean.

It imports the large libraries that its children use, so that replacing a child costs almost nothing.
"""

import gc
import importlib
import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

import psutil

from pipeline.scheduler.ray import child
from pipeline.scheduler.ray.launching import command_for


class ForkServer:
    """A supervisor's end of it. It has one child at a time."""

    def __init__(self, threads: int, environment: dict[str, str], log: IO[bytes]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = psutil.Popen(
                command_for(__name__, str(theirs.fileno()), str(threads)),
                pass_fds=[theirs.fileno()],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self._messages = Connection(os.dup(self._socket.fileno()))
        self._status: int | None = None

    def fork(self, libraries: Sequence[str]) -> tuple[psutil.Process, Connection]:
        self._status = None
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._messages.send(libraries)
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
            return psutil.Process(self._messages.recv()), Connection(ours.detach())

    def child_status(self, wait_s: float | None = 0) -> int | None:
        """As `Popen.returncode` has it."""
        if self._status is None and self._messages.poll(wait_s):
            try:
                self._status = self._messages.recv()
            except (EOFError, OSError):  # a child dies with its server
                self._status = self.process.wait()
        return self._status


def main(socket_fd: str, threads: str) -> None:
    child.die_with_parent()
    supervisor = socket.socket(fileno=int(socket_fd))
    messages = Connection(os.dup(supervisor.fileno()))
    while True:
        try:
            libraries = messages.recv()
        except EOFError:
            return
        _, (connection_fd,), *_ = socket.recv_fds(supervisor, 1, 1)
        _preload(libraries)
        if (pid := os.fork()) == 0:
            break
        os.close(connection_fd)
        messages.send(pid)
        messages.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    supervisor.close()
    messages.close()
    if sys.platform != "linux":  # elsewhere, system libraries do not survive a fork
        os.execv(sys.executable, command_for(child.__name__, str(connection_fd), threads))
    _reseed()
    child.main(str(connection_fd), threads)


def _preload(libraries: Sequence[str]) -> None:
    for library in libraries:
        with suppress(Exception):  # the import that needs it will say what is wrong
            importlib.import_module(library)
    gc.freeze()  # or a child's first collection would copy all these pages


def _reseed() -> None:
    """If all children drew alike, a model that depends on chance would agree with its own export."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
