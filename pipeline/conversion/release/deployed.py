"""Judging a variant's current release again, when nothing replaces it."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

from pipeline.conversion.attempt import Attempt, Order, Prepared
from pipeline.conversion.context import StageFailedError, Steps
from pipeline.conversion.quality.current import fault_in_quality
from pipeline.conversion.quality.score_stage import Score
from pipeline.conversion.release.compatibility import input_breaks
from pipeline.conversion.release.standing import Standing
from pipeline.conversion.validate.check_stage import Check, Measured
from pipeline.conversion.validate.generation.steps import check_of
from pipeline.conversion.validate.generation.stream_stage import ValidateGeneration
from pipeline.conversion.validate.remeasure_stage import Remeasure
from pipeline.conversion.validate.steps import MISSES_SHOWN, gather_evidence
from pipeline.conversion.validate.task_stage import CheckTask
from pipeline.conversion.validate.validate_stage import Validate
from pipeline.core.backends import TRAITS
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.layout import release_path
from pipeline.core.tasks import ONLY_GRAPH, Generating, TwoTowers
from pipeline.core.wording import first_line, some_of
from pipeline.runtime.judging.figures import finite, output_called
from pipeline.runtime.judging.next_token import judge_generation
from pipeline.runtime.judging.verdict import judge, judge_measured
from pipeline.runtime.manifest import FileDigest, GraphRecord
from pipeline.scheduler.results import Eventual
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact

T = TypeVar("T")
_FEWEST_SAMPLES = 8
_ON_RECORD, _TODAY = "by the figures in its manifest", "on today's data"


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
    graphs = [
        _Graph(steps.for_graph(name), order.for_graph(name), standing, name, warnings)
        for name in standing.manifest.graphs
    ]
    for graph in graphs:
        if fault := await graph.fault(attempt):
            return (fault if graph.name == ONLY_GRAPH else f"has a {graph.name} graph that {fault}"), warnings
    if fault := await fault_in_quality(steps, order, standing, attempt.prepared, warnings):
        return fault, warnings

    task, together, evidence = standing.manifest.task, standing.manifest.task_metrics, _ON_RECORD
    if isinstance(task, Generating):
        is_measurable = all(graph.measured for graph in graphs)
        return await _fault_in_generation(
            steps, order, standing, attempt if is_measurable else None, warnings
        ), warnings
    answers = {graph.name: graph.measured.artifact for graph in graphs if graph.measured}
    truth = attempt.prepared and attempt.prepared.whole
    if isinstance(task, TwoTowers) and truth and len(answers) == len(graphs):
        try:
            if measured := (await _run(steps, order, CheckTask(task, answers, truth.artifact))).info:
                together, evidence = measured.metrics, _TODAY
        except StageFailedError as error:
            warnings.append(_not_measured(error))
    missed = judge_measured(together, replace(order.tolerance.limits, metric=None)) if together else []
    return _worded(missed, evidence), warnings


async def _fault_in_generation(
    steps: Steps, order: Order, standing: Standing, attempt: Attempt | None, warnings: list[str]
) -> str | None:
    """Its graphs through the cache, on a CPU, if there is an attempt whose source and data fit them."""
    metrics, evidence, manifest = standing.manifest.task_metrics, _ON_RECORD, standing.manifest
    if attempt and attempt.prepared:
        graphs = {name: standing.artifact(name, GRAPH_FILE) for name in manifest.graphs}
        stage = check_of(attempt.prepared, graphs)
        if not TRAITS[manifest.backend].is_emulated(manifest.precision):
            stage = ValidateGeneration(**vars(stage), backend=manifest.backend)
        try:
            if streamed := (await _run(steps, order, stage, "current release's generation")).info:
                metrics, evidence = streamed.metrics, _TODAY
        except StageFailedError as error:
            warnings.append(_not_measured(error))
    if metrics is None:
        return "was never measured through its cache."
    return _worded(judge_generation(metrics, order.limits(generates=True)), evidence)


def _has_the_rejected_files(standing: Standing, attempt: Attempt) -> bool:
    """Those of the graph that missed the tolerance, or of all if they missed it only together."""
    stop = attempt.stop
    if not stop or stop.status != "rejected" or stop.stage not in (Check.name, Validate.name, Score.name):
        return False
    blamed = [name for name, made in attempt.graphs.items() if made.stop][:1] or attempt.graphs
    return all(
        standing.manifest.files.get(release_path(name, path)) == FileDigest(blob.sha256, blob.size)
        for name in blamed
        for result in filter(None, (attempt.graphs[name].lowered, attempt.graphs[name].built))
        for path, blob in result.artifact.files.items()
    )


@dataclass
class _Graph:
    """One graph of the current release."""

    steps: Steps
    order: Order
    standing: Standing
    name: str
    warnings: list[str]
    measured: Eventual[Measured] | None = None  # on today's data, where `fault` could do that

    @property
    def _record(self) -> GraphRecord:
        return self.standing.manifest.graphs[self.name]

    async def fault(self, attempt: Attempt) -> str | None:
        model, on_record = attempt.prepared, self._record.metrics
        generates = isinstance(self.standing.manifest.task, Generating)
        limits = self.order.limits(generates=generates)
        prepared = model.graphs.get(self.name) if model else None
        is_same_source = model and model.source.artifact.digest == self.standing.manifest.source.digest
        # Made-up values of these inputs say nothing of what a narrow precision loses.
        sampled = prepared.samples.info if prepared and not self.order.numerics.is_exact else None
        undescribed = sampled.undescribed_inputs if sampled else []
        is_telling = not undescribed and not (generates and sampled and sampled.validation_data == "random")
        is_alike = is_same_source and prepared and prepared.generates == generates
        if prepared and is_alike and is_telling and self._is_measured_by(prepared):
            try:
                self.measured = await self._measure(prepared)
                today = self.measured.info
                return _worded(judge(today.metrics, limits), _TODAY) if today else None
            except StageFailedError as error:
                self.warnings.append(_not_measured(error))
        if self._was_run_blind(undescribed):
            precision = self.order.variant.precision
            return f"was only ever run on made-up inputs, which prove nothing of {precision}."
        # A limit on a figure that the release was published without says nothing about it.
        if not on_record.has_signal:
            limits = replace(limits, max_signal_error=None)
        if on_record.metric is None:
            limits = replace(limits, metric=None)
        missed = _worded(judge(on_record, limits), _ON_RECORD)
        return missed if missed or on_record.has_signal else await self._lost_signal()

    def _is_measured_by(self, prepared: Prepared) -> bool:
        """Whether today's samples and true outputs fit it."""
        today, truth = prepared.takes, prepared.reference.info
        if not today or not truth or set(truth.outputs) != self._record.metrics.outputs.keys():
            return False
        return not input_breaks(today, self._record.signature)

    async def _measure(self, prepared: Prepared) -> Eventual[Measured]:
        """Its graph, on a CPU, as a candidate's is measured."""
        graph, backend = self.standing.artifact(self.name, GRAPH_FILE), self.standing.manifest.backend
        evidence = await gather_evidence(self.steps, self.order, prepared)
        stage: Stage[Measured] = Check(graph, evidence)
        if not TRAITS[backend].is_emulated(self.order.variant.precision):
            stage = Validate(backend, Artifact(), graph, prepared.signature, evidence)
        return await _run(self.steps, self.order, stage)

    def _was_run_blind(self, undescribed: list[str]) -> bool:
        """Before the signal was measured, a release got plain noise for each float input with no range."""
        if self.order.numerics.is_exact or self.standing.manifest.validation_data != "random":
            return False
        return any(
            spec.name in undescribed or ("float" in spec.dtype and not self._record.metrics.has_signal)
            for spec in self._record.signature.inputs
            if not spec.value_range
        )

    async def _lost_signal(self) -> str | None:
        """One batch cannot prove a release, but it does show a signal that is gone."""
        limit = self.order.tolerance.max_signal_error
        graph, golden = (self.standing.artifact(self.name, prefix) for prefix in (GRAPH_FILE, "golden/"))
        with suppress(StageFailedError):
            replayed = await _run(self.steps, self.order, Remeasure(graph, golden.subfolder("golden")))
            missed = [
                f"{output_called(name)} has signal error {error:.3g}, above max_signal_error {limit:g}"
                for name, figures in (replayed.info or {}).items()
                if limit is not None and (samples := figures.samples or 0) >= _FEWEST_SAMPLES
                if (error := finite(figures.signal_error) or 0) > limit * (1 + 2 / math.sqrt(samples))
            ]
            if missed:
                return _worded(missed, "on its own golden samples")
        self.warnings.append(
            "The current release stays, but its signal error was never measured on a validation set. That "
            "cannot be done now, because today's source or data does not give this release's true outputs."
        )
        return None


async def _run(steps: Steps, order: Order, stage: Stage[T], part: str = "current release") -> Eventual[T]:
    _, target, precision = order.variant
    return await steps.run(stage, target=target, precision=precision, part=part)


def _not_measured(error: StageFailedError) -> str:
    return f"The current release could not be measured again: {first_line(str(error))}"


def _worded(missed: list[str], evidence: str) -> str | None:
    return f"misses the tolerance {evidence}: {some_of(missed, MISSES_SHOWN, '; ')}." if missed else None
