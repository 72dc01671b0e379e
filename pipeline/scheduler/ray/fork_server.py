"""A process that imports the libraries once, while a private Ray starts, and forks each worker's child.

It runs no stage and no user's code itself, so every child starts clean.
"""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

import psutil

from pipeline.scheduler.ray import child
from pipeline.scheduler.ray.launching import preload

_NUMBER_BYTES = 4


class ForkedChild(psutil.Process):
    """As much of `psutil.Popen` as a supervisor uses. The child ends with the process that holds this."""

    def __init__(self, address: str, connection: socket.socket, log: IO[bytes]) -> None:
        self.returncode: int | None = None
        self._keeper = socket.socket(socket.AF_UNIX)
        try:
            self._keeper.connect(address)
            socket.send_fds(self._keeper, [b"."], [connection.fileno(), log.fileno()])
            if (pid := _receive(self._keeper)) is None:
                raise ConnectionResetError
            super().__init__(pid)
        except BaseException:
            self._keeper.close()
            raise

    def poll(self) -> int | None:
        return self.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        if self.returncode is None:
            self._keeper.settimeout(timeout)
            with suppress(BlockingIOError, TimeoutError):
                status = _receive(self._keeper)
                self.returncode = -signal.SIGKILL if status is None else status  # it dies with its keeper
                self._keeper.close()
        return self.returncode


def main(listener_fd: str, *modules: str) -> None:
    child.die_with_parent()
    listener = socket.socket(fileno=int(listener_fd))
    preload(modules)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for a keeper
    while True:
        supervisor, _ = listener.accept()
        with supervisor:
            _fork(partial(_keep, listener, supervisor))


def _keep(listener: socket.socket, supervisor: socket.socket) -> None:
    """Be one child's parent, which a supervisor cannot be: tell it the child's id, and later how it ended."""
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, (connection, log), *_ = socket.recv_fds(supervisor, 1, 2)

    def run_child() -> None:
        supervisor.close()
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log, stream.fileno())
        os.close(log)
        _reseed()
        child.main(str(connection), "1")

    def end_with_supervisor() -> None:
        with suppress(OSError):
            supervisor.recv(1)
        os._exit(0)

    pid = _fork(run_child)
    os.close(connection)
    _send(supervisor, pid)
    threading.Thread(target=end_with_supervisor, daemon=True).start()
    _send(supervisor, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def _reseed() -> None:
    """If all children drew alike, a model that depends on chance would agree with its own export."""
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _send(peer: socket.socket, number: int) -> None:
    peer.sendall(number.to_bytes(_NUMBER_BYTES, signed=True))


def _receive(peer: socket.socket) -> int | None:
    data = peer.recv(_NUMBER_BYTES)
    return int.from_bytes(data, signed=True) if data else None
