"""What can be wrong between keys that are each right, and what is allowed but probably not meant."""

import os
from collections.abc import Iterator
from functools import reduce
from typing import Any

from pipeline.core import hardware
from pipeline.core.backends import TRAITS
from pipeline.core.precisions import PRECISIONS
from pipeline.core.signature import dims_in, is_sum
from pipeline.zoo.names import MATCH
from pipeline.zoo.schema import Builder, Factory, Model, Target
from pipeline.zoo.text.tree import Entries, suggestion

Problem = tuple[str, str]  # the key whose line to name, and the message

_LOOK_FALSE = {**dict.fromkeys(("no", "No", "NO", "off", "Off", "OFF"), "false"), "None": "null"}


def target_problems(target: Target) -> Iterator[Problem]:
    backend, gpu, needs = target.backend, target.gpu, TRAITS[target.backend].gpu
    if needs == "none":
        if gpu:
            yield "gpu", f"the {backend} backend is not tied to an NVIDIA GPU. Remove gpu:."
        if target.builder != Builder.model_construct():
            yield "builder", f"the {backend} backend has no TensorRT builder. Remove builder:."
    elif not gpu and not (needs == "required" and target.labels):
        yield "backend", f"a {backend} engine is built for one kind of GPU. Add gpu:, such as L4 or sm89."
    elif gpu and needs == "optional" and hardware.compute_capability(gpu) is None:  # There is no GPU to ask.
        yield "gpu", f"the compute capability of {gpu} is not known. Give that instead, such as sm89."


def model_problems(model: Model) -> Iterator[Problem]:
    if "*" in model.source and model.source.startswith("hf://"):
        yield "source", "a hub source cannot hold a *. List each model by name."
    elif "*" in model.source and MATCH not in model.name:
        yield "name", f"each match of the * in the source needs its own name. Write {model.name}-{MATCH}."
    elif MATCH in model.name and "*" not in model.source:
        yield "name", f"the name has {MATCH}, and the source has no *. Remove the one or add the other."
    if model.base and "*" in model.base:
        yield "base", "a base cannot hold a *. Name one folder."
    elif model.base and model.architecture:
        yield "base", "an adapter's base says what its architecture is. Remove architecture:, or base:."
    if model.inputs:
        yield from _dim_problems(model)
    yield from _quality_problems(model)


def _quality_problems(model: Model) -> Iterator[Problem]:
    """A limit that cannot be measured must not look as if it held."""
    if not model.is_scored and model.quality.model_dump(exclude={"samples"}, exclude_none=True):
        remedy = "Add data: {labels: ...}, or give this model quality: ~."
        yield "quality", f"{model.quality.metric_name} needs labels, and the model has none. {remedy}"
    elif not model.quality.needs_labels and not (model.data.validation or model.data.calibration):
        yield "quality", f"{model.quality.metric_name} needs real samples. Add data: {{validation: ...}}."


def dynamic_dims(model: Model) -> list[str]:
    return dims_in(axis for spec in model.inputs.values() for axis in spec.shape)


def _dim_problems(model: Model) -> Iterator[Problem]:
    used = dynamic_dims(model)
    for dim in used:
        if not any(dim in spec.shape for spec in model.inputs.values()):
            yield "inputs", f"'{dim}' is only in sums, so its size is unknown. Make it a whole axis too."
    for profile in model.dims or ({},):
        unused = [dim for dim in profile if dim not in used]
        for dim in unused:
            if is_sum(dim):
                yield "dims", f"the range of '{dim}' follows from its terms. Give ranges only to those."
            else:
                remedy = suggestion(dim, used) if used else "Remove it, or name an axis after it."
                yield "dims", f"no input has an axis named '{dim}'. {remedy}"
        for dim in used:
            if dim not in profile and not unused and dim != "batch":  # which has a range by default
                example = f"dims: {{{dim}: {{min: 1, opt: 8, max: 32}}}}"
                yield "dims" if model.dims else "inputs", f"the axis '{dim}' has no range. Add {example}."


def model_warnings(model: Model, written: Entries) -> Iterator[str]:
    name = _template(written, "name") or model.name
    quantized = [precision for precision in model.precisions if PRECISIONS[precision].is_quantized]
    if quantized and model.data.calibration is None:
        yield (
            f"{name} has no calibration data, so {' and '.join(quantized)} will fail unless its source "
            "is already quantized. Add data: {calibration: ...}."
        )
    if model.data.calibration is not None and model.data.calibration == model.data.validation:
        yield (
            f"{name} is validated on its calibration data, which flatters it. "
            "Leave validation out, and some samples are held out for it."
        )
    for key, value in model.architecture.args.items() if model.architecture else ():
        if isinstance(value, str) and (meant := _LOOK_FALSE.get(value)):
            shown = _template(written, "architecture", "args", key) or value
            yield (
                f"{name} gives its factory {key}: {shown} as text, which Python takes for true. "
                f"If no text is meant, write {meant}."
            )
    for keys in (("source",), ("base",), ("architecture",), ("data", "calibration"), ("data", "validation")):
        named: Any = reduce(getattr, keys, model)
        path = named.factory.rpartition(":")[0] if isinstance(named, Factory) else named
        if path and path.startswith("/") and "*" not in path and not os.path.exists(path):  # noqa: PTH110
            shown = _template(written, *keys, "factory") or path
            yield f"{name} needs {shown}, which does not exist on this machine."


def _template(written: Any, *keys: str) -> str | None:
    """How the value under the keys was written, if it holds a variable's. A shorthand leaves keys out."""
    for key in keys:
        written = written.get(key) if isinstance(written, dict) else written
    return getattr(written, "template", None)
