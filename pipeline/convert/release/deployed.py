"""Judging a variant's current release again, when nothing replaces it."""

import math
from contextlib import suppress
from typing import Any

import msgspec

from pipeline.convert.context import Prepared
from pipeline.convert.recipe import VariantRecipe
from pipeline.convert.release.compatibility import input_breaks
from pipeline.convert.release.publish_stage import Publish
from pipeline.convert.validate.check_stage import Check
from pipeline.convert.validate.remeasure_stage import Remeasure
from pipeline.convert.validate.validate_stage import Validate
from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.signature import Signature
from pipeline.core.variants import Precision
from pipeline.core.wording import first_line, some_of
from pipeline.fleet.model_steps import StageFailedError
from pipeline.fleet.published import Standing, has_signal
from pipeline.runtime.judging.figures import Metrics, output_called
from pipeline.runtime.judging.verdict import judge
from pipeline.runtime.runners.traits import TRAITS
from pipeline.scheduler.stage import Stage
from pipeline.store.artifact import Artifact, Result
from pipeline.zoo.schema import Tolerance

_STILL_DEPLOYED = "The current release no longer passes, and is still deployed."
_MISSES_SHOWN = 3
_FEWEST_SAMPLES = 8


async def judge_deployed(recipe: VariantRecipe, standing: Standing, prepared: Prepared | None) -> None:
    """Leaves the verdict in the recipe's row, which already says what became of the candidate."""
    row = recipe.row
    if standing.shows_samples and recipe.steps.model.golden != "validation":
        row.warnings.append(
            "The current release stays, and its golden cases hold samples of the model's data."
        )
    if standing.shows_args:
        row.warnings.append("The current release stays, and its manifest holds the `args` of a metric.")
    fault = await _fault(recipe, standing, prepared)
    if fault is None:
        return
    row.deployed_error = f"Release {standing.current.release[:12]} {fault}"
    row.error = " ".join(filter(None, (_STILL_DEPLOYED, row.error)))
    if row.ok:
        row.status, row.failed_stage, row.release = "rejected", Publish.name, None


async def _fault(recipe: VariantRecipe, standing: Standing, prepared: Prepared | None) -> str | None:
    row = recipe.row
    if not standing.is_whole:
        return "has lost a file, or one was overwritten."
    if (
        row.status == "rejected"
        and row.failed_stage in (Check.name, Validate.name)
        and _holds(standing, recipe)
    ):
        return f"has the very files that were rejected. {first_line(row.error or '')}"
    undescribed = _undescribed_inputs(recipe, prepared)
    if prepared and not undescribed and _is_evidence_for(standing, prepared):
        try:
            return _worded(await _measured_misses(recipe, standing, prepared), "on today's data")
        except StageFailedError as error:
            row.warnings.append(f"The current release could not be measured again: {first_line(str(error))}")
    if _was_run_blind(standing, recipe.variant.precision, undescribed):
        return f"was only ever run on made-up inputs, which prove nothing of {recipe.variant.precision}."
    limits = _as_far_as_measured(recipe.tolerance, standing.metrics).limits
    if missed := judge(msgspec.convert(standing.metrics, Metrics), limits):
        return _worded(missed, "by the figures in its manifest")
    if has_signal(standing.metrics):
        return None
    with suppress(StageFailedError):
        if missed := await _golden_misses(recipe, standing):
            return _worded(missed, "on its own golden samples")
    row.warnings.append(
        "The current release stays, but its error against the signal was never measured on a validation set, "
        "and today's reference outputs are not its own."
    )
    return None


def _holds(standing: Standing, recipe: VariantRecipe) -> bool:
    files = recipe.judged.files
    return all(standing.files.get(path, {}).get("sha256") == blob.sha256 for path, blob in files.items())


def _undescribed_inputs(recipe: VariantRecipe, prepared: Prepared | None) -> list[str]:
    """Those whose made-up values say nothing of what this precision loses."""
    if prepared is None or recipe.variant.precision == "fp32":
        return []
    return prepared.samples.info.get("undescribed_inputs") or []


def _was_run_blind(standing: Standing, precision: Precision, undescribed: list[str]) -> bool:
    """A release from before the signal was measured got plain noise for each float input with no range."""
    if precision == "fp32" or standing.facts["validation_data"] != "random":
        return False
    return any(
        spec.name in undescribed or ("float" in spec.dtype and not has_signal(standing.metrics))
        for spec in Signature.from_json(standing.signature).inputs
        if not spec.value_range
    )


def _is_evidence_for(standing: Standing, prepared: Prepared) -> bool:
    """Whether today's samples and true outputs are those of the model that the release was made from."""
    if prepared.reference.pending or prepared.source.artifact.digest != standing.source_digest:
        return False
    today, then = map(Signature.from_json, (prepared.described.info["signature"], standing.signature))
    same_outputs = set(prepared.reference.info["outputs"]) == standing.metrics["outputs"].keys()
    return same_outputs and not input_breaks(today, then)


async def _measured_misses(recipe: VariantRecipe, standing: Standing, prepared: Prepared) -> list[str]:
    """Of its graph, on a CPU, as a candidate's is measured."""
    graph, evidence = standing.artifact(GRAPH_FILE), await recipe.gather_evidence(prepared)
    stage: Check | Validate = Check(graph, evidence)
    if not TRAITS[standing.backend].builds and recipe.variant.precision not in ("fp16", "bf16"):
        stage = Validate(standing.backend, Artifact(), graph, prepared.signature, evidence)
    measured = await _run(recipe, stage)
    if measured.pending:
        return []
    return judge(msgspec.convert(measured.info["metrics"], Metrics), recipe.tolerance.limits)


async def _golden_misses(recipe: VariantRecipe, standing: Standing) -> list[str]:
    """One batch cannot prove a release, but it does show a signal that is gone."""
    limit = recipe.tolerance.max_signal_error
    stage = Remeasure(standing.artifact(GRAPH_FILE), standing.artifact("golden/").subfolder("golden"))
    return [
        f"{output_called(name)} has signal error {error:.3g}, above max_signal_error {limit:g}"
        for name, figures in (await _run(recipe, stage)).info.get("outputs", {}).items()
        if limit is not None and figures.get("samples", 0) >= _FEWEST_SAMPLES
        if (error := figures.get("signal_error") or 0) > limit * (1 + 2 / math.sqrt(figures["samples"]))
    ]


async def _run(recipe: VariantRecipe, stage: Stage) -> Result:
    variant = recipe.variant
    return await recipe.steps.run(
        stage, target=variant.target, precision=variant.precision, part="current release"
    )


def _as_far_as_measured(tolerance: Tolerance, metrics: dict[str, Any]) -> Tolerance:
    """A limit on a figure that the release was published without says nothing about it."""
    known = {"max_signal_error": has_signal(metrics), "metric": "metric" in metrics}
    return tolerance.model_copy(update={limit: None for limit, is_known in known.items() if not is_known})


def _worded(missed: list[str], evidence: str) -> str | None:
    return f"misses the tolerance {evidence}: {some_of(missed, _MISSES_SHOWN, '; ')}." if missed else None
