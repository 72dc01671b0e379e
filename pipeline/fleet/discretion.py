"""Keeping the `args` of a model's functions out of its rows and logs, where its code may have put them."""

from pipeline.fleet.model_steps import Observer
from pipeline.reports.rows import LayerRow, StageRow, VariantRow
from pipeline.scheduler.usercode.secrets import Masks
from pipeline.zoo.schema import Factory, Metric, Model

_LOG_LINE = "\nLog: runs/"


class Discreet:
    """Passes everything on to `observer`, with `<args.NAME>` in place of each argument's value."""

    def __init__(self, observer: Observer, model: Model) -> None:
        self._observer = observer
        metrics = (tolerance.metric for tolerance in model.tolerance.values())
        functions = (model.architecture, model.data.calibration, model.data.validation, *metrics)
        args = [function.args for function in functions if isinstance(function, Factory | Metric)]
        named = ((f"args.{name}", value) for each in args for name, value in each.items())
        self._hidden = Masks(named, but=[model.name])

    def stage_started(self, label: str) -> None:
        self._observer.stage_started(label)

    async def stage_ended(self, label: str, row: StageRow, log: str, work: str | None) -> None:
        if row.outcome != "cached":
            row.reason = row.reason and self._hidden(row.reason)
        await self._observer.stage_ended(label, row, self._hidden(log), work)

    def variant_ended(self, row: VariantRow, layers: list[LayerRow]) -> None:
        if row.error:
            cause, mark, log = row.error.partition(_LOG_LINE)
            row.error = self._hidden(cause) + mark + log
        row.deployed_error = row.deployed_error and self._hidden(row.deployed_error)
        row.warnings = [self._hidden(text) for text in row.warnings]
        self._observer.variant_ended(row, layers)
