"""The kinds of value that a zoo's keys take, each read from the ways in which people write it.

Every reader also takes its own result, and raises ValueError with `cause. Remedy.` as the message.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from pipeline.core import hardware
from pipeline.core.signature import sum_of, terms_of
from pipeline.core.variants import BackendName, Precision
from pipeline.zoo.text.tree import Text, listed, suggestion

_DTypeName = Literal["float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]
_DTYPE_ALIASES = {
    "float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16", "double": "float64",
    "fp64": "float64", "long": "int64", "boolean": "bool",
}  # fmt: skip
_PRECISION_ALIASES = {
    "float32": "fp32", "float": "fp32", "f32": "fp32", "float16": "fp16", "half": "fp16", "f16": "fp16",
    "bfloat16": "bf16", "i8": "int8", "float8": "fp8", "i4": "int4",
}  # fmt: skip
_BACKEND_ALIASES = {"trt": "tensorrt", "rtx": "tensorrt-rtx", "ort": "onnxruntime"}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    "ms": 0.001,
}
_WORDS = {"true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}

# The zoo cannot import the graph passes, and they are slow to import, so their names are asked for if needed.
PassNames = Callable[[], Sequence[str]]


class Section(BaseModel):
    """A mapping of the zoo. The text under each field is what editors and the reference page show."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, use_attribute_docstrings=True)

    # The key that a bare value stands for: `architecture: nets.py:Net` is `{factory: nets.py:Net}`.
    shorthand: ClassVar[str | None] = None

    @classmethod
    def known_keys(cls) -> list[str]:
        return [key for key, field in cls.model_fields.items() if not field.exclude]

    @model_validator(mode="before")
    @classmethod
    def _as_written(cls, value: Any) -> Any:
        if isinstance(value, dict):
            # An unknown key's value becomes the section, so that its error can offer the known ones.
            known = cls.known_keys()
            marked = ((key, item if key in known else cls) for key, item in value.items())
            return {key: item for key, item in marked if item is not None}
        if cls.shorthand and value is not None and not isinstance(value, cls):
            return {cls.shorthand: value}
        return value


def unique(values: Iterable[Any]) -> tuple:
    return tuple(dict.fromkeys(values))


def one_or_more(item: Any) -> BeforeValidator:
    return BeforeValidator(listed, json_schema_input_type=item | list[item])


