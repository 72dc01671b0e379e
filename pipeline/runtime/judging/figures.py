"""What was measured of a graph's outputs, in the form in which manifests and golden cases store it."""

from typing import TypeAlias

from msgspec import UNSET, Struct, UnsetType

# With fewer values than this, a cosine or a relative error says more about the sample than about the model.
MIN_COSINE_VALUES = 16

# UNSET was not measured, and is left out of the JSON. None came out as NaN or infinity, and is null there.
Figure: TypeAlias = float | UnsetType | None


class OutputPart(Struct, frozen=True):
    """One column or channel of an output."""

    axis: int
    index: int


class Figures(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One output against its reference. One that has a `problem`, or no values, has no figures."""

    problem: str | None = None  # why the two could not be compared, such as "is missing"
    samples: int | None = None
    values: int | None = None
    logits: bool | None = None
    cosine: Figure = UNSET
    relative_error: Figure = UNSET
    signal_error: Figure = UNSET
    # How much the samples differ: the deviation of their squared errors over the mean of them.
    error_spread: Figure = UNSET
    rms_error: Figure = UNSET
    rms_reference: Figure = UNSET
    worst_part: OutputPart | None = None  # where the signal error is largest
    unequal_values: int | None = None  # of integers and booleans
    top1_agreement: float | None = None  # of logits, and of any output with a row of scores for each sample
    centred_cosine: Figure = UNSET  # this and the next two only of logits
    decisive_samples: int | None = None
    decisive_agreement: Figure = UNSET
    kl: Figure = UNSET  # of logits: the mean KL divergence from the reference's distribution, in nats
    perplexity: float | None = None  # this and the next only of a generating model's next token
    reference_perplexity: float | None = None
    # The reference's, for an output with a row for each. The figures above are then of the matched rows.
    detections: int | None = None
    matched_share: float | None = None  # this and the next only of a detector's boxes
    score_range: tuple[float, float] | None = None


class Metrics(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="version", tag=1):
    """The figures of every output, by its name."""

    samples: int
    outputs: dict[str, Figures]  # on the validation set
    metric: float | None = None  # the mean of the user's own metric
    shapes: dict[str, dict[str, Figures]]  # at each corner of the profiles: `opt`, `min`, `max`, ...

    @property
    def has_signal(self) -> bool:
        """False for a release from before the signal error was measured."""
        return any(figures.signal_error is not UNSET for figures in self.outputs.values())


def finite(figure: Figure) -> float | None:
    return None if figure is UNSET else figure


def output_called(name: str) -> str:
    """The subject of a sentence about an output. Outputs that a model leaves unnamed are `output...`."""
    return "the output" if name == "output" else name if name.startswith("output") else f"output {name}"
