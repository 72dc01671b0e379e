"""A tensor as hipDNN's reference data has it: a JSON description, and a file of raw little-endian storage."""

import math
import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import ml_dtypes
import numpy as np

from pipeline.core.errors import FleetError

if TYPE_CHECKING:
    import torch

DATA_TYPES: dict[str, np.dtype] = {
    "float": np.dtype(np.float32),
    "half": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "double": np.dtype(np.float64),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
    "int32": np.dtype(np.int32),
    "int64": np.dtype(np.int64),
    "boolean": np.dtype(np.bool_),
}
MAX_RANK = 64  # numpy's limit


class TensorError(FleetError, ValueError):
    """A tensor's description, data or file cannot be used."""


@dataclass(frozen=True, eq=False)
class GoldenTensor:
    """Make one with `empty`, `random` or a `from_...` method. `strides` are in elements."""

    name: str
    uid: int
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    data_type: str
    virtual: bool = False
    storage: np.ndarray | None = field(default=None, repr=False)  # flat; None for a bare description

    def __post_init__(self) -> None:
        if problem := self._problem():
            raise TensorError(f"Tensor {self.name!r} (uid {self.uid!r}) {problem}")

    @classmethod
    def empty(
        cls,
        dims: Sequence[int],
        data_type: str = "float",
        *,
        strides: Sequence[int] | None = None,
        name: str = "",
        uid: int = 0,
        virtual: bool = False,
    ) -> Self:
        """Filled with zeros, and in row-major order unless `strides` say otherwise."""
        dims = _plain_sizes(dims)
        layout = _row_major(dims) if strides is None else _plain_sizes(strides)
        tensor = cls(name, uid, dims, layout, data_type, virtual)
        return tensor if virtual else replace(tensor, storage=np.zeros(tensor.storage_size, tensor.dtype))

    @classmethod
    def random(
        cls,
        dims: Sequence[int],
        data_type: str = "float",
        low: float = 0,
        high: float = 1,
        seed: int = 0,
        *,
        strides: Sequence[int] | None = None,
        name: str = "",
        uid: int = 0,
    ) -> Self:
        """Uniform from `low` to `high`, both included. The values do not depend on `strides`."""
        tensor = cls.empty(dims, data_type, strides=strides, name=name, uid=uid)
        low, high = _representable_range(tensor.dtype, low, high)
        generator = np.random.default_rng(seed)
        if tensor.dtype.kind in "biu":
            tensor.to_numpy()[...] = generator.integers(int(low), int(high), tensor.dims, endpoint=True)
        else:
            share = generator.random(tensor.dims)
            tensor.to_numpy()[...] = np.clip(low * (1 - share) + high * share, low, high)
        return tensor

    @classmethod
    def from_json(cls, description: Mapping[str, Any]) -> Self:
        """A description with no data: `from_file` gives one that has it."""
        try:
            name, uid, data_type = description["name"], description["uid"], description["data_type"]
            dims, strides = tuple(description["dims"]), tuple(description["strides"])
        except KeyError as error:
            raise TensorError(f"A tensor's description has no {error}") from None
        except TypeError:
            raise TensorError(
                "A tensor's description is an object whose dims and strides are lists"
            ) from None
        return cls(name, uid, dims, strides, data_type, description.get("virtual", False))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "uid": self.uid,
            "dims": list(self.dims),
            "strides": list(self.strides),
            "data_type": self.data_type,
            "virtual": self.virtual,
        }

    @classmethod
    def from_file(cls, path: str | os.PathLike[str], description: Mapping[str, Any]) -> Self:
        """The tensor that `description` describes. A virtual one has no file, so none is read."""
        tensor = cls.from_json(description)
        if tensor.virtual:
            return tensor
        expected = tensor.storage_size * tensor.dtype.itemsize
        try:
            found = Path(path).stat().st_size
            if found == expected:
                data = np.fromfile(path, np.uint8)
                found = data.size
        except OSError as error:
            raise TensorError(f"Cannot read {path}: {error.strerror}", "Copy the file again.") from error
        if found != expected:
            raise TensorError(
                f"{path} has {found} bytes, and {tensor.data_type} {list(tensor.dims)} "
                f"with strides {list(tensor.strides)} takes {expected}",
                "Copy the file again.",
            )
        if tensor.data_type == "boolean":
            return replace(tensor, storage=data != 0)
        words = data.view(f"<u{tensor.dtype.itemsize}").astype(f"=u{tensor.dtype.itemsize}", copy=False)
        return replace(tensor, storage=words.view(tensor.dtype))

    def to_file(self, path: str | os.PathLike[str]) -> None:
        """A virtual tensor writes nothing."""
        if not self.virtual:
            width = self.dtype.itemsize
            try:
                self._data().view(f"=u{width}").astype(f"<u{width}", copy=False).tofile(path)
            except OSError as error:
                raise TensorError(f"Cannot write {path}: {error.strerror or error}") from error

    @classmethod
    def from_numpy(cls, array: np.ndarray, *, name: str = "", uid: int = 0) -> Self:
        """A copy of only what the array shows, with its axes in the same order in memory."""
        array = np.asarray(array)
        dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        data_type = next((known for known, as_numpy in DATA_TYPES.items() if as_numpy == dtype), str(dtype))
        strides = None if array.flags.c_contiguous else _packed_in_order(array.shape, array.strides)
        tensor = cls.empty(array.shape, data_type, strides=strides, name=name, uid=uid)
        tensor.to_numpy()[...] = array
        return tensor

    def to_numpy(self) -> np.ndarray:
        """A view of this tensor's storage."""
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        return np.ndarray(self.dims, self.dtype, self._data().view(np.uint8), strides=strides)

    @classmethod
    def from_torch(cls, tensor: "torch.Tensor", *, name: str = "", uid: int = 0) -> Self:
        """As `from_numpy`, from any device."""
        import torch

        if tensor.dtype == torch.bfloat16:  # which torch cannot hand to numpy
            array = tensor.detach().view(torch.int16).numpy(force=True).view(ml_dtypes.bfloat16)
        else:
            array = tensor.numpy(force=True)
        return cls.from_numpy(array, name=name, uid=uid)

    def to_torch(self, device: "str | torch.device" = "cpu") -> "torch.Tensor":
        """A copy with the same strides."""
        import torch

        if self.data_type == "bfloat16":
            flat = torch.from_numpy(self._data().view(np.int16)).view(torch.bfloat16)
        else:
            flat = torch.from_numpy(self._data())
        return flat.to(device, copy=True).as_strided(self.dims, self.strides)

    @property
    def dtype(self) -> np.dtype:
        return DATA_TYPES[self.data_type]

    @property
    def storage_size(self) -> int:
        """The elements from the first to the last, with any gaps between them."""
        last = sum((dim - 1) * stride for dim, stride in zip(self.dims, self.strides, strict=True))
        return 0 if 0 in self.dims else last + 1

    def _data(self) -> np.ndarray:
        if self.storage is None:
            why = "is virtual" if self.virtual else "is only a description; from_file reads its data"
            raise TensorError(f"Tensor {self.name!r} has no data: it {why}")
        return self.storage

    def _problem(self) -> str | None:
        if not isinstance(self.name, str) or type(self.uid) is not int or type(self.virtual) is not bool:
            return "needs a string as its name, an integer as its uid, and true or false for virtual"
        if not isinstance(self.data_type, str) or self.data_type not in DATA_TYPES:
            return f"has the type {self.data_type!r}, which is not one of {', '.join(DATA_TYPES)}"
        if not len(self.dims) == len(self.strides) <= MAX_RANK:
            return f"has {len(self.dims)} dims and {len(self.strides)} strides, for at most {MAX_RANK} axes"
        if not all(type(size) is int and 0 <= size < 2**59 for size in (*self.dims, *self.strides)):
            return f"has dims {list(self.dims)} and strides {list(self.strides)}, which must be whole numbers"
        expected = ((self.storage_size,), self.dtype)
        if self.storage is not None and (self.storage.shape, self.storage.dtype) != expected:
            return f"needs a flat storage of {self.storage_size} elements of {self.dtype}"
        return None


