"""The resolved zoo as typed objects: defaults applied, paths absolute, spellings canonical.

The texts are for users: editors show them, and the reference page is made of them.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from pipeline.core.precisions import EXACT, PRECISIONS, Numerics
from pipeline.core.signature import POINTS
from pipeline.core.task_metrics import METRICS, MetricName
from pipeline.core.tolerance import Limits, MetricBounds
from pipeline.zoo import values as v
from pipeline.zoo.locations import CodeReference, Endpoint, Location, SourceLocation, WebAddress
from pipeline.zoo.values import Section

MAX_DIM = 10**8


class Factory(Section):
    """A function or class of your own. `nets.py:Net` alone is short for `{factory: "nets.py:Net"}`."""

    shorthand = "factory"

    factory: CodeReference
    """What to call, written as `file.py:callable` or `package.module:callable`."""
    args: v.Arguments = Field(default_factory=dict, repr=False)  # may hold secrets
    """The keyword arguments for the call. They are typed as in YAML 1.2: `no` is text, `1e-3` a number."""


class Input(Section):
    """One input of a model. `[batch, 128]` alone is short for `{shape: [batch, 128]}`."""

    shorthand = "shape"

    dtype: v.DType = "float32"
    """The type of its elements."""
    shape: v.Shape
    """A size for each fixed axis and a name for each dynamic one, such as `[batch, 128]`. An axis may also
    be a sum, such as `past + new`, if each name in it is a whole axis of some input. `[]` is a scalar."""
    range: tuple[v.Number, v.Number] | None = None
    """The `[lowest, highest]` values of made-up inputs. Without data, a precision narrower than fp32 needs
    a range for each input that the source does not describe."""

    @model_validator(mode="after")
    def _range_ascends(self) -> Self:
        if self.range and self.range[0] > self.range[1]:
            raise ValueError(f"the range {list(self.range)} runs backwards. Write it as [lowest, highest].")
        return self


class Dim(Section):
    """The range of a dynamic axis. `[1, 8, 32]` is short for min, opt and max, and `8` for a fixed size."""

    min: v.Count
    """The smallest size that the converted model takes."""
    opt: v.Count
    """The size that it is tuned for."""
    max: v.Count
    """The largest size that it takes, up to 100,000,000. The model is validated at this size too."""

    @model_validator(mode="after")
    def _ascends(self) -> Self:
        for low, high in (("min", "max"), ("min", "opt"), ("opt", "max")):
            if (first := getattr(self, low)) > (second := getattr(self, high)):
                raise ValueError(f"{low} ({first}) is above {high} ({second}). Keep to min <= opt <= max.")
        if self.max > MAX_DIM:
            raise ValueError(
                f"max ({self.max:,}) is above {MAX_DIM:,}, and the model is run at that size. "
                "Give the largest size that you will serve."
            )
        return self


def _dim(value: Any) -> Any:
    sizes = [value] * 3 if isinstance(value, str | int) else value
    return dict(zip(POINTS, sizes, strict=True)) if isinstance(sizes, list) and len(sizes) == 3 else value


def _square(value: Any) -> Any:
    return (value, value) if isinstance(value, str | int) else value


Profile = dict[str, Annotated[Dim, BeforeValidator(_dim, Dim | int | tuple[int, int, int])]]
ImageSize = Annotated[tuple[v.Count, v.Count], BeforeValidator(_square, int | tuple[int, int])]


class Preprocess(Section):
    """Give the keys for the one kind of data that the model takes. CLIP takes both images and text."""

    image_size: ImageSize | None = None
    """The size that images are brought to, as `[height, width]` or as one number for a square."""
    mean: v.Numbers | None = None
    """This is subtracted from each channel of an image, after its pixels are scaled to run from 0 to 1."""
    std: v.Numbers | None = None
    """Each channel is then divided by this."""
    tokenizer: SourceLocation | None = None
    """The transformers tokenizer for text: a folder, an `s3://` prefix or an `hf://` name."""
    sample_rate: v.Count | None = None
    """Audio is mixed to mono and resampled to this many samples a second."""

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.sample_rate and (self.image_size or self.mean or self.std or self.tokenizer):
            raise ValueError("it mixes kinds of data. Remove sample_rate, or keep only that.")
        if self.std and min(self.std) <= 0:
            raise ValueError("std must be above 0. Use 1 to leave a channel unscaled.")
        if self.mean and max(self.mean) > 1:
            raise ValueError("mean and std apply to pixels from 0 to 1. Divide both by 255.")
        return self


DataEntry = Annotated[
    Annotated[Location, Tag("<location>")] | Annotated[Factory, Tag("<factory>")],
    Discriminator(lambda value: "<factory>" if isinstance(value, dict | Factory) else "<location>"),
]


class Labels(Section):
    """`label` alone is short for `{column: label}`, and a path, such as `y.npy` or `masks/`, for `file`."""

    column: v.Words = ()
    """The column, array or field that holds the labels, or a list of them for a model with several answers.
    With `folders`, a file's folder names its class."""
    file: Location | None = None
    """A file of labels, or a folder with one for each sample, where the data itself has none."""
    classes: v.Words = ()
    """The names of the model's classes, in the order of its outputs. By default they are the model's own
    `id2label`, or else the names in the data, sorted."""

    @model_validator(mode="after")
    def _says_where(self) -> Self:
        if not self.column and not self.file:
            raise ValueError("it does not say where the labels are. Add column: or file:.")
        return self


