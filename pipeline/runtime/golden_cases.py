"""Golden cases on disk: `<case>.json`, and `<case>.tensor<uid>.bin` for each input and output."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from pipeline.core.batches import Arrays, Batch
from pipeline.runtime.golden_tensor import GoldenTensor, TensorError
from pipeline.runtime.judging.figures import Figures

FORMAT_VERSION = 1
MAX_CASE_BYTES = 16 << 20  # a case at a maximum shape is left out above this
# The format has no such types, so they are stored in one that holds every value.
_STORED_AS = {"int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}


@dataclass(frozen=True)
class GoldenCase:
    name: str
    inputs: Arrays
    outputs: Arrays
    batch_size: int = 1  # an output with this many rows has a sample in each
    # For made-up inputs, of which the manifest's metrics say nothing: the graph's figures for each output.
    measured: Mapping[str, Figures] = field(default_factory=dict)
    # The graph's on all of a release's cases together, for each output that varies. Older releases have None.
    signal_errors: Mapping[str, float] | None = None

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.inputs.values(), *self.outputs.values()))

    @property
    def is_too_large(self) -> bool:
        return self.name.endswith("max") and self.size > MAX_CASE_BYTES

    @property
    def expected(self) -> Batch:
        return Batch(self.name, self.outputs, self.batch_size, self.batch_size)


def write_case(folder: Path, case: GoldenCase) -> None:
    descriptions = []
    for uid, (name, array) in enumerate([*case.inputs.items(), *case.outputs.items()], start=1):
        stored = np.asarray(array, _STORED_AS.get(array.dtype.name, array.dtype), order="C")
        tensor = GoldenTensor.from_numpy(stored, name=name, uid=uid)
        tensor.to_file(folder / f"{case.name}.tensor{uid}.bin")
        widened = {} if stored.dtype == array.dtype else {"model_dtype": array.dtype.name}
        descriptions.append(tensor.to_json() | widened)
    uids = [description["uid"] for description in descriptions]
    document = {
        "format_version": FORMAT_VERSION,
        "tensors": descriptions,
        "inputs": uids[: len(case.inputs)],
        "outputs": uids[len(case.inputs) :],
        "batch_size": case.batch_size,
        **({"measured": msgspec.to_builtins(case.measured)} if case.measured else {}),
        **({} if case.signal_errors is None else {"signal_errors": case.signal_errors}),
    }
    (folder / f"{case.name}.json").write_text(json.dumps(document, indent=2, allow_nan=False))


def read_case(path: Path) -> GoldenCase:
    try:
        document = json.loads(path.read_bytes())
        if (version := document.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise TensorError(f"{path} has format version {version}", "Upgrade convert-fleet.")
        descriptions = {description["uid"]: description for description in document["tensors"]}
        inputs, outputs = (
            dict(_read_array(path, descriptions[uid]) for uid in document[role])
            for role in ("inputs", "outputs")
        )
        measured = msgspec.convert(document.get("measured", {}), dict[str, Figures])
    except TensorError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise TensorError(f"{path} is not a golden case ({error!r})", "Copy the release again.") from error
    optional = {key: document[key] for key in ("batch_size", "signal_errors") if key in document}
    return GoldenCase(path.stem, inputs, outputs, measured=measured, **optional)


def _read_array(case_path: Path, description: Mapping[str, Any]) -> tuple[str, np.ndarray]:
    tensor = GoldenTensor.from_file(case_path.with_suffix(f".tensor{description['uid']:d}.bin"), description)
    return tensor.name, np.asarray(tensor.to_numpy(), description.get("model_dtype"), order="C")
