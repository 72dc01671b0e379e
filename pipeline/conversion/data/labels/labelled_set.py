"""Drawing the labelled set, and writing its batches with their labels."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from pipeline.conversion.data.batches.batching import batches_with_samples, digest_in_batch, rows_of
from pipeline.conversion.data.batches.spool import Parked, digest_of_arrays
from pipeline.conversion.data.encoder import Encoder
from pipeline.conversion.data.labels.finding.files import no_such_column
from pipeline.conversion.data.labels.finding.matching import from_files, from_folders
from pipeline.conversion.data.labels.meaning.classes import Known
from pipeline.conversion.data.labels.meaning.interpreter import Interpreter
from pipeline.conversion.data.labels.meaning.kinds import kind_of
from pipeline.conversion.data.labels.stage import Labelled, LabelledEntry, LabelledSamples
from pipeline.conversion.data.readers.labelling import Labelling
from pipeline.conversion.data.readers.spread import spread
from pipeline.conversion.data.records import FileSource, Noted, SampleError
from pipeline.core.batches import Arrays, Batch, read_batches, write_batches
from pipeline.core.errors import ModelError
from pipeline.core.labels import write_labels
from pipeline.core.wording import plural
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.workspace import Workspace

_BYTES_A_FILE = 2**25


def write_labelled_set(stage: LabelledSamples, workspace: Workspace, spool: IO[bytes]) -> Labelled:
    encoder, source, warnings = stage.encoder(workspace), _name(stage.scored), []
    read = partial(_read, stage, workspace, encoder, spool)
    drawn, labels = read(stage.scored, is_for_score=True)
    calibration: list[Parked] = []
    try:
        calibration = read(stage.calibration, is_for_score=False)[0] if stage.calibration else []
    except ModelError as error:
        if stage.is_held_out:
            raise
        warnings.append(f"The labels of the calibration data went unused. {error}")

    digest = partial(digest_in_batch, layout=encoder.layout, padding=encoder.padding)
    by_digest = {digest(parked): parked for parked in calibration}
    seen = {_digest(row) for rows in _calibration_rows(stage, workspace, encoder) for row in rows}
    if stage.is_held_out and stage.calibration and not seen <= by_digest.keys():
        raise ModelError(
            f"{source} gives other samples each time, so those that were calibrated on cannot be left out",
            "Seed it and turn off random augmentation, or give `data.validation`.",
        )
    unseen = [parked for parked in drawn if digest(parked) not in seen]
    if (overlap := len(drawn) - len(unseen)) and not stage.is_held_out:
        warnings.append(
            f"The score leaves out {plural(overlap, 'sample')} that the calibration data has too."
        )
    if not unseen:
        raise ModelError(
            f"Every sample of {source} that could be scored is calibrated on",
            "Give `data.validation` others.",
        )
    unseen = [unseen[position] for position in spread(len(unseen), stage.limit)]
    files, listed = stage.scored.data.content, stage.scored.found.files
    available = listed if not isinstance(files, Code) and len(files.files) < listed else labels.held
    folder = workspace.out / "scored"
    if not stage.reads_labels:
        batches = batches_with_samples(unseen, encoder.layout, encoder.padding)
        count = write_batches(folder, (batch for batch, _ in batches), _BYTES_A_FILE)
        return Labelled(count, available, None, [], False, 0, warnings)

    interpret = _interpreter(stage, workspace, encoder, drawn, calibration, labels)
    count = write_batches(folder, _scored(unseen, encoder, interpret, folder), _BYTES_A_FILE)
    if not count:
        raise ModelError(f"No sample of {source} has a label", "Fill them in. A class of -1 stands for none.")
    if unlabelled := labels.unlabelled + len(unseen) - count:
        cut = ", or its answer lies where the text is cut off" if interpret.kind == "spans" else ""
        warnings.append(
            f"The score leaves out {plural(unlabelled, 'sample')} of {source}: each has no label{cut}."
        )
    try:
        searched = _write_calibration_labels(stage, workspace, encoder, by_digest, interpret)
    except ModelError as error:
        searched = 0
        warnings.append(f"The labels of the calibration data went unused. {error}")
    if (classes := interpret.classes).names:
        (workspace.out / "labels.json").write_text(json.dumps(classes.names))
    return Labelled(count, available, interpret.kind, classes.names, classes.are_sorted, searched, warnings)


def _name(entry: LabelledEntry) -> str:
    return entry.data.content.entry if isinstance(entry.data.content, Code) else entry.data.uri


def _digest(row: Arrays) -> bytes:
    return digest_of_arrays(row.values())


def _read(
    stage: LabelledSamples,
    workspace: Workspace,
    encoder: Encoder,
    spool: IO[bytes],
    entry: LabelledEntry,
    is_for_score: bool,
) -> tuple[list[Parked], Labelling]:
    labels = Labelling(entry.data.labels, stage.reads_labels, is_for_score)
    with entry.data.opened(workspace) as source:
        if entry.file is not None:
            if not isinstance(source, FileSource):
                raise ModelError(
                    f"{entry.file_uri} cannot be matched with the samples of {source}",
                    "Yield each sample with its label, and write `labels: label`.",
                )
            files = FileSource(workspace.open(entry.file), entry.file_uri).files()
            labels.attach = partial(from_files, source.folder, files, entry.columns)
        elif isinstance(source, FileSource) and entry.found.class_level is not None:
            labels.attach = partial(from_folders, source.folder, entry.found.class_level)
        drawn = encoder.read(source, entry.limit, spool, labels)
    if not drawn:
        raise _no_labels(entry, labels).at(_name(entry))
    if is_for_score and stage.reads_labels and not all(parked.load().stackable for parked in drawn):
        raise ModelError(
            f"{_name(entry)} gives whole calls, whose samples cannot be told apart",
            "Give one sample at a time, with its label.",
        )
    return drawn, labels


def _no_labels(entry: LabelledEntry, labels: Labelling) -> SampleError:
    if entry.file is not None:
        return SampleError(
            f"{entry.file_uri} has a label for none of its samples",
            "Name each label as its sample's file is.",
        )
    if labels.columns_seen:
        return no_such_column(labels.place.columns, labels.columns_seen)
    return SampleError(
        f"none of its samples has a label under '{labels.place.columns[0]}'",
        "Add them, or name their file, as in `data: {labels: y.npy}`. A factory yields (input, label).",
    )


def _noted(samples: list[Parked]) -> Iterator[Noted]:
    return filter(None, (parked.noted() for parked in samples))


def _interpreter(
    stage: LabelledSamples,
    workspace: Workspace,
    encoder: Encoder,
    drawn: list[Parked],
    calibration: list[Parked],
    labels: Labelling,
) -> Interpreter:
    own = workspace.open(stage.own_classes) / "labels.json" if stage.own_classes.files else None
    known = Known(
        stage.classes,
        list(map(str, json.loads(own.read_bytes()))) if own else (),
        stage.scored.found.class_folders,
        labels.class_names,
        {noted.label for noted in _noted(calibration) if isinstance(noted.label, str)},
        stage.scored.columns or labels.place.columns,
    )
    hears = encoder.preprocessor is not None and encoder.preprocessor.takes == "audio"
    preprocess = workspace.open(stage.preprocess) if stage.preprocess.files else None
    try:
        kind = kind_of(_noted(drawn), stage.metric, writes=stage.generates, hears=hears)
        return Interpreter(kind, partial(_noted, drawn), known, encoder, preprocess)
    except SampleError as error:
        raise error.at(stage.scored.file_uri or _name(stage.scored)) from None


def _scored(samples: list[Parked], encoder: Encoder, interpret: Interpreter, folder: Path) -> Iterator[Batch]:
    """A batch is stacked again if one of its labels turns out to stand for none."""
    written = 0
    for batch, members in batches_with_samples(samples, encoder.layout, encoder.padding):
        rows = zip(_noted(members), rows_of(batch, encoder.layout), strict=True)
        found = dict(zip(members, (interpret(noted, row) for noted, row in rows), strict=True))
        kept = [parked for parked in members if found[parked] is not None]
        stacked = batches_with_samples(kept, encoder.layout, encoder.padding)
        for part, own in [(batch, members)] if len(kept) == len(members) else stacked:
            write_labels(folder, written, [found[parked] for parked in own])
            yield replace(part, name=str(written))
            written += 1


def _calibration_rows(
    stage: LabelledSamples, workspace: Workspace, encoder: Encoder
) -> Iterator[list[Arrays]]:
    if stage.calibrated.files:
        yield from (
            rows_of(batch, encoder.layout) for batch in read_batches(workspace.open(stage.calibrated))
        )


def _write_calibration_labels(
    stage: LabelledSamples,
    workspace: Workspace,
    encoder: Encoder,
    by_digest: dict[bytes, Parked],
    interpret: Interpreter,
) -> int:
    def label_of(row: Arrays) -> Any:
        parked = by_digest.get(_digest(row))
        return interpret(noted, row) if parked and (noted := parked.noted()) else None

    batches = [list(map(label_of, rows)) for rows in _calibration_rows(stage, workspace, encoder)]
    count = sum(label is not None for labels in batches for label in labels)
    for position, labels in enumerate(batches if count else ()):
        write_labels(workspace.out / "calibration", position, labels)
    return count
