"""A model's inputs as its source gives them, and as the zoo overrides them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange, Profile, Signature, TensorSpec, dims_in, sum_of, terms_of
from pipeline.runtime.preprocess.settings import PreprocessSettings
from pipeline.zoo.schema import Dim, Input, Preprocess

BATCH = "batch"
SEQUENCE = "sequence"
SAMPLES = "samples"  # of raw audio
DEFAULT_BATCH = DimRange(1, 8, 32)
_MAX_INPUT_VALUES = 2**32  # 16 GiB in fp32, before any layer has run


@dataclass(frozen=True)
class Overrides:
    """What the zoo says about a model's inputs."""

    inputs: Mapping[str, Input] = field(default_factory=dict)
    dims: tuple[Mapping[str, Dim], ...] = ()
    preprocess: Preprocess | None = None
    tokenizer: Path | None = None
    inherited_dims: tuple[str, ...] = ()  # from `defaults`, so this model need not have them

    @property
    def image_size(self) -> tuple[int, int] | None:
        return self.preprocess.image_size if self.preprocess else None

    @property
    def shapes_images(self) -> bool:
        return bool(self.preprocess and (self.image_size or self.preprocess.mean or self.preprocess.std))

    def specs(self) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(name, i.dtype, i.shape, i.range) for name, i in self.inputs.items())


@dataclass(frozen=True)
class Description:
    """What a source says about itself. Most checkpoints say nothing."""

    inputs: tuple[TensorSpec, ...] = ()
    dims: Profile = field(default_factory=dict)  # defaults
    limits: Mapping[str, int] = field(default_factory=dict)  # the largest sizes that the model can take
    preprocess: PreprocessSettings | None = None
    labels: list[str] | None = None
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)  # of optional inputs


def resolve_signature(description: Description, overrides: Overrides) -> Signature:
    own = {spec.name: spec for spec in description.inputs}
    inputs = description.inputs
    if overrides.inputs:
        ranges = {**description.ranges, **{name: spec.value_range for name, spec in own.items()}}
        inputs = tuple(replace(s, value_range=s.value_range or ranges.get(s.name)) for s in overrides.specs())
    if not inputs:
        raise ModelError(
            "The source does not say what the model takes",
            "Add `inputs:`, as in `inputs: {features: {dtype: float32, shape: [batch, 128]}}`.",
        )
    axes = [axis for spec in inputs for axis in spec.shape]
    ranged = {name for dims in overrides.dims for name in dims}
    names = list(dict.fromkeys(dim for a in axes for dim in ([str(a)] if a in ranged else dims_in([a]))))
    if hidden := [name for name in names if name not in axes]:
        raise ModelError(
            f"The dim {hidden[0]} is only part of a sum in `inputs`, so no input shows its size",
            "Give the whole axis one name, and that name a range in `dims`.",
        )
    if not overrides.inputs:
        _refuse_unknown_dims(overrides, inputs, names)
    profiles = [{name: _range(name, dims, description) for name in names} for dims in overrides.dims or ({},)]
    signature = with_fixed_dims_folded(inputs, profiles)
    _refuse_absurd_sizes(signature)
    return signature


def _refuse_absurd_sizes(signature: Signature) -> None:
    for profile in range(len(signature.profiles)):
        for name, shape in signature.shapes("max", profile).items():
            if (values := math.prod(shape)) > _MAX_INPUT_VALUES:
                raise ModelError(
                    f"At its largest, the input {name} is {list(shape)}. That is {values:,} values, and a "
                    f"model is validated with at most {_MAX_INPUT_VALUES:,} in one input",
                    "Lower `max` in `dims` to the largest size that you will serve.",
                )


def _refuse_unknown_dims(overrides: Overrides, inputs: tuple[TensorSpec, ...], names: list[str]) -> None:
    unknown = {name for dims in overrides.dims for name in dims} - {*names, *overrides.inherited_dims}
    if unknown:
        shapes = ", ".join(f"{spec.name} [{', '.join(map(str, spec.shape))}]" for spec in inputs)
        raise ModelError(
            f"`dims` has {', '.join(sorted(unknown))}, but the source has no such dim: it takes {shapes}",
            "Use the source's names in this model's `dims`. A size that is fixed there needs a new export.",
        )


def _range(name: str, given: Mapping[str, Dim], description: Description) -> DimRange:
    if name in given:
        bounds = DimRange(given[name].min, given[name].opt, given[name].max)
    elif name in description.dims:
        bounds = description.dims[name]
    elif name == BATCH:
        bounds = DEFAULT_BATCH
    else:
        raise ModelError(
            f"The dynamic dim {name} has no range", f"Add `dims: {{{name}: {{min: 1, opt: 8, max: 64}}}}`."
        )
    if bounds.max > (limit := description.limits.get(name, bounds.max)):
        raise ModelError(
            f"`dims` lets {name} reach {bounds.max}, but the model takes at most {limit}", "Lower its `max`."
        )
    return bounds


def with_fixed_dims_folded(inputs: tuple[TensorSpec, ...], profiles: list[dict[str, DimRange]]) -> Signature:
    """A dim with a single size is static in the graph, so the signature must not call it dynamic."""
    fixed: dict[int | str, int] = {
        name: first.min
        for name, first in profiles[0].items()
        if all(profile[name].min == profile[name].max == first.min for profile in profiles)
    }

    def folded(axis: int | str) -> int | str:
        return sum_of([fixed.get(term, term) for term in ([axis] if axis in profiles[0] else terms_of(axis))])

    return Signature(
        tuple(replace(spec, shape=tuple(map(folded, spec.shape))) for spec in inputs),
        tuple(
            {name: bounds for name, bounds in profile.items() if name not in fixed} for profile in profiles
        ),
    )
