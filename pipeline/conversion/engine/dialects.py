"""Dialects by name. Their passes are slow to import, so that waits until one is asked for."""

from functools import cache
from typing import TYPE_CHECKING, get_args

from pipeline.core.precisions import PRECISIONS
from pipeline.core.variants import DialectName

if TYPE_CHECKING:
    from pipeline.conversion.engine.dialect import Dialect


def get_dialect(name: DialectName) -> "Dialect":
    from pipeline.conversion.engine.onnxruntime.dialect import OnnxRuntimeDialect
    from pipeline.conversion.engine.tensorrt.dialect import TensorRtDialect
    from pipeline.conversion.engine.vulkan.dialect import VulkanDialect

    return {"tensorrt": TensorRtDialect, "onnxruntime": OnnxRuntimeDialect, "vulkan": VulkanDialect}[name]()


@cache
def pass_names() -> tuple[str, ...]:
    """What a model's `skip_passes` may hold."""
    dialects = map(get_dialect, get_args(DialectName))
    passes = (each for dialect in dialects for name in PRECISIONS for each in dialect.every_pass(name))
    return tuple(dict.fromkeys(each.__name__ for each in passes))