_LABEL_FILES = (".npy", ".txt", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow", ".feather")


def labels_spelt_out(value: Any) -> Any:
    if not isinstance(value, str):
        return {"column": value} if isinstance(value, list | tuple) else value
    return {"file" if "/" in value or value.lower().endswith(_LABEL_FILES) else "column": value}


class Data(Section):
    """`photos/` alone is short for `{calibration: photos/}`."""

    shorthand = "calibration"

    calibration: DataEntry | None = None
    """The samples from which a quantized precision, such as int8, learns its ranges. Give a file, a folder,
    an `s3://` prefix, or a mapping with a `factory` that returns them."""
    validation: DataEntry | None = None
    """The samples on which the converted model is compared with the original, given in the same way.
    By default some calibration samples are held out for this. If there are none, inputs are made up."""
    columns: v.Words = ()
    """The columns to read: one text, a pair of texts, one column for each input, or a table's features
    in order, where `f0..f31` stands for a run of them. By default they are found by their names."""
    labels: Annotated[Labels, BeforeValidator(labels_spelt_out, Labels | str | list[str])] | None = None
    """Where the right answers are, by which `quality` scores the model. They are those of the validation
    data, or else of the calibration data."""


CalibrationMethod = Literal["auto", "max", "percentile", "entropy", "mse"]


class Calibration(Section):
    method: Annotated[CalibrationMethod, v.word(CalibrationMethod, minmax="max")] = "auto"
    """How the range of each tensor is chosen from the values that it had on the samples."""
    samples: v.Count = 512
    """At most this many samples are used for calibration."""
    percentile: Annotated[v.Number, Field(gt=50, le=100)] = 99.99
    """The `percentile` method chooses a range that holds this percentage of a tensor's magnitudes."""


class Validation(Section):
    samples: v.Count = 256
    """At most this many samples are used for validation."""


class Metric(Section):
    """It needs `min`, `max` or both."""

    function: CodeReference
    """The function, written as `file.py:callable` or `package.module:callable`. It is called for each batch
    with the converted model's outputs and the original's, and its results are averaged."""
    args: v.Arguments = Field(default_factory=dict, repr=False)
    """More keyword arguments for the function."""
    min: v.Number | None = None
    """The lowest average that passes."""
    max: v.Number | None = None
    """The highest average that passes."""

    @model_validator(mode="after")
    def _has_a_bound(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a metric with no bound could never fail. Give it min: or max:.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max}). Swap them.")
        return self


