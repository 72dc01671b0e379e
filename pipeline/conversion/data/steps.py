"""Reading a model's data into the samples of one graph."""

import asyncio
from typing import TypedDict

from pipeline.conversion.context import Steps
from pipeline.conversion.data.choice_stage import ChooseFiles, HoldOneSampleEach
from pipeline.conversion.data.records import NO_LABELS, LabelPlace
from pipeline.conversion.data.samples_stage import DataEntry, Sampled, Samples
from pipeline.scheduler.inputs.fetch_stage import Subset
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Data, Factory, Model


class Reader(TypedDict):
    """The fields of every `DataStage`."""

    signature: Artifact
    preprocess: Artifact
    columns: tuple[str, ...]
    graph: str
    generates: bool


def reader_of(model: Model, described: Artifact, graph: str, generates: bool) -> Reader:
    return Reader(
        signature=described.subfolder("signature"),
        preprocess=described.subfolder("assets/preprocess"),
        columns=model.data.columns,
        graph=graph,
        generates=generates,
    )


async def sample(
    steps: Steps, model: Model, described: Artifact, graph: str, *, generates: bool = False
) -> Eventual[Sampled]:
    """Reads nothing of the weights, so the fine-tunes of one architecture share their samples."""
    data, to_calibrate, to_validate = model.data, model.calibration.samples, model.validation.samples
    reader = reader_of(model, described, graph, generates)
    calibration, validation = await asyncio.gather(
        entry(steps, reader, data, data.calibration, drawn_for_calibration(model), "calibration data"),
        entry(steps, reader, data, data.validation, to_validate, "validation data"),
    )
    return await steps.run(
        Samples(calibration, validation, to_calibrate if calibration else 0, to_validate, **reader)
    )


def drawn_for_calibration(model: Model) -> int:
    """With those that are held out."""
    return model.calibration.samples + (0 if model.data.validation else model.validation.samples)


async def entry(
    steps: Steps, reader: Reader, data: Data, written: str | Factory | None, limit: int, part: str
) -> DataEntry | None:
    """`written` is the calibration or the validation data."""
    if written is None:
        return None
    labels = _place_of_labels(data, written)
    if isinstance(written, Factory):
        return DataEntry(await steps.code(written.factory, written.args), labels=labels)
    return await _files_to_read(steps, reader, written, labels, limit, part)


def _place_of_labels(data: Data, written: str | Factory) -> LabelPlace:
    """A file of labels belongs to the data that is scored. A column may be in the calibration data too."""
    if data.labels is None:
        return NO_LABELS
    is_scored, file = written == (data.validation or data.calibration), data.labels.file
    folder = f"{str(written).rstrip('/')}/"
    inside = file.removeprefix(folder) if file and file.startswith(folder) else ""
    return LabelPlace(() if file else data.labels.column, is_scored, is_scored and bool(file), inside)


async def _files_to_read(
    steps: Steps, reader: Reader, uri: str, labels: LabelPlace, limit: int, part: str
) -> DataEntry:
    """Fetches only the files that `limit` samples come from, where that can be told without the rest."""
    listing = await steps.listing(uri, part)
    if len(listing.files) == 1:
        return DataEntry((await steps.fetch(listing, part)).artifact, uri, labels=labels)
    choosing = ChooseFiles(listing.digest_of_names_and_sizes, limit, listing.files, uri, labels, **reader)
    chosen = await steps.run(choosing, part=part)
    if not (choice := chosen.info):
        return DataEntry(chosen.artifact, uri, labels=labels)

    async def fetch(subset: Subset, label: str) -> Artifact:
        return (await steps.fetch(listing.only(subset, f"{reader['graph']} {limit}"), label)).artifact

    async def if_one_sample_each(subset: Subset | None, label: str) -> Artifact | None:
        if subset is None:
            return None
        files = await fetch(subset, label)
        answer = await steps.run(HoldOneSampleEach(files, uri, labels, **reader), part=label)
        return None if answer.info is False else files  # a plan goes on as if they did

    # The first question spares drawing from shards, which would then be fetched twice.
    may_draw = await if_one_sample_each(choice.smallest_and_largest, f"smallest and largest {part}")
    drawn = may_draw and await if_one_sample_each(choice.drawn, f"drawn {part}")
    return DataEntry(drawn or await fetch(choice.to_read, part), uri, choice.strays, labels)
