"""Keeping the driver on one core while it only looks things up.

Its threads then pass the GIL thousands of times a second, which is far dearer between two cores.
"""

import asyncio
import os
import sys
import threading
from contextlib import ExitStack, suppress

import psutil

from pipeline.scheduler.driver import renew_threads


class OneCore(ExitStack):
    """`close` must come before any process is started, which would inherit the one core."""

    def hold(self) -> None:
        """For the running loop and its threads. The caller's other threads are left alone."""
        if sys.platform == "linux":
            with suppress(OSError, psutil.Error):  # a sandbox may forbid it
                cores, others = os.sched_getaffinity(0), _thread_ids() - {threading.get_native_id()}
                one = {psutil.Process().cpu_num()}
                os.sched_setaffinity(0, one)
                self.callback(_release, others, one, cores)
                renew_threads(asyncio.get_running_loop())


def _thread_ids() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


def _release(others: set[int], one: set[int], cores: set[int]) -> None:
    for thread in _thread_ids() - others:
        with suppress(OSError):  # it has ended
            if os.sched_getaffinity(thread) == one:
                os.sched_setaffinity(thread, cores)
