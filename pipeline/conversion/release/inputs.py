"""Digests of what a variant is made from, by which a release is known to be current."""

from collections import defaultdict
from typing import Any

from pipeline.conversion.attempt import Order
from pipeline.conversion.checkpoint.describe_stage import Describe
from pipeline.conversion.context import Taken
from pipeline.conversion.data.samples_stage import Samples
from pipeline.conversion.graph.export.export_stage import Bind, Export
from pipeline.conversion.validate.reference_stage import Reference
from pipeline.core.installed import installed_version
from pipeline.scheduler.results import MANY_FILES, Result
from pipeline.scheduler.stage import plain
from pipeline.scheduler.usercode.seen import Seen
from pipeline.store.artifact import digest_of

_LIBRARIES = (
    "convert-fleet",
    "torch",
    "onnx",
    "onnx-ir",
    "onnxscript",
    "onnxruntime",
    "transformers",
    "timm",
)
# Keys of a model that say where its inputs are, or how to run it, and not what comes out.
_NOT_OPTIONS = {"name", "source", "base", "targets", "precisions", "tolerance", "resources", "timeout"}
_MAKING_THE_MODEL = {stage.name for stage in (Describe, Samples, Export, Bind, Reference)}
_LOCATIONS = {"factory", "function", "tokenizer", "plugins"}


def library_versions() -> dict[str, str | None]:
    return {name: version for name in _LIBRARIES if (version := installed_version(name))}


def describe_inputs(reads: Taken, order: Order) -> dict[str, str]:
    """A digest for each kind of thing that a variant is made from."""
    model = order.model
    data = {
        part: digest for part, digest in reads.fetched.items() if not part.startswith(("source", "plugin"))
    }
    factories = {name: getattr(entry, "args", None) for name, entry in model.data if name != "labels"}
    options = model.model_dump(mode="json", exclude={*_NOT_OPTIONS, "data", "quality"})
    if model.is_scored:  # only then, so that other models keep the digests that their releases have
        labels = model.data.labels and model.data.labels.model_dump(mode="json", exclude={"file"})
        options["quality"] = [model.quality.model_dump(mode="json"), labels]
    target = order.target.model_dump(mode="json", exclude={"wait", "require"})
    named = (model.architecture, model.data.calibration, model.data.validation)
    code = [reads.code.get(getattr(entry, "factory", "")) for entry in named]
    read = _what_was_read(reads.observed)
    tolerance = order.tolerance.model_dump(
        mode="json", exclude={"max_kl"} if order.tolerance.max_kl is None else None
    )
    digests = {
        "source": digest_of(
            {part: digest for part, digest in reads.fetched.items() if part.startswith("source")}
        ),
        "code": digest_of([entry and [entry.entry, entry.files.digest] for entry in code]),
        "data": digest_of([data, plain(factories)]),
        "options": digest_of(without_locations([options, target, tolerance])),
        "versions": digest_of([library_versions(), order.traits.installed_version()]),
    }
    return digests | {kind: digest_of([digests[kind], sorted(found)]) for kind, found in read.items()}


def _what_was_read(observed: dict[tuple[str, ...], Result]) -> dict[str, set[str]]:
    """By content, for each kind of input. A result stands in for what could not be seen."""
    read: dict[str, set[str]] = defaultdict(set)
    for (stage, *_), result in observed.items():
        if stage not in _MAKING_THE_MODEL:  # a metric decides nothing of what a release holds
            continue
        kind, seen = "data" if stage == Samples.name else "code", result.seen or Seen()
        if seen.unseen and stage != Reference.name:  # whose result also changes with the data
            read[kind].add(result.artifact.digest)
        read[kind] |= {seen.digest_of_contents} if seen.data_files > MANY_FILES else seen.contents
        read["versions"] |= seen.packages
    return {kind: found for kind, found in read.items() if found}


def inputs_digest(inputs: dict[str, str]) -> str:
    """An upgraded library must not undo a rollback, so versions are left out."""
    return digest_of({name: digest for name, digest in inputs.items() if name != "versions"})


def without_locations(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: item if key == "args" else without_locations(item)
            for key, item in value.items()
            if key not in _LOCATIONS
        }
    return [without_locations(item) for item in value] if isinstance(value, list) else value
