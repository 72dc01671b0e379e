"""Reading the labelled set of one graph."""

import asyncio
from dataclasses import replace

from pipeline.conversion.checkpoint.adapters.files import only
from pipeline.conversion.context import Steps
from pipeline.conversion.data.labels.finding.finding_stage import FindLabels
from pipeline.conversion.data.labels.stage import Labelled, LabelledEntry, LabelledSamples
from pipeline.conversion.data.steps import Reader, drawn_for_calibration, entry, reader_of
from pipeline.core.errors import ModelError
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Data, Factory, Model

_MOST_BYTES = 2**31  # of inputs, unless the zoo says how many samples it wants
_MOST_GENERATED = 1000  # each takes a call for every token


async def labelled(
    steps: Steps,
    model: Model,
    described: Artifact,
    graph: str,
    metric: str | None,
    samples: Artifact,
    *,
    generates: bool = False,
) -> Eventual[Labelled]:
    """`metric` is None for a user's own. `samples` are the graph's, of which calibration's are left out."""
    data = model.data
    if not (data.validation or data.calibration):
        raise ModelError("The model has no data to be scored on", "Add `data: {validation: ...}`.")
    reads_labels = data.labels is not None and metric != "retrieval_overlap"
    reader, limit = reader_of(model, described, graph, generates), _limit(model, samples, generates)
    calibration = samples.subfolder("calibration")
    spare = 0 if data.validation else model.calibration.samples

    async def opened(written: str | Factory | None, count: int, part: str) -> LabelledEntry | None:
        if not (found := await entry(steps, reader, data, written, count, part)):
            return None
        return await _with_labels(steps, reader, data, LabelledEntry(found, count), part, reads_labels)

    # The search reads its labels, and reading it again shows that what is held out is the same each time.
    to_search = data.calibration if (reads_labels or not data.validation) and not generates else None
    scored, searched = await asyncio.gather(
        opened(data.validation or data.calibration, limit + spare, "labelled data"),
        opened(to_search, drawn_for_calibration(model), "calibration data"),
    )
    assert scored
    stage = LabelledSamples(
        scored,
        searched,
        calibration,
        limit,
        is_held_out=not data.validation,
        reads_labels=reads_labels,
        metric=metric,
        classes=data.labels.classes if data.labels else (),
        own_classes=only(described.subfolder("assets"), "labels.json"),
        **reader,
    )
    return await steps.run(stage)


def _limit(model: Model, samples: Artifact, generates: bool) -> int:
    """The validation samples show how large one is."""
    wanted = model.quality.samples
    if "samples" in model.quality.model_fields_set:
        return wanted
    fitting = _MOST_BYTES * model.validation.samples // max(samples.subfolder("validation").size, 1)
    return min(wanted, max(fitting, model.validation.samples), _MOST_GENERATED if generates else wanted)


async def _with_labels(
    steps: Steps, reader: Reader, data: Data, found: LabelledEntry, part: str, reads_labels: bool
) -> LabelledEntry:
    place, uri = found.data.labels, found.data.uri
    listing = await steps.listing(uri, part) if uri else None
    if listing and len(listing.files) > 1:
        finding = FindLabels(
            listing.digest_of_names_and_sizes, listing.files, uri, place, reads_labels, **reader
        )
        result = await steps.run(finding, part=part)
        if not result.info:
            return replace(found, file=result.artifact)
        found = replace(found, found=result.info.found)
        if subset := result.info.label_files:
            fetched = await steps.fetch(listing.only(subset, "labels"), f"labels of the {part}")
            return replace(found, file=fetched.artifact, file_uri=uri, columns=place.columns)
    if reads_labels and place.has_file and data.labels and data.labels.file:
        fetched = await steps.fetch(data.labels.file, "labels")
        return replace(found, file=fetched.artifact, file_uri=data.labels.file, columns=data.labels.column)
    return found
