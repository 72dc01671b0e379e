"""Deciding what a candidate means for a variant's current release, and publishing it."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

from pipeline.convert.recipe import Candidate, VariantRecipe
from pipeline.convert.release.holding import float_graph, require_compatible
from pipeline.convert.release.inputs import inputs_digest, library_versions, without_locations
from pipeline.convert.release.publish_stage import Publish
from pipeline.core.variants import Status
from pipeline.fleet.model_steps import StageFailedError
from pipeline.fleet.published import Standing
from pipeline.runtime.current import Current, promote, write_validation
from pipeline.runtime.manifest import Files, Manifest, release_id
from pipeline.scheduler.execution import Failure


class ThisRun(NamedTuple):
    id: str
    overlaps: bool = False  # whether an earlier run is still under way
    accept_breaking: bool = False


async def keep(
    recipe: VariantRecipe, standing: Standing, run: ThisRun, reason: str, *, its_figures: bool
) -> None:
    """Leave the current release in place, as this run's result."""
    variant = recipe.variant
    # Signing the pointer anew keeps an earlier run from replacing it, and mends one that was edited.
    if run.id and (run.overlaps or not standing.pointer_is_whole):
        signed = replace(standing.current, run_id=run.id)
        await asyncio.to_thread(promote, recipe.steps.resolver.cache.store, variant, signed)
    if its_figures:
        for name, value in standing.figures.items():
            setattr(recipe.row, name, value)
    _show(recipe, standing.current.release, standing.current.status, standing.files)
    await recipe.steps.skip(Publish.name, reason, target=variant.target, precision=variant.precision)


def _show(recipe: VariantRecipe, release: str, status: Status, files: Files) -> None:
    row, deployed = recipe.row, recipe.traits.artifact
    row.status, row.release = status, f"{recipe.variant.folder}/{release}"
    row.artifact_bytes = sum(file["size"] for path, file in files.items() if path.startswith(deployed))


