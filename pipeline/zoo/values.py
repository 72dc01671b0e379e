"""The kinds of value that a zoo's keys take: how each is read, and how editors are told it is written."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from pipeline.core import hardware
from pipeline.core.pass_names import PASS_NAMES
from pipeline.core.variants import BackendName, Precision
from pipeline.zoo import spellings


def written_as(*types: str, **keywords: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": types[0] if len(types) == 1 else list(types), **keywords})


def one_or_more(item: Any) -> BeforeValidator:
    return BeforeValidator(spellings.listed, json_schema_input_type=item | list[item])


def word(choices: Any, aliases: dict[str, str] | None = None) -> BeforeValidator:
    """One of a Literal's words. Editors offer those, and accept other spellings."""
    return BeforeValidator(spellings.one_of(choices, aliases), json_schema_input_type=choices | str)


def _gpu(text: str) -> str:
    if not (gpu := hardware.canonical_gpu(text)):
        raise ValueError(f"{text!r} names no GPU. Give a product such as L4, or a capability such as sm89.")
    return gpu


Number = Annotated[float, Field(allow_inf_nan=False)]
Share = Annotated[Number, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=2**31 - 1), BeforeValidator(spellings.whole_number)]
Seconds = Annotated[
    Number, Field(ge=0), BeforeValidator(spellings.seconds), written_as("number", "string", examples=["20m"])
]
Bytes = Annotated[
    int,
    Field(gt=0),
    BeforeValidator(spellings.byte_count),
    written_as("integer", "string", examples=["4GiB"]),
]
Word = Annotated[str, Field(min_length=1), written_as("string", "number")]
Words = Annotated[tuple[Word, ...], one_or_more(Word), AfterValidator(spellings.unique)]
Numbers = Annotated[tuple[Number, ...], one_or_more(float)]
Arguments = Annotated[dict[str, Any], BeforeValidator(spellings.typed)]

Location = Annotated[str, BeforeValidator(spellings.location("s3"))]
SourceLocation = Annotated[str, BeforeValidator(spellings.location("s3", "hf"))]
WebAddress = Annotated[str, AfterValidator(spellings.web_address)]
Endpoint = Annotated[WebAddress, AfterValidator(spellings.without_credentials)]
CodeReference = Annotated[str, BeforeValidator(spellings.code_reference)]

Axis = Annotated[int | str, BeforeValidator(spellings.axis)]
Output = Annotated[str | int, BeforeValidator(spellings.output)]
DType = Annotated[
    str, BeforeValidator(spellings.dtype), written_as("string", examples=list(spellings.DTYPES))
]
PassName = Annotated[
    str, BeforeValidator(spellings.one_of(PASS_NAMES)), written_as("string", examples=list(PASS_NAMES))
]
PrecisionWord = Annotated[Precision, word(Precision, spellings.PRECISION_ALIASES)]
BackendWord = Annotated[BackendName, word(BackendName, spellings.BACKEND_ALIASES)]
Gpu = Annotated[str, AfterValidator(_gpu), written_as("string", "number", examples=["L4", "H100", "sm89"])]
