"""Recording what a generating model is measured on, stepping a variant through it, and the gate."""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.conversion.attempt import Attempt, Order, PreparedModel, Recorded, Stop
from pipeline.conversion.checkpoint.describe_stage import Described
from pipeline.conversion.checkpoint.steps import Opened
from pipeline.conversion.context import RejectedError, Steps
from pipeline.conversion.data.steps import sample
from pipeline.conversion.engine.steps import TargetNodes
from pipeline.conversion.validate.generation.record_stage import CONTINUATIONS, TRIALS, RecordCalls
from pipeline.conversion.validate.generation.stream_stage import CheckGeneration, Streamed, ValidateGeneration
from pipeline.conversion.validate.steps import MISSES_SHOWN
from pipeline.core.tasks import EncodeAndGenerate, Generate, Generating, folder_of
from pipeline.core.wording import some_of
from pipeline.runtime.judging.next_token import judge_generation
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Calibration, Model, Validation

PART = "generation"
# What each of the zoo's `samples` stands for: tokens of a decoder's texts, or a share of an encoder's input.
_CALIBRATION_TOKENS, _VALIDATION_TOKENS = 32, 6
_SAMPLES_FOR_A_SOURCE, _FEWEST_SOURCES = 16, 8


async def record_calls(
    steps: Steps, model: Model, opened: Opened, described: Eventual[Described]
) -> Recorded | None:
    """None unless the model generates."""
    task = described.info.task if described.info else Generate() if model.task else None
    if not isinstance(task, Generating):
        return None
    own = {graph: described.artifact.subfolder(folder_of(graph)) for graph in task.graphs}
    first = task.graphs[0]
    reading = _with_fewer_samples(model) if isinstance(task, EncodeAndGenerate) else model
    samples = await sample(steps, reading, own[first], first, generates=True)
    stage = RecordCalls(
        **opened.fields,
        task=task,
        signatures={graph: files.subfolder("signature") for graph, files in own.items()},
        samples=samples.artifact,
        calibration_tokens=_CALIBRATION_TOKENS * model.calibration.samples,
        validation_tokens=_VALIDATION_TOKENS * model.validation.samples,
    )
    return Recorded(task, samples, (await steps.run(stage, part=PART)).artifact)


def _with_fewer_samples(model: Model) -> Model:
    """Each costs a pass of the encoder, and gives dozens of tokens."""

    def fewer(section: Calibration | Validation) -> Calibration | Validation:
        samples = max(section.samples // _SAMPLES_FOR_A_SOURCE, min(section.samples, _FEWEST_SOURCES))
        return section.model_copy(update={"samples": samples})

    return model.model_copy(
        update={"calibration": fewer(model.calibration), "validation": fewer(model.validation)}
    )


async def prove_generation(steps: Steps, order: Order, attempt: Attempt) -> Attempt:
    """The gate of a model that generates: on the CPU if it is emulated, and wherever its artifacts ran."""
    assert attempt.prepared
    prepared, made, (_, target, precision) = attempt.prepared, attempt.graphs, order.variant
    graphs = {name: each.lowered.artifact for name, each in made.items() if each.lowered}
    try:
        if order.traits.is_emulated(precision):
            stage = check_of(prepared, graphs)
            checked = await steps.run(stage, precision=precision, part=f"{order.traits.dialect} {PART}")
            attempt = replace(attempt, streamed=checked)
            _require_tolerance(order, checked.info)
        if all(each.validated for each in made.values()):
            built = {name: graphs[name] | each.built.artifact for name, each in made.items() if each.built}
            stage = validation_of(order, prepared, built)
            if validated := await TargetNodes(steps, order).run(stage, PART):
                attempt = replace(attempt, streamed=validated)
                _require_tolerance(order, validated.info)
            else:
                reason = "its node has gone, so the engines were not run through the cache"
                await steps.skip(stage.name, reason, target=target, precision=precision)
    except Exception as error:
        return replace(attempt, stop=Stop.of(error, CheckGeneration.name))
    return attempt


def check_of(prepared: PreparedModel, graphs: Mapping[str, Artifact]) -> CheckGeneration:
    assert prepared.recorded
    task, recorded = prepared.recorded.task, prepared.recorded.artifact
    first = prepared.graphs[task.graphs[0]]
    return CheckGeneration(
        **first.opened.fields,
        task=task,
        signatures={name: graph.signature for name, graph in prepared.graphs.items()},
        graphs=graphs,
        recorded=recorded.subfolder(TRIALS).under(TRIALS)
        | recorded.subfolder(CONTINUATIONS).under(CONTINUATIONS),
        preprocess=first.described.subfolder("assets/preprocess"),
    )


def validation_of(order: Order, prepared: PreparedModel, built: Mapping[str, Artifact]) -> ValidateGeneration:
    target, common = order.target, vars(check_of(prepared, built))
    return ValidateGeneration(**common, backend=target.backend, gpu=target.gpu, labels=target.labels)


def _require_tolerance(order: Order, streamed: Streamed | None) -> None:
    if not (streamed and (missed := judge_generation(streamed.metrics, order.limits(generates=True)))):
        return
    if streamed.validated_on and order.traits.builds:
        remedy = f"Its graph passed on the CPU, so the fault is in the build for {streamed.validated_on}."
    elif order.numerics.is_exact:
        remedy = "Single calls match PyTorch, so the fault is in its cache, its mask or its positions."
    else:
        remedy = (
            "Use a wider precision, list some layers in keep_float, or give data more like the validation's."
        )
    raise RejectedError(
        ValidateGeneration.name if streamed.validated_on else CheckGeneration.name,
        f"It misses the {order.variant.precision} tolerance when it generates: "
        f"{some_of(missed, MISSES_SHOWN, '; ')}. {remedy}",
    )
