"""The graphs that ONNX Runtime runs fastest on a CPU."""

from collections.abc import Collection

import onnx_ir as ir

from pipeline.conversion.engine.dialect import Dialect, Extra
from pipeline.conversion.engine.onnxruntime.block_kernels import compute_steps_with_scales, fuse_block_weights
from pipeline.conversion.engine.onnxruntime.cpu_form import CpuWriter
from pipeline.conversion.engine.onnxruntime.decoder.attention import fuse_cached_attention, mark_shared_buffer
from pipeline.conversion.engine.onnxruntime.decoder.products import join_products
from pipeline.conversion.engine.onnxruntime.decoder.rms_norms import fuse_rms_norms
from pipeline.conversion.engine.onnxruntime.decoder.rotary import fuse_rotary
from pipeline.conversion.engine.onnxruntime.integer_kernels import (
    fuse_integer_products,
    fuse_requantized_products,
    look_up_before_dequantizing,
    pad_colour_channels,
    share_repeated_weights,
)
from pipeline.conversion.engine.onnxruntime.norms import fold_into_norms, keep_residuals_out_of_norms
from pipeline.conversion.graph.passes.attention.bias import fold_attention_bias
from pipeline.conversion.graph.passes.attention.fusion import fuse_attention
from pipeline.conversion.graph.passes.framework import Pass
from pipeline.conversion.graph.passes.quantized.weights import make_weights_unsigned
from pipeline.conversion.graph.passes.tied_weights import share_tied_weights
from pipeline.conversion.graph.queries import name_of, producer
from pipeline.conversion.precision.blocks.writing import store_scales_in_fp16
from pipeline.conversion.precision.calibrate.statistics import Ranges
from pipeline.conversion.precision.layers import Layer
from pipeline.conversion.precision.quantize.scheme import Scheme
from pipeline.core.precisions import Numerics


class OnnxRuntimeDialect(Dialect):
    passes_after = (
        fuse_block_weights,
        fuse_rms_norms,
        mark_shared_buffer,
        fuse_integer_products,
        fuse_requantized_products,
        pad_colour_channels,
        look_up_before_dequantizing,
        fold_into_norms,
        keep_residuals_out_of_norms,
        share_repeated_weights,
        share_tied_weights,
        join_products,
        store_scales_in_fp16,
        compute_steps_with_scales,
    )
    int8_in_blocks = True

    def passes_before(self, numerics: Numerics) -> list[Pass]:
        # In 8 bits the integer MatMul adds its bias for nothing, and the operator has no bf16 form.
        bias = [fold_attention_bias] if numerics.activations in ("FLOAT", "FLOAT16") else []
        return [make_weights_unsigned, fuse_rotary, fuse_cached_attention, fuse_attention, *bias]

    def refuse(self, model: ir.Model) -> None:
        """It runs any valid graph."""

    def write_scheme(
        self, model: ir.Model, scheme: Scheme, ranges: Ranges, without: Collection[Extra]
    ) -> list[Extra]:
        writer = CpuWriter(model, scheme, ranges, without)
        writer.write()
        return writer.extras

    def wide_nodes(self, layers: Collection[Layer]) -> dict[str, str]:
        """A batch-first LSTM is followed by such a pair."""
        reason = "ONNX Runtime crashes as it loads an fp16 Transpose that a MatMul reads"
        return {
            name_of(layer.input): reason
            for layer in layers
            if layer.op == "MatMul" and producer(layer.input, "Transpose")
        }
