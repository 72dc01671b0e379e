"""Judging a variant's current release again, when nothing replaces it."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from pipeline.convert.attempt import Attempt, Order, Prepared
from pipeline.convert.context import StageFailedError, Steps
from pipeline.convert.release.compatibility import input_breaks
from pipeline.convert.release.standing import Standing
from pipeline.convert.validate.check_stage import Check
from pipeline.convert.validate.remeasure_stage import Remeasure
from pipeline.convert.validate.steps import MISSES_SHOWN, gather_evidence
from pipeline.convert.validate.validate_stage import Validate
from pipeline.core.backends import TRAITS
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.tasks import ONLY_GRAPH, folder_of
from pipeline.core.wording import first_line, some_of
from pipeline.runtime.judging.figures import Metrics, finite, output_called
from pipeline.runtime.judging.verdict import judge, judge_measured
from pipeline.runtime.manifest import FileDigest
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact

T = TypeVar("T")
_FEWEST_SAMPLES = 8
_ON_RECORD = "by the figures in its manifest"


async def judge_deployed(
    steps: Steps, order: Order, standing: Standing, attempt: Attempt
) -> tuple[str | None, list[str]]:
    """Why it no longer passes, if it does not, and the warnings about it."""
    warnings = []
    if standing.shows_samples and order.model.golden != "validation":
        warnings.append("The current release stays, and its golden cases hold samples of the model's data.")
    if standing.manifest.shows_args:
        warnings.append("The current release stays, and its manifest holds the `args` of a metric.")
    if not standing.is_whole:
        return "has lost a file, or one was overwritten.", warnings
    if attempt.stop and _has_the_rejected_files(standing, attempt):
        return f"has the very files that were rejected. {first_line(attempt.stop.message)}", warnings
    for name in standing.manifest.graphs:
        if fault := await _Graph(steps.for_graph(name), order, standing, name, warnings).fault(attempt):
            return (fault if name == ONLY_GRAPH else f"has a {name} graph that {fault}"), warnings
    together = standing.manifest.task_metrics
    missed = judge_measured(together, replace(order.tolerance.limits, metric=None)) if together else []
    return _worded(missed, _ON_RECORD), warnings


def _has_the_rejected_files(standing: Standing, attempt: Attempt) -> bool:
    """Those of the graph that missed the tolerance, or of all if they missed it only together."""
    stop = attempt.stop
    if not stop or stop.status != "rejected" or stop.stage not in (Check.name, Validate.name):
        return False
    blamed = [name for name, made in attempt.graphs.items() if made.stop][:1] or attempt.graphs
    return all(
        standing.manifest.files.get(folder_of(name) + path) == FileDigest(blob.sha256, blob.size)
        for name in blamed
        for result in filter(None, (attempt.graphs[name].lowered, attempt.graphs[name].built))
        for path, blob in result.artifact.files.items()
    )


class _Graph:
    """One graph of the current release."""

    def __init__(
        self, steps: Steps, order: Order, standing: Standing, name: str, warnings: list[str]
    ) -> None:
        self._steps, self._order, self._standing, self._name = steps, order, standing, name
        self._record = standing.manifest.graphs[name]
        self._warnings = warnings

    async def fault(self, attempt: Attempt) -> str | None:
        model = attempt.prepared
        prepared = model.graphs.get(self._name) if model else None
        is_same_source = model and model.source.artifact.digest == self._standing.manifest.source.digest
        # Made-up values of these inputs say nothing of what a narrow precision loses.
        sampled = prepared.samples.info if prepared and not self._order.numerics.is_exact else None
        undescribed = sampled.undescribed_inputs if sampled else []
        if prepared and is_same_source and not undescribed and self._is_measured_by(prepared):
            try:
                return _worded(await self._measured_misses(prepared), "on today's data")
            except StageFailedError as error:
                cause = first_line(str(error))
                self._warnings.append(f"The current release could not be measured again: {cause}")
        if self._was_run_blind(undescribed):
            precision = self._order.variant.precision
            return f"was only ever run on made-up inputs, which prove nothing of {precision}."
        missed = _misses_on_record(self._record.metrics, self._order)
        return missed if missed or self._record.metrics.has_signal else await self._lost_signal()

    def _is_measured_by(self, prepared: Prepared) -> bool:
        """Whether today's samples and true outputs fit it."""
        today, truth = prepared.takes, prepared.reference.info
        if not today or not truth or set(truth.outputs) != self._record.metrics.outputs.keys():
            return False
        return not input_breaks(today, self._record.signature)

    async def _measured_misses(self, prepared: Prepared) -> list[str]:
        """Of its graph, on a CPU, as a candidate's is measured."""
        order, backend = self._order, self._standing.manifest.backend
        graph = self._standing.artifact(self._name, GRAPH_FILE)
        evidence = await gather_evidence(self._steps, order, prepared)
        measured = await self._run(
            Check(graph, evidence)
            if TRAITS[backend].is_emulated(order.variant.precision)
            else Validate(backend, Artifact(), graph, prepared.signature, evidence)
        )
        return judge(measured.metrics, order.tolerance.limits) if measured else []

    def _was_run_blind(self, undescribed: list[str]) -> bool:
        """Before the signal was measured, a release got plain noise for each float input with no range."""
        if self._order.numerics.is_exact or self._standing.manifest.validation_data != "random":
            return False
        return any(
            spec.name in undescribed or ("float" in spec.dtype and not self._record.metrics.has_signal)
            for spec in self._record.signature.inputs
            if not spec.value_range
        )

    async def _lost_signal(self) -> str | None:
        """One batch cannot prove a release, but it does show a signal that is gone."""
        limit = self._order.tolerance.max_signal_error
        graph, golden = (self._standing.artifact(self._name, prefix) for prefix in (GRAPH_FILE, "golden/"))
        with suppress(StageFailedError):
            missed = [
                f"{output_called(name)} has signal error {error:.3g}, above max_signal_error {limit:g}"
                for name, figures in (
                    await self._run(Remeasure(graph, golden.subfolder("golden"))) or {}
                ).items()
                if limit is not None and (samples := figures.samples or 0) >= _FEWEST_SAMPLES
                if (error := finite(figures.signal_error) or 0) > limit * (1 + 2 / math.sqrt(samples))
            ]
            if missed:
                return _worded(missed, "on its own golden samples")
        self._warnings.append(
            "The current release stays, but its error against the signal was never measured on a validation "
            "set, and today's reference outputs are not its own."
        )
        return None

    async def _run(self, stage: Stage[T]) -> T | None:
        _, target, precision = self._order.variant
        return (await self._steps.run(stage, target=target, precision=precision, part="current release")).info


def _misses_on_record(metrics: Metrics, order: Order) -> str | None:
    """A limit on a figure that the release was published without says nothing about it."""
    limits = order.tolerance.limits
    if not metrics.has_signal:
        limits = replace(limits, max_signal_error=None)
    if metrics.metric is None:
        limits = replace(limits, metric=None)
    return _worded(judge(metrics, limits), _ON_RECORD)


def _worded(missed: list[str], evidence: str) -> str | None:
    return f"misses the tolerance {evidence}: {some_of(missed, MISSES_SHOWN, '; ')}." if missed else None
