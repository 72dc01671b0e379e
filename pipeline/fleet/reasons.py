"""Why a stage has to run, in the user's terms."""

# The fields of stages that are not named as a key of the zoo is.
_FIELDS = {
    "its files": ("files", "location", "commit"),
    "the checkpoint": ("source", "loading"),
    "your code": ("code",),
    "the model's inputs": ("signature",),
    "the preprocessing": ("preprocess", "tokenizer"),
    "the calibration data": ("calibration", "calibration_samples"),
    "the validation data": ("validation", "validation_samples"),
    "the samples": ("samples", "corners", "outlines", "shard"),
    "the graph": ("graph", "template", "exported", "rewritten", "lowered", "exact", "variant", "chosen"),
    "what calibration measured": ("statistics", "ranges", "shards"),
    "the tolerance or the samples that it is tried on": ("audition",),
    "the choice of scales": ("scheme",),
    "what it is compared with": ("evidence", "reference", "real_outputs"),
    "the builder or its GPU": ("probe", "driver_version", "pinned_version", "compute_capability"),
    "the engine": ("built",),
    "convert-fleet itself": ("convert-fleet's code",),
    "a library's version": ("library versions",),
}
_SAID = {field: words for words, fields in _FIELDS.items() for field in fields}


def why_it_runs(changed_fields: list[str] | None) -> str:
    if changed_fields is None:
        return "new"
    if not changed_fields:
        return "its cached result is missing or corrupt"
    *others, last = dict.fromkeys(_SAID.get(name, f"`{name}`") for name in changed_fields)
    return f"{', '.join(others)} and {last} changed" if others else f"{last} changed"
