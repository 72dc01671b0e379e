"""Scoring the original and each variant on the user's task, and the gate of a conversion."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from pipeline.conversion.attempt import Attempt, Order, Prepared, Recorded, Stop
from pipeline.conversion.checkpoint.steps import Opened
from pipeline.conversion.context import Steps, all_of
from pipeline.conversion.data.labels.stage import Labelled
from pipeline.conversion.data.labels.steps import labelled
from pipeline.conversion.engine.steps import TargetNodes
from pipeline.conversion.quality.exam import Exam
from pipeline.conversion.quality.gates import interval_of, past_max_drop, past_the_bound
from pipeline.conversion.quality.metrics.scoring import Scoring
from pipeline.conversion.quality.predict_stage import (
    PredictBuilt,
    PredictEmulated,
    PredictOriginal,
    Questions,
)
from pipeline.conversion.quality.score_stage import Score
from pipeline.core.errors import ModelError
from pipeline.core.scores import TaskScore
from pipeline.core.task_metrics import Drop
from pipeline.core.tasks import EncodeAndGenerate, Generating, TwoTowers, folder_of
from pipeline.core.wording import plural
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model, OwnMetric

Paper = tuple[Eventual[Labelled], Questions]


async def read_labelled(
    steps: Steps,
    model: Model,
    opened: Opened,
    described: Artifact,
    samples: Artifact,
    recorded: Recorded | None,
) -> Paper | None:
    """None if the model is not scored, or another of its graphs takes the samples."""
    task, graphs = (recorded.task, recorded.task.graphs) if recorded else (None, (opened.graph,))
    if not model.is_scored or opened.graph != graphs[0]:
        return None
    _require_scorable(model, opened.graph, task)
    each = {name: described.subfolder(folder_of(name)) for name in graphs}
    return await set_questions(
        steps, model, opened, each, recorded.samples.artifact if recorded else samples, task
    )


async def set_questions(
    steps: Steps,
    model: Model,
    opened: Opened,
    described: Mapping[str, Artifact],
    samples: Artifact,
    task: Generating | None,
) -> Paper:
    """`described` has the folder of each graph that answers. That of `opened` takes the samples."""
    own, quality = described[opened.graph], model.quality
    metric = quality.metric_or_default
    name = None if isinstance(metric, OwnMetric) else metric
    found = await labelled(steps, model, own, opened.graph, name, samples, generates=bool(task))
    scoring = Scoring(
        await steps.code(metric.function, metric.args) if isinstance(metric, OwnMetric) else metric,
        quality.output,
        quality.higher_is_better,
        sorted_classes=len(found.info.classes) if found.info and found.info.classes_are_sorted else None,
    )
    questions = Questions(
        found.artifact.subfolder("scored"),
        scoring if task else scoring.reading(own.subfolder("assets") | found.artifact, opened.source),
        {name: files.subfolder("signature") for name, files in described.items()},
        quality.needs_labels,
    )
    if task:
        questions = replace(questions, decoding=task.decoding, tokenizer=own.subfolder("assets/preprocess"))
    return found, questions


def _require_scorable(model: Model, graph: str, task: Generating | None) -> None:
    if task and not isinstance(task, EncodeAndGenerate):
        raise ModelError(
            f"{model.name} is a decoder that generates, and those are not scored on labels",
            "Take out `data.labels` and `quality`. The tolerance's `max_kl` limits what it loses.",
        )
    if graph in TwoTowers.graphs and model.quality.needs_labels:
        raise ModelError(
            f"{model.name} has two towers, which give vectors and no answer to hold against a label",
            "Take out `data.labels`, and set `quality.metric` to retrieval_overlap.",
        )


async def examine_original(steps: Steps, model: Model, opened: Opened, paper: Paper | None) -> Exam | None:
    if paper is None:
        return None
    found, questions = paper
    stage = PredictOriginal(**opened.fields, questions=questions, outputs=model.outputs)
    return Exam(found, questions, await steps.run(stage, part="original"))


async def score(steps: Steps, order: Order, attempt: Attempt) -> Attempt:
    """With its score, or that of the tower that lost more, and with a stop if that misses a limit."""
    examined = attempt.prepared.examined if attempt.prepared else []
    try:
        scores = await all_of(_score(steps.for_graph(each.name), order, attempt, each) for each in examined)
    except Exception as error:
        return replace(attempt, stop=Stop.of(error, Score.name))
    if not scores or None in scores:
        return attempt
    worst, quality = max(filter(None, scores), key=lambda each: each.drop), order.model.quality
    if missed := past_max_drop(quality, worst) or past_the_bound(quality, worst.score):
        how = "" if worst.scored_on else ", with its graph emulated on a CPU"
        reason = (
            f"On {plural(worst.samples, 'sample')}{how}, it has {missed}. {_remedy(order, attempt, worst)}"
        )
        return replace(attempt, score=worst, stop=Stop("rejected", Score.name, reason))
    return replace(attempt, score=worst)


async def _score(steps: Steps, order: Order, attempt: Attempt, prepared: Prepared) -> TaskScore | None:
    assert prepared.exam
    exam, target, precision = prepared.exam, order.target, order.variant.precision
    made = {name: attempt.graphs[name] for name in exam.questions.signatures}
    graphs = {name: each.lowered.artifact for name, each in made.items() if each.lowered}
    predicted, scored_on = None, attempt.validated_on
    if all(each.validated for each in made.values()):
        built = {name: graphs[name] | each.built.artifact for name, each in made.items() if each.built}
        stage = PredictBuilt(exam.questions, built, target.backend, target.gpu, target.labels)
        predicted = await TargetNodes(steps, order).run(stage)
    if predicted is None:
        emulated, scored_on = PredictEmulated(exam.questions, graphs), None
        predicted = await steps.run(emulated, precision=precision, part=order.traits.dialect)
    stage_of_score = Score(exam.questions.scoring, predicted.artifact, exam.original.artifact)
    drop = (await steps.run(stage_of_score, target=order.variant.target, precision=precision)).info
    return task_score(order.model, exam, drop, scored_on) if drop else None


def task_score(model: Model, exam: Exam, drop: Drop, scored_on: str | None) -> TaskScore:
    return TaskScore(
        metric=model.quality.metric_name,
        higher_is_better=model.quality.higher_is_better,
        score=drop.score,
        reference_score=drop.reference_score,
        drop=drop.drop,
        drop_low=drop.low,
        drop_high=drop.high,
        is_conclusive=drop.is_conclusive(model.quality.max_drop),
        samples=drop.samples,
        samples_available=exam.labelled.info.available if exam.labelled.info else None,
        scored_on=scored_on,
        basis=exam.basis,
    )


def too_few_to_tell(score: TaskScore) -> str:
    is_all = score.samples_available is not None and score.samples >= score.samples_available
    return (
        f"The samples are too few to tell whether it meets `quality.max_drop`: on {score.samples:,} of them, "
        f"its drop in {score.metric} has a {interval_of(score)}. "
        f"{'Give more data' if is_all else 'Raise `quality.samples`'}."
    )


def _remedy(order: Order, attempt: Attempt, score: TaskScore) -> str:
    if not past_max_drop(order.model.quality, score):
        return f"The original has {score.reference_score:.4g}. Use a wider precision, or a better checkpoint."
    if order.numerics.is_exact or any(made.prepared.came_quantized for made in attempt.graphs.values()):
        return "No precision was lost, so try another backend, or allow a larger drop."
    tries = ["use a wider precision", "allow a larger drop"]
    if not score.is_conclusive:
        tries.insert(0, "score more samples")
    return (
        f"{', '.join([*_ways_to_search_better(order, attempt), *tries[:-1]])}, or {tries[-1]}.".capitalize()
    )


def _ways_to_search_better(order: Order, attempt: Attempt) -> Iterator[str]:
    lowered = [made.lowered.info for made in attempt.graphs.values() if made.lowered and made.lowered.info]
    shares = [each.quantized_share if order.numerics.is_quantized else each.narrow_share for each in lowered]
    graph = next(iter(attempt.graphs.values())).prepared
    if not order.tolerance.search:
        yield "take `search: false` out of the tolerance"
        return
    found = graph.exam and graph.exam.labelled.info
    if found and found.kind and not found.calibration_labels and not graph.generates:
        data = order.model.data
        if data.validation and data.labels and data.labels.file:  # which speaks of the validation data alone
            yield "put labels in a column or subfolder of both the calibration and the validation data"
        else:
            yield "give calibration data that has labels too"
    has_room = all((share or 0) > order.tolerance.min_quantized_share for share in shares)
    yield "list some layers in `keep_float`" if has_room else "lower `min_quantized_share`"
