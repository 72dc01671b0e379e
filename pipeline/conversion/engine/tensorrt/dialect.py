"""The graphs that TensorRT and TensorRT-RTX take."""

from pathlib import Path

import onnx_ir as ir

from pipeline.conversion.engine.dialect import Dialect
from pipeline.conversion.engine.obstacles import Obstacle
from pipeline.conversion.engine.tensorrt.lint import lint
from pipeline.conversion.engine.tensorrt.rewrites.arithmetic import spell_out_arithmetic
from pipeline.conversion.engine.tensorrt.rewrites.fourier import transform_by_products
from pipeline.conversion.engine.tensorrt.rewrites.regions import spell_out_roi_align
from pipeline.conversion.engine.tensorrt.rewrites.sampling import (
    resize_by_products,
    sample_deformed_convolutions,
    spell_out_affine_grids,
)
from pipeline.conversion.engine.tensorrt.rewrites.scatters import sort_scatters
from pipeline.conversion.engine.tensorrt.rewrites.types import hold_in_32_bits
from pipeline.conversion.engine.tensorrt.rewrites.windows import fold_by_convolution, pool_by_slices
from pipeline.conversion.engine.tensorrt.tied_tables import pad_tied_tables
from pipeline.conversion.graph.passes.convolutions import (
    cancel_unit_axes,
    lower_conv1d,
    pin_channels,
    pin_kernel_shapes,
)
from pipeline.conversion.graph.passes.framework import Pass
from pipeline.conversion.graph.passes.tied_weights import share_tied_weights
from pipeline.conversion.graph.passes.transposed_convolutions import spread_dilated_kernels
from pipeline.core.precisions import Numerics
from pipeline.runtime.graph.storage import load_graph


class TensorRtDialect(Dialect):
    passes_after = (
        hold_in_32_bits,
        spell_out_arithmetic,
        sort_scatters,
        resize_by_products,
        sample_deformed_convolutions,
        spell_out_affine_grids,
        spell_out_roi_align,
        pool_by_slices,
        fold_by_convolution,
        transform_by_products,
        spread_dilated_kernels,
        share_tied_weights,
        pad_tied_tables,
    )

    def passes_before(self, numerics: Numerics) -> list[Pass]:
        convolutions = [pin_channels, pin_kernel_shapes, lower_conv1d, cancel_unit_axes]
        return [*super().passes_before(numerics), *convolutions]

    def type_beside_scheme(self, model: ir.Model) -> ir.DataType | None:
        return ir.DataType.FLOAT16 if model.opset_imports[""] >= 19 else None  # Q/DQ takes fp16 from there on

    def lint(self, folder: Path) -> list[Obstacle]:
        return lint(load_graph(folder))