class Release:
    """A candidate beside what is published. `settle` leaves the outcome in the recipe's row."""

    def __init__(self, recipe: VariantRecipe, candidate: Candidate, run: ThisRun) -> None:
        self.recipe, self.candidate, self.run = recipe, candidate, run
        self.run_id = run.id
        self.row, self.variant = recipe.row, recipe.variant
        self.store = recipe.steps.resolver.cache.store
        self.status: Status = "validated" if self.row.validated_on else "built"
        self.inputs = inputs_digest(self.row.inputs)
        assets = candidate.prepared.described.artifact.subfolder("assets")
        self.parts = (
            ("", candidate.lowered.artifact),
            ("", candidate.built.artifact),
            ("assets/", assets),
            ("golden/", candidate.golden),
        )
        self.files = {
            f"{prefix}{path}": {"sha256": blob.sha256, "size": blob.size}
            for prefix, artifact in self.parts
            for path, blob in artifact.files.items()
        }
        self.built_for = candidate.built.info.get("built_for", {})

    async def settle(self, standing: Standing | None) -> None:
        if standing and not self.run.accept_breaking:
            await require_compatible(self.recipe, standing, self.candidate)
        if standing and not standing.is_whole:
            standing = None
        if self.recipe.steps.resolver.executor is None:
            await self._foresee(standing)
        elif standing and self._adds_nothing_to(standing):
            await self._keep(standing, "already current", its_figures=standing.current.status != self.status)
        elif standing and standing.current.status == "validated" and self.status == "built":
            raise self._not_over_validated()
        elif standing and self._is_same_release(standing):
            await self._prove(standing)
        else:
            await self._publish()

    def _must_replace(self, standing: Standing) -> bool:
        return self.recipe.steps.resolver.force or standing.shows_args

    def _is_same_release(self, standing: Standing) -> bool:
        same_source = standing.source_digest == self.candidate.prepared.source.artifact.digest
        return same_source and standing.files == self.files and not self._must_replace(standing)

    def _adds_nothing_to(self, standing: Standing) -> bool:
        """Two builds of one graph may differ in their bytes, and that is no reason for a new release."""
        engine = self.recipe.traits.artifact if self.recipe.traits.builds else ""
        return (
            standing.current.inputs == self.inputs
            and standing.built_for == self.built_for
            and {**standing.files, engine: None} == {**self.files, engine: None}
            and standing.current.status in (self.status, "validated")
            and not self._must_replace(standing)
        )

    async def _foresee(self, standing: Standing | None) -> None:
        pending = self.candidate.measured.pending or any(artifact.pending for _, artifact in self.parts)
        if standing and not pending and self._adds_nothing_to(standing):
            await self._keep(standing, "already current")
        elif standing and not pending and self._is_same_release(standing):
            await self._keep(standing, "judged again: the current release still passes")
        else:
            await self._run(Publish(self.variant.folder, self.parts, ""))

    async def _keep(self, standing: Standing, reason: str, *, its_figures: bool = False) -> None:
        await keep(self.recipe, standing, self.run, reason, its_figures=its_figures)

    async def _prove(self, standing: Standing) -> None:
        """The same files under other inputs, or newly run on their hardware: only the pointer changes."""
        release = standing.current.release
        if self.status == "validated":
            proof = {"run_id": self.run_id, **self.candidate.measured.info}
            await asyncio.to_thread(write_validation, self.store, self.variant, release, proof)
        await self._promote(release)
        reason = "the current release has the same files"
        await self.recipe.steps.skip(
            Publish.name, reason, target=self.variant.target, precision=self.variant.precision
        )

    async def _publish(self) -> None:
        manifest = self._manifest().to_bytes()
        release = release_id(manifest)
        await self._run(Publish(f"{self.variant.folder}/{release}", self.parts, manifest.decode()))
        await self._promote(release)

    async def _run(self, stage: Publish) -> None:
        await self.recipe.steps.run(stage, target=self.variant.target, precision=self.variant.precision)

    async def _promote(self, release: str) -> None:
        wanted = Current(release, self.status, self.inputs, self.run_id)
        current = await asyncio.to_thread(promote, self.store, self.variant, wanted)
        if current.run_id > self.run_id:
            self.row.warnings.append(
                f"A later run, {current.run_id}, has published this variant: its release is current."
            )
        elif current.run_id != self.run_id:
            raise self._not_over_validated()
        _show(self.recipe, release, self.status, self.files)

    def _not_over_validated(self) -> StageFailedError:
        message = (
            "The current release was validated, and no matching GPU was there to run the new engine, so the "
            "current one stays. Run on a cluster that has the GPU, or delete the variant's current.json to "
            "accept an engine that is only built."
        )
        return StageFailedError("validate", Failure("unschedulable", message))

    def _manifest(self) -> Manifest:
        recipe, row, prepared = self.recipe, self.row, self.candidate.prepared
        source = prepared.source.artifact
        return Manifest(
            **self.variant._asdict(),
            backend=recipe.target.backend,
            status=self.status,
            run_id=self.run_id,
            files=self.files,
            source={
                "digest": source.digest,
                "files": {path: blob.sha256 for path, blob in source.files.items()},
                "commit": prepared.source.info.get("commit"),
                "graph": float_graph(prepared),
            },
            versions=library_versions(),
            hardware={"gpu": recipe.target.gpu, "compute_capability": recipe.compute_capability},
            built_for=self.built_for,
            signature=prepared.described.info["signature"],
            passes={
                **prepared.rewritten.info.get("passes", {}),
                **self.candidate.lowered.info.get("passes", {}),
            },
            tolerance=without_locations(
                recipe.tolerance.model_dump(mode="json", exclude={"metric": {"args"}})
            ),
            metrics=self.candidate.measured.info["metrics"],
            validation_data=row.validation_data,
            validated_on=row.validated_on,
            latency_ms=row.latency_ms,
            quantized_share=row.quantized_share,
            calibration_samples=row.calibration_samples,
        )
