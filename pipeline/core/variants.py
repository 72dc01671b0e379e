"""The words that every layer shares: variants, precisions and statuses."""

from typing import Literal, NamedTuple, TypedDict

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8", "int4"]
BackendName = Literal["tensorrt", "tensorrt-rtx", "onnxruntime", "vulkan"]
# The form of graph that a backend takes. Backends of one dialect share their lowered graphs.
DialectName = Literal["tensorrt", "onnxruntime", "vulkan"]
Status = Literal["validated", "built", "rejected", "failed", "unschedulable"]

PUBLISHED_STATUSES: tuple[Status, ...] = ("validated", "built")


class BuiltFor(TypedDict, total=False):
    """What an artifact is tied to, as a manifest stores it. A probe gives what the machine decides."""

    version: str  # of the backend's runtime
    format: int  # of an artifact that is our own
    platform: str
    gpu: str
    compute_capability: int | None
    version_compatible: bool
    hardware_compatible: str | None


class Variant(NamedTuple):
    """One model, for one target, in one precision."""

    model: str
    target: str
    precision: Precision

    @property
    def folder(self) -> str:
        """Where its releases are, relative to the output."""
        return f"models/{self.model}/{self.target}/{self.precision}"

    def __str__(self) -> str:
        return f"{self.model}/{self.target}/{self.precision}"
