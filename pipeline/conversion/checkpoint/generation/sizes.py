"""From the sizes that a user thinks in to the two profiles of a decoder: the prompt's, and a step's."""

from collections.abc import Mapping
from dataclasses import replace

from pipeline.conversion.checkpoint.description import BATCH, SEQUENCE, Overrides
from pipeline.core.errors import ModelError
from pipeline.core.signature import DimRange
from pipeline.zoo.schema import Dim

PROMPT = "prompt"  # in the zoo, where SEQUENCE is the prompt and what is generated together
NEW, PAST = "new", "past"  # in the graph

_DEFAULTS = {BATCH: DimRange(1, 1, 4), PROMPT: DimRange(1, 64, 512), SEQUENCE: DimRange(2, 256, 1024)}
_WRITTEN = DimRange(2, 64, 512)
_START = DimRange(1, 1, 8)  # the tokens of an encoder-decoder's first call


def profiles_of(overrides: Overrides, positions: int | None) -> tuple[dict[str, DimRange], ...]:
    """`positions` is the longest text that the model can take. No `min` but the batch's has a say."""
    given = _given(overrides)
    batch, prompt, sequence = (given.get(name, default) for name, default in _DEFAULTS.items())
    for name in (PROMPT, SEQUENCE):
        if positions and name in given and given[name].max > positions:
            raise ModelError(
                f"`dims` lets {name} reach {given[name].max}, but the model takes at most {positions}",
                "Lower its `max`.",
            )
    if SEQUENCE not in given:
        sequence = _at_most(replace(sequence, max=max(sequence.max, 2 * prompt.max)), positions)
    if PROMPT not in given:
        prompt = _at_most(prompt, sequence.max)
    if prompt.max < 2 or sequence.max < max(prompt.max, 3):
        raise ModelError(
            f"`dims` allows a {PROMPT} of {prompt.max} tokens in a {SEQUENCE} of {sequence.max}",
            f"Give {PROMPT} a `max` of 2 or more. {SEQUENCE} counts the prompt and the new tokens together.",
        )
    past = DimRange(1, max(sequence.opt - 1, 1), sequence.max - 1)
    return (
        {BATCH: batch, NEW: replace(prompt, min=1), PAST: DimRange(0, 0, 0)},
        {BATCH: batch, NEW: DimRange(1, 1, 1), PAST: past},
    )


def encoder_decoder_sizes(
    overrides: Overrides, limits: Mapping[str, int | None], tokenized: int
) -> dict[str, DimRange]:
    """Here PROMPT is the text that the encoder reads, and SEQUENCE what the decoder writes.

    `limits` has the longest of each that the model can take, and no PROMPT if it reads no text.
    `tokenized` is the longest text that the tokenizer means to give.
    """
    given = _given(overrides)
    if PROMPT not in limits and PROMPT in given.keys() - set(overrides.inherited_dims):
        raise ModelError(
            f"`dims` has {PROMPT}, but this model reads no text",
            f"Use {BATCH}, and {SEQUENCE} for the tokens that it writes.",
        )
    sizes = {
        BATCH: _DEFAULTS[BATCH],
        PROMPT: _at_most(_DEFAULTS[PROMPT], min(limits.get(PROMPT) or tokenized, tokenized)),
        SEQUENCE: _at_most(_WRITTEN, limits[SEQUENCE]),
    } | given
    for name, limit in limits.items():
        if limit and sizes[name].max > limit:
            raise ModelError(
                f"`dims` lets {name} reach {sizes[name].max}, but the model takes at most {limit}",
                "Lower its `max`.",
            )
    written = sizes[SEQUENCE]
    if written.max < _START.max:
        raise ModelError(
            f"`dims` allows a {SEQUENCE} of {written.max} tokens, which counts those that start the output",
            f"Give it a `max` of {_START.max} or more.",
        )
    past = DimRange(1, max(written.opt - 1, 1), written.max - 1)
    return {BATCH: sizes[BATCH], PROMPT: replace(sizes[PROMPT], min=1), NEW: _START, PAST: past}


def _given(overrides: Overrides) -> dict[str, DimRange]:
    if len(overrides.dims) > 1:
        raise ModelError(
            "`dims` lists several profiles, but a model that generates has its own, for a prompt and a step",
            f"Give one mapping, as in `dims: {{{PROMPT}: 512, {SEQUENCE}: 1024}}`.",
        )
    dims: Mapping[str, Dim] = overrides.dims[0] if overrides.dims else {}
    if unknown := dims.keys() - {*_DEFAULTS, *overrides.inherited_dims}:
        raise ModelError(
            f"`dims` has {', '.join(sorted(unknown))}, but a model that generates has no such dim",
            f"Use {BATCH}, {PROMPT} and {SEQUENCE}, which counts the prompt and the new tokens together.",
        )
    return {name: DimRange(dim.min, dim.opt, dim.max) for name, dim in dims.items()}


def _at_most(bounds: DimRange, most: int | None) -> DimRange:
    return DimRange(*(min(size, most or size) for size in (bounds.min, bounds.opt, bounds.max)))
