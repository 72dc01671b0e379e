"""Why a stage has to run, in the user's terms."""

from pipeline.scheduler.history import PastStage
from pipeline.scheduler.results import Eventual
from pipeline.scheduler.stage import Stage, found_in
from pipeline.store.artifact import Artifact

# The fields of stages that are not named as a key of the zoo is.
_FIELDS = {
    "its files": ("files", "location", "commit"),
    "the names or sizes of its files": ("names_and_sizes",),
    "the files that were drawn": ("drawn",),
    "the number of samples": ("limit",),
    "the checkpoint": ("source", "loading", "task"),
    "the adapter": ("adapter",),
    "your code": ("code",),
    "the model's inputs": ("signature",),
    "the preprocessing": ("preprocess", "tokenizer"),
    "the calibration data": ("calibration", "calibration_samples"),
    "the validation data": ("validation", "validation_samples"),
    "the samples": ("samples", "corners", "outlines", "shard"),
    "the graph": ("graph", "template", "exported", "rewritten", "lowered", "exact", "variant", "chosen"),
    "what calibration measured": ("statistics", "ranges", "shards"),
    "the tolerance or its trial samples": ("audition",),
    "the choice of scales": ("scheme",),
    "what it is compared with": ("evidence", "reference", "real_outputs", "answers"),
    "the builder or its GPU": ("probe", "driver_version", "pinned_version", "compute_capability", "also_for"),
    "the engine": ("built",),
    "convert-fleet itself": ("convert-fleet's code",),
    "a library's version": ("library versions",),
}
_SAID = {field: words for words, fields in _FIELDS.items() for field in fields}


def why_it_runs(stage: Stage, parts: dict[str, str], result: Eventual, before: PastStage | None) -> str:
    if before is None:
        return "new"
    changed_fields = [name for name, part in parts.items() if before.parts.get(name, part) != part]
    if not changed_fields:
        return "its cached result is missing or corrupt"
    if all(_SAID.get(name) == "its files" for name in changed_fields):  # only their content can tell
        if result.artifact.pending:
            return "its files may have changed"
        if result.artifact.digest == before.digest:
            return "its files were saved again or moved, with the same content"
    # In a plan, what an earlier stage has yet to make may well come out as it was.
    known = [name for name in changed_fields if not _is_pending(getattr(stage, name, None))]
    if not known:
        return "an earlier stage runs"
    *others, last = dict.fromkeys(_SAID.get(name, f"`{name}`") for name in known)
    return f"{', '.join(others)} and {last} changed" if others else f"{last} changed"


def _is_pending(field: object) -> bool:
    items = field if isinstance(field, tuple) else (field,)
    return any(artifact.pending for item in items for artifact in found_in(item, Artifact))
