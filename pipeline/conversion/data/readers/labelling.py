"""Taking the labels out of the rows that are read, so that a model never gets them as inputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

import numpy as np

from pipeline.conversion.data.readers.spread import Part
from pipeline.conversion.data.records import NO_LABELS, DataFile, LabelPlace, Record, SampleError, folded
from pipeline.core.nesting import entries_of
from pipeline.core.signature import Signature
from pipeline.runtime.preprocess.conforming import as_array
from pipeline.runtime.preprocess.raw import RawKind, is_media


@dataclass
class Labelling:
    """The labels of one reading of a source. Each is noted under its record's `where`, which is unique."""

    place: LabelPlace = NO_LABELS
    are_wanted: bool = False  # if not, they are only kept out of the inputs
    is_for_score: bool = False  # the labelled set: rows from all of the source, and none without a label
    # Makes the parts of these files note labels that lie elsewhere.
    attach: Callable[[list[DataFile], list[Part], "Labelling"], list[Part]] | None = None

    # What the readers find out.
    held: int | None = None  # the samples in the source
    unlabelled: int = 0
    columns_seen: list[str] = field(default_factory=list)  # of a row that lacks the labels'
    class_names: dict[int, str] = field(default_factory=dict)  # what the data itself calls its numbers
    _noted: dict[str, Any] = field(default_factory=dict)

    def columns_among(self, names: Iterable[Any]) -> list[str]:
        """The labels' columns as `names` spells them, or none unless all are there."""
        if not self.place.columns:
            return []
        names = list(map(str, names))
        by_folded = {folded(name): name for name in reversed(names)}
        found = [name if name in names else by_folded.get(folded(name)) for name in self.place.columns]
        if None in found:
            self.columns_seen = names
            return []
        return [name for name in found if name is not None]

    def note(self, where: str, label: Any) -> None:
        if self.are_wanted and not is_missing(label):
            self._noted[where] = label

    def note_cells(self, where: str, cells: Sequence[Any]) -> None:
        if cells and not any(map(is_missing, cells)):
            self.note(where, cells[0] if len(cells) == 1 else list(cells))

    def lacks_label(self, record: Record) -> bool:
        """Whether the record is of no use without one."""
        return self.is_for_score and self.are_wanted and record.where not in self._noted

    def take(self, record: Record) -> Any:
        return plain(self._noted.pop(record.where, None))

    def out_of_rows(self, records: Iterable[Record]) -> Iterator[Record]:
        for where, row in records:
            if isinstance(row, Mapping) and (columns := self.columns_among(row)):
                self.note_cells(where, [row[name] for name in columns])
                yield Record(where, {key: cell for key, cell in row.items() if key not in columns})
            else:
                yield Record(where, row)

    def out_of_samples(
        self, records: Iterable[Record], signature: Signature, raw: RawKind | None
    ) -> Iterator[Record]:
        """Of a factory, whose label may also be the last item of a tuple."""
        for where, sample in records:
            has_fields = is_dataclass(sample) or hasattr(sample, "_fields")
            if has_fields and self.columns_among(entries := entries_of(sample) or {}):
                yield from self.out_of_rows([Record(where, entries)])
            elif self.place.columns and self._ends_with_label(where, sample, signature, raw):
                self.note(where, sample[-1])
                yield Record(where, sample[0] if len(sample) == 2 else tuple(sample[:-1]))
            else:
                yield from self.out_of_rows([Record(where, sample)])

    def _ends_with_label(self, where: str, sample: Any, signature: Signature, raw: RawKind | None) -> bool:
        if not isinstance(sample, list | tuple) or len(sample) < 2:
            return False
        first, names = sample[0], [spec.name for spec in signature.inputs]
        if raw == "text" and all(isinstance(item, str) for item in sample):
            if len(sample) == 2 and not self.place.is_scored:
                raise SampleError(
                    "it is two texts, which may be a pair or a text and its label",
                    "Yield a dict, with `text` and either `text_pair` or the label's name.",
                ).at(where)
            return isinstance(sample, tuple)
        if isinstance(first, str) or is_media(first) or str(getattr(first, "dtype", "")).endswith("uint8"):
            return raw is not None or len(sample) == len(names) + 1
        if len(names) == 1 and isinstance(first, int | float):
            return False  # the numbers of the only input
        roots = {name.partition(".")[0] for name in names}
        if len(sample) == 2 and isinstance(first, Mapping):
            return len(roots) == 1 or first.keys() >= roots
        if len(sample) == 2 and isinstance(first, tuple | list) and len(first) == len(names):
            return len(roots) != 2 or all(np.ndim(item) for item in first)
        return len(sample) - 1 in (len(names), len(roots)) and len(sample) != len(names)


def is_missing(label: Any) -> bool:
    if isinstance(label, str):
        return not label.strip()
    label = label.item() if isinstance(label, np.generic | np.ndarray) and not label.ndim else label
    return label is None or (isinstance(label, float) and math.isnan(label))


def plain(label: Any) -> Any:
    """Without tensors, images and numpy's scalars, so that it can be parked and compared."""
    if isinstance(label, Mapping):
        return {str(key): plain(item) for key, item in label.items()}
    if isinstance(label, list | tuple):
        return [plain(item) for item in label]
    if hasattr(label, "detach") or hasattr(label, "getbands") or isinstance(label, np.ndarray | np.generic):
        array = as_array(label)
        array = np.char.decode(array, errors="replace") if array.dtype.kind == "S" else array
        return array if array.ndim > 1 and array.dtype.kind in "biuf" else array.tolist()
    return label


def one_for_each(label: Any, count: int) -> list[Any]:
    """The labels of a record that held `count` samples."""
    if label is None:
        return [None] * count
    if count == 1:
        return [plain(label[0]) if isinstance(label, list | np.ndarray) and len(label) == 1 else label]
    if isinstance(label, Mapping):
        columns = [one_for_each(column, count) for column in label.values()]
        return [dict(zip(label, row, strict=True)) for row in zip(*columns, strict=True)]
    if (found := len(label) if isinstance(label, list | np.ndarray) else 1) != count:
        raise SampleError(f"it has {count} samples, and labels for {found}", "Give each sample one label.")
    return [plain(each) for each in label]
