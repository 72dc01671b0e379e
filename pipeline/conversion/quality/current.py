"""Scores beside a current release: whether a checkpoint may replace it, and whether it still passes."""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.conversion.attempt import Order, Prepared, PreparedModel
from pipeline.conversion.context import RejectedError, StageFailedError, Steps
from pipeline.conversion.data.steps import sample
from pipeline.conversion.quality.gates import past_max_drop, past_the_bound, past_the_current
from pipeline.conversion.quality.predict_stage import PredictBuilt, PredictEmulated
from pipeline.conversion.quality.score_stage import Score
from pipeline.conversion.quality.steps import set_questions, task_score
from pipeline.conversion.release.compatibility import input_breaks
from pipeline.conversion.release.holding import HeldBackError, float_graph
from pipeline.conversion.release.standing import Standing
from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError, ModelError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.precisions import PRECISIONS
from pipeline.core.task_metrics import Marks
from pipeline.core.tasks import Generating
from pipeline.core.variants import Variant
from pipeline.core.wording import first_line, plural
from pipeline.scheduler.results import Eventual
from pipeline.zoo.schema import Model

_PART = "current release"
_VOCABULARY = "vocab.json"  # of a CTC model, which is read from the checkpoint


async def require_a_good_checkpoint(
    steps: Steps,
    order: Order,
    prepared: PreparedModel,
    standings: Mapping[Variant, Standing],
    *,
    accept_breaking: bool,
) -> None:
    """Judges PyTorch's own score, before anything is converted."""
    graph, quality = next(iter(prepared.graphs.values())), order.model.quality
    if not (graph.exam and graph.exam.labelled.info) or (marks := graph.exam.original.info) is None:
        return
    opening = f"On {plural(graph.exam.labelled.info.samples, 'labelled sample')}, the checkpoint itself has"
    remedy = "Check the checkpoint, its preprocessing and the labels' order. If this is meant"
    if missed := past_the_bound(quality, marks.score, marks.guess):
        key = "min" if quality.higher_is_better else "max"
        raise RejectedError(Score.name, f"{opening} {missed}. {remedy}, set `quality.{key}` to allow it.")
    standing = _to_compare_with(order.variant, standings)
    if standing is None or _is_of(standing, prepared) or _awaits_export(prepared):
        return
    recorded, note = standing.manifest.quality, ""
    try:
        is_comparable = recorded and recorded.basis == graph.exam.basis
        predicted = None if is_comparable else await _predict(steps, order.model, prepared, graph, standing)
    except (FleetError, StageFailedError) as error:
        if not recorded or recorded.metric != quality.metric_name:
            is_new = standing.manifest.source.digest != prepared.source.artifact.digest
            if is_new and standing.is_whole and not accept_breaking:
                raise _not_comparable(error) from error
            return
        predicted, note = None, " That release's score is from its own day's samples."
    if predicted:
        current = predicted.info.score if predicted.info else None
    else:
        current = recorded.reference_score if recorded else None
    if current is not None and (missed := past_the_current(quality, marks.score, current)):
        raise RejectedError(Score.name, f"{opening} {missed}.{note} {remedy}, raise that limit.")


def _not_comparable(error: Exception) -> HeldBackError:
    return HeldBackError(
        "It cannot be compared with the current release, which could not be scored on today's labels: "
        f"{first_line(str(error)).rstrip('.')}. To publish it all the same, run with --accept-breaking."
    )


def _to_compare_with(variant: Variant, standings: Mapping[Variant, Standing]) -> Standing | None:
    """The release that is nearest to PyTorch, of the checkpoint that the variant serves.

    A variant that has no release answers to the others', or a bad checkpoint would get in through it.
    """
    own = standings.get(variant)
    alike = [each for each in standings.values() if not own or each.manifest.source == own.manifest.source]
    return max(
        alike,
        key=lambda each: (each.is_whole, PRECISIONS[each.manifest.precision].bits, each.manifest.run_id),
        default=None,
    )