class Tolerance(Section):
    """The limits for one precision. The worst output is held to them, against eager PyTorch in fp32 or,
    for an ONNX source, against that graph."""

    min_cosine: Annotated[v.Number, Field(ge=-1, le=1)]
    """The lowest cosine similarity that passes, as a mean over the samples."""
    max_relative_error: Annotated[v.Number, Field(ge=0)]
    """The highest relative L2 error that passes, over all samples together."""
    max_signal_error: Annotated[v.Number, Field(ge=0, lt=1)]
    """The highest error that passes in the worst column or channel, divided by how much that part varies
    between samples. It must be below 1, which is what a constant answer scores."""
    min_decisive_agreement: v.Share
    """For logits, the lowest share of samples whose top class is the original's. Only samples count whose
    two best logits differ by 1 or more in the original."""
    min_top1_agreement: v.Share | None = None
    """For logits, the lowest share of all samples whose top class is the original's. By default this has
    no limit."""
    min_matched_share: v.Share
    """For a detector, the lowest share of detections that have a match in the original, and the other way
    round. Confident detections count most."""
    max_kl: Annotated[v.Number, Field(ge=0)] | None = None
    """For a model that generates, the highest KL divergence of the next token from the original's that
    passes, as a mean over the tokens. Except in fp32, it replaces the limits above that have a default.
    By default it is 0.0001 in fp32, 0.002 in fp16, 0.02 in bf16, int8 and fp8, and 0.1 in int4."""
    search: bool = True
    """Whether layers and nodes are left in a wider type until the limits are met. fp32 has no search."""
    min_quantized_share: v.Share = 0.5
    """The search keeps at least this share of the multiply-accumulates in the requested precision."""
    metric: Metric | None = None
    """A function of your own, whose result must stay within its bounds too."""

    @property
    def limits(self) -> Limits:
        bounds = MetricBounds(self.metric.min, self.metric.max) if self.metric else None
        return Limits(**self.model_dump(exclude={"metric", "max_kl"}), metric=bounds)

    def limits_of_generation(self, precision: Numerics) -> Limits:
        """Rounding moves most of a vocabulary's logits far, where no token is ever picked."""
        max_kl = _MAX_KL[precision.name] if self.max_kl is None else self.max_kl
        return replace(self.limits, max_kl=max_kl, by_kl_alone=not precision.is_exact)


_MAX_KL = {"fp32": 0.0001, "fp16": 0.002, "bf16": 0.02, "int8": 0.02, "fp8": 0.02, "int4": 0.1}


def _default_limits(precision: Numerics) -> dict[str, Any]:
    keys = (
        "min_cosine",
        "max_relative_error",
        "max_signal_error",
        "min_decisive_agreement",
        "min_matched_share",
    )
    by_bits = {
        32: (0.9999, 0.01, 0.03, 0.995, 0.99),
        16: (0.999, 0.05, 0.15, 0.995, 0.98),
        8: (0.99, 0.15, 0.4, 0.98, 0.95),
        4: (0.98, 0.2, 0.5, 0.97, 0.9),
    }
    return dict(zip(keys, by_bits[precision.bits], strict=True))


DEFAULT_TOLERANCES = {name: _default_limits(precision) for name, precision in PRECISIONS.items()}


class OwnMetric(Section):
    """A metric of your own."""

    shorthand = "function"

    function: CodeReference
    """The function, written as `file.py:callable` or `package.module:callable`. It is called with a dict of
    the model's outputs for all the samples and with their labels, and returns a number."""
    args: v.Arguments = Field(default_factory=dict, repr=False)
    """More keyword arguments for the function."""
    higher_is_better: bool
    """Give `true` for a score, and `false` for a loss or an error."""


_MetricWord = Annotated[
    MetricName,
    v.word(MetricName, acc="accuracy", rocauc="auc", miou="mean_iou", worderrorrate="wer"),
]
TaskMetric = Annotated[
    Annotated[_MetricWord, Tag("<name>")] | Annotated[OwnMetric, Tag("<function>")],
    Discriminator(lambda value: "<name>" if isinstance(value, str) and ":" not in value else "<function>"),
]
_Drop = Annotated[v.Number, Field(ge=0)]


