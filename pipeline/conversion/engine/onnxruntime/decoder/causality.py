"""Whether a mask stays the same when GroupQueryAttention adds its own, which hides later tokens."""

import numpy as np
import onnx_ir as ir

from pipeline.conversion.graph.queries import is_op, name_of
from pipeline.core.errors import ModelError
from pipeline.runtime.runners.onnxruntime import Session
from pipeline.runtime.runners.protocol import Arrays

_HIDDEN = -1e4  # a score with this added has no weight in fp32
_SIZES = ((0, 6), (3, 1), (2, 4))  # of the past, and of the new tokens


def hides_later_tokens(model: ir.Model, mask: ir.Value, kept: ir.Value | None) -> bool:
    """Found by running the mask's part of the graph on padded batches.

    `kept` multiplies the attention's result. A padding token sees no key, and so weighs all alike, later ones
    too. Its result has to be zeroed.
    """
    outputs = [mask] if kept is None else [mask, kept]
    if _reads_a_layer(outputs):
        return False
    part = ir.convenience.extract(model.graph, model.graph.inputs, outputs)
    alone = ir.Model(part, ir_version=model.ir_version)
    try:
        session = Session(ir.to_proto(alone).SerializeToString(), optimize=False)
        return all(_is_causal(*sizes, *session(_padded(model, *sizes)).values()) for sizes in _SIZES)
    except ModelError:  # it does not take such sizes
        return False


def _reads_a_layer(values: list[ir.Value]) -> bool:
    waiting, seen = [node for value in values if (node := value.producer())], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += node.predecessors()
    return any(node.domain or is_op(node, "MatMul", "Gemm", "Conv") for node in seen)


def _padded(model: ir.Model, past: int, new: int) -> Arrays:
    sizes, inputs = {"new": new, "past": past}, {}
    for value in model.graph.inputs:
        assert value.shape is not None and value.dtype is not None
        batch, *others = value.shape
        shape = [batch if isinstance(batch, int) else 2]
        shape += [size if isinstance(size, int) else sizes.get(str(size), past + new) for size in others]
        inputs[name_of(value)] = np.ones(shape, value.dtype.numpy())
    inputs["attention_mask"][0, :2] = 0
    if "position_ids" in inputs:
        inputs["position_ids"][:] = np.maximum(inputs["attention_mask"].cumsum(axis=1) - 1, 0)[:, past:]
    return inputs


def _is_causal(past: int, new: int, mask: np.ndarray, kept: np.ndarray | float = 1.0) -> bool:
    is_later = ~np.tri(new, past + new, past, dtype=bool)
    is_seen = mask.astype(np.float64) - mask.max(axis=-1, keepdims=True) > _HIDDEN
    return not (is_seen & is_later & (kept != 0)).any()
