"""ONNX forms of the quantized operators that the TorchScript exporter lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.onnx import symbolic_helper, symbolic_opset9, symbolic_opset11


def _relu6(graph: Any, x: Any, inplace: Any) -> Any:
    real, scale, zero_point, _ = symbolic_helper.dequantize_helper(graph, x)
    limits = [graph.op("Constant", value_t=torch.tensor(limit)) for limit in (0.0, 6.0)]
    return symbolic_helper.quantize_helper(graph, graph.op("Clip", real, *limits), scale, zero_point)


def _batch_norm(graph: Any, x: Any, *arguments: Any, relu: bool) -> Any:
    *statistics, epsilon, scale, zero_point = arguments
    real, *_ = symbolic_helper.dequantize_helper(graph, x)
    result = graph.op("BatchNormalization", real, *statistics, epsilon_f=float(epsilon.node().t("value")))
    return symbolic_helper.quantize_helper(
        graph, graph.op("Relu", result) if relu else result, scale, zero_point
    )


# These only move values, and the exporter knows them for float tensors alone.
_FLOAT_ONLY = {
    "pad": symbolic_opset11.pad,
    "squeeze": symbolic_opset11.squeeze,
    "unsqueeze": symbolic_opset11.unsqueeze,
    "permute": symbolic_opset9.permute,
}
_OPERATORS = {
    "quantized::relu6": _relu6,
    **{f"aten::{name}": symbolic_helper.quantized_args(True)(form) for name, form in _FLOAT_ONLY.items()},
    **{f"quantized::batch_norm{rank}d": partial(_batch_norm, relu=False) for rank in (2, 3)},
    **{f"quantized::batch_norm{rank}d_relu": partial(_batch_norm, relu=True) for rank in (2, 3)},
}


@contextmanager
def registered(opset: int) -> Iterator[None]:
    for name, function in _OPERATORS.items():
        torch.onnx.register_custom_op_symbolic(name, function, opset)
    try:
        yield
    finally:
        for name in _OPERATORS:
            torch.onnx.unregister_custom_op_symbolic(name, opset)
