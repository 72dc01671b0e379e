"""Noticing that a `*` source has lost matches since the last run."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import islice

from pipeline.errors import FleetError
from pipeline.planning.expansion import Listed
from pipeline.reports.diff import MAX_RUNS_BACK
from pipeline.reports.files import read_run, recorded_runs
from pipeline.reports.wording import plural, some_of
from pipeline.store import Store
from pipeline.zoo.names import MATCH
from pipeline.zoo.schema import Zoo

_MAX_NAMES = 100


def vanished_matches(store: Store, zoo: Zoo, listed: Sequence[Listed], only: Sequence[str]) -> list[str]:
    """A warning for each pattern that no longer gives some of the models that it gave."""
    patterns = [model for model in zoo.models if "*" in model.source]
    if not patterns:
        return []
    gone = _last_models(store, zoo.path) - {each.model.name for each in listed}
    gone = {name for name in gone if not only or any(fnmatchcase(name, glob) for glob in only)}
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


def _last_models(store: Store, zoo_path: str) -> set[str]:
    """Those of the last run that listed all of this zoo, and of the partial ones since."""
    by_zoo: dict[str, set[str]] = {}
    ended = set()
    for run_id in islice(recorded_runs(store), MAX_RUNS_BACK):
        with suppress(FleetError):
            run = read_run(store, run_id, with_stages=False, with_layers=False)
            zoo, names = run.zoo or zoo_path, {row.model for row in run.variants}
            if zoo not in ended:
                by_zoo.setdefault(zoo, set()).update(name for name in names if MATCH not in name)
            if names and not run.only and not any(MATCH in name for name in names):
                ended.add(zoo)
            if zoo_path in ended:
                break
    # A zoo that has no run here may have moved, as it does with each --working-dir.
    return by_zoo.get(zoo_path, next(iter(by_zoo.values()), set()))
