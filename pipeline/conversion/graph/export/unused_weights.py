"""The weights that a model's graph leaves out, which may mean that a part of it never ran."""

import re
from contextlib import ExitStack
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from pipeline.conversion.checkpoint.module import quantized
from pipeline.conversion.checkpoint.module.factory import same
from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.checkpoint.module.reads import TensorReads
from pipeline.conversion.graph.export.tracing import tensors_of
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.core.wording import some_of

# A cross-attention layer's path, under the names that transformers and PyTorch give it.
_CROSS_ATTENTION = re.compile(
    r"(.*\.)?(EncDecAttention|encoder_attn|cross_?att(entio)?n|multihead_attn)(?=\.)", re.IGNORECASE
)


def unused_weights(model: ir.Model, network: Network, signature: Signature) -> dict[str, int]:
    """The size of each, by its name in the checkpoint. A decoder that skips cross-attention is refused."""
    weights = {name: weight for name, weight in network.named_parameters() if weight.numel()}
    # The older exporter folds and renames weights, so for its graphs the module is asked.
    if isinstance(network.model, torch.jit.ScriptModule):
        unused = _not_in_script(weights, network)
    elif quantized.is_converted(network.model):
        with TensorReads() as read:
            _run_once(network, signature)
        unused = [name for name, weight in weights.items() if id(weight) not in read.ids]
    else:
        unused = _not_in_graph(weights, model, network)
    if network.is_tower:
        own_parts = {name.split(".")[1] for name in weights.keys() - unused}
        unused = [name for name in unused if name.split(".")[1] in own_parts]
    _refuse_skipped_cross_attention(unused, list(weights), network, signature)
    exempt = network.folded | network.elsewhere | {id(tensor) for tensor in network.unsaved().values()}
    return {
        network.users_path(name): weights[name].numel() for name in unused if id(weights[name]) not in exempt
    }


def _not_in_graph(weights: dict[str, Tensor], model: ir.Model, network: Network) -> list[str]:
    used = {name: value for name, value in model.graph.initializers.items() if value.uses()}
    constants = tensors_of(used.values())
    storages = {constant.untyped_storage().data_ptr() for constant in constants}
    return [
        name
        for name, weight in weights.items()
        if network.users_path(name) not in used
        and weight.untyped_storage().data_ptr() not in storages
        # Saving can part tied weights. One that still has its uniform start equals others by chance.
        and not (weight.min() != weight.max() and any(same(weight, constant) for constant in constants))
    ]


def _not_in_script(weights: dict[str, Tensor], network: Network) -> list[str]:
    """Those of the layers that its code never names."""

    def path(value: Any) -> str:
        node = value.node()
        return f"{path(node.input())}.{node.s('name')}" if node.kind() == "prim::GetAttr" else "model"

    graph = network.model.inlined_graph  # its nodes are valid only while it is held
    named = {"model", *(path(node.output()) for node in graph.findAllNodes("prim::GetAttr"))}
    used = {
        weight.data_ptr()
        for name, weight in network.named_parameters(remove_duplicate=False)
        if name.rpartition(".")[0] in named
    }
    return [name for name, weight in weights.items() if weight.data_ptr() not in used]


def _run_once(network: Network, signature: Signature) -> None:
    network.run(network.made_up_inputs(signature, signature.sizes("opt")))


def _refuse_skipped_cross_attention(
    unused: list[str], names: list[str], network: Network, signature: Signature
) -> None:
    used = set(names).difference(unused)
    layers = {found[0] for name in unused if (found := _CROSS_ATTENTION.match(name))}

    def is_used(path: str) -> bool:
        return any(name.startswith(f"{path}.") for name in used)

    def block_of(path: str) -> str:
        return path.rsplit(".", 2 if path.endswith("EncDecAttention") else 1)[0]  # T5 wraps it once more.

    skipped = {path for path in layers if not is_used(path) and is_used(block_of(path))}
    # It may have run, for an output that `outputs` leaves out. TorchScript takes no hooks to show that.
    if skipped and network.wanted and not isinstance(network.model, torch.jit.ScriptModule):
        with ExitStack() as hooks:
            for path in list(skipped):
                layer = network.get_submodule(path)
                hooks.enter_context(layer.register_forward_hook(lambda *_, path=path: skipped.discard(path)))
            _run_once(network, signature)
    if skipped:
        raise ModelError(
            "The decoder would run without its cross-attention, and so ignore the encoder: "
            f"nothing reaches {some_of(sorted(map(network.users_path, skipped)), 5)}",
            "Add the encoder's output to `inputs:`, as in "
            "`encoder_hidden_states: [batch, source, <its width>]`, or convert the whole model.",
        )
