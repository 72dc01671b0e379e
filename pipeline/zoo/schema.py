"""The resolved zoo as typed objects: defaults applied, paths absolute, spellings canonical."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator

from pipeline.core.tolerance import Limits, MetricBounds
from pipeline.core.variants import Precision
from pipeline.zoo import spellings
from pipeline.zoo import values as v
from pipeline.zoo.section import Section


class Factory(Section):
    shorthand = "factory"

    factory: v.CodeReference  # /absolute/file.py:callable or package.module:callable
    args: v.Arguments = Field(default_factory=dict, repr=False)  # may hold secrets


class Input(Section):
    shorthand = "shape"

    dtype: v.DType = "float32"
    shape: Annotated[tuple[v.Axis, ...], v.one_or_more(int | str)]
    range: tuple[v.Number, v.Number] | None = None

    @model_validator(mode="after")
    def _range_ascends(self) -> Self:
        if self.range and self.range[0] > self.range[1]:
            raise ValueError(f"the range {list(self.range)} runs backwards. Write it as [lowest, highest].")
        return self


class Dim(Section):
    min: v.Count
    opt: v.Count
    max: v.Count

    @model_validator(mode="after")
    def _ascends(self) -> Self:
        for low, high in (("min", "max"), ("min", "opt"), ("opt", "max")):
            if getattr(self, low) > getattr(self, high):
                raise ValueError(
                    f"{low} ({getattr(self, low)}) is above {high} ({getattr(self, high)}). "
                    "Give sizes with min <= opt <= max."
                )
        return self


def _dim(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 3:
        return dict(zip(("min", "opt", "max"), value, strict=True))
    return dict.fromkeys(("min", "opt", "max"), value) if isinstance(value, str | int) else value


def _square(value: Any) -> Any:
    return (value, value) if isinstance(value, str | int) else value


class Preprocess(Section):
    image_size: (  # height, width
        Annotated[tuple[v.Count, v.Count], BeforeValidator(_square, int | tuple[int, int])] | None
    ) = None
    mean: v.Numbers | None = None
    std: v.Numbers | None = None
    tokenizer: v.SourceLocation | None = None
    sample_rate: v.Count | None = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if sum(map(bool, (self.image_size or self.mean or self.std, self.tokenizer, self.sample_rate))) > 1:
            raise ValueError("it mixes kinds of data. Keep the image keys, or tokenizer, or sample_rate.")
        if self.std and min(self.std) <= 0:
            raise ValueError("std must be above 0. Use 1 to leave a channel unscaled.")
        if self.mean and max(self.mean) > 1:
            raise ValueError("mean and std apply to pixels from 0 to 1. Divide both by 255.")
        return self


def _entry_kind(value: Any) -> str:
    return "<factory>" if isinstance(value, dict | Factory) else "<location>"


DataEntry = Annotated[
    Annotated[v.Location, Tag("<location>")] | Annotated[Factory, Tag("<factory>")],
    Discriminator(_entry_kind),
]


class Data(Section):
    shorthand = "calibration"

    calibration: DataEntry | None = None
    validation: DataEntry | None = None
    columns: v.Words = ()


CalibrationMethod = Literal["auto", "max", "percentile", "entropy", "mse"]


class Calibration(Section):
    method: Annotated[CalibrationMethod, v.word(CalibrationMethod, {"minmax": "max"})] = "auto"
    samples: v.Count = 512
    percentile: Annotated[v.Number, Field(gt=50, le=100)] = 99.99


class Validation(Section):
    samples: v.Count = 256


class Metric(Section):
    function: v.CodeReference
    args: v.Arguments = Field(default_factory=dict, repr=False)
    min: v.Number | None = None
    max: v.Number | None = None

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a metric with no bound could never fail. Give it min: or max:.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}). Swap them.")
        return self


class Tolerance(Section):
    min_cosine: Annotated[v.Number, Field(ge=-1, le=1)]
    max_relative_error: Annotated[v.Number, Field(ge=0)]
    # 1 is a constant answer. None only in a manifest that predates the key: the reader always fills it in.
    max_signal_error: Annotated[v.Number, Field(ge=0, lt=1)] | None = None
    min_decisive_agreement: v.Share
    min_top1_agreement: v.Share | None = None
    search: bool = True
    min_quantized_share: v.Share = 0.5
    metric: Metric | None = None

    @property
    def limits(self) -> Limits:
        bounds = MetricBounds(self.metric.min, self.metric.max) if self.metric else None
        return Limits(**self.model_dump(exclude={"metric"}), metric=bounds)


_LIMITS = ("min_cosine", "max_relative_error", "max_signal_error", "min_decisive_agreement")
_NARROW_FLOAT = dict(zip(_LIMITS, (0.999, 0.05, 0.15, 0.995), strict=True))
_QUANTIZED = dict(zip(_LIMITS, (0.99, 0.15, 0.4, 0.98), strict=True))
DEFAULT_TOLERANCES: dict[Precision, dict[str, Any]] = {
    "fp32": dict(zip(_LIMITS, (0.9999, 0.01, 0.03, 0.995), strict=True)),
    "fp16": _NARROW_FLOAT,
    "bf16": _NARROW_FLOAT,
    "int8": _QUANTIZED,
    "fp8": _QUANTIZED,
}


class Resources(Section):
    cpus: v.Count | None = None
    memory: v.Bytes | None = None  # also the limit at which a stage is killed


Profile = dict[str, Annotated[Dim, BeforeValidator(_dim, Dim | int | tuple[int, int, int])]]
GoldenInputs = Literal["validation", "synthetic"]


class Model(Section):
    name: v.Word
    source: v.SourceLocation  # an absolute path, s3:// or hf://; may still hold a *
    architecture: Factory | None = None
    key: v.Word | None = None
    submodule: v.Word | None = None
    trust_pickle: bool = False
    trust_remote_code: bool = False
    inputs: dict[str, Input] = Field(default_factory=dict)
    outputs: Annotated[tuple[v.Output, ...], v.one_or_more(str | int), AfterValidator(spellings.unique)] = ()
    logits: v.Words = ()
    dims: Annotated[tuple[Profile, ...], v.one_or_more(Profile)] = ()
    # Set by the reader: the dims that came from `defaults`, which this model need not have.
    inherited_dims: tuple[str, ...] = Field(default=(), exclude=True)
    preprocess: Preprocess | None = None
    data: Data = Field(default_factory=Data.model_construct)
    calibration: Calibration = Field(default_factory=Calibration.model_construct)
    validation: Validation = Field(default_factory=Validation.model_construct)
    targets: Annotated[v.Words, Field(min_length=1)]
    precisions: Annotated[
        tuple[v.PrecisionWord, ...],
        Field(min_length=1),
        v.one_or_more(v.PrecisionWord),
        AfterValidator(spellings.unique),
    ] = ("fp32",)
    tolerance: dict[v.PrecisionWord, Tolerance]  # complete for each of `precisions`
    keep_float: v.Words = ()  # globs on module paths
    skip_passes: Annotated[
        tuple[v.PassName, ...], v.one_or_more(v.PassName), AfterValidator(spellings.unique)
    ] = ()
    golden: Annotated[GoldenInputs, v.word(GoldenInputs)] = "synthetic"
    resources: Resources = Field(default_factory=Resources.model_construct)
    timeout: Annotated[v.Seconds, Field(gt=0)] = 3600.0  # for each stage


Compatibility = Literal["ampere_plus", "same_compute_capability"]
Requirement = Literal["built", "validated"]


class Builder(Section):
    workspace: v.Bytes | None = None
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    version_compatible: bool = False
    hardware_compatible: Annotated[Compatibility, v.word(Compatibility)] | None = None
    plugins: Annotated[tuple[v.Location, ...], v.one_or_more(str)] = ()


class Target(Section):
    shorthand = "backend"

    backend: v.BackendWord
    gpu: v.Gpu | None = None  # canonical: see hardware.canonical_gpu
    labels: dict[str, v.Word] = Field(default_factory=dict)
    wait: v.Seconds = 600.0
    require: Annotated[Requirement, v.word(Requirement)] = "built"
    version: v.Word | None = None  # the builder's version, or a prefix of it
    builder: Builder = Field(default_factory=Builder.model_construct)


class Bucket(Section):
    profile: v.Word | None = None
    endpoint: v.Endpoint | None = None


class Notify(Section):
    webhook: v.WebAddress | None = Field(default=None, repr=False)  # a secret
    prometheus: v.Location | None = None


class Settings(Section):
    """The keys that only the main file of a zoo may have."""

    version: Annotated[Literal[1], BeforeValidator(spellings.digits)] = 1
    output: v.Location
    buckets: dict[str, Bucket] = Field(default_factory=dict)
    notify: Notify = Field(default_factory=Notify.model_construct)


class Zoo(Settings):
    path: str  # the main file
    targets: dict[str, Target]
    models: tuple[Model, ...]
    warnings: tuple[str, ...] = ()
