"""`convert/<model>/` in an output: the mark that the model is no zoo's, and what the caller had in memory."""

import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePath

from pipeline.core.errors import StoreError, UsageError
from pipeline.reports.past_runs import PastRuns
from pipeline.runtime.retirement import is_retired
from pipeline.store import Store
from pipeline.zoo.names import folded
from pipeline.zoo.one_model.request import ZOO_FILE

Files = Mapping[str, Callable[[Path], None]]  # how to write each, by its name

_MARK = "about.txt"
_ABOUT = b"This model was converted by itself, without a zoo. `convert` replaces only such models.\n"
_DIGITS = 32
_SAVED = re.compile(rf"\w+-[0-9a-f]{{{_DIGITS}}}\.\w+")
_ELSEWHERE = "Give another `name` or another `output`."


def folder_of(model: str) -> str:
    return f"convert/{model}"


def file_name(role: str, digest: str, suffix: str) -> str:
    """Named by its content, it is never written twice, and no other call can change it under a run."""
    return f"{role}-{digest[:_DIGITS]}{suffix}"


def claim(store: Store, model: str) -> None:
    """A zoo's model has limits of its own, and servers that deploy whatever is published under its name."""
    for run in PastRuns(store).standing:
        names = {folded(variant.model) for variant in run.variants}
        if PurePath(run.zoo).name != ZOO_FILE and folded(model) in names:
            raise UsageError(
                f"{store.uri()} gets a model named {model} from {run.zoo or 'a zoo'}",
                f"{_ELSEWHERE} To replace that model, run its zoo.",
            )
    mark = f"{folder_of(model)}/{_MARK}"
    if not store.stat(mark):
        if folded(model) in map(folded, store.folders("models")):
            raise UsageError(f"{store.uri()} already has another model named {model}", _ELSEWHERE)
        store.write(mark, _ABOUT)
    if is_retired(store, model):
        raise UsageError(
            f"{model} is retired in {store.uri()}", f"{_ELSEWHERE} Or see `convert-fleet retire --undo`."
        )


def add(store: Store, model: str, files: Files) -> None:
    for name, write in files.items():
        if not store.stat(path := f"{folder_of(model)}/{name}"):
            with tempfile.TemporaryDirectory() as scratch:
                write(Path(scratch, name))
                store.upload(Path(scratch, name), path)


def remove_replaced(store: Store, model: str, files: Files) -> None:
    """The earlier module, or earlier data, where `files` has a newer one."""
    roles = tuple(f"{name.partition('-')[0]}-" for name in files)
    with suppress(StoreError):  # converting needs no right to delete
        paths = {
            entry.path.removeprefix(f"{folder_of(model)}/"): entry.path
            for entry in store.list(folder_of(model))
        }
        older = [name for name in paths.keys() - files if name.startswith(roles) and _SAVED.fullmatch(name)]
        store.delete(paths[name] for name in older)
