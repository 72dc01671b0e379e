"""Models that torch.ao has quantized: converted ones, and those from QAT that still fake it."""

import warnings
from inspect import isfunction
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.ao.quantization import FakeQuantizeBase

from pipeline.conversion.checkpoint.formats import torchscript
from pipeline.conversion.checkpoint.module import private_api, quantized_operators
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.quantized_watch import refuse_untraceable, wrong_type
from pipeline.conversion.graph.names import MODULE_KEY, module_path
from pipeline.conversion.graph.passes.quantized.encoding import USE_FLOAT_MODEL
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature

_STORED_TYPES = {
    torch.quint8: torch.uint8,
    torch.uint8: torch.uint8,
    torch.qint8: torch.int8,
    torch.int8: torch.int8,
}
_QUANTIZE_FUNCTIONS = frozenset({"quantize_per_tensor", "quantize_per_channel"})
_FLAT_DOT = "|"
_CONVERTED_PACKAGES = ("torch.ao.nn.quantized", "torch.ao.nn.intrinsic.quantized")
# TorchScript keeps a dtype as its number.
_SCRIPT_DTYPES = {12: torch.qint8, 13: torch.quint8, 14: torch.qint32, 16: torch.quint4x2, 17: torch.quint2x4}


def prepare(module: nn.Module) -> None:
    """Refuse what has no 8-bit form, and stop the observers, which eval() leaves changing the scales."""
    for name, layer in module.named_modules():
        if isinstance(layer, FakeQuantizeBase):
            layer.disable_observer()
        if ".dynamic" in _package(layer) and _is_converted_layer(layer):
            raise ModelError(
                f"The layer {name or type(layer).__name__} is quantized dynamically: it has no scales",
                USE_FLOAT_MODEL,
            )
        for dtype in _quantized_types(layer):
            if dtype not in _STORED_TYPES:
                raise wrong_type(name or type(layer).__name__, dtype)


def is_converted(module: nn.Module) -> bool:
    """Whether it computes on quantized tensors, which only the TorchScript exporter can follow."""
    one_of_each = {(type(layer), _package(layer)): layer for layer in module.modules()}.values()
    return any(_is_converted_layer(layer) or _calls_quantize(layer) for layer in one_of_each)


def export(
    network: Network, signature: Signature, example: tuple[Tensor, ...], opset: int, scratch: Path
) -> ir.Model:
    refuse_untraceable(network, example)
    _flatten_fx_modules(network)
    # The quantized modules read their scales as Python numbers, which the tracer warns of.
    quiet = warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning)
    with quiet, quantized_operators.registered(opset):
        model = torchscript.export(network, signature, example, opset, scratch)
    for node in model.graph.all_nodes():
        if _FLAT_DOT in (path := module_path(node)):
            node.metadata_props[MODULE_KEY] = path.replace(_FLAT_DOT, ".")
    return model


def freeze_fake_quantizers(module: nn.Module) -> None:
    """Replace each by the arithmetic that it does now, since its own forward() branches on tensors."""
    for path, layer in list(module.named_modules(remove_duplicate=False)):
        if isinstance(layer, FakeQuantizeBase):
            module.set_submodule(
                path, _FrozenFakeQuantize(layer) if layer.fake_quant_enabled[0] else nn.Identity()
            )


class _FrozenFakeQuantize(nn.Module):
    def __init__(self, trained: Any) -> None:
        super().__init__()
        self.training = False
        self.dtype = _STORED_TYPES[trained.dtype]
        self.limits = (trained.quant_min, trained.quant_max)
        self.axis = trained.ch_axis if trained.scale.numel() > 1 else None
        self.register_buffer("scale", trained.scale.detach().float())
        self.register_buffer("zero_point", trained.zero_point.detach().round().to(self.dtype))
        self.numbers = (float(self.scale[0]), int(self.zero_point[0]))

    def forward(self, x: Tensor) -> Tensor:
        ops, stored = private_api.QUANTIZE_OPERATORS, torch.iinfo(self.dtype)
        common = (stored.min, stored.max, self.dtype)
        if self.axis is None:
            quantize, dequantize = ops.quantize_per_tensor, ops.dequantize_per_tensor
            arguments: tuple[Any, ...] = (*self.numbers, *common)
        else:
            quantize, dequantize = ops.quantize_per_channel, ops.dequantize_per_channel
            arguments = (self.scale, self.zero_point, self.axis % x.ndim, *common)
        integers = quantize(x, *arguments)
        if self.limits != (stored.min, stored.max):  # QuantizeLinear knows only its type's limits
            integers = integers.clamp(*self.limits)
        return dequantize(integers, *arguments)


def _flatten_fx_modules(module: nn.Module) -> None:
    """The tracer names a node after the modules that were called, and an FX graph calls no containers."""
    for graph_module in [layer for layer in module.modules() if isinstance(layer, torch.fx.GraphModule)]:
        for node in graph_module.graph.nodes:
            if node.op == "call_module" and "." in node.target:
                layer = graph_module.get_submodule(node.target)
                node.target = node.target.replace(".", _FLAT_DOT)
                graph_module.add_module(node.target, layer)
        graph_module.delete_all_unused_submodules()
        graph_module.recompile()


def _package(layer: nn.Module) -> str:
    if isinstance(layer, torch.jit.ScriptModule):
        return private_api.scripted_class(layer)
    return type(layer).__module__


def _is_converted_layer(layer: nn.Module) -> bool:
    # FloatFunctional lives with the converted modules, and float and QAT models hold it too.
    return _package(layer).startswith(_CONVERTED_PACKAGES) and "FloatFunctional" not in type(layer).__name__


def _calls_quantize(layer: nn.Module) -> bool:
    """Read from its methods' code, so that a float model need not be run to tell."""
    methods = (member for kind in type(layer).__mro__ for member in vars(kind).values() if isfunction(member))
    return any(_QUANTIZE_FUNCTIONS.intersection(method.__code__.co_names) for method in methods)


def _quantized_types(layer: Any) -> list[Any]:
    """Those that the layer itself quantizes to. Eager code shows its own when it is run for the export."""
    if isinstance(layer, torch.jit.ScriptModule) and private_api.has_scripted_forward(layer):
        calls = layer.graph.findAllNodes("aten::quantize_per_tensor")
        numbers = [call.inputsAt(3).toIValue() or getattr(layer, "dtype", None) for call in calls]
        return [_SCRIPT_DTYPES[number] for number in numbers if number in _SCRIPT_DTYPES]
    return [layer.dtype] if isinstance(layer, FakeQuantizeBase) and layer.fake_quant_enabled[0] else []
