"""The resolved zoo as typed objects: defaults applied, paths absolute, spellings canonical."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from pipeline.variants import BackendName, Precision


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class Factory(Section):
    factory: str  # /absolute/file.py:callable or package.module:callable
    args: dict[str, Any] = {}


class Input(Section):
    dtype: str = "float32"
    shape: tuple[int | str, ...]
    range: tuple[float, float] | None = None


class Dim(Section):
    min: int
    opt: int
    max: int


class Preprocess(Section):
    image_size: tuple[int, int] | None = None  # height, width
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    tokenizer: str | None = None  # a folder, s3:// prefix or hf:// name
    sample_rate: int | None = None


class Data(Section):
    calibration: str | Factory | None = None
    validation: str | Factory | None = None


class Calibration(Section):
    method: Literal["auto", "max", "percentile", "entropy", "mse"] = "auto"
    samples: int = 512
    percentile: float = 99.99


class Validation(Section):
    samples: int = 256


class Metric(Section):
    function: str  # as Factory.factory
    args: dict[str, Any] = {}
    min: float | None = None
    max: float | None = None


class Tolerance(Section):
    min_cosine: float
    max_relative_error: float
    min_decisive_agreement: float
    min_top1_agreement: float | None = None
    search: bool = True
    min_quantized_share: float = 0.5
    metric: Metric | None = None


_NARROW_FLOAT = {"min_cosine": 0.999, "max_relative_error": 0.05, "min_decisive_agreement": 0.995}
_QUANTIZED = {"min_cosine": 0.99, "max_relative_error": 0.15, "min_decisive_agreement": 0.98}
DEFAULT_TOLERANCES: dict[Precision, dict[str, Any]] = {
    "fp32": {"min_cosine": 0.9999, "max_relative_error": 0.01, "min_decisive_agreement": 0.995},
    "fp16": _NARROW_FLOAT,
    "bf16": _NARROW_FLOAT,
    "int8": _QUANTIZED,
    "fp8": _QUANTIZED,
}


class Resources(Section):
    cpus: int | None = None
    memory: int | None = None  # bytes; also the limit at which a stage is killed


class Model(Section):
    name: str
    source: str  # an absolute path, s3:// or hf://; may still hold a *
    architecture: Factory | None = None
    key: str | None = None
    submodule: str | None = None
    trust_pickle: bool = False
    trust_remote_code: bool = False
    inputs: dict[str, Input] = {}
    outputs: tuple[str | int, ...] = ()
    logits: tuple[str, ...] = ()
    dims: tuple[dict[str, Dim], ...] = ()  # one mapping for each optimization profile
    preprocess: Preprocess | None = None
    data: Data = Data()
    calibration: Calibration = Calibration()
    validation: Validation = Validation()
    targets: tuple[str, ...]
    precisions: tuple[Precision, ...] = ("fp32",)
    tolerance: dict[Precision, Tolerance]  # complete for each of `precisions`
    keep_float: tuple[str, ...] = ()  # globs on module paths
    skip_passes: tuple[str, ...] = ()
    golden: Literal["validation", "synthetic"] = "validation"
    resources: Resources = Resources()
    timeout: float = 3600.0  # seconds, for each stage


class Builder(Section):
    workspace: int | None = None  # bytes
    optimization_level: int | None = None
    version_compatible: bool = False
    hardware_compatible: Literal["ampere_plus", "same_compute_capability"] | None = None
    plugins: tuple[str, ...] = ()


class Target(Section):
    backend: BackendName
    gpu: str | None = None  # canonical: see hardware.canonical_gpu
    labels: dict[str, str] = {}
    wait: float = 600.0  # seconds
    require: Literal["built", "validated"] = "built"
    version: str | None = None  # the builder's version, or a prefix of it
    builder: Builder = Builder()


class Bucket(Section):
    profile: str | None = None
    endpoint: str | None = None


class Notify(Section):
    webhook: str | None = None
    prometheus: str | None = None  # a file or s3:// object


class Zoo(Section):
    version: Literal[1] = 1
    path: str  # the zoo file
    output: str
    targets: dict[str, Target]
    models: tuple[Model, ...]
    buckets: dict[str, Bucket] = {}
    notify: Notify = Notify()
    warnings: tuple[str, ...] = ()
