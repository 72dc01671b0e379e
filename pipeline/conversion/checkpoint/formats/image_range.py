"""A range of heights and widths for a timm or transformers folder, where the zoo's `dims` ask for one."""

from collections.abc import Callable
from dataclasses import replace

import msgspec

from pipeline.conversion.checkpoint.description import Description, Overrides
from pipeline.core.signature import SIDES, DimRange
from pipeline.runtime.preprocess.image_sizes import clamped
from pipeline.runtime.preprocess.settings import ImageSettings
from pipeline.zoo.schema import Preprocess


def with_range(describe: Callable[[Overrides], Description], overrides: Overrides) -> Description:
    """Dims that came from `defaults` may be meant for other models, so they change no folder's interface."""
    found = describe(overrides)
    asked = {name for dims in overrides.dims for name in dims} - set(overrides.inherited_dims)
    if overrides.inputs or asked.isdisjoint(SIDES) or [s.name for s in found.inputs] != ["pixel_values"]:
        return found
    [spec] = found.inputs
    if len(own := [side for side in spec.shape[2:] if isinstance(side, int)]) != len(SIDES):
        return found
    fixed = {name: DimRange(side, side, side) for name, side in zip(SIDES, own, strict=True)}
    first = overrides.dims[0]
    ranges = [DimRange(first[n].min, first[n].opt, first[n].max) if n in first else fixed[n] for n in SIDES]
    # The release's preprocessing must give a size that the release takes.
    if (size := clamped(own, ranges)) != own:
        preprocess = (overrides.preprocess or Preprocess.model_construct()).model_copy(
            update={"image_size": tuple(size)}
        )
        found = describe(replace(overrides, preprocess=preprocess))
    settings = found.preprocess
    if isinstance(settings, ImageSettings):
        settings = msgspec.structs.replace(settings, any_size=True)
    inputs = (replace(spec, shape=(*spec.shape[:2], *SIDES)),)
    return replace(found, inputs=inputs, dims={**found.dims, **fixed}, preprocess=settings)
