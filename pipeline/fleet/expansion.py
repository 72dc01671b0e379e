"""The models that a run covers: `*` sources expanded, `--only` applied, and every source listed."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pipeline.core.errors import FleetError, UsageError
from pipeline.scheduler.inputs.listing import Listings
from pipeline.zoo.names import MATCH, folded, is_chosen, name_problem
from pipeline.zoo.schema import Model, Zoo


@dataclass(frozen=True)
class Listed:
    model: Model
    size: int = 0
    error: FleetError | None = None  # why it cannot start


async def list_models(zoo: Zoo, listings: Listings, only: Sequence[str]) -> list[Listed]:
    groups = await asyncio.gather(*(_expand(model, listings, only) for model in zoo.models))
    models = [listed for group in groups for listed in group]
    counts = Counter(folded(listed.model.name) for listed in models)
    models = [
        _refused_as_twin(listed) if counts[folded(listed.model.name)] > 1 else listed for listed in models
    ]
    for glob in only:
        if not any(fnmatchcase(listed.model.name, glob) or MATCH in listed.model.name for listed in models):
            raise UsageError(f"--only {glob} matches no model in {zoo.path}", "Check the names with `plan`.")
    return models


def _refused_as_twin(listed: Listed) -> Listed:
    """The zoo's own names differ, so a star has matched a file that gives another model's name."""
    cause = f"{listed.model.source} and another source would both be published as {listed.model.name!r}"
    return replace(listed, error=FleetError(cause, "Rename one of the two."))


async def _expand(model: Model, listings: Listings, only: Sequence[str]) -> list[Listed]:
    if "*" not in model.source:
        if not is_chosen(model.name, only):
            return []
        with suppress(FleetError):  # its fetch stage reports that
            return [Listed(model, (await listings.files(model.source)).size)]
        return [Listed(model)]
    try:
        matches = await listings.matches(model.source)
    except FleetError as error:
        start = model.name.partition(MATCH)[0]
        may_match = is_chosen(model.name, only) or any(glob.startswith(start) for glob in only)
        return [Listed(model, error=error)] if may_match else []
    models = []
    for text, listing in matches.items():
        if is_chosen(name := model.name.replace(MATCH, text), only):
            match = model.model_copy(update={"name": name, "source": listing.location})
            problem = name_problem(name)
            refusal = FleetError(f"{listing.location}: {problem}") if problem else None
            models.append(Listed(match, listing.size, refusal))
    return models
