"""Every use of PyTorch's and transformers' internals. Each has no public form, and correctness needs it.

They are why pyproject.toml has an upper bound on torch. Run tests/conversion before raising it.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import nn
from torch._subclasses import fake_tensor
from torch.ao.quantization.fx import _decomposed  # noqa: F401
from torch.fx.experimental.sym_node import SymNode

# The only quantize operators that the exporter turns into Q/DQ nodes. Importing `_decomposed` registers them.
QUANTIZE_OPERATORS = torch.ops.quantized_decomposed
# Where nn.LSTM and nn.GRU find their functions. Unless those are replaced, the trace fixes the length.
RECURRENT_FUNCTIONS = torch._VF
# Two more of those. Users import the public functions that call them by name, where no patch reaches.
PACK, UNPACK = "_pack_padded_sequence", "_pad_packed_sequence"
# nn.Transformer branches on a mask's values with this, which a trace cannot follow.
CAUSAL_MASK_DETECTOR = "torch.nn.modules.transformer._detect_is_causal_mask"
# Through this an operator reads a dynamic size as a number. Watching it finds the line that fixes a dim.
SIZE_READER = SymNode, "guard_int"
# Tells the exporter a fact about a size that depends on the data.
assume = torch._check
# An RNN's second list of its parameters, whose values must not count as part of its architecture.
RECURRENT_WEIGHT_LISTS = ("_flat_weights", "_flat_weight_refs")
# A graph that kept one of the exporter's stand-ins for a weight has no values for it.
is_fake = fake_tensor.is_fake


def formula_of(value: Any) -> Any:
    """A symbolic size or condition as sympy has it. Any public way to read it would fix its value."""
    return value.node.expr


def expression_of(size: Any) -> Any:
    """As `formula_of`, but a number also where the trace kept a symbol for a size that it has pinned."""
    if isinstance(size, int):
        return sympy.Integer(size)
    bounds = size.node.shape_env.var_to_range.get(size.node.expr)
    return bounds.lower if bounds is not None and bounds.is_singleton() else size.node.expr


def assumptions(traced: torch.Tensor, symbols: Iterable[Any]) -> Iterator[Any]:
    """What a trace took for granted about sizes. The exporter drops these, and its graph may need them."""
    environment = traced.fake_mode.shape_env
    yield from (guard.expr for guard in environment.guards)
    yield from (check.expr for checks in environment.deferred_runtime_asserts.values() for check in checks)
    for symbol in symbols:
        bounds = environment.var_to_range[symbol]
        yield symbol >= bounds.lower
        if bounds.upper.is_Integer:
            yield symbol <= bounds.upper


def writes_to(tensor: torch.Tensor) -> int:
    """How often it was changed in place, which tells whether a mask is still the one that it was."""
    return 0 if tensor.is_inference() else tensor._version


def is_draft(program: Any) -> bool:
    """A draft export follows one branch of the model's control flow, and says so nowhere else."""
    return "Draft" in (program._capture_strategy or "")


def parameter_names(operator: Any) -> list[str]:
    """To find the `training` flag among the arguments of a saved graph's node."""
    return [argument.name for argument in operator._schema.arguments] if hasattr(operator, "_schema") else []


def compiled_module(module: nn.Module) -> nn.Module | None:
    """What torch.compile wrapped, which is what a checkpoint's names and the exporter have to meet."""
    return dict(module.named_children()).get("_orig_mod")


def computed_weights(layer: nn.Module) -> set[str | None]:
    """The older weight_norm and spectral_norm compute these before each call: no checkpoint has them."""
    return {getattr(hook, "name", None) for hook in layer._forward_pre_hooks.values()}


def code_run_by_loading(layer: nn.Module) -> list[Any]:
    """Any of it may change more than tensors, so that one fine-tune's graph would not be another's."""
    hooks = [*layer._load_state_dict_pre_hooks.values(), *layer._load_state_dict_post_hooks.values()]
    methods = ("load_state_dict", "_load_from_state_dict", "set_extra_state")
    return [*(getattr(hook, "hook", hook) for hook in hooks), *(getattr(type(layer), m) for m in methods)]


def keep_layer_versions(state: Any, saved: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """Without these, a layer takes its entries for those of its first version, and converts them."""
    state._metadata = getattr(saved, "_metadata", None) or getattr(own, "_metadata", None)


def scripted_class(layer: torch.jit.ScriptModule) -> str:
    """The class that it was scripted from, which tells a quantized layer from a float one."""
    return layer._c.qualified_name.removeprefix("__torch__.")


def has_scripted_forward(layer: torch.jit.ScriptModule) -> bool:
    """A scripted container has none, and asking for its graph raises."""
    return layer._c._has_method("forward")


def apply_gate(experts: Any, projected: torch.Tensor) -> torch.Tensor:
    """What lies between the two products of a transformers expert. Each model has its own layout of it."""
    return experts._apply_gate(projected)
