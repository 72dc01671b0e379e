"""What can be known of each backend without importing its runtime."""

from dataclasses import dataclass, field
from typing import Literal

from pipeline.core.filenames import GRAPH_FILE
from pipeline.core.installed import exact_version
from pipeline.core.precisions import PRECISIONS, Kernels
from pipeline.core.variants import BackendName, DialectName, Precision


@dataclass(frozen=True)
class Traits:
    name: BackendName
    dialect: DialectName
    artifact: str  # the file that is deployed
    gpu: Literal["required", "optional", "none"]  # whether building needs an NVIDIA GPU, or only running does
    module: str
    extra: str | None
    distributions: tuple[str, ...]  # any one of these provides `module`
    precisions: tuple[Precision, ...] = tuple(PRECISIONS)
    portable_among: tuple[int, ...] = ()  # the compute capabilities that one artifact can serve together
    kernels: Kernels = field(default_factory=Kernels)
    runs_on_cpu: bool = False  # in the thread that calls it, if it is given one thread
    loads_in_genai: bool = False  # whether onnxruntime-genai can run its decoders
    triton_platform: str | None = None
    triton_refusal: str = "Triton has no backend that runs them"  # said where there is no platform

    @property
    def builds(self) -> bool:
        """False where the graph itself is what is deployed."""
        return self.artifact != GRAPH_FILE

    def is_emulated(self, precision: Precision) -> bool:
        """Whether a CPU judges the graph by emulating it, and not by running it as it is deployed.

        An engine may need other hardware, and a CPU's own kernels would hide a narrow float's overflow.
        """
        return self.builds or PRECISIONS[precision].is_narrow_float

    def installed_version(self) -> str | None:
        return exact_version(*self.distributions)

    def versions_that_run_it(self) -> dict[str, str | None]:
        """For a key. An engine names its runtime's version itself, and the driver may have no TensorRT."""
        return {self.module: self.installed_version()} if self.gpu == "none" else {}

    def refusal(self, precision: Precision, compute_capability: int | None = None) -> str | None:
        """Why no model can be built in this precision for this hardware, or None."""
        if precision not in self.precisions:
            return (
                f"The {self.name} backend has no {precision}. "
                f"Use one of {', '.join(self.precisions)} for this target."
            )
        needed = PRECISIONS[precision].min_compute_capability
        if self.gpu != "none" and compute_capability is not None and compute_capability < needed:
            return (
                f"{precision} needs a GPU of sm{needed} or newer, and this target is sm{compute_capability}. "
                "Use another precision for this target."
            )
        return None


def _nvidia_distributions(name: str) -> tuple[str, ...]:
    return name, f"{name}-cu13", f"{name}-cu12"


TRAITS: dict[BackendName, Traits] = {
    traits.name: traits
    for traits in (
        Traits(
            name="tensorrt",
            dialect="tensorrt",
            artifact="model.plan",
            gpu="required",
            module="tensorrt",
            extra="tensorrt",
            distributions=_nvidia_distributions("tensorrt"),
            triton_platform="tensorrt_plan",
        ),
        Traits(
            name="tensorrt-rtx",
            dialect="tensorrt",
            artifact="model.plan",
            gpu="optional",
            module="tensorrt_rtx",
            extra="rtx",
            distributions=_nvidia_distributions("tensorrt-rtx"),
            portable_among=(80, 86, 89, 120, 121),  # with sm75, it would be slower on the others
            triton_refusal=(
                "Triton's TensorRT backend links TensorRT proper, and cannot load a TensorRT-RTX engine"
            ),
        ),
        Traits(
            name="onnxruntime",
            dialect="onnxruntime",
            artifact=GRAPH_FILE,
            gpu="none",
            module="onnxruntime",
            extra=None,
            distributions=("onnxruntime", "onnxruntime-gpu"),
            precisions=("fp32", "fp16", "int8", "int4"),
            kernels=Kernels(
                "cpu", zero_points=True, pair_limit=128, run_time_scales=True, tensor_cores=False
            ),
            runs_on_cpu=True,
            loads_in_genai=True,
            triton_platform="onnxruntime_onnx",
        ),
        Traits(
            name="vulkan",
            dialect="vulkan",
            artifact="model.safetensors",
            gpu="none",
            module="wgpu",
            extra="vulkan",
            distributions=("wgpu",),
            precisions=("fp32", "int8"),
        ),
    )
}