async def fault_in_quality(
    steps: Steps, order: Order, standing: Standing, prepared: PreparedModel | None, warnings: list[str]
) -> str | None:
    """Why a release that stays current misses today's limits, if it does."""
    quality, recorded = order.model.quality, standing.manifest.quality
    if quality.bound is None and quality.max_drop is None:
        return None
    is_bound_judged = quality.bound is None
    if prepared and not _awaits_export(prepared):
        is_same = _is_of(standing, prepared)
        is_worth_running = is_same or (quality.needs_labels and quality.bound is not None)
        try:
            for graph in prepared.examined if is_worth_running else ():
                if missed := await _missed_today(steps, order, standing, prepared, graph):
                    return f"has, on today's samples, {missed}."
                is_bound_judged = True
            if is_same:
                return None
        except (FleetError, StageFailedError) as error:
            warnings.append(f"The current release could not be scored again: {first_line(str(error))}")
    if not recorded or recorded.metric != quality.metric_name:
        return None
    missed = past_max_drop(quality, recorded)
    if not missed and not is_bound_judged:
        missed = past_the_bound(quality, recorded.score)
    return missed and f"has, by the figures in its manifest, {missed}."


async def _missed_today(
    steps: Steps, order: Order, standing: Standing, prepared: PreparedModel, graph: Prepared
) -> str | None:
    """Its drop can be taken only while its checkpoint is at hand."""
    assert graph.exam
    exam, quality, (_, target, precision) = graph.exam, order.model.quality, order.variant
    predicted = await _predict(steps, order.model, prepared, graph, standing)
    score, missed = predicted.info.score if predicted.info else None, None
    if _is_of(standing, prepared):
        stage = Score(exam.questions.scoring, predicted.artifact, exam.original.artifact)
        scored = await steps.for_graph(graph.name).run(stage, target=target, precision=precision, part=_PART)
        if drop := scored.info:
            score, missed = drop.score, past_max_drop(quality, task_score(order.model, exam, drop, None))
    return missed or (None if score is None or quality.bound is None else past_the_bound(quality, score))


async def _predict(
    steps: Steps, model: Model, prepared: PreparedModel, graph: Prepared, standing: Standing
) -> Eventual[Marks | None]:
    """On today's data, which goes through the release's own preprocessing and order of classes."""
    assert graph.exam
    steps, manifest, questions = steps.for_graph(graph.name), standing.manifest, graph.exam.questions
    _require_same_inputs(prepared, standing)
    vocabulary = questions.scoring.assets.files.get(_VOCABULARY)
    if vocabulary and vocabulary.sha256 != manifest.source.files.get(_VOCABULARY):
        raise ModelError("Its outputs are spelt out by another vocabulary")
    task = manifest.task if isinstance(manifest.task, Generating) else None
    if not _has_the_assets(standing, graph):
        own = standing.artifact(graph.name, "assets/") | graph.signature.under("signature")
        recorded = prepared.recorded
        samples = recorded.samples if recorded else await sample(steps, model, own, graph.name)
        described = {name: prepared.graphs[name].described for name in questions.signatures}
        described[graph.name] = own
        _, questions = await set_questions(steps, model, graph.opened, described, samples.artifact, task)
    questions = replace(questions, decoding=task.decoding if task else None)
    graphs = {name: standing.artifact(name, GRAPH_FILE) for name in questions.signatures}
    is_emulated = TRAITS[manifest.backend].is_emulated(manifest.precision)
    stage = (
        PredictEmulated(questions, graphs)
        if is_emulated
        else PredictBuilt(questions, graphs, manifest.backend)
    )
    return await steps.run(stage, target=manifest.target, precision=manifest.precision, part=_PART)


def _require_same_inputs(prepared: PreparedModel, standing: Standing) -> None:
    published = standing.manifest.graphs
    if not standing.is_whole:
        raise ModelError("It has lost a file")
    if published.keys() != prepared.graphs.keys() or any(
        graph.takes and input_breaks(graph.takes, published[name].signature)
        for name, graph in prepared.graphs.items()
    ):
        raise ModelError("It does not take today's inputs")


def _is_of(standing: Standing, prepared: PreparedModel) -> bool:
    """Whether it was made from today's very model: its weights, its code and its preprocessing."""
    is_fed_alike = all(_has_the_assets(standing, graph) for graph in prepared.examined)
    return is_fed_alike and standing.manifest.source.graph == float_graph(prepared)


def _has_the_assets(standing: Standing, graph: Prepared) -> bool:
    published = standing.artifact(graph.name, "assets/").subfolder("assets")
    return published.digest == graph.described.subfolder("assets").digest


def _awaits_export(prepared: PreparedModel) -> bool:
    return not all(graph.rewritten.info for graph in prepared.graphs.values())
