"""The models that a run covers: `*` sources expanded, `--only` applied, and every source listed."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from pipeline.core.errors import FleetError, UsageError
from pipeline.scheduler.inputs.listing import Listings
from pipeline.zoo.names import MATCH, folded, name_problem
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
    def wanted(name: str) -> bool:
        return not only or any(fnmatchcase(name, glob) for glob in only)

    try:
        if "*" not in model.source:
            return [Listed(model, (await listings.files(model.source)).size)] if wanted(model.name) else []
        matches = await listings.matches(model.source)
    except FleetError as error:
        if "*" not in model.source:
            return [Listed(model)]  # its fetch stage reports the error
        return [Listed(model, error=error)] if _may_match(model.name, only) else []
    models = []
    for text, listing in matches.items():
        match = model.model_copy(update={"name": model.name.replace(MATCH, text), "source": listing.location})
        if wanted(match.name):
            problem = name_problem(match.name)
            models.append(
                Listed(match, listing.size, FleetError(f"{listing.location}: {problem}") if problem else None)
            )
    return models


def _may_match(template: str, only: Sequence[str]) -> bool:
    start = template.partition(MATCH)[0]
    return not only or any(glob.startswith(start) or fnmatchcase(template, glob) for glob in only)
