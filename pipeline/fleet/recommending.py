"""Recommending a variant for each of a model's targets, once all its variants have ended."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from pipeline.conversion.release.compatibility import call_breaks
from pipeline.conversion.release.recommend import Candidate, choose
from pipeline.conversion.release.standing import Standing
from pipeline.conversion.release.steps import ThisRun
from pipeline.conversion.release.withdrawals import same_checkpoint
from pipeline.core.variants import Precision, Variant
from pipeline.fleet.published import InService
from pipeline.reports.release_row import release_row
from pipeline.reports.rows import VariantRow
from pipeline.runtime.recommendation import Recommendation, write_recommendation

_NONE_IS_FIT = "No variant is fit to deploy, so the last recommendation stays."
_STAYS = "This run made no release of it. Its current one stays recommended."


def recommend(rows: Sequence[VariantRow], found: InService, run: ThisRun, zoo: str) -> bool:
    """Marks the rows, which are one model's. Returns whether it wrote anything."""
    has_written = False
    for target in dict.fromkeys(row.target for row in rows):
        own, last = (
            {row.precision: row for row in rows if row.target == target},
            found.recommendations.get(target),
        )
        fit = _fit_releases(own, found, target, zoo)
        if not (chosen := _recommendation(own, fit, last, zoo)):
            continue
        row = own.get(chosen.precision)
        if last and row and not run.accept_breaking and (breaks := _breaks(found, last, row.variant)):
            chosen = last
            row.warnings.append(
                f"It is not recommended, as it would break the callers of {last.precision}: "
                f"{'; '.join(breaks)}. If they are ready for that, run with --accept-breaking."
            )
        # Signing it anew keeps an earlier run from replacing it.
        if chosen != last or run.overlaps:
            chosen = write_recommendation(run.output, rows[0].model, target, replace(chosen, run_id=run.id))
            has_written = True
        if chosen.precision in fit and (row := own.get(chosen.precision)):
            row.recommended, row.recommended_reason = row.ok, chosen.reason if row.ok else _STAYS
    return has_written


def _breaks(found: InService, last: Recommendation, wanted: Variant) -> list[str]:
    """A variant that is new has no callers of its own, but it takes over those of the target's folder."""
    served = wanted._replace(precision=last.precision)
    old, new = map(found.published.standings.get, (served, wanted))
    if served == wanted or not (old and new and old.is_whole) or served in found.withdrawn:
        return []
    return call_breaks(old.manifest, new.manifest)


def _fit_releases(
    rows: Mapping[Precision, VariantRow], found: InService, target: str, zoo: str
) -> dict[Precision, Standing]:
    """One that has left this zoo is unfit. One that another zoo recommended is for that zoo to judge."""
    last = found.recommendations.get(target)
    listed = {name for name, row in rows.items() if not row.deployed_error}
    if last and last.zoo != zoo and last.precision not in rows:
        listed.add(last.precision)
    return {
        variant.precision: standing
        for variant, standing in found.published.standings.items()
        if variant.target == target and variant.precision in listed
        if standing.is_whole and variant not in found.withdrawn
    }


def _recommendation(
    rows: Mapping[Precision, VariantRow],
    fit: Mapping[Precision, Standing],
    last: Recommendation | None,
    zoo: str,
) -> Recommendation | None:
    if not fit:
        return last and replace(last, reason=_NONE_IS_FIT)
    timed = {name: round(row.speedup, 3) for name, row in rows.items() if row.ok and row.speedup}
    speedups = (last.speedups if last else {}) | timed
    if last and last.precision in fit and not any(rows[name].ok for name in fit.keys() & rows.keys()):
        return last  # this run has learnt nothing
    candidates = []
    for name in _contenders(rows, fit, last):
        recorded = release_row(fit[name].current.release, fit[name].manifest)
        candidates.append(
            Candidate(name, recorded.artifact_bytes or 1, recorded.latency_ms, speedups.get(name))
        )
    precision, reason = choose(candidates, last)
    if last is None:
        return Recommendation(precision, reason, zoo=zoo, speedups=speedups)
    return Recommendation(precision, reason, last.run_id, zoo if precision in rows else last.zoo, speedups)


def _contenders(
    rows: Mapping[Precision, VariantRow], fit: Mapping[Precision, Standing], last: Recommendation | None
) -> list[Precision]:
    """Those that passed, and of one checkpoint: speed must never decide which weights are served."""
    passed = [name for name in fit if name in rows and rows[name].ok] or list(fit)
    newest = max((fit[name].manifest for name in passed), key=lambda manifest: manifest.run_id)
    contenders = [name for name in passed if same_checkpoint(fit[name].manifest, newest)]
    if last is None or last.precision in passed or last.precision not in fit:
        return contenders
    # A lost worker or a GPU that is away says nothing against the variant that is being served.
    held, status = (
        fit[last.precision].manifest,
        rows[last.precision].status if last.precision in rows else None,
    )
    is_same_model = same_checkpoint(held, newest) and held.source.graph == newest.source.graph
    alone_has_run = status == "unschedulable" and all(
        fit[name].current.status == "built" for name in contenders
    )
    stays = status != "rejected" and (is_same_model or alone_has_run)
    return [*contenders, last.precision] if stays else contenders