class Quality(Section):
    """Limits are in the metric's own unit, so 0.01 of accuracy is one point in a hundred. `f1` alone is short
    for `{metric: f1}`."""

    shorthand = "metric"

    metric: TaskMetric | None = None
    """How the model is scored on `data.labels`. By default it is `accuracy`. Give a name, or a mapping with a
    `function` of your own."""
    output: v.Word | None = None
    """The output that is scored, where the model has several that could be."""
    samples: v.Count = 10_000
    """At most this many samples are scored."""
    max_drop: _Drop | None = None
    """The most that a variant may score worse than PyTorch. The search aims at it. By default only the
    tolerance limits a conversion."""
    min: v.Number | None = None
    """The lowest score that passes, for the checkpoint and for each variant. By default only a score that an
    untrained model may have is refused."""
    max: v.Number | None = None
    """The highest score that passes, in place of `min` for a metric where lower is better."""
    max_drop_from_current: _Drop | None = None
    """The most that a new checkpoint may score worse than the current release. By default it is 0.05, or for
    `rmse`, `log_loss` and your own function a quarter of the current score."""

    @property
    def metric_or_default(self) -> MetricName | OwnMetric:
        return self.metric or "accuracy"

    @property
    def metric_name(self) -> str:
        metric = self.metric_or_default
        return metric.function.rpartition(":")[2] if isinstance(metric, OwnMetric) else metric

    @property
    def higher_is_better(self) -> bool:
        metric = self.metric_or_default
        return (metric if isinstance(metric, OwnMetric) else METRICS[metric]).higher_is_better

    @property
    def needs_labels(self) -> bool:
        return not isinstance(self.metric, str) or METRICS[self.metric].needs_labels

    @property
    def is_a_share(self) -> bool:
        """Its metric has no unit, and 1 is a lot of it."""
        return not isinstance(self.metric, OwnMetric) and self.metric not in ("rmse", "log_loss")

    @property
    def bound(self) -> float | None:
        return self.min if self.higher_is_better else self.max

    @model_validator(mode="after")
    def _fits_the_metric(self) -> Self:
        right, wrong, best = ("min", "max", "higher") if self.higher_is_better else ("max", "min", "lower")
        if getattr(self, wrong) is not None:
            raise ValueError(
                f"a {best} {self.metric_name} is better, so it takes no {wrong}. Give it {right}:."
            )
        for key in ("max_drop", "min", "max", "max_drop_from_current") if self.is_a_share else ():
            limit = getattr(self, key) or 0
            if limit > 1 or (key == "max_drop" and limit == 1):
                raise ValueError(
                    f"{key} is {limit:g}, and {self.metric_name} is a share of 1. "
                    f"For {limit:g}%, write {limit / 100:g}."
                )
        if not self.needs_labels and self.max_drop_from_current is not None:
            raise ValueError(f"{self.metric_name} does not score a checkpoint. Remove max_drop_from_current.")
        return self


class Resources(Section):
    cpus: v.Count | None = None
    """The number of CPUs, and so of threads, for each stage."""
    memory: v.Bytes | None = None
    """The memory for each stage, such as `512MB` or `4GiB`. A stage that takes more is killed."""


GoldenInputs = Literal["validation", "synthetic"]


