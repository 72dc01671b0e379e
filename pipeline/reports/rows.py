"""The rows of a report. Each field is a column of the Arrow file, after `run_id`; a new one goes last."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from pipeline.core.variants import PUBLISHED_STATUSES, Precision, Status, Variant

Outcome = Literal["ran", "cached", "failed", "skipped"]
STATUSES: tuple[Status, ...] = get_args(Status)
SHARED_WITH = "shared with "  # in the reason of a cached stage whose work another did in the same run
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(kw_only=True, slots=True)
class VariantRow:
    model: str
    target: str
    precision: Precision
    status: Status
    failed_stage: str | None = None
    error: str | None = None
    release: str | None = None  # the folder, relative to the output
    validated_on: str | None = None
    cosine: float | None = None
    relative_error: float | None = None
    signal_error: float | None = None
    top1_agreement: float | None = None
    quantized_share: float | None = None
    calibration_samples: int | None = None
    artifact_bytes: int | None = None
    latency_ms: float | None = None
    backend: str | None = None
    validation_data: str | None = None  # "validation", "held-out calibration" or "random"
    warnings: list[str] = field(default_factory=list)
    # A digest each for source, code, data, options and versions: `diff` names those that changed.
    inputs: dict[str, str] = field(default_factory=dict)
    deployed_error: str | None = None  # why the release that stays current no longer passes
    speedup: float | None = None  # over the same model's fp32 on the same target
    matched_share: float | None = None  # of a detector's detections
    # Of a model that generates, over `tokens_compared` next tokens:
    kl: float | None = None
    perplexity: float | None = None
    reference_perplexity: float | None = None
    tokens_compared: int | None = None
    tokens_per_second: float | None = None
    continuations: list[str] = field(default_factory=list)  # in threes: a prompt, PyTorch's, and its own
    # On the user's labels, over `task_samples` of them:
    task_metric: str | None = None
    task_score: float | None = None
    reference_score: float | None = None  # PyTorch's
    task_drop: float | None = None  # positive is worse, whichever way the metric runs
    task_drop_low: float | None = None  # these two are its 95% confidence interval
    task_drop_high: float | None = None
    task_samples: int | None = None
    task_samples_available: int | None = None
    task_conclusive: bool | None = None  # False where the samples are too few to tell
    recommended: bool = False  # the one to deploy, of its model on its target
    recommended_reason: str | None = None
    limits: dict[str, float] = field(default_factory=dict)  # by the column that each one limits
    log: str | None = None  # of the stage that explains its status, relative to the run's folder
    task_higher_is_better: bool | None = None
    checkpoint: str | None = None  # of its release, or else the one that was tried

    @property
    def variant(self) -> Variant:
        return Variant(self.model, self.target, self.precision)

    @property
    def ok(self) -> bool:
        return self.status in PUBLISHED_STATUSES


@dataclass(kw_only=True, slots=True)
class StageRow:
    model: str | None = None  # these three are None where the work is shared
    target: str | None = None
    precision: Precision | None = None
    stage: str
    outcome: Outcome
    reason: str | None = None
    node: str | None = None
    attempts: int = 0
    wall_s: float = 0.0
    cpu_s: float = 0.0
    gpu_s: float = 0.0
    peak_rss_bytes: int | None = None
    started_at: float | None = None  # seconds since the epoch
    log: str | None = None  # relative to the run's folder
    saved_s: float = 0.0  # what a cached stage cost when it ran
    graph: str | None = None  # None unless the model has several, and the stage works on one

    @property
    def subject(self) -> str:
        variant = "/".join(filter(None, (self.model, self.target, self.precision)))
        return f"{variant} ({self.graph} graph)" if self.graph else variant


@dataclass(kw_only=True, slots=True)
class LayerRow:
    model: str
    target: str
    precision: Precision
    layer: str
    op: str | None = None
    dtype: str | None = None
    range: float | None = None  # the largest magnitude of its input
    error: float | None = None
    reason: str | None = None  # why it stayed in float
    graph: str | None = None  # None unless the model has several


@dataclass
class RunReport:
    run_id: str
    started_at: float  # seconds since the epoch
    finished_at: float
    interrupted: bool = False
    only: tuple[str, ...] = ()  # the globs of --only
    gpu_seconds_held: float = 0.0
    variants: list[VariantRow] = field(default_factory=list, repr=False)
    stages: list[StageRow] = field(default_factory=list, repr=False)
    layers: list[LayerRow] = field(default_factory=list, repr=False)
    zoo: str = ""  # its main file
    warnings: list[str] = field(default_factory=list)  # those that are of no one variant

    @property
    def ok(self) -> bool:
        return not self.interrupted and all(row.ok for row in self.variants)

    @property
    def is_full(self) -> bool:
        """It went through the whole zoo."""
        return not (self.only or self.interrupted)

    @property
    def exit_code(self) -> int:
        return 0 if self.ok else 1

    @property
    def deployed_failing(self) -> list[VariantRow]:
        """The variants whose current release no longer passes."""
        return sorted((row for row in self.variants if row.deployed_error), key=lambda row: row.variant)

    @property
    def wall_s(self) -> float:
        return self.finished_at - self.started_at

    @property
    def gpu_seconds_used(self) -> float:
        return sum(row.gpu_s for row in self.stages)

    @property
    def saved_s(self) -> float:
        return sum(row.saved_s for row in self.stages)

    @property
    def status_counts(self) -> dict[Status, int]:
        counts = Counter(row.status for row in self.variants)
        return {status: counts[status] for status in STATUSES}

    @property
    def outcome_counts(self) -> dict[Outcome, int]:
        counts = Counter(row.outcome for row in self.stages)
        return {outcome: counts[outcome] for outcome in OUTCOMES}
