"""Reading a checkpoint into memory without running any code that it holds."""

import argparse
import array
import collections
import datetime
import pathlib
import pickle
import re
import types
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from pipeline.conversion.checkpoint.formats import exported_program, torchscript
from pipeline.conversion.checkpoint.locating import (
    TRUST_PICKLE,
    UPLOAD_AGAIN,
    FileFormat,
    format_of,
    shard_names,
)
from pipeline.core.errors import ModelError
from pipeline.core.wording import some_of


def read_checkpoint(file: pathlib.Path, trust_pickle: bool = False) -> Any:
    """Whatever was saved, with its tensors on the CPU and, where the format allows, memory-mapped."""
    match file_format := format_of(file):
        case FileFormat.SHARD_INDEX:
            return _read_shards(file, trust_pickle)
        case FileFormat.SAFETENSORS:
            try:
                return load_file(file)
            except SafetensorError as error:
                raise ModelError(f"{file} is cut off or damaged ({error})", UPLOAD_AGAIN) from error
        case FileFormat.TORCHSCRIPT:
            return torchscript.load(file, trust_pickle)
        case FileFormat.EXPORTED_PROGRAM:
            return exported_program.read(file, trust_pickle).state_dict
        case FileFormat.ONNX:
            raise ModelError(
                f"{file} is an ONNX graph, not weights", "Remove `architecture:` from this model."
            )
    return _unpickle(file, trust_pickle, mapped=file_format is FileFormat.TORCH_ZIP)


def _read_shards(index: pathlib.Path, trust_pickle: bool) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    for name in shard_names(index):
        file = index.parent / name
        shard = None if format_of(file) is FileFormat.SHARD_INDEX else read_checkpoint(file, trust_pickle)
        if not isinstance(shard, dict):
            raise ModelError(f"{file} is not a shard of a state dict", UPLOAD_AGAIN)
        if repeated := state.keys() & shard.keys():
            raise ModelError(
                f"{file} repeats {some_of(sorted(repeated), 5)} from another shard",
                "The shards come from different saves: upload them again together.",
            )
        state.update(shard)
    return state


def _unpickle(file: pathlib.Path, trusted: bool, mapped: bool) -> Any:
    try:
        with torch.serialization.safe_globals(_harmless_globals()):
            return torch.load(file, map_location="cpu", weights_only=not trusted, mmap=mapped)
    except Exception as error:
        raise _explain(error, file, trusted, mapped) from error


def _explain(error: Exception, file: pathlib.Path, trusted: bool, zipped: bool) -> ModelError:
    if isinstance(error, ModuleNotFoundError | AttributeError) and trusted:
        return ModelError(
            f"{file} needs Python code that cannot be found here: {error}",
            "Import that code from the model's `architecture:` file, or save only `model.state_dict()`.",
        )
    text = str(error)
    if isinstance(error, pickle.UnpicklingError) and not trusted:
        if needed := re.search(r"GLOBAL (\S+)|but got <class '([^']+)'>", text):
            return ModelError(
                f"{file} holds a pickled {needed[1] or needed[2]}, and loading that could run any code",
                f"Save only the state dict. {TRUST_PICKLE}",
            )
        if "Unsupported operand" in text:
            return ModelError(
                f"{file} was pickled in a way that cannot be read safely",
                f"Save it with torch.save's default protocol. {TRUST_PICKLE}",
            )
    state = "damaged" if zipped else "cut off, or was not written by torch.save"
    return ModelError(f"{file} is {state} ({type(error).__name__}: {text.partition('.')[0]})", UPLOAD_AGAIN)


def _harmless_globals() -> list[Any]:
    """Plain data that training loops save beside the weights."""
    numpy_builders = [np.empty(0).__reduce__()[0], np.float32(0).__reduce__()[0]]
    # Not "O": an array of objects could hold anything.
    numpy_dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSUMm"}
    return [
        *(argparse.Namespace, types.SimpleNamespace, bytes, range, slice, frozenset),
        *(datetime.date, datetime.datetime, datetime.timedelta, datetime.timezone, datetime.time),
        *(collections.UserDict, collections.UserList, collections.ChainMap, array.array),
        *(bool, int, float, str, list, tuple, dict),  # what a defaultdict names as its default
        # PyTorch fills only plain dicts and lists. The default is dropped, and so is never called.
        (lambda default=None: {}, "collections.defaultdict"),
        (lambda items=(), longest=None: list(items), "collections.deque"),
        torch.torch_version.TorchVersion,
        *(np.ndarray, np.dtype, *numpy_dtypes),
        *(
            (builder, f"numpy.{core}.multiarray.{getattr(builder, '__name__', '')}")
            for builder in numpy_builders
            for core in ("core", "_core")  # before and since numpy 2
        ),
        # Pure paths, so that one from Windows loads here.
        *(
            (pure, f"{module}.{name}")
            for pure in (pathlib.PurePosixPath, pathlib.PureWindowsPath)
            for name in (pure.__name__, pure.__name__.removeprefix("Pure"))
            for module in ("pathlib", "pathlib._local")  # the latter in Python 3.13
        ),
        (dict, "lightning.fabric.utilities.data.AttributeDict"),
        (dict, "pytorch_lightning.utilities.parsing.AttributeDict"),
    ]
