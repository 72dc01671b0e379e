"""Building a target's artifact, on the hardware that it asks for."""

from dataclasses import replace
from typing import TypeVar

from pipeline.conversion.attempt import Order
from pipeline.conversion.context import RejectedError, StageFailedError, Steps
from pipeline.conversion.engine.build_stage import Build, Built
from pipeline.conversion.engine.genai_stage import Configured, ConfigureGenai
from pipeline.conversion.engine.obstacles import Obstacle
from pipeline.conversion.engine.probe_stage import Probe
from pipeline.conversion.precision.lower_stage import Lower
from pipeline.conversion.precision.lowered import Lowered
from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.core.tasks import Generate, Task
from pipeline.scheduler.execution import Failure
from pipeline.scheduler.jobs import Pin
from pipeline.scheduler.results import Eventual, Result
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Target

T = TypeVar("T")


def pin_of(target: Target) -> Pin | None:
    uses_gpu = TRAITS[target.backend].gpu != "none"
    if not uses_gpu and not target.labels:
        return None
    return Pin(uses_gpu, target.gpu if uses_gpu else None, tuple(sorted(target.labels.items())), target.wait)


class TargetNodes:
    """Runs a variant's stages on its target's nodes."""

    def __init__(self, steps: Steps, order: Order) -> None:
        self.pin = pin_of(order.target)
        self.warnings: list[str] = []
        self._steps, self._variant = steps, order.variant
        self._is_needed = order.traits.gpu != "optional" or order.target.require == "validated"

    async def run(self, stage: Stage[T], part: str = "") -> Eventual[T] | None:
        """None if the target can do without its hardware, and there is none."""
        if self._is_needed or self.pin is None:
            return await self._run(stage, self.pin, part)
        if not await self._steps.has(self.pin):
            return await self._run(stage, None, part) if self._steps.ran_before(stage) else None
        try:
            return await self._run(stage, replace(self.pin, wait=0), part)
        except StageFailedError as error:
            if error.failure.kind != "unschedulable":
                raise
            self.warnings.append(str(error))
            return None

    async def run_here_or_elsewhere(self, stage: Stage[T], part: str = "") -> Eventual[T]:
        return await self.run(stage, part) or await self._run(stage, None, part)

    async def _run(self, stage: Stage[T], pin: Pin | None, part: str) -> Eventual[T]:
        precision = None if isinstance(stage, Probe) else self._variant.precision
        return await self._steps.run(
            stage, target=self._variant.target, precision=precision, part=part, pin=pin
        )


def require_possible(order: Order) -> None:
    """Before any export, which would be wasted."""
    if refusal := order.refusal:
        raise StageFailedError(Lower.name, Failure("error", refusal))


def require_buildable(order: Order, lowered: Eventual[Lowered]) -> None:
    if not lowered.info:
        return
    if lowered.info.rejection:
        raise RejectedError(Lower.name, lowered.info.rejection)
    if refusal := builder_refusal(lowered.info.lint, order.target, order.compute_capability):
        raise StageFailedError(Lower.name, Failure("error", refusal))


def builder_refusal(lint: list[Obstacle], target: Target, compute_capability: int | None) -> str | None:
    """Why the target's builder would not take the graph, as far as the lint knows."""
    has_plugins = bool(target.builder.plugins)
    found = [each for each in lint if each.stops(target.backend, compute_capability, has_plugins)]
    remedies = dict.fromkeys(f"{each.remedy[0].upper()}{each.remedy[1:]}." for each in found)
    causes = "; ".join(each.text for each in found)
    return f"{target.backend} cannot build this graph: {causes}. {' '.join(remedies)}" if found else None


async def configure(
    steps: Steps, order: Order, task: Task | None, graph: Artifact, signature: Artifact
) -> Eventual[Configured] | None:
    if not (order.traits.loads_in_genai and isinstance(task, Generate)):
        return None
    _, target, precision = order.variant
    return await steps.run(
        ConfigureGenai(graph, signature, task.decoding), target=target, precision=precision
    )


async def build(
    steps: Steps, order: Order, hardware: TargetNodes, graph: Artifact, signature: Artifact
) -> Eventual[Built]:
    if not order.traits.builds:
        return Result(Artifact(), Built({}))
    target, plugins = order.target, Artifact()
    for position, uri in enumerate(target.builder.plugins):
        library = (await steps.fetch(uri, f"plugin {order.variant.target} {position + 1}")).artifact
        if clash := [name for name in library.files if name in plugins.files]:
            raise FleetError(
                f"`builder.plugins` has two libraries named {clash[0]}, and a release can hold one",
                f"Rename {uri}, or leave one of them out.",
            )
        plugins |= library
    probe = Probe(target.backend, target.gpu, target.labels, target.version, order.traits.installed_version())
    builder = (await hardware.run_here_or_elsewhere(probe)).artifact
    own = order.compute_capability
    stage = Build(target.backend, graph, signature, builder, own, target.builder, plugins)
    # Not only the zoo's other targets: adding one would then change the engines of the rest.
    family = [
        gpu for gpu in order.traits.portable_among if not order.traits.refusal(order.variant.precision, gpu)
    ]
    if own not in family or target.require == "validated":  # no other target is to wait for its GPU
        return await hardware.run_here_or_elsewhere(stage)
    portable = replace(stage, compute_capability=family[0], also_for=tuple(family[1:]))
    built = await hardware.run_here_or_elsewhere(portable)
    if not built.info:
        return built
    if built.info.is_refused:
        return await hardware.run_here_or_elsewhere(stage, f"for sm{own} alone")
    # A release is proved on its target's GPU, and so it loads only there.
    return Result(built.artifact, Built(built.info.built_for | {"compute_capability": own}))
