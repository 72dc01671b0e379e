"""What choosing a scheme and lowering a graph report."""

from dataclasses import dataclass, field

from pipeline.conversion.engine.obstacles import Obstacle


@dataclass(frozen=True)
class Chosen:
    style: str = ""  # how the scales were found
    rejection: str | None = None  # why the scheme must not be published


@dataclass(frozen=True)
class LayerAccount:
    """A row of layers.arrow."""

    layer: str
    op: str
    dtype: str
    range: float | None
    error: float | None
    reason: str | None


@dataclass(frozen=True)
class Lowered:
    quantized_share: float | None
    narrow_share: float | None
    passes: dict[str, int]
    layers: list[LayerAccount]
    warnings: list[str]
    lint: list[Obstacle] = field(default_factory=list)
    rejection: str | None = None  # why the graph must not be published
    # These two are known to the recipe, and not to the stage.
    calibration_samples: int = 0
    style: str = ""