class Model(Section):
    """One model to convert. Any of these keys may also stand under `defaults`."""

    name: v.Word
    """The model's folder in the output. It has at most 128 bytes of letters, digits, spaces and
    `. _ - + = @`, starts with a letter, digit or `_`, and does not end with a dot or space. Names that
    differ only in case are duplicates. `{match}` stands for what the `*` in the source matched."""
    source: SourceLocation
    """The checkpoint, model folder or ONNX file: a path, an `s3://` address or `hf://name[@revision]`.
    A `*` in it makes one model for each match."""
    base: SourceLocation | None = None
    """For a PEFT adapter, the transformers folder that it was trained on. By default this is the hub model
    that its `adapter_config.json` names."""
    architecture: Factory | None = None
    """The code that makes the PyTorch module. A source that holds only weights needs it."""
    key: v.Word | None = None
    """Which state dict to take from a checkpoint that holds several."""
    submodule: v.Word | None = None
    """Only this part of the model is converted, such as `encoder`. By default all of it is."""
    task: Literal["generate"] | None = None
    """With `generate`, a transformers decoder gets a cache of keys and values, and its release generates
    text. By default a decoder is one pass over a whole text, and an encoder-decoder generates."""
    trust_pickle: bool = False
    """Whether a pickled checkpoint may run its own code when it is loaded."""
    trust_remote_code: bool = False
    """Whether a hub model may run the code that it ships."""
    inputs: dict[str, Input] = Field(default_factory=dict)
    """The inputs by name. They go to `forward()` by name, or else in this order. Dots reach into a dict,
    list or dataclass, as in `features.user`. By default the inputs are taken from the source."""
    outputs: v.Outputs = ()
    """The outputs to keep, by key or by position. By default all are kept."""
    logits: v.Words = ()
    """The outputs whose top class must agree with the original's. By default these are the logits of a hub
    classifier, and no output of any other model."""
    dims: Annotated[tuple[Profile, ...], v.one_or_more(Profile)] = ()
    """The range of each dynamic axis, by its name. A sum has none: it follows from its terms. A list of
    such mappings gives several optimization profiles. By default the ranges are taken from the source,
    and `batch` is `[1, 8, 32]`."""
    inherited_dims: tuple[str, ...] = Field(default=(), exclude=True)
    """Set by the reader: the dims that came from `defaults`, which this model need not have."""
    preprocess: Preprocess | None = None
    """How raw images, text or audio become the inputs. By default this is taken from the source."""
    data: Data = Field(default_factory=Data.model_construct)
    """The samples to calibrate and validate on."""
    calibration: Calibration = Field(default_factory=Calibration.model_construct)
    """How a quantized precision, such as int8, chooses its ranges."""
    validation: Validation = Field(default_factory=Validation.model_construct)
    """How much of the validation data is used."""
    quality: Quality = Field(default_factory=Quality.model_construct)
    """How the model is scored on its labels, and the limits on that score."""
    targets: Annotated[v.Words, Field(min_length=1)]
    """The names of the targets to build for. By default the model is built for all of them."""
    precisions: v.Precisions = (EXACT.name,)
    """The precisions to build in."""
    tolerance: dict[v.PrecisionWord, Tolerance]  # complete for each of `precisions`
    """How far the converted model may be from the original, by precision. `{int8: {min_cosine: 0.995}}`
    changes that one limit, and the others keep their defaults."""
    keep_float: v.Words = ()
    """The layers that are never quantized, as globs on PyTorch module paths, such as `head.*`."""
    skip_passes: v.Passes = ()
    """The graph passes to leave out."""
    golden: Annotated[GoldenInputs, v.word(GoldenInputs)] = "synthetic"
    """Where the golden inputs come from, which a release holds so that it can be verified. With
    `synthetic` they are made up. With `validation` they are samples of your data."""
    resources: Resources = Field(default_factory=Resources.model_construct)
    """What each stage asks Ray for. By default this is estimated from the checkpoint's size."""
    timeout: Annotated[v.Seconds, Field(gt=0)] = 3600.0
    """The longest that one stage may take, in seconds or as a duration such as `20m` or `1h30m`."""

    @property
    def is_scored(self) -> bool:
        return self.data.labels is not None or not self.quality.needs_labels


Compatibility = Literal["ampere_plus", "same_compute_capability"]
Requirement = Literal["built", "validated"]


