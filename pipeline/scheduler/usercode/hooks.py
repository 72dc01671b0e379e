"""Hearing of reads: by an audit hook where Python raises an event, and by a wrapper where it raises none."""

import builtins
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, reduce, wraps
from multiprocessing.process import BaseProcess
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from pipeline.scheduler.usercode.beside import MIRROR_NAME
from pipeline.scheduler.usercode.callers import is_library
from pipeline.scheduler.usercode.native import OPENERS, SUFFIXES, URL_READERS

if TYPE_CHECKING:
    from pipeline.scheduler.usercode.watch import Watch

_NETWORK, _PROCESS = "uses the network", "starts a process"
_EVENTS: dict[str, Callable[..., object]] = {
    "open": lambda watch, path, mode, flags: watch.paths.opened(path, flags),
    "os.listdir": lambda watch, path: watch.paths.read("listing", path or "."),
    "os.scandir": lambda watch, path: watch.paths.read("listing", path or "."),
    "os.mkdir": lambda watch, path, *_: watch.paths.made_folder(path),
    "os.rename": lambda watch, source, path, *_: watch.paths.made(path),
    "ctypes.dlopen": lambda watch, path: "/" in str(path) and watch.paths.read("path", path),
    "exec": lambda watch, code: watch.executed(code),
    "pickle.find_class": lambda watch, module, _: watch.unpickled(module),
    "os.putenv": lambda watch, name, _: watch.variable_set(os.fsdecode(name)),
    "os.unsetenv": lambda watch, name: watch.variable_set(os.fsdecode(name)),
    "sqlite3.connect": lambda watch, path: path == ":memory:" or watch.lost_sight("reads a database"),
    **dict.fromkeys(("socket.connect", "socket.sendto"), lambda watch, *_: watch.lost_sight(_NETWORK)),
    "os.fork": lambda watch: watch.lost_sight(_PROCESS),
    # Libraries run programs too, to learn about the machine.
    **dict.fromkeys(
        ("subprocess.Popen", "os.system", "os.posix_spawn"),
        lambda watch, *_: watch.lost_sight(_PROCESS, only_by_user=True),
    ),
}
_local = threading.local()  # `is_deaf`
_openers: set[Callable[..., Any]] = set()  # the wrappers
_threads: dict[threading.Thread, "Watch"] = {}  # a stage's own, and those that it started


@contextmanager
def listening(watch: "Watch") -> Iterator[None]:
    _add_audit_hook()
    with ExitStack() as undo:
        for owner, name, listener, when in _WRAPPED:
            original = getattr(owner, name)
            setattr(owner, name, wrapper := _wrapper(original, listener, when))
            undo.callback(setattr, owner, name, original)
            for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
                if original in functions:
                    functions.add(wrapper)
                    undo.callback(functions.remove, wrapper)
        sys.meta_path.insert(0, _Finder)
        undo.callback(sys.meta_path.remove, _Finder)
        _threads[threading.current_thread()] = watch
        undo.callback(_threads.clear)
        yield


@contextmanager
def deaf() -> Iterator[None]:
    """For our own reads in the middle of a user's."""
    was_deaf, _local.is_deaf = getattr(_local, "is_deaf", False), True
    try:
        yield
    finally:
        _local.is_deaf = was_deaf


def _tell(listener: Callable[..., Any], *arguments: Any) -> None:
    if not getattr(_local, "is_deaf", False) and (watch := _threads.get(threading.current_thread())):
        with deaf():
            listener(watch, *arguments)


@cache
def _add_audit_hook() -> None:
    """It cannot be removed again."""

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if _threads and event in _EVENTS:
            _tell(_EVENTS[event], *arguments)

    sys.addaudithook(hear)


def _wrapper(original: Callable[..., Any], listener: Callable[..., Any], when: str) -> Callable[..., Any]:
    @wraps(original)
    def before(*arguments: Any, **keywords: Any) -> Any:
        if arguments and keywords.get("dir_fd") is None:
            _tell(listener, *arguments)
        return original(*arguments, **keywords)

    @wraps(original)
    def importing(name: str, *arguments: Any, **keywords: Any) -> Any:
        top_level = name.partition(".")[0]
        # An export runs hundreds of thousands of PyTorch's `import` statements.
        is_of_interest = top_level and (top_level in URL_READERS or not is_library(top_level))
        if is_of_interest and not (keywords.get("level") or any(arguments[3:])):
            _tell(listener, top_level)
        module = original(name, *arguments, **keywords)
        for opener in OPENERS.get(top_level, ()):
            _wrap_opener(opener)
        return module

    @wraps(original)
    def after(*arguments: Any, **keywords: Any) -> Any:
        result = original(*arguments, **keywords)
        if when == "after" or (
            isinstance(result, str) and (result.endswith(SUFFIXES) or MIRROR_NAME in result)
        ):
            _tell(listener, result)
        return result

    return {"before": before, "importing": importing}.get(when, after)


def _wrap_opener(opener: str) -> None:
    """For good, since the code keeps what it imports. Outside a block the wrapper tells nobody."""
    module, _, attribute = opener.partition(":")
    *classes, name = attribute.split(".")
    try:
        owner = reduce(getattr, classes, sys.modules[module])
        original = getattr(owner, name)
    except (KeyError, AttributeError):  # not imported yet
        return

    if original not in _openers:

        @wraps(original, updated=())
        def opening(*arguments: Any, **keywords: Any) -> Any:
            given = (each for each in (*arguments, *keywords.values()) if isinstance(each, str | os.PathLike))
            if path := next(given, None):
                _tell(lambda watch: watch.paths.opened_natively(path))
            return original(*arguments, **keywords)

        _openers.add(opening)
        setattr(owner, name, opening)


class _Finder:
    """Finds nothing itself. It is told of each module before Python looks for its file."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        if not is_library(name.partition(".")[0]):
            _tell(lambda watch: watch.seeking(name, path))


def _adopt(watch: "Watch", thread: threading.Thread) -> None:
    _threads[thread] = watch


_WRAPPED: list[tuple[Any, str, Callable[..., Any], str]] = [
    *(
        (os, name, lambda watch, path, *_: watch.paths.probed(path), "before")
        for name in ("stat", "lstat", "access", "readlink", "chdir")
    ),
    (os, "getcwd", lambda watch, folder: watch.asked_where_it_is(folder), "after"),
    (type(os.environ), "__getitem__", lambda watch, _, name: watch.variable_read(name), "before"),
    (type(os.environ), "__iter__", lambda watch, _: watch.environment_listed(), "before"),
    (builtins, "__import__", lambda watch, name: watch.imported(name), "importing"),
    (importlib, "import_module", lambda watch, name: watch.imported(name), "importing"),
    (threading.Thread, "start", _adopt, "before"),
    (BaseProcess, "start", lambda watch, _: watch.lost_sight(_PROCESS), "before"),
    (os.path, "expanduser", lambda watch, path: watch.paths.expanded(path), "after"),
    (os.path, "join", lambda watch, path: watch.paths.spelled(path), "after a native path"),
    (PurePath, "__str__", lambda watch, path: watch.paths.spelled(path), "after a native path"),
]
