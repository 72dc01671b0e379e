"""Keeping the `args` of a model's functions out of its rows and logs, where its code may have put them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol
from urllib.parse import quote, quote_plus, unquote, urlsplit

from pipeline.planning.model_steps import Observer
from pipeline.reports.rows import LayerRow, StageRow, VariantRow
from pipeline.zoo.schema import Factory, Metric, Model

# Anything shorter is in most texts by chance, and hiding it would make them unreadable.
_MIN_CHARACTERS = 4
_MIN_DIGITS = 6
_UNMISTAKABLE = 8  # characters: such a value is hidden inside longer words too
_LOG_LINE = "\nLog: runs/"


class FleetObserver(Observer, Protocol):
    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None: ...


class Discreet:
    """Passes everything on to `observer`, with `<args.NAME>` in place of each argument's value."""

    def __init__(self, observer: FleetObserver, model: Model) -> None:
        self._observer = observer
        metrics = (tolerance.metric for tolerance in model.tolerance.values())
        functions = (model.architecture, model.data.calibration, model.data.validation, *metrics)
        self._names = {
            spelling: f"<args.{name}>"
            for function in functions
            if isinstance(function, Factory | Metric)
            for name, value in function.args.items()
            for text in _texts(value)
            for spelling in _spellings(text)
            if len(spelling) >= _MIN_CHARACTERS and spelling != model.name
        }

    def stage_started(self, label: str) -> None:
        self._observer.stage_started(label)

    async def stage_ended(self, label: str, row: StageRow, log: str) -> None:
        if row.outcome != "cached":
            row.reason = row.reason and self._hidden(row.reason)
        await self._observer.stage_ended(label, row, self._hidden(log))

    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None:
        if row.error:
            cause, mark, log = row.error.partition(_LOG_LINE)
            row.error = self._hidden(cause) + mark + log
        row.deployed_error = row.deployed_error and self._hidden(row.deployed_error)
        row.warnings = [self._hidden(text) for text in row.warnings]
        self._observer.variant_ended(row, layers)

    def _hidden(self, text: str) -> str:
        return self._pattern.sub(lambda found: self._names[found[0]], text) if text and self._names else text

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._names, key=len, reverse=True)
        return re.compile(
            "|".join(
                re.escape(text) if len(text) >= _UNMISTAKABLE else rf"(?<!\w){re.escape(text)}(?!\w)"
                for text in longest_first
            )
        )


def _texts(value: Any) -> Iterator[str]:
    """Also the parts that a library prints alone: the token of `Bearer TOKEN`, and an address's password."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str):
        yield value.strip()
        yield from (word for word in value.split() if len(word) >= _UNMISTAKABLE and not word.isalpha())
        with suppress(ValueError):
            address = urlsplit(value)
            yield from (address.password or "", unquote(address.password or ""), address.query)
    elif isinstance(value, int) and len(str(value)) >= _MIN_DIGITS:
        yield str(value)


def _spellings(text: str) -> set[str]:
    data = text.encode(errors="replace")
    return {text, repr(text)[1:-1], json.dumps(text)[1:-1], quote(data, safe=""), quote_plus(data)}