def _written_as(*types: str, **keywords: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": types[0] if len(types) == 1 else list(types), **keywords})


def _chosen(value: Any, names: Sequence[str], aliases: Mapping[str, str]) -> str:
    """Case, hyphens and underscores do not matter."""
    if not isinstance(value, str):
        raise ValueError(f"this takes one word. Use one of: {', '.join(names)}.")
    letters, *spelt = (re.sub(r"[-_ ]", "", name.lower()) for name in (value, *names))
    if name := dict(zip(spelt, names, strict=True), **aliases).get(letters):
        return name
    raise ValueError(f"{value[:60]!r} is not known. {suggestion(value, names)}")


def word(choices: Any, **aliases: str) -> BeforeValidator:
    """One of a Literal's words. Editors offer those, and accept other spellings."""
    return BeforeValidator(lambda value: _chosen(value, get_args(choices), aliases), choices | str)


def precision_named(value: Any) -> Any:
    """None for what names none, which the schema reports."""
    with suppress(ValueError):
        return _chosen(value, get_args(Precision), _PRECISION_ALIASES)
    return None


def _dtype(value: Any) -> str:
    bare = re.sub(r"^(torch|np|numpy)\.", "", value) if isinstance(value, str) else value
    return _chosen(bare, get_args(_DTypeName), _DTYPE_ALIASES)


def _pass_name(value: Any, info: ValidationInfo) -> Any:
    return _chosen(value, info.context(), {}) if info.context else value


def typed(value: Any) -> Any:
    """Plain Python data, with unquoted scalars typed as YAML 1.2 says.

    The rules of ruamel.yaml differ: it takes `.5e3` for text, `0b1` and `1_` for numbers, and makes dates.
    """
    if isinstance(value, dict):
        return {typed(key): typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [typed(item) for item in value]
    if not isinstance(value, Text) or value.quoted:
        return str(value) if isinstance(value, Text) else value
    if re.fullmatch(r"[-+]?\d+(_\d+)*|0x[0-9a-fA-F]+|0o[0-7]+", value):
        return int(value, 0 if value.startswith(("0x", "0o")) else 10)
    return float(value) if re.fullmatch(rf"[-+]?{_NUMBER}", value) else _WORDS.get(value.lower(), str(value))


def _with_exponent(value: Any) -> Any:
    """Pydantic takes the float 1e3 for a whole number, but not the text."""
    return float(value) if re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", str(value)) else value


def _axis(value: Any) -> int | str:
    terms = terms_of(str(value).removeprefix("+"))
    if all(term > 0 if isinstance(term, int) else term.isidentifier() and term != "None" for term in terms):
        return sum_of(terms)
    raise ValueError(
        f"{value} is neither a size above 0 nor a name. Name a dynamic axis, such as batch, or write a sum, "
        "such as past + new. Then give each name a range under dims:."
    )


def _output(value: Any) -> int | str:
    if not isinstance(value, str | int):
        raise ValueError("an output is a key or a position. Write it as logits or 0.")
    return position if type(position := typed(value)) is int else str(value)


def _seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(rf"-?{_NUMBER}", value):
        return value
    part = rf"\s*({_NUMBER})\s*([a-z]+)"
    parts = re.findall(part, value.lower()[:60])
    if not re.fullmatch(f"(?:{part})+", value.lower()[:60]) or any(unit not in _SECONDS for _, unit in parts):
        raise ValueError(f"{value[:60]!r} is not a duration. Write it as 90, 45s, 20m or 1h30m.")
    return sum(float(amount) * _SECONDS[unit] for amount, unit in parts)


class _Size(ByteSize):
    """With Kubernetes' `4Gi`. Pydantic's own pattern ignores what follows it, so `1,5GB` would be 1 byte."""

    byte_sizes = ByteSize.byte_sizes | {f"{unit}i": ByteSize.byte_sizes[f"{unit}ib"] for unit in "kmgt"}
    byte_string_pattern = r"^(\d{1,18}(?:\.\d+)?(?:[eE]\+?\d\d?)?)\s*([A-Za-z]+)?$"
    byte_string_re = re.compile(byte_string_pattern)


def _gpu(text: str) -> str:
    if not (gpu := hardware.canonical_gpu(text)):
        raise ValueError(f"{text!r} names no GPU. Give a product such as L4, or a capability such as sm89.")
    return gpu


Number = Annotated[float, Field(allow_inf_nan=False)]
Numbers = Annotated[tuple[Number, ...], one_or_more(float)]
Share = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1), BeforeValidator(_with_exponent)]
Seconds = Annotated[Number, Field(ge=0), BeforeValidator(_seconds), _written_as("number", "string")]
Bytes = Annotated[_Size, AfterValidator(int), Field(gt=0), _written_as("integer", "string")]
Word = Annotated[str, Field(min_length=1), _written_as("string", "number")]
Words = Annotated[tuple[Word, ...], one_or_more(Word), AfterValidator(unique)]
Arguments = Annotated[dict[str, Any], BeforeValidator(typed)]
Shape = Annotated[tuple[Annotated[int | str, BeforeValidator(_axis)], ...], one_or_more(int | str)]
_Output = Annotated[str | int, BeforeValidator(_output)]
Outputs = Annotated[tuple[_Output, ...], one_or_more(str | int), AfterValidator(unique)]
DType = Annotated[_DTypeName, BeforeValidator(_dtype, _DTypeName | str)]
_Pass = Annotated[str, BeforeValidator(_pass_name)]
Passes = Annotated[tuple[_Pass, ...], one_or_more(str), AfterValidator(unique)]
PrecisionWord = Annotated[Precision, word(Precision, **_PRECISION_ALIASES)]
Precisions = Annotated[
    tuple[PrecisionWord, ...], Field(min_length=1), one_or_more(PrecisionWord), AfterValidator(unique)
]
BackendWord = Annotated[BackendName, word(BackendName, **_BACKEND_ALIASES)]
Gpu = Annotated[str, AfterValidator(_gpu), _written_as("string", "number", examples=["L4", "H100", "sm89"])]
