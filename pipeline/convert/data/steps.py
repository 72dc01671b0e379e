"""Reading a model's data into the samples of one graph."""

import asyncio
from typing import TypedDict

from pipeline.convert.context import Steps
from pipeline.convert.data.choice_stage import ChooseFiles, HoldOneSampleEach
from pipeline.convert.data.samples_stage import DataEntry, Sampled, Samples
from pipeline.scheduler.inputs.fetch_stage import Subset
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Factory, Model


class _Reader(TypedDict):
    """The fields of every `DataStage`."""

    signature: Artifact
    preprocess: Artifact
    columns: tuple[str, ...]
    graph: str
    generates: bool


async def sample(
    steps: Steps, model: Model, described: Artifact, graph: str, *, generates: bool = False
) -> Eventual[Sampled]:
    """Reads nothing of the weights, so the fine-tunes of one architecture share their samples."""
    data, to_calibrate, to_validate = model.data, model.calibration.samples, model.validation.samples
    reader = _Reader(
        signature=described.subfolder("signature"),
        preprocess=described.subfolder("assets/preprocess"),
        columns=data.columns,
        graph=graph,
        generates=generates,
    )
    to_hold_out = 0 if data.validation else to_validate
    calibration, validation = await asyncio.gather(
        _entry(steps, reader, data.calibration, to_calibrate + to_hold_out, "calibration data"),
        _entry(steps, reader, data.validation, to_validate, "validation data"),
    )
    return await steps.run(
        Samples(calibration, validation, to_calibrate if calibration else 0, to_validate, **reader)
    )


async def _entry(
    steps: Steps, reader: _Reader, written: str | Factory | None, limit: int, part: str
) -> DataEntry | None:
    if written is None:
        return None
    if isinstance(written, Factory):
        return DataEntry(await steps.code(written.factory, written.args))
    return await _files_to_read(steps, reader, written, limit, part)


async def _files_to_read(steps: Steps, reader: _Reader, uri: str, limit: int, part: str) -> DataEntry:
    """Fetches only the files that `limit` samples come from, where that can be told without the rest."""
    listing = await steps.listing(uri, part)
    if len(listing.files) == 1:
        return DataEntry((await steps.fetch(listing, part)).artifact, uri)
    choosing = ChooseFiles(listing.digest_of_names_and_sizes, limit, listing.files, uri, **reader)
    chosen = await steps.run(choosing, part=part)
    if not (choice := chosen.info):
        return DataEntry(chosen.artifact, uri)

    async def fetch(subset: Subset, label: str) -> Artifact:
        return (await steps.fetch(listing.only(subset, f"{reader['graph']} {limit}"), label)).artifact

    async def if_one_sample_each(subset: Subset | None, label: str) -> Artifact | None:
        if subset is None:
            return None
        files = await fetch(subset, label)
        answer = await steps.run(HoldOneSampleEach(files, uri, **reader), part=label)
        return None if answer.info is False else files  # a plan goes on as if they did

    # The first question spares drawing from shards, which would then be fetched twice.
    may_draw = await if_one_sample_each(choice.smallest_and_largest, f"smallest and largest {part}")
    drawn = may_draw and await if_one_sample_each(choice.drawn, f"drawn {part}")
    return DataEntry(drawn or await fetch(choice.to_read, part), uri, choice.strays)
