"""What the recipe is asked for, and what it returns."""

import logging
from dataclasses import dataclass, field, replace
from typing import Self

from pipeline.conversion.checkpoint.steps import Opened
from pipeline.conversion.context import RejectedError, StageFailedError
from pipeline.conversion.data.samples_stage import Sampled
from pipeline.conversion.engine.build_stage import Built
from pipeline.conversion.engine.genai_stage import Configured
from pipeline.conversion.engine.options import options_refusal
from pipeline.conversion.graph.export.export_stage import Exported
from pipeline.conversion.graph.rewrite_stage import Rewritten
from pipeline.conversion.precision.lowered import Lowered
from pipeline.conversion.quality.exam import Exam
from pipeline.conversion.release.golden.golden_stage import Cases
from pipeline.conversion.speed.time_stage import Timed
from pipeline.conversion.validate.check_stage import Measured
from pipeline.conversion.validate.generation.stream_stage import Streamed
from pipeline.conversion.validate.reference_stage import Referenced
from pipeline.core import hardware
from pipeline.core.backends import TRAITS, Traits
from pipeline.core.errors import FleetError
from pipeline.core.precisions import PRECISIONS, Numerics
from pipeline.core.scores import TaskScore
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH, Generating, OnePass, Task, TwoTowers
from pipeline.core.tolerance import Limits
from pipeline.core.variants import Precision, Status, Variant
from pipeline.scheduler.execution import failure_of
from pipeline.scheduler.inputs.fetch_stage import Fetched
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model, Target, Tolerance

log = logging.getLogger(__name__)
_WEAKEST_FIRST = ("random", "held-out calibration", "validation")


@dataclass(frozen=True)
class Order:
    """One variant, as the zoo asks for it."""

    variant: Variant
    model: Model
    target: Target

    @property
    def traits(self) -> Traits:
        return TRAITS[self.target.backend]

    @property
    def numerics(self) -> Numerics:
        return PRECISIONS[self.variant.precision]

    @property
    def tolerance(self) -> Tolerance:
        return self.model.tolerance[self.variant.precision]

    def limits(self, *, generates: bool) -> Limits:
        return self.tolerance.limits_of_generation(self.numerics) if generates else self.tolerance.limits

    @property
    def compute_capability(self) -> int | None:
        return hardware.compute_capability(self.target.gpu) if self.target.gpu else None

    @property
    def refusal(self) -> str | None:
        """Why no model at all can be built like this."""
        precision, capability = self.variant.precision, self.compute_capability
        return self.traits.refusal(precision, capability) or options_refusal(
            self.target, precision, capability
        )

    def for_graph(self, graph: str) -> Self:
        """A tower's vectors have no top class, so `min_top1_agreement` is held only to the task's scores."""
        if graph == ONLY_GRAPH:
            return self
        tolerance = {self.variant.precision: self.tolerance.model_copy(update={"min_top1_agreement": None})}
        return replace(self, model=self.model.model_copy(update={"tolerance": tolerance}))


@dataclass(frozen=True)
class Prepared:
    """One graph of a model, with all that its variants share."""

    name: str
    described: Artifact  # signature/ and assets/
    takes: Signature | None  # None until `describe` has run
    samples: Eventual[Sampled]  # calibration/, validation/, shapes/
    exported: Eventual[Exported]
    rewritten: Eventual[Rewritten]  # the float graph that every precision starts from
    reference: Eventual[Referenced]  # validation/, shapes/
    opened: Opened
    generates: bool = False
    exam: Exam | None = None  # where the model is scored, and this graph takes its samples

    def limits(self, model: Model, precision: Precision) -> Limits:
        """What its searches aim at."""
        tolerance = model.tolerance[precision]
        return tolerance.limits_of_generation(PRECISIONS[precision]) if self.generates else tolerance.limits

    @property
    def signature(self) -> Artifact:
        return self.described.subfolder("signature")

    @property
    def declared(self) -> Signature | None:
        """What it takes, and once it has been exported, what it gives."""
        outputs = self.rewritten.info.outputs if self.rewritten.info else ()
        return self.takes and replace(self.takes, outputs=outputs)

    @property
    def came_quantized(self) -> bool:
        return bool(self.exported.info and self.exported.info.quantized)

    @property
    def logits(self) -> tuple[str, ...]:
        return tuple(self.reference.info.logits) if self.reference.info else ()


