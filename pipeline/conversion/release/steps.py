"""Carrying out the decision on a variant: publishing it, or leaving its current release in place."""

import asyncio
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.conversion.attempt import Attempt, Order, Stop
from pipeline.conversion.context import StageFailedError, Steps
from pipeline.conversion.release.breaking import require_compatible
from pipeline.conversion.release.candidate import draft_manifest, parts_of
from pipeline.conversion.release.decide import Decision, decide
from pipeline.conversion.release.deployed import judge_deployed
from pipeline.conversion.release.holding import HeldBackError, WithdrawnError
from pipeline.conversion.release.inputs import describe_inputs, inputs_digest
from pipeline.conversion.release.publish_stage import Publish
from pipeline.conversion.release.servers import new_needs
from pipeline.conversion.release.standing import Standing
from pipeline.conversion.validate.rejection_log import rejection_log
from pipeline.conversion.validate.validate_stage import Validate
from pipeline.runtime.current import Current, promote
from pipeline.runtime.manifest import Manifest, release_id, write_validation
from pipeline.runtime.run_ids import is_later
from pipeline.scheduler.execution import Failure
from pipeline.store import Store

_NOT_OVER_VALIDATED = Failure(
    "unschedulable",
    "The current release was validated, and no matching GPU was there to run the new engine, so the "
    "current one stays. Run on a cluster that has the GPU, or delete the variant's current.json to "
    "accept an engine that is only built.",
)


class ThisRun(NamedTuple):
    id: str
    output: Store
    force: bool = False
    accept_breaking: bool = False
    overlaps: bool = False  # whether an earlier run is still under way


@dataclass(frozen=True)
class Settled:
    """What became of a variant. In a plan that would publish it, there is neither a stop nor a release."""

    stop: Stop | None = None
    release: str | None = None  # the one that is this run's result
    manifest: Manifest | None = None  # of that release
    is_measured_now: bool = True  # or else this run's figures are not those of that release
    deployed_error: str | None = None  # why the release that stays current no longer passes
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Releaser:
    steps: Steps
    order: Order
    standing: Standing | None
    run: ThisRun

    async def release(self, attempt: Attempt) -> Settled:
        standing, run = self.standing, self.run
        if standing and not run.accept_breaking:
            await require_compatible(self.steps, self.order, standing, attempt)
        candidate = draft_manifest(self.order, attempt, run.id)
        inputs = inputs_digest(describe_inputs(self.steps.reads, self.order))
        decision = decide(candidate, inputs, standing, force=run.force) if candidate else Decision.PUBLISH
        if standing and candidate and decision is Decision.KEEP:
            kept = await self._keep(standing, "already current")
            return replace(kept, is_measured_now=standing.current.status == candidate.status)
        if self.steps.is_plan or not candidate:
            if standing and decision is Decision.RENEW:
                return await self._keep(standing, "judged again: the current release still passes")
            await self._copy(Publish(self.order.variant.folder, parts_of(attempt), ""))
            return Settled()
        if decision is Decision.REFUSE:
            raise StageFailedError(Validate.name, _NOT_OVER_VALIDATED)
        if standing and decision is Decision.RENEW:
            return await self._renew(standing.current.release, candidate, inputs)
        text = candidate.to_bytes()
        release = release_id(text)
        await self._copy(Publish(f"{self.order.variant.folder}/{release}", parts_of(attempt), text.decode()))
        settled = await self._promote(release, candidate, inputs)
        needs = new_needs(self.order, standing.manifest, attempt) if standing else []
        notes = (f"The new release may not load where the last one did: {need}." for need in needs)
        return replace(settled, warnings=(*settled.warnings, *notes))

    async def leave_current(self, attempt: Attempt, why: Stop | Exception) -> Settled:
        """Nothing replaces the current release, so that is judged again."""
        standing = self.standing
        if isinstance(why, WithdrawnError) and standing and standing.is_whole:
            settled = replace(await self._keep(standing, "rolled back"), warnings=(str(why),))
        else:
            doing = Publish.name if attempt.graphs else "fetch"
            stop = why if isinstance(why, Stop) else Stop.of(why, doing)
            if stop.status == "rejected":
                log = await self._skip(stop.status, rejection_log(self.order, attempt, stop))
                stop = replace(stop, log=log)
            settled = Settled(stop)
        if standing is None:
            return settled
        if isinstance(why, HeldBackError) and why.may_be_other_code:
            attempt = Attempt()
        fault, warnings = await judge_deployed(self.steps, self.order, standing, attempt)
        error = fault and f"Release {standing.current.release[:12]} {fault}"
        return replace(settled, deployed_error=error, warnings=(*settled.warnings, *warnings))

    async def _keep(self, standing: Standing, reason: str) -> Settled:
        run, current = self.run, standing.current
        # Signing the pointer anew keeps an earlier run from replacing it, and mends one that was edited.
        if not self.steps.is_plan and (run.overlaps or not standing.pointer_is_whole):
            await asyncio.to_thread(promote, run.output, self.order.variant, replace(current, run_id=run.id))
        await self._skip(reason)
        manifest = replace(standing.manifest, status=current.status)
        return Settled(release=current.release, manifest=manifest, is_measured_now=False)

    async def _renew(self, release: str, candidate: Manifest, inputs: str) -> Settled:
        if candidate.status == "validated":
            await asyncio.to_thread(write_validation, self.run.output, release, candidate)
        settled = await self._promote(release, candidate, inputs)
        await self._skip("the current release has the same files")
        return settled

    async def _promote(self, release: str, manifest: Manifest, inputs: str) -> Settled:
        run = self.run
        wanted = Current(release, manifest.status, inputs, run.id)
        current = await asyncio.to_thread(promote, run.output, self.order.variant, wanted)
        if current.run_id != run.id and not await asyncio.to_thread(
            is_later, run.output, current.run_id, run.id
        ):
            raise StageFailedError(Validate.name, _NOT_OVER_VALIDATED)
        later = f"A later run, {current.run_id}, has published this variant: its release is current."
        return Settled(
            release=release, manifest=manifest, warnings=(later,) if current.run_id > run.id else ()
        )

    async def _copy(self, stage: Publish) -> None:
        _, target, precision = self.order.variant
        await self.steps.run(stage, target=target, precision=precision)

    async def _skip(self, reason: str, log: str = "") -> str | None:
        _, target, precision = self.order.variant
        return await self.steps.skip(Publish.name, reason, target=target, precision=precision, log=log)
