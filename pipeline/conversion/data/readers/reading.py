"""What a file reader is told about the model, and how it reports a broken file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, is_dataclass
from typing import Any, TypeVar

from pipeline.conversion.data.readers.labelling import Labelling
from pipeline.conversion.data.records import DataFile, Record, SampleError, folded
from pipeline.core.nesting import dotted, entries_of
from pipeline.runtime.media import unreadable
from pipeline.runtime.preprocess.conforming import Warnings, by_input, in_order, some
from pipeline.runtime.preprocess.layout import Layout
from pipeline.runtime.preprocess.raw import Chat, RawKind, is_chat, is_media
from pipeline.zoo.text.tree import suggestion

T = TypeVar("T")

MAX_SAMPLE_BYTES = 2**30

# The columns that public data sets keep their text in, pairs first.
_TEXT_COLUMNS = (
    ("text", "text_pair"),
    ("question", "context"),
    ("query", "passage"),
    ("query", "document"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("text",),
    ("sentence",),
    ("caption",),
)
_WORD_COLUMNS = (("tokens",), ("words",))  # a text as a list, as data with a tag for each word has it


@dataclass(frozen=True)
class Reading:
    layout: Layout
    raw: RawKind | None  # what the model's preprocessing takes
    columns: tuple[str, ...]
    limit: int
    warnings: Warnings
    file_count: int = 1
    takes_chats: bool = False
    labels: Labelling = field(default_factory=Labelling)

    def has_inputs(self, names: Sequence[str]) -> bool:
        """Whether the data is the model's inputs already."""
        return not self.columns and all(spec.name in names for spec in self.layout.signature.inputs)

    def dotted(self, row: Any) -> Any:
        """A sample that nests its inputs, as a mapping by their names. Any other is left as it is."""
        names = [spec.name for spec in self.layout.signature.inputs]
        roots = list(dict.fromkeys(name.partition(".")[0] for name in names))
        if is_dataclass(row) or set(getattr(row, "_fields", ())) >= set(roots) != set(names):
            row = entries_of(row)
        elif isinstance(row, list | tuple) and len(row) == len(roots) and roots != names:
            by_root = dict(zip(roots, row, strict=True))
            has_keys = any(isinstance(item, Mapping) or is_dataclass(item) for item in row)
            if (has_keys or len(row) < len(names)) and dotted(by_root, names).keys() >= set(names):
                row = by_root
        return dotted(row, [*names, *self.columns]) if isinstance(row, Mapping) else row

    def by_input(self, found: Mapping[str, T]) -> dict[str, T]:
        """Of named arrays: the zoo's `columns` in the order of the inputs, or else those named after them."""
        if self.columns:
            return in_order([found[name] for name in self.chosen(list(found))], self.layout.signature)
        return by_input(found, self.layout.signature, self.warnings)

    def picked(self, records: Iterable[Record]) -> Iterator[Record]:
        """For records that may be rows with labels and ids: only what the model takes of each."""
        first_keys: list[str] = []
        for where, nested in records:
            if chat := self.chat_in(nested):
                yield Record(where, chat)
                continue
            row = self.dotted(nested)
            try:
                if keys := self._text_keys(row):
                    first_keys = first_keys or keys
                    if keys != first_keys:
                        cause = f"its text is in {some(keys)}, and that of earlier ones in {some(first_keys)}"
                        raise SampleError(cause, "Give every sample the same keys.")
                value = self.text_value([row[key] for key in keys]) if keys else self._picked(row)
            except SampleError as error:
                raise error.at(where) from None
            if value is not None:
                yield Record(where, value)

    def chat_in(self, row: Any) -> Chat | None:
        """A list of messages: the row itself, or its only such cell among the zoo's `columns`."""
        if not self.takes_chats:
            return None
        is_row = isinstance(row, Mapping)
        cells = [row.get(key) for key in self.columns or row] if is_row else [row]
        chats = [cell for cell in cells if is_chat(cell)]
        return Chat(chats[0]) if len(chats) == 1 else None

    def _text_keys(self, row: Any) -> list[str]:
        if self.raw != "text" or not isinstance(row, Mapping) or self.has_inputs(list(row)):
            return []
        texts = [key for key, cell in row.items() if isinstance(cell, str | None)]
        if words := self.word_column([key for key, cell in row.items() if _are_words(cell)], texts):
            return words
        return self.text_columns(list(row) if self.columns else texts) if texts else []

    def _picked(self, row: Any) -> Any:
        if self.raw == "text" and isinstance(row, str | None):
            return self.text_value([row])
        if row is None:
            raise SampleError("it is empty", "Remove it.")
        if not isinstance(row, Mapping) or self.has_inputs(list(row)):
            return row
        media = [row[key] for key in self.chosen(list(row)) or row if is_media(row[key])]
        if len(media) == 1:
            return media[0]
        return self.by_input(row) if self.columns else row

    def chosen(self, names: Sequence[str]) -> list[str]:
        """The zoo's `columns`, as the file spells them."""
        by_folded = _by_folded(names)
        for column in self.columns:
            if column not in names and folded(column) not in by_folded:
                remedy = suggestion(column, names[:20])
                raise SampleError(f"it has no column '{column}', only {some(names)}", remedy)
        return [column if column in names else by_folded[folded(column)] for column in self.columns]

    def text_columns(self, names: Sequence[str]) -> list[str]:
        """One column, or two for a model that compares texts. `names` are those that could be text."""
        if len(self.columns) > 2:
            raise SampleError("a tokenizer takes one text or a pair", "Name one or two data.columns.")
        if self.columns:
            return self.chosen(names)
        if columns := among(_TEXT_COLUMNS, names):
            return columns
        if len(names) == 1:
            self.warnings[f"The data's only text column, '{some(names)}', was taken for its text."] = None
            return list(names)
        raise SampleError(
            f"it is not clear which column holds the text: it has {some(names) or 'none'}",
            "Name one, or a pair, as data: {columns: [...]}. A CSV file needs a header row.",
        )

    def word_column(self, lists: Sequence[str], texts: Sequence[str]) -> list[str]:
        """The list of words to read, if the zoo names one or the row has no text that is plainly its own."""
        if self.columns:
            return among([self.columns], lists) if len(self.columns) == 1 else []
        return [] if self.names_text(texts) else among(_WORD_COLUMNS, lists)

    def names_text(self, names: Sequence[str]) -> bool:
        return bool(among([self.columns] if self.columns else _TEXT_COLUMNS, names))

    def text_value(self, cells: Sequence[Any]) -> str | tuple[str, ...] | None:
        """A text or a pair; None, with a warning, if one is blank."""
        cells = [" ".join(cell) if _are_words(cell) else cell for cell in cells]
        if not all(isinstance(cell, str | None) for cell in cells):
            raise SampleError("its text column holds something other than text", "Check data.columns.")
        texts = tuple((cell or "").strip() for cell in cells)
        if not all(texts):
            self.warnings["Rows of the data with no text were skipped."] = None
            return None
        return texts[0] if len(texts) == 1 else texts


def _are_words(cell: Any) -> bool:
    return isinstance(cell, list) and all(isinstance(word, str) for word in cell)


def among(choices: Iterable[Sequence[str]], names: Sequence[str]) -> list[str]:
    """The first choice of columns that are all there, as `names` spells them."""
    by_folded = _by_folded(names)
    complete = (choice for choice in choices if all(folded(column) in by_folded for column in choice))
    return [by_folded[folded(column)] for column in next(complete, ())]


def _by_folded(names: Sequence[str]) -> dict[str, str]:
    return {folded(name): name for name in reversed(names)}


@contextmanager
def blamed_on(file: DataFile, *parse_errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except SampleError as error:
        raise error.at(file.shown) from None
    except parse_errors as error:
        raise unreadable(file.path, error).at(file.shown) from None


def too_large(what: str, limit: int = MAX_SAMPLE_BYTES) -> SampleError:
    return SampleError(f"{what} is larger than {limit >> 20} MiB", "Check the file's format, or split it up.")
