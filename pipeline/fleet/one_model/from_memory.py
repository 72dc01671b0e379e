"""The arguments of `pipeline.convert` that are a module or arrays, as files that its zoo can name."""

import hashlib
import io
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import UsageError
from pipeline.fleet.one_model.own_folder import file_name, folder_of
from pipeline.zoo.one_model.request import name_of


class FromMemory:
    """Nothing is written yet. PyTorch is imported only for what is not a path."""

    def __init__(self, source: Any, name: str | None, output: str) -> None:
        self.name = name if name is not None else _usual_name(source)
        self.files: dict[str, Callable[[Path], None]] = {}
        self._source = source
        self._folder = f"{output.rstrip('/')}/{folder_of(self.name)}"

    def source(self, example: Any, keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Its location, and the model's keys with those that it needs."""
        if _is_path(self._source):
            if example is not None:
                raise UsageError("`example_inputs` is for a live module", "For a file, give `inputs`.")
            return os.fspath(self._source), keys
        from pipeline.conversion.checkpoint.live import examples, pickling

        module = pickling.plain_module(self._source)
        if example is not None:
            keys = keys | examples.described(module, example, keys.get("inputs") or {}, keys.get("dims"))
        elif not keys.get("inputs"):
            raise UsageError("A module does not say what it takes", "Give `example_inputs`, or `inputs`.")
        name = file_name("module", pickling.digest(module), ".pt")
        return self._add(name, partial(pickling.save, module)), keys | {"trust_pickle": True}

    def samples(self, data: Any, option: str) -> Any:
        if data is None or _is_path(data):
            return data
        from pipeline.conversion.checkpoint.live import examples

        arrays: dict[str, Any] = examples.samples(data, option)
        return self._saved(option, ".npz", lambda file: np.savez(file, **arrays))

    def labels(self, labels: Any) -> Any:
        if isinstance(labels, list | tuple):  # names of columns, or the labels themselves?
            raise UsageError(
                "`labels` is a list", "Give labels as an array, or several columns as {'column': [...]}."
            )
        if not hasattr(labels, "__array__"):
            return labels
        from pipeline.conversion.checkpoint.live import examples

        return self._saved("labels", ".npy", lambda file: np.save(file, examples.labels(labels)))

    def _saved(self, role: str, suffix: str, save: Callable[[io.BytesIO], None]) -> str:
        save(content := io.BytesIO())

        def write(file: Path) -> None:
            file.write_bytes(content.getbuffer())

        return self._add(file_name(role, hashlib.sha256(content.getbuffer()).hexdigest(), suffix), write)

    def _add(self, name: str, write: Callable[[Path], None]) -> str:
        self.files[name] = write
        return f"{self._folder}/{name}"


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _usual_name(source: Any) -> str:
    if _is_path(source):
        return name_of(os.fspath(source))
    from pipeline.conversion.checkpoint.live import pickling

    return type(pickling.plain_module(source)).__name__.lower()
