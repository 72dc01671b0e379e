"""Noticing that a `*` source has lost matches since the last run."""

import re
from collections.abc import Sequence

from pipeline.core.wording import plural, some_of
from pipeline.fleet.conversion import variants_of
from pipeline.fleet.expansion import Listed
from pipeline.reports.diff import MAX_RUNS_BACK
from pipeline.reports.past_runs import PastRun, read_past_run
from pipeline.runtime.run_ids import run_ids
from pipeline.store import Store
from pipeline.zoo.names import MATCH, is_chosen
from pipeline.zoo.schema import Zoo

_MAX_NAMES = 100


def vanished_matches(store: Store, zoo: Zoo, listed: Sequence[Listed], only: Sequence[str]) -> list[str]:
    """A warning for each pattern that no longer gives some of the models that it gave."""
    patterns = [model for model in zoo.models if "*" in model.source]
    if not patterns:
        return []
    variants = frozenset(variant for each in listed for variant in variants_of(each.model))
    this_run = PastRun("", zoo.path, interrupted=False, is_full=not only, variants=variants)
    gone = {name for name in _last_models(store, this_run) if is_chosen(name, only)}
    gone -= {variant.model for variant in variants}
    warnings = []
    # A name that fits several patterns is put down to the one that spells out most of it.
    for model in sorted(patterns, key=lambda model: -len(model.name)):
        fits = re.compile(".+".join(map(re.escape, model.name.split(MATCH))))
        if names := sorted(filter(fits.fullmatch, gone)):
            gone -= set(names)
            warnings.append(
                f"{plural(len(names), 'model')} of the last run vanished from {model.source}: "
                f"{some_of(names, _MAX_NAMES)}. Their releases stay, and no run judges them."
            )
    return warnings


def _last_models(store: Store, this_run: PastRun) -> set[str]:
    """Those of the last run that listed all of this zoo, and of the partial ones since."""
    models: set[str] = set()
    for run_id in run_ids(store)[::-1][:MAX_RUNS_BACK]:
        if (run := read_past_run(store, run_id)) and this_run.has_the_zoo_of(run):
            names = {variant.model for variant in run.variants}
            models |= {name for name in names if MATCH not in name}
            if run.is_full and names <= models:
                break
    return models
