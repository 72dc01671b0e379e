"""Labels on disk: a list for each batch of a batch folder, with an entry for each real sample."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

LabelKind = Literal[
    "classes",  # an index
    "multi_label",  # a bool for every class, or 0s and 1s up to the last class that is known
    "numbers",  # a float, or a vector of them
    "masks",  # a class for each pixel of the model's input
    "boxes",  # rows of x1, y1, x2, y2 and a class, in the pixels of the model's input
    "tags",  # a class for each token
    "spans",  # the first and last token of each accepted answer
    "transcripts",  # a text
    "other",  # as the data has it, for a user's own metric
]
UNSCORED = -100  # the class of a token or a pixel that does not count

_BATCHES_A_FILE = 256
_LENGTH_BYTES = 8


def write_labels(folder: Path, batch: int, labels: Sequence[Any]) -> None:
    """To be called for each batch in turn."""
    folder.mkdir(parents=True, exist_ok=True)
    content = msgspec.msgpack.encode(labels, enc_hook=_packed)
    with (folder / f"{batch // _BATCHES_A_FILE:06d}.labels").open("ab") as stream:
        stream.write(len(content).to_bytes(_LENGTH_BYTES) + content)


def read_labels(folder: Path) -> Iterator[list[Any]]:
    """In the order of `read_batches`."""
    for file in sorted(folder.glob("*.labels"), key=lambda file: int(file.stem)):
        with file.open("rb") as stream:
            while length := int.from_bytes(stream.read(_LENGTH_BYTES)):
                yield msgspec.msgpack.decode(stream.read(length), ext_hook=_unpacked)


def _packed(array: np.ndarray) -> msgspec.msgpack.Ext:
    np.save(stream := io.BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, stream.getvalue())


def _unpacked(_: int, content: memoryview) -> np.ndarray:
    return np.load(io.BytesIO(content))