@dataclass(frozen=True)
class Recorded:
    """What PyTorch made of the samples of a model that generates."""

    task: Generating
    samples: Eventual[Sampled]
    artifact: Artifact  # trials/, continuations/, and a folder for each graph

    def calls_of(self, graph: str) -> Eventual[Sampled]:
        return replace(self.samples, artifact=self.artifact.subfolder(graph))


@dataclass(frozen=True)
class PreparedModel:
    source: Eventual[Fetched]
    graphs: dict[str, Prepared]  # in a plan, one until `describe` has run
    whole: Eventual[TwoTowers] | None  # the outputs of the whole model, where it has two towers
    recorded: Recorded | None = None  # where it generates

    @property
    def task(self) -> Task | None:
        """None until it is known."""
        if self.recorded:
            return self.recorded.task
        return self.whole.info if self.whole else OnePass()

    @property
    def examined(self) -> list[Prepared]:
        return [graph for graph in self.graphs.values() if graph.exam]


@dataclass(frozen=True)
class Stop:
    """Why a variant is not published."""

    status: Status
    stage: str
    message: str
    log: str | None = None  # relative to the run's folder

    @classmethod
    def of(cls, error: Exception, doing: str) -> Self:
        """`doing` is the stage to blame for an error that no stage raised."""
        if isinstance(error, RejectedError):
            return cls("rejected", error.stage, str(error))
        if not isinstance(error, StageFailedError):
            if not isinstance(error, FleetError):
                log.error("%s failed in an unforeseen way", doing, exc_info=error)
            error = StageFailedError(doing, failure_of(error))
        status: Status = "unschedulable" if error.failure.kind == "unschedulable" else "failed"
        return cls(status, error.stage, str(error), error.log)

    def in_graph(self, graph: str) -> Self:
        return self if graph == ONLY_GRAPH else replace(self, message=f"The {graph} graph: {self.message}")


@dataclass
class Made:
    """One graph of one variant, as far as it got: a variant that fails still shows what was measured."""

    prepared: Prepared
    lowered: Eventual[Lowered] | None = None
    checked: Eventual[Measured] | None = None  # the graph, on a CPU
    built: Eventual[Built] | None = None
    validated: Eventual[Measured] | None = None  # the artifact itself
    golden: Eventual[Cases] | None = None
    configured: Eventual[Configured] | None = None  # for onnxruntime-genai
    timed: Timed | None = None  # against its fp32, if both ran
    warnings: list[str] = field(default_factory=list)
    stop: Stop | None = None

    @property
    def measured(self) -> Measured | None:
        latest = self.validated or self.checked
        return latest.info if latest else None

    @property
    def doing(self) -> str:
        return "lower" if not self.lowered else "build" if not self.built else "publish"

    @property
    def parts(self) -> list[tuple[str, Artifact]]:
        """Its files so far, each lot with its prefix in a release."""
        stages = (("", self.lowered), ("", self.built), ("golden/", self.golden), ("", self.configured))
        made = [(prefix, result.artifact) for prefix, result in stages if result]
        return [*made, ("assets/", self.prepared.described.subfolder("assets"))]


@dataclass(frozen=True)
class Attempt:
    """All the graphs of one variant. With no `stop`, it has passed, or in a plan it still may."""

    prepared: PreparedModel | None = None
    graphs: dict[str, Made] = field(default_factory=dict)
    task: Eventual[Measured] | None = None  # of what the task computes from several graphs together
    stop: Stop | None = None
    streamed: Eventual[Streamed] | None = None  # of a model that generates: the last that was measured
    timed_tokens: Timed | None = None
    score: TaskScore | None = None

    @property
    def validated_on(self) -> str | None:
        """None unless the artifact of every graph ran: for a model that generates, through the cache."""
        if self.prepared and self.prepared.recorded:
            return self.streamed.info.validated_on if self.streamed and self.streamed.info else None
        places = [made.measured.validated_on if made.measured else None for made in self.graphs.values()]
        return ", ".join(dict.fromkeys(filter(None, places))) if places and all(places) else None

    @property
    def timed(self) -> Timed | None:
        """All its graphs together. None unless each was timed."""
        if self.timed_tokens:
            return self.timed_tokens
        each = [made.timed for made in self.graphs.values() if made.timed]
        return Timed.total(each) if each and len(each) == len(self.graphs) else None

    @property
    def validation_data(self) -> str | None:
        sampled = (made.prepared.samples.info for made in self.graphs.values())
        return min((info.validation_data for info in sampled if info), key=_WEAKEST_FIRST.index, default=None)