def _plain_sizes(sizes: Sequence[int]) -> tuple[int, ...]:
    """numpy's integers become Python's, which JSON can hold."""
    try:
        return tuple(map(operator.index, sizes))
    except TypeError:
        raise TensorError(f"Dims and strides are lists of whole numbers, and {sizes!r} is not") from None


def _row_major(dims: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(dim, 1) for dim in dims[axis + 1 :]) for axis in range(len(dims)))


def _packed_in_order(dims: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """Strides with no gaps and no overlap that keep the axes' order in memory. Broadcast axes go first."""
    order = sorted(range(len(dims)), key=lambda axis: (-(abs(strides[axis]) or math.inf), dims[axis] == 1))
    packed = dict(zip(order, _row_major([dims[axis] for axis in order]), strict=True))
    return tuple(packed[axis] for axis in range(len(dims)))


def _representable_range(dtype: np.dtype, low: float, high: float) -> tuple[float, float]:
    """The range drawn in to values of the type, so that rounding cannot take a value out of it."""
    limits = np.iinfo(dtype) if dtype.kind in "iu" else None if dtype.kind == "b" else ml_dtypes.finfo(dtype)
    convert = int if dtype.kind in "biu" else float
    least, most = (convert(limits.min), convert(limits.max)) if limits else (0, 1)
    if least <= low <= high <= most:
        if dtype.kind in "biu":
            first, last = math.ceil(low), math.floor(high)
        else:
            first, last = dtype.type(low), dtype.type(high)
            first = first if float(first) >= low else np.nextafter(first, dtype.type(np.inf))
            last = last if float(last) <= high else np.nextafter(last, dtype.type(-np.inf))
        if first <= last:
            return convert(first), convert(last)
    raise TensorError(
        f"{low} to {high} is not a range of {dtype} values", f"They run from {least} to {most}."
    )
