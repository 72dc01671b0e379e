"""What a caller may ask of one generation."""

from collections.abc import Mapping
from typing import Annotated, Any, TypedDict

import msgspec
import numpy as np

from pipeline.core.errors import ModelError
from pipeline.core.tasks import Decoding
from pipeline.runtime.generation.choosing import Sampling

_Positive = Annotated[int, msgspec.Meta(ge=1)]


class Options(TypedDict, total=False):
    max_new_tokens: _Positive | None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None
    top_k: _Positive | None
    top_p: Annotated[float, msgspec.Meta(gt=0, le=1)] | None
    seed: Annotated[int, msgspec.Meta(ge=0)] | None
    language: str | None
    sample_rate: _Positive | None
    template_args: Mapping[str, Any] | None


def checked(options: Options) -> Options:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        known = ", ".join(Options.__annotations__)
        raise ModelError(f"Generating has no option {', '.join(unknown)}", f"Its options are {known}.")
    plain = {
        name: value.item() if isinstance(value, np.generic) else value for name, value in options.items()
    }
    try:
        return msgspec.convert(plain, Options)
    except msgspec.ValidationError as error:
        raise ModelError(f"An option is wrong: {str(error).replace('$.', '')}") from None


def sampling_of(options: Options) -> Sampling | None:
    temperature, top_k, top_p = options.get("temperature"), options.get("top_k"), options.get("top_p")
    if temperature == 0 or not (temperature or top_k or top_p):
        return None
    return Sampling(temperature or 1.0, top_k, top_p or 1.0, options.get("seed"))


def in_language(decoding: Decoding, language: str | None) -> Decoding:
    if language is None:
        return decoding
    if language not in decoding.languages:
        known = ", ".join(sorted(decoding.languages))
        raise ModelError(
            f"The model has no language {language!r}", f"Give one of {known}." if known else "Leave it out."
        )
    start = (decoding.start_tokens[0], decoding.languages[language], *decoding.after_language)
    return msgspec.structs.replace(decoding, start_tokens=start)
