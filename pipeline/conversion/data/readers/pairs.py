"""Data that holds both images and texts, of which each of a model's two towers takes its own part."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pipeline.conversion.data.readers.reading import Reading, among
from pipeline.conversion.data.records import Record, SampleError
from pipeline.runtime.preprocess.conforming import by_input, some
from pipeline.runtime.preprocess.layout import shown_inputs
from pipeline.runtime.preprocess.raw import MEDIA_SUFFIXES, is_media

T = TypeVar("T")

_USUAL_COLUMNS = (("text",), ("caption",), ("captions",), ("sentence",), ("image",))
# In a table, the name or the address of a row's image is text too.
_NAMES_A_FILE = re.compile(
    r"(image|img|photo|picture|file|file_?name|path|url|\bid|_id)s?\s*$", re.IGNORECASE
)


class TowerReading(Reading):
    """Passes over the other tower's part in silence. The zoo's `columns` may name the columns of both."""

    def has_inputs(self, names: Sequence[str]) -> bool:
        return all(spec.name in names for spec in self.layout.signature.inputs)

    def by_input(self, found: Mapping[str, T]) -> dict[str, T]:
        if not self.has_inputs(list(found)):
            raise self.nothing_of_its_own(list(found))
        return by_input(found, self.layout.signature, warnings={})

    def picked(self, records: Iterable[Record]) -> Iterator[Record]:
        for where, row in records:
            try:
                yield from (Record(where, part) for part in self._own_parts(row))
            except SampleError as error:
                raise error.at(where) from None

    def text_columns(self, names: Sequence[str]) -> list[str]:
        return [self.own_column(names, names)]

    def own_column(self, of_its_kind: Sequence[str], names: Sequence[str]) -> str:
        """Its one column, among those of `names` that hold its kind of data."""
        found, asked = self._without_file_names(of_its_kind), self.chosen(names)
        if not (found := [name for name in found if name in asked] or found):
            raise self.nothing_of_its_own(names)
        if usual := found if len(found) == 1 else among(_USUAL_COLUMNS, found):
            return usual[0]
        raise SampleError(
            f"it is not clear which column holds the {self.raw}: it has {some(found)}",
            "Name the columns to read, as in `data: {columns: [image, caption]}`.",
        )

    def nothing_of_its_own(self, found: Sequence[str] = ()) -> SampleError:
        wanted = self.raw or shown_inputs(self.layout.signature)
        return SampleError(
            f"it has no {wanted}{f', only {some(found)}' if found else ''}",
            "This model needs both images and texts: a folder that holds image files and a text, CSV or "
            "JSONL file; a Parquet file with the images in it; or a factory that yields (image, text) pairs.",
        )

    def _without_file_names(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if self.raw != "text" or not _NAMES_A_FILE.search(name)]

    def _own_parts(self, value: Any) -> Iterator[Any]:
        """Its samples in a row, a pair, a list of captions, or a batch of any of those."""
        if isinstance(value, Mapping):
            if self.has_inputs(list(value)):
                yield self.by_input(value)
            elif keys := self._without_file_names(key for key in value if list(self._own_parts(value[key]))):
                yield from self._own_parts(value[self.own_column(keys, list(value))])
        elif isinstance(value, list | tuple):
            yield from (part for item in value for part in self._own_parts(item))
        elif isinstance(value, str):
            is_caption = value.strip() and Path(value).suffix.lower() not in MEDIA_SUFFIXES["images"]
            yield from [value.strip()] if is_caption and self.raw == "text" else ()
        elif self.raw == "images" and (is_media(value) or getattr(value, "ndim", 0) >= 3):
            yield value
