"""The lines of a text file: all of them, or those of blocks from all over a large one."""

import json
import math
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from pipeline.conversion.data.readers.reading import Reading, too_large
from pipeline.conversion.data.readers.spread import Part, spread
from pipeline.conversion.data.records import DataFile, Record
from pipeline.core.errors import ModelError
from pipeline.runtime.media import unreadable

T = TypeVar("T")

MAX_LINE_CHARACTERS = 16 * 2**20

_BLOCK_BYTES = 4096
_FEWEST_BLOCKS = 1024


class Portion(NamedTuple):
    """How much of each file of a set to look at."""

    share: float
    block_bytes: int

    def is_all_of(self, file: DataFile) -> bool:
        return self.share >= 1 or file.path.stat().st_size <= self.block_bytes

    def thinned(self, file: DataFile, rows: Iterable[T]) -> Iterable[T]:
        """For a file that has to be read through, so that it outweighs no other."""
        generator = random.Random(0)
        return rows if self.is_all_of(file) else (row for row in rows if generator.random() < self.share)


WHOLE = Portion(1, _BLOCK_BYTES)


def text_parts(
    rows: Callable[[DataFile, Portion], Iterable[Record]],
    files: list[DataFile],
    reading: Reading,
    finish: Callable[[Iterable[Record]], Iterable[Record]] = iter,
) -> list[Part]:
    """`finish` turns the chosen rows into samples. The portion grows until it has enough rows."""
    total = sum(file.path.stat().st_size for file in files) or 1
    portion = Portion(max(2 * reading.limit, _FEWEST_BLOCKS) * _BLOCK_BYTES / total, _BLOCK_BYTES)
    if reading.labels.place.has_file:  # whose labels are matched by the rows' numbers
        portion = WHOLE
    while True:
        sizes = [sum(1 for _ in rows(file, portion)) for file in files]
        if portion.share >= 1 or sum(sizes) >= reading.limit:
            break
        portion = Portion(4 * portion.share, 4 * portion.block_bytes)
    if portion.share < 1:
        reading.labels.held = None

    def read(file: DataFile, positions: Sequence[int]) -> Iterable[Record]:
        wanted, found = set(positions), islice(rows(file, portion), positions[-1] + 1)
        return finish(row for position, row in enumerate(found) if position in wanted)

    return [Part(size, partial(read, file)) for file, size in zip(files, sizes, strict=True)]


def filled_lines(file: DataFile, portion: Portion) -> Iterator[Record]:
    """Those that are not blank, stripped."""
    if has_blocks(file, portion):
        found: Iterable[Record] = lines_of_blocks(file, portion)
    else:
        numbered = portion.thinned(file, enumerate(all_lines(file), 1))
        found = (Record(f"{file.shown}, line {number}", line) for number, line in numbered)
    return (Record(where, line.strip()) for where, line in found if line.strip())


def has_blocks(file: DataFile, portion: Portion) -> bool:
    """Whether the file is large, and the start of a line can be found from any of its bytes."""
    if portion.is_all_of(file):
        return False
    start = _start(file, 2**16)
    return json.detect_encoding(start).startswith("utf-8") and (b"\n" in start or b"\r" not in start)


def lines_of_blocks(file: DataFile, portion: Portion, skipped: int = 0) -> Iterator[Record]:
    """Every line that starts in a chosen block, so its length has no say. The first `skipped` never count."""
    width = portion.block_bytes
    with _decoding(file), file.path.open("rb") as stream:
        first = sum(len(stream.readline(MAX_LINE_CHARACTERS)) for _ in range(skipped))
        blocks = math.ceil((file.path.stat().st_size - first) / width)
        for block in spread(blocks, math.ceil(blocks * portion.share)):
            start = first + block * width
            stream.seek(max(start - 1, 0))
            if start:
                stream.readline(width + 1)  # The rest of a line that started earlier.
            while (at := stream.tell()) < start + width:
                where, line = f"{file.shown}, line at byte {at}", stream.readline(MAX_LINE_CHARACTERS + 1)
                if not line:
                    break
                if len(line) > MAX_LINE_CHARACTERS:
                    raise too_large("the line", MAX_LINE_CHARACTERS).at(where)
                yield Record(where, line.decode("utf-8-sig"))


def all_lines(file: DataFile) -> Iterator[str]:
    """Lines keep their ends, each turned into a plain newline."""
    with _decoding(file), file.path.open(encoding=json.detect_encoding(_start(file, 64))) as text:
        for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise too_large("the line", MAX_LINE_CHARACTERS).at(f"{file.shown}, line {number}")
            yield line


def _start(file: DataFile, size: int) -> bytes:
    with file.path.open("rb") as stream:
        start = stream.read(size)
    if start.startswith(b"version https://git-lfs"):
        raise unreadable(start, ValueError()).at(file.shown)
    return start


@contextmanager
def _decoding(file: DataFile) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end + 20]
        raise ModelError(
            f"{file.shown}: this is not UTF-8 or UTF-16 text, near {near!r}", "Save it as UTF-8."
        ) from None
