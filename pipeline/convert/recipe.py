"""The recipe for one variant: lower, check, build and validate. What passes is a candidate for release."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from pipeline.convert.context import Prepared
from pipeline.convert.engine.build_stage import Build
from pipeline.convert.engine.probe_stage import Probe
from pipeline.convert.precision.steps import builder_refusal, diagnose, lower
from pipeline.convert.release.golden.steps import UNPROVABLE, golden
from pipeline.convert.validate.check_stage import Check, Evidence
from pipeline.convert.validate.validate_stage import Validate
from pipeline.core import hardware
from pipeline.core.variants import Variant
from pipeline.fleet.model_steps import ModelSteps, StageFailedError
from pipeline.reports.rows import VariantRow
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.judging.verdict import headline, judge
from pipeline.runtime.runners.traits import TRAITS
from pipeline.scheduler.execution import Failure
from pipeline.scheduler.jobs import Pin
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact, Result
from pipeline.zoo.schema import Target

_MISSES_SHOWN = 3


class RejectedError(Exception):
    def __init__(self, stage: str, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


@dataclass(frozen=True)
class Candidate:
    prepared: Prepared
    lowered: Result
    built: Result
    golden: Artifact
    measured: Result  # by `validate` if the artifact itself ran, else by `check`


class VariantRecipe:
    """Fills in `row` as it goes, so that a variant that fails still shows what was measured."""

    def __init__(self, steps: ModelSteps, variant: Variant, target: Target) -> None:
        self.steps = steps
        self.variant = variant
        self.target = target
        self.traits = TRAITS[target.backend]
        self.tolerance = steps.model.tolerance[variant.precision]
        self.compute_capability = hardware.compute_capability(target.gpu) if target.gpu else None
        self.row = VariantRow(**variant._asdict(), status="failed", backend=target.backend)
        self.judged = Artifact()  # the graph, and the engine once there is one
        self.layers: list[dict[str, Any]] = []
        self.doing = "fetch"  # the stage to blame for an error that no stage raised
        self._pin = Pin.of(target)
        self._needs_hardware = self.traits.gpu != "optional" or target.require == "validated"

    @property
    def refusal(self) -> str | None:
        return self.traits.refusal(self.variant.precision, self.compute_capability)

    def refuse_the_impossible(self) -> None:
        """Before any export, which would be wasted."""
        if refusal := self.refusal:
            raise StageFailedError("lower", Failure("error", refusal))

    async def make(self, prepared: Prepared) -> Candidate:
        steps, model, precision = self.steps, self.steps.model, self.variant.precision
        self.row.validation_data = prepared.samples.info.get("validation_data")
        self.row.warnings = [
            *prepared.exported.info.get("warnings", ()),
            *prepared.samples.info.get("warnings", ()),
        ]
        self.doing = "lower"
        lowered = await lower(steps, model, prepared, self.traits.dialect, precision)
        self.row.quantized_share = lowered.info.get("quantized_share")
        self.row.calibration_samples = lowered.info.get("calibration_samples")
        self.row.warnings += lowered.info.get("warnings", ())
        self.judged = lowered.artifact
        self.layers = lowered.info.get("layers", [])
        if "rejection" in lowered.info:
            raise RejectedError("lower", lowered.info["rejection"])
        if refusal := builder_refusal(lowered, self.target, self.compute_capability):
            raise StageFailedError("lower", Failure("error", refusal))

        evidence = await self.gather_evidence(prepared)
        checked = None
        # Running the artifact is the whole check, unless it takes a GPU or the CPU would hide an overflow.
        if self.traits.builds or precision in ("fp16", "bf16"):
            check = Check(lowered.artifact, evidence)
            checked = await steps.run(check, precision=precision, part=self.traits.dialect)
            await self._judge(check, checked, prepared, lowered)

        self.doing = "build"
        built = await self._build(lowered.artifact, prepared.signature)
        self.judged |= built.artifact
        stage = Validate(
            self.target.backend,
            built.artifact,
            lowered.artifact,
            prepared.signature,
            evidence,
            self.target.gpu,
            labels=self.target.labels,
        )
        measured = await self._validate(stage)
        if measured:
            self.row.validated_on = measured.info.get("validated_on")
            self.row.latency_ms = measured.info.get("latency_ms")
            await self._judge(stage, measured, prepared, lowered)
        measured = measured or checked
        assert measured is not None  # a backend with no check always validates
        self.doing = "publish"
        cases = await golden(steps, model, prepared, lowered, self.variant.target, precision)
        self.row.warnings += [] if cases.info.get("telling", True) else [UNPROVABLE]
        return Candidate(prepared, lowered, built, cases.artifact, measured)

    async def gather_evidence(self, prepared: Prepared) -> Evidence:
        samples, metric = prepared.samples.artifact, self.tolerance.metric
        return Evidence(
            samples.subfolder("validation").under("validation") | samples.subfolder("shapes").under("shapes"),
            prepared.reference.artifact,
            tuple(prepared.reference.info.get("logits", ())),
            await self.steps.code(metric.function, metric.args) if metric else None,
        )

    async def _judge(
        self, stage: Check | Validate, measured: Result, prepared: Prepared, lowered: Result
    ) -> None:
        if measured.pending:
            return
        metrics = msgspec.convert(measured.info["metrics"], Metrics)
        for name, value in vars(headline(metrics)).items():
            setattr(self.row, name, value)
        missed = judge(metrics, self.tolerance.limits)
        if not missed:
            return
        more = f"; and {len(missed) - _MISSES_SHOWN} more" if len(missed) > _MISSES_SHOWN else ""
        reason = (
            f"It misses the {self.variant.precision} tolerance: {'; '.join(missed[:_MISSES_SHOWN])}{more}."
        )
        if isinstance(stage, Validate) and self.traits.builds:
            reason += (
                f" Its graph passed on the CPU, so the fault is in the build for {self.row.validated_on}."
            )
        elif self.steps.resolver.executor:
            with suppress(StageFailedError):  # it is rejected whether or not the cause is found
                form = (self.traits.dialect, self.variant.precision)
                reason += " " + await diagnose(
                    self.steps, self.steps.model, prepared, lowered, *form, stage.evidence
                )
        raise RejectedError(stage.name, reason)

    async def _build(self, graph: Artifact, signature: Artifact) -> Result:
        if not self.traits.builds:
            return Result(Artifact())
        target, plugins = self.target, Artifact()
        for position, uri in enumerate(target.builder.plugins):
            plugins |= (await self.steps.fetch(uri, f"plugin {self.variant.target} {position + 1}")).artifact
        probe = Probe(
            target.backend, target.gpu, target.labels, target.version, self.traits.installed_version()
        )
        probed = await self._where_it_can_be_built(probe)
        build = Build(
            target.backend,
            graph,
            signature,
            probed.artifact,
            self.compute_capability,
            target.builder,
            plugins,
        )
        return await self._where_it_can_be_built(build)

    async def _where_it_can_be_built(self, stage: Stage) -> Result:
        return await self._on_hardware(stage) or await self._run(stage, None)

    async def _validate(self, stage: Validate) -> Result | None:
        measured = await self._on_hardware(stage)
        if measured is None:
            reason = f"the cluster has no node with {self._pin}, so the engine was not run"
            await self.steps.skip(
                stage.name, reason, target=self.variant.target, precision=self.variant.precision
            )
        return measured

    async def _on_hardware(self, stage: Stage) -> Result | None:
        """None if the target can do without its hardware, and there is none."""
        if self._needs_hardware or self._pin is None:
            return await self._run(stage, self._pin)
        executor = self.steps.resolver.executor
        if executor is None or not await executor.has(self._pin):
            return await self._run(stage, None) if self.steps.ran_before(stage) else None
        try:
            return await self._run(stage, replace(self._pin, wait=0))
        except StageFailedError as error:
            if error.failure.kind != "unschedulable":
                raise
            self.row.warnings = list(dict.fromkeys([*self.row.warnings, str(error)]))
            return None

    async def _run(self, stage: Stage, pin: Pin | None) -> Result:
        precision = None if isinstance(stage, Probe) else self.variant.precision
        return await self.steps.run(stage, target=self.variant.target, precision=precision, pin=pin)
