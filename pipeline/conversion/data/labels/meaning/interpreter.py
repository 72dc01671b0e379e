"""From a label as the data has it to the form of its kind, which `core/labels.py` lists."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.conversion.data.encoder import Encoder
from pipeline.conversion.data.labels.meaning.classes import Classes, Known, order_of_flags
from pipeline.conversion.data.labels.meaning.framing import framing
from pipeline.conversion.data.labels.meaning.regions import Frame, boxes_in, mask_in, moved_boxes, moved_mask
from pipeline.conversion.data.labels.meaning.values import listed, number_in, says_no_value, shown, unpacked
from pipeline.conversion.data.labels.meaning.words import Aligner
from pipeline.conversion.data.records import Noted, SampleError
from pipeline.core.batches import Arrays
from pipeline.core.labels import UNSCORED, LabelKind
from pipeline.runtime.media import read_image

_WHITE = 255


class Interpreter:
    """`labels` goes through all of them, of which few are in memory at a time."""

    def __init__(
        self,
        kind: LabelKind,
        labels: Callable[[], Iterable[Noted]],
        known: Known,
        encoder: Encoder,
        preprocess: Path | None,
    ) -> None:
        self.kind = kind
        self._labels, self._preprocess = labels, preprocess
        self._aligner = Aligner(preprocess, encoder.layout) if preprocess else None
        self._framing = cache(partial(framing, encoder.preprocessor)) if encoder.preprocessor else None
        self._are_flags = kind == "multi_label" and self._all_are_flags()
        flags = listed(unpacked(next(iter(labels())).label)) if self._are_flags else []
        self._order = order_of_flags(len(flags), known) if flags else []
        values = self._class_values() if not self._are_flags else ()
        self.classes = Classes(set(values), known if self._has_classes else Known())

    def __call__(self, noted: Noted, inputs: Arrays) -> Any:
        """None for a label that says that there is none. `inputs` are its sample's, as its batch has them."""
        label = noted.label if self.kind == "transcripts" else unpacked(noted.label)
        try:
            return self._converted(label, noted.raw, inputs)
        except SampleError as error:
            raise error.at(noted.where) from None

    def _converted(self, label: Any, raw: Any, inputs: Arrays) -> Any:
        match self.kind:
            case "classes":
                return self.classes.position(label)
            case "multi_label":
                return self._flags(listed(label))
            case "numbers":
                return _numbers(label)
            case "masks":
                return self._mask(mask_in(label), raw)
            case "boxes":
                return moved_boxes(label, self.classes.position, self._frame(raw))
            case "tags":
                tags = [
                    UNSCORED if (at := self.classes.position(tag)) is None else at for tag in _tags(label)
                ]
                return self._aligner.tags(raw, tags, inputs) if self._aligner and raw else np.array(tags)
            case "spans":
                return self._aligner.spans(raw, label, inputs) if self._aligner and raw else _ends(label)
            case "transcripts":
                return _transcript(label)
        return np.array(label) if isinstance(label, list) and _are_numbers(label) else label

    @property
    def _has_classes(self) -> bool:
        return self.kind in ("classes", "multi_label", "tags", "boxes") and not self._are_flags

    def _class_values(self) -> Iterator[Any]:
        for where, given, _ in self._labels() if self._has_classes else ():
            label = unpacked(given)
            try:
                values = {"boxes": lambda each: boxes_in(each)[1], "tags": _tags}.get(self.kind, listed)(
                    label
                )
                if not all(isinstance(value, str | int | float | None) for value in values):
                    raise SampleError(
                        f"its label {shown(label)} is no class",
                        "Set `quality.metric` to one for such labels.",
                    )
            except SampleError as error:
                raise error.at(where) from None
            yield from (None if value != value else value for value in values)

    def _all_are_flags(self) -> bool:
        """Whether each list has a 0 or a 1 for every class, and not the classes that apply."""
        lengths = set()
        for noted in self._labels():
            values = listed(unpacked(noted.label))
            if any(number_in(value) not in (0, 1) for value in values):
                return False
            lengths.add(len(values))
        return len(lengths) == 1

    def _flags(self, values: list[Any]) -> np.ndarray | None:
        if self._are_flags:
            return np.array([number_in(values[at]) for at in self._order], bool)
        positions = [self.classes.position(value) for value in values]
        flags = np.zeros(self._width, np.int8)
        flags[[at for at in positions if at is not None and at < self._width]] = 1
        return None if None in positions else flags

    @cached_property
    def _width(self) -> int:
        positions = [0]
        for value in set(self._class_values()):
            with suppress(SampleError):  # which is raised again, with its sample's name
                positions.append(self.classes.position(value) or 0)
        return max(len(self.classes.names), max(positions) + 1, 2)

    def _frame(self, raw: Any) -> Frame | None:
        """None for arrays that are the model's inputs already."""
        if raw is None or self._framing is None:
            return None
        return self._framing(*reversed(read_image(raw, "L").size))

    def _mask(self, mask: np.ndarray, raw: Any) -> np.ndarray:
        if self._are_black_and_white:
            mask = mask // _WHITE
        if frame := self._frame(raw):
            mask = moved_mask(mask, frame)
            if self._skips_class_0:
                mask = np.where((mask <= 0) | (mask == _WHITE), UNSCORED, mask - 1)
        return mask.astype(np.int16 if mask.max() < 2**15 else np.int32)

    @cached_property
    def _are_black_and_white(self) -> bool:
        """Then white is class 1. Among other classes, it marks what does not count."""
        for where, label, _ in self._labels():
            try:
                if not np.isin(mask_in(unpacked(label)), (0, _WHITE)).all():
                    return False
            except SampleError as error:
                raise error.at(where) from None
        return True

    @cached_property
    def _skips_class_0(self) -> bool:
        """As the image processors of models that were trained on ADE20K do."""
        file = self._preprocess and self._preprocess / "preprocessor_config.json"
        settings = json.loads(file.read_bytes()) if file and file.is_file() else {}
        return bool(settings.get("do_reduce_labels") or settings.get("reduce_labels"))


def _tags(label: Any) -> list[Any]:
    return label.split() if isinstance(label, str) else listed(label)


def _are_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, int | float) for value in values)


def _numbers(label: Any) -> float | np.ndarray | None:
    cells = np.array(label, object)
    if any(map(says_no_value, cells.flat)):
        return None
    numbers = np.array([number_in(cell) for cell in cells.flat], np.float64).reshape(cells.shape)
    if not numbers.size or not np.isfinite(numbers).all():
        raise SampleError(
            f"its label {shown(label)} is no number", "Correct it, or use a metric for classes."
        )
    return numbers if numbers.ndim else float(numbers)


def _ends(label: Any) -> np.ndarray:
    ends = np.array(label, object)
    if ends.size % 2 or not all(isinstance(end, int) for end in ends.flat):
        raise SampleError(f"its label {shown(label)} is no span", "Give the answer's first and last token.")
    return ends.astype(np.int64).reshape(-1, 2)


def _transcript(label: Any) -> str:
    if not isinstance(label, str):
        raise SampleError(
            f"its label {shown(label)} is no text", "Give the words that the model should write."
        )
    return label.strip()