class Builder(Section):
    workspace: v.Bytes | None = None
    """The most scratch memory that the engine may use, such as `2GiB`. By default the builder decides."""
    optimization_level: Annotated[int, Field(ge=0, le=5)] | None = None
    """How long the builder searches for fast kernels, from 0 to 5. By default the builder decides."""
    version_compatible: bool = False
    """Whether later versions of TensorRT can load the engine."""
    hardware_compatible: Annotated[Compatibility, v.word(Compatibility)] | None = None
    """Which other GPUs can load the engine."""
    plugins: Annotated[tuple[Location, ...], v.one_or_more(str)] = ()
    """Plugin libraries, as paths or `s3://` objects. They are sent to the workers."""


class Target(Section):
    """A backend on one kind of hardware. `onnxruntime` alone is short for `{backend: onnxruntime}`."""

    shorthand = "backend"

    backend: v.BackendWord
    """The runtime to build for."""
    gpu: v.Gpu | None = None  # canonical: see hardware.canonical_gpu
    """A product, such as `L4`, or a compute capability, such as `sm89`. The `tensorrt-rtx` backend needs
    it, and `tensorrt` needs either this or `labels`."""
    labels: dict[str, v.Word] = Field(default_factory=dict)
    """A Ray label selector for the nodes that have the hardware. By default it follows from `gpu`."""
    wait: v.Seconds = 600.0
    """How long to wait for matching hardware before a variant is `unschedulable`, in seconds or as a
    duration such as `10m`."""
    require: Annotated[Requirement, v.word(Requirement)] = "built"
    """With `validated`, nothing is published that did not run on its own hardware."""
    version: v.Word | None = None
    """The version of the builder, or a prefix of it. By default it is the one that is installed."""
    builder: Builder = Field(default_factory=Builder.model_construct)
    """The options of the TensorRT builder."""


class Bucket(Section):
    """Credentials come from boto3's usual chain, and never from the zoo."""

    profile: v.Word | None = None
    """The name of the AWS profile to use for this bucket."""
    endpoint: Endpoint | None = None
    """The address of the S3-compatible store that holds this bucket."""


class Notify(Section):
    webhook: WebAddress | None = Field(default=None, repr=False)
    """The summary is posted to this URL. It is a secret, so give it as `${NAME}`."""
    prometheus: Location | None = None
    """The run's metrics are written to this file or `s3://` object, in Prometheus's text format."""


def _version(text: Any) -> Any:
    return 1 if str(text).lstrip("+0") == "1" else text


class Settings(Section):  # the keys that only the main file may have
    version: Annotated[Literal[1], BeforeValidator(_version)] = 1
    """The version of the zoo format."""
    output: Location
    """The folder or `s3://` prefix that gets the releases, the reports and the cache."""
    buckets: dict[str, Bucket] = Field(default_factory=dict)
    """An AWS profile or an endpoint for each bucket that needs its own, by the bucket's name."""
    notify: Notify = Field(default_factory=Notify.model_construct)
    """Where the summary of each run goes."""


class ZooFile(Settings):
    """A zoo is a YAML file that names the models, the targets and the place for the results. A key that
    starts with `x-` is ignored, which makes it a place for YAML anchors."""

    targets: dict[str, Target]
    """What to build for, by name. The rules for a model's name hold for these names too."""
    models: list[Model] | Model | dict[str, Model]
    """The models to convert, as a list or as a mapping by name."""
    defaults: Model | None = None
    """Any key of a model, for all models. A model's own value wins, and `~` clears a default. Mappings
    merge key by key. Lists, `inputs`, a `preprocess` of another kind, and a mapping that names its own
    `factory` or `function` replace the default whole. A model ignores `dims` that it has no axis for."""
    include: v.Words = ()
    """More local files, where a `*` matches several. Each may have `models`, `targets`, `defaults` and
    `include`, or be a bare list of models. Its `defaults` lie over those of the file that includes it, and
    reach only its own models and includes. A relative path starts at the file in which it is written."""


class Zoo(Settings):
    """A zoo with its includes and defaults resolved."""

    path: str  # the main file
    targets: dict[str, Target]
    models: tuple[Model, ...]
    warnings: tuple[str, ...] = ()
