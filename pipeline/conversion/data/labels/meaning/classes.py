"""From the classes as the data names them to the positions of the model's outputs."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.conversion.data.labels.meaning.values import number_in, says_no_value, shown
from pipeline.conversion.data.records import SampleError, folded
from pipeline.core.labels import UNSCORED
from pipeline.runtime.preprocess.conforming import some

_LIST_THEM = (
    "List the data's names in the order of the model's outputs, as `data: {labels: {classes: [...]}}`."
)
_UNLABELLED = (-1, UNSCORED)  # as data sets mark a sample without an answer
_SYNSET = re.compile(r"n\d{8}")  # ImageNet's folders, whose sorted order all its models have
_MOST_CLASSES = 2**24


@dataclass(frozen=True)
class Known:
    """What is known of the classes, besides the labels that were drawn."""

    stated: Sequence[str] = ()  # in the zoo
    own: Sequence[str] = ()  # the model's id2label
    folders: Sequence[str] = ()
    by_number: Mapping[int, str] | None = None  # the data's own names for its numbers
    in_calibration: Collection[str] = ()
    columns: Sequence[str] = ()  # that hold the labels


class Classes:
    """Decided from all the labels together, so that no sample's class depends on its own spelling."""

    def __init__(self, values: Iterable[Any], known: Known) -> None:
        found = {_key(value) for value in (*values, *known.folders)}
        self.names = list(known.stated or known.own)
        self.are_sorted = False
        self._positions: dict[str, int] | None = None  # None if the labels are positions already
        filled = {key for key in found if not says_no_value(key)}
        if all(number_in(key) is not None for key in filled):
            self._of_numbers(filled, known)
        else:
            self._of_names(found, known)

    def position(self, value: Any) -> int | None:
        """None for a value that stands for no label."""
        key = _key(value)
        if self._positions is not None and (position := self._position_of(key)) is not None:
            return position
        number = number_in(key)
        if says_no_value(key) or number in _UNLABELLED:
            return None
        if self._positions is not None or number is None:
            raise SampleError(
                f"its label {shown(value)} is none of the classes {some(self.names)}", _LIST_THEM
            )
        if not number.is_integer() or not 0 <= number < _MOST_CLASSES:
            raise SampleError(
                f"its label {shown(value)} is no class",
                "Number the classes from 0. For a quantity, set `quality.metric` to rmse or spearman.",
            )
        if self.names and number >= len(self.names):
            cause = f"its label is {int(number)}, and the model has the classes 0 to {len(self.names) - 1}"
            raise SampleError(cause, _LIST_THEM)
        return int(number)

    def _position_of(self, key: str) -> int | None:
        assert self._positions is not None
        position = self._positions.get(key, self._positions.get(folded(key)))
        if position is not None and position < 0:
            raise SampleError(f"the model has several classes named '{key}'", "Give the labels as numbers.")
        return position

    def _use(self, names: Sequence[str]) -> None:
        self._positions = {}
        for keys in ([folded(_key(name)) for name in names], [_key(name) for name in names]):
            counts = Counter(keys)
            self._positions |= {key: at if counts[key] == 1 else -1 for at, key in enumerate(keys)}

    def _knows(self, keys: Iterable[str]) -> bool:
        return all(key in (self._positions or ()) or folded(key) in (self._positions or ()) for key in keys)

    def _of_numbers(self, found: set[str], known: Known) -> None:
        self._use(self.names)
        labelled = {key for key in found if number_in(key) not in _UNLABELLED}
        if self.names and self._knows(labelled):
            differ = [key for key in sorted(labelled) if self._position_of(key) != number_in(key)]
            fit = all(key.isdecimal() and int(key) < len(self.names) for key in labelled)
            if differ and fit and not known.stated and not known.folders:
                cause = f"it is not clear whether its label {differ[0]} is a class's name or its position"
                raise SampleError(cause, _LIST_THEM)
            return
        named = {key: (known.by_number or {}).get(int(key)) for key in labelled if key.isdecimal()}
        if self.names and named and self._knows(_key(name) for name in named.values()):
            self._positions = {key: self._position_of(_key(name)) or 0 for key, name in named.items()}
            return
        for key, name in sorted(named.items()):
            if name is not None and self._position_of(_key(name)) not in (None, int(key)):
                unknown = [each or key for key, each in named.items() if not self._knows([_key(each)])]
                raise SampleError(
                    f"it numbers its classes in another order than the model, which has no {some(unknown)}",
                    _LIST_THEM,
                )
        self._positions = None
        is_every_class = len(labelled) == len(self.names)
        if "-1" in found and "1" in labelled and labelled <= {"0", "1"} and not is_every_class:
            cause = "it is not clear whether its label -1 is a class, or marks a sample without one"
            raise SampleError(cause, f"{_LIST_THEM} If it marks none, leave those labels empty.")
        in_order = [number_in(name) for name in sorted(known.folders)]
        if in_order != list(range(len(in_order))):  # as in 1, 10, 2
            cause = (
                f"it is not clear whether the folders {some(sorted(known.folders))} are names or positions"
            )
            raise SampleError(cause, _LIST_THEM)

    def _of_names(self, found: set[str], known: Known) -> None:
        are_synsets = len(found) == len(self.names) and all(map(_SYNSET.fullmatch, found))
        if self.names and not (are_synsets and not known.stated):
            return self._use(self.names)
        if not known.folders and 2 * sum(number_in(key) is not None for key in found) > len(found):
            words = some(sorted(key for key in found if number_in(key) is None))
            raise SampleError(
                f"its labels mix numbers and names, such as {words}",
                "Correct them, or list all in `data.labels.classes`.",
            )
        others = {_key(name) for name in known.in_calibration}
        names = sorted(known.folders or found | (others if others & found else set()))
        if not known.folders:
            names = [name for name in names if name.lower() not in ("", "nan", "#n/a", "null")]
        if alike := [name for name, count in Counter(map(_loosely, names)).items() if count > 1]:
            spellings = some([name for name in names if _loosely(name) == alike[0]])
            raise SampleError(f"it is not clear whether {spellings} are one class", "Spell them alike.")
        self.names, self.are_sorted = names, True
        return self._use(names)


def order_of_flags(count: int, known: Known) -> list[int]:
    """For each of the model's classes, which of a label's 0s and 1s is its own."""
    names, columns = ([folded(name) for name in each] for each in (known.stated or known.own, known.columns))
    if len(set(columns)) == count and set(columns) == set(names):
        return [columns.index(name) for name in names]
    if any(
        name in names and names.index(name) != at for at, name in enumerate(columns) if count == len(columns)
    ):
        cause = f"its columns {some(known.columns)} are in another order than the model's classes"
        raise SampleError(cause, "List them in the order of the model's outputs.")
    return list(range(count))


def _loosely(name: str) -> str:
    return folded(unicodedata.normalize("NFKC", name)).rstrip(".")


def _key(value: Any) -> str:
    """1, 1.0 and "1" are one class."""
    if isinstance(value, list | dict | bytes):
        raise SampleError(f"its label {shown(value)} is no class", "Give a number or a name.")
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())  # macOS decomposes
    number = None if text.isalpha() else number_in(text)
    return str(int(number)) if number is not None and number.is_integer() else text
