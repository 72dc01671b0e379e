"""What each precision is. Its name is the form that is stored and shown; code asks the record."""

from dataclasses import dataclass
from typing import Literal

from pipeline.core.variants import Precision

ElementType = Literal["FLOAT", "FLOAT16", "BFLOAT16", "INT8", "FLOAT8E4M3FN", "INT4"]  # as ONNX names them
_BITS: dict[ElementType, int] = {
    "FLOAT": 32,
    "FLOAT16": 16,
    "BFLOAT16": 16,
    "INT8": 8,
    "FLOAT8E4M3FN": 8,
    "INT4": 4,
}


@dataclass(frozen=True)
class Numerics:
    name: Precision
    weights: ElementType
    activations: ElementType | None  # None where only the weights are converted
    is_quantized: bool = False  # whether values are stored as multiples of a scale
    block_size: int | None = None  # the weights that share a scale; None for those of one output channel
    min_compute_capability: int = 0  # older NVIDIA cards have no arithmetic in it

    @property
    def bits(self) -> int:
        return _BITS[self.weights]

    @property
    def is_exact(self) -> bool:
        """Whether it rounds nothing more than the model does."""
        return self.weights == "FLOAT"

    @property
    def is_narrow_float(self) -> bool:
        return not self.is_exact and not self.is_quantized


@dataclass(frozen=True)
class Kernels:
    """What a backend's 8-bit kernels take, and what is dear there. Backends that agree share one search."""

    name: str = ""
    zero_points: bool = False  # an activation's range need not be centred on zero
    pair_limit: int | None = None  # for the sum of two neighbouring weights: see `quantize/pairs.py`
    run_time_scales: bool = False  # a product or an LSTM can take its scale from each call's input
    tensor_cores: bool = True  # only wide layers gain, and a compiler fuses the arithmetic between them


PRECISIONS: dict[Precision, Numerics] = {
    numerics.name: numerics
    for numerics in (
        Numerics("fp32", "FLOAT", "FLOAT"),
        Numerics("fp16", "FLOAT16", "FLOAT16"),
        Numerics("bf16", "BFLOAT16", "BFLOAT16", min_compute_capability=80),
        Numerics("int8", "INT8", "INT8", is_quantized=True),
        Numerics("fp8", "FLOAT8E4M3FN", "FLOAT8E4M3FN", is_quantized=True, min_compute_capability=89),
        Numerics("int4", "INT4", None, is_quantized=True, block_size=32, min_compute_capability=80),
    )
}
EXACT = PRECISIONS["fp32"]  # of the graph that every variant starts from
PREQUANTIZED = PRECISIONS["int8"]  # the only precision of a model that arrives quantized


def precision_of(element_type: str) -> Precision | None:
    """The precision whose weights have this ONNX type."""
    return next((name for name, numerics in PRECISIONS.items() if numerics.weights == element_type), None)
