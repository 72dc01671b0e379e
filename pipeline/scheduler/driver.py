"""The driver's event loop."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
_STORE_THREADS = 16


def drive(work: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but it works in a notebook, and does not wait for requests that are under way."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _on_a_new_loop(work)
    with ThreadPoolExecutor(1) as other_thread:
        return other_thread.submit(_on_a_new_loop, work).result()


def _on_a_new_loop(work: Coroutine[Any, Any, T]) -> T:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_STORE_THREADS))  # for `asyncio.to_thread`
    try:
        return loop.run_until_complete(work)
    finally:
        if left := asyncio.all_tasks(loop):
            for task in left:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))
        loop.close()
