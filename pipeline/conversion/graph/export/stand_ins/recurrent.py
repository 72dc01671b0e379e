"""LSTM, GRU and RNN layers whose sequence length stays dynamic.

To work out such a layer's output shape, the exporter unrolls it, and so fixes the length. While a model is
traced, an operator stands in that states its shapes, and becomes one ONNX node.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.conversion.checkpoint.module import private_api

# For each of PyTorch's functions, where it keeps the gates that ONNX has first, second and so on.
GATES = {"lstm": (0, 3, 1, 2), "gru": (1, 0, 2), "rnn_tanh": (0,), "rnn_relu": (0,)}

_library = torch.library.Library("convert_fleet", "FRAGMENT")
_library.define(
    "recurrent(str kind, Tensor x, Tensor w, Tensor r, Tensor? bias, Tensor[] states) -> Tensor[]"
)


@torch.library.register_fake("convert_fleet::recurrent", lib=_library)
def _shapes(kind: str, x: Tensor, w: Tensor, r: Tensor, bias: Any, states: Any) -> list[Tensor]:
    return [x.new_empty(x.shape[0], *states[0].shape), *(state.new_empty(state.shape) for state in states)]


def translations() -> dict[Any, Any]:
    from onnxscript import opset18 as op  # slow to import, and only an export needs it

    def recurrent(kind: str, x: Any, w: Any, r: Any, bias: Any, states: Sequence[Any]) -> Any:
        directions, _, width = r.shape
        inputs = (x, w, r, bias, None, *states)
        shared = {"direction": "bidirectional" if directions == 2 else "forward", "hidden_size": width}
        if kind == "lstm":
            return op.LSTM(*inputs, **shared)
        if kind == "gru":
            return op.GRU(*inputs, linear_before_reset=1, **shared)
        return op.RNN(*inputs, activations=["Relu" if kind == "rnn_relu" else "Tanh"] * directions, **shared)

    return {torch.ops.convert_fleet.recurrent.default: recurrent}


@contextmanager
def dynamic_lengths() -> Iterator[None]:
    def standing_in(kind: str) -> Any:
        original = getattr(private_api.RECURRENT_FUNCTIONS, kind)

        def call(*arguments: Any) -> Any:
            # A packed sequence has its batch sizes second, and the weights fourth.
            if not (isinstance(arguments[3], bool) and torch.compiler.is_exporting()):
                return original(*arguments)
            x, state, weights, *options, batch_first = arguments
            x = x.transpose(0, 1) if batch_first else x
            y, *last = run_layers(kind, x, None, state, weights, options)
            return y.transpose(0, 1) if batch_first else y, *last

        return mock.patch.object(private_api.RECURRENT_FUNCTIONS, kind, call)

    with ExitStack() as patches:
        for kind in GATES:
            patches.enter_context(standing_in(kind))
        yield


class _Weights(NamedTuple):
    """Those of one layer, each with the directions as its first axis."""

    input: Tensor
    state: Tensor
    biases: list[Tensor]  # two, or none
    projection: Tensor | None

    @classmethod
    def of(cls, directions: Sequence[Sequence[Tensor]]) -> "_Weights":
        w, r, *rest = (torch.stack(alike) for alike in zip(*directions, strict=True))
        return cls(w, r, rest[:2] if len(rest) > 1 else [], rest[-1] if len(rest) % 2 else None)


def run_layers(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    state: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    options: Sequence[Any],
) -> list[Tensor]:
    """The output and the last states, for `x` of [steps, batch, features] and PyTorch's own options."""
    _, layers, dropout, train, is_bidirectional = options
    states = [state] if isinstance(state, Tensor) else list(state)
    directions = 2 if is_bidirectional else 1
    each = len(weights) // (layers * directions)
    last = []
    for first in range(0, layers * directions, directions):
        own = [weights[n * each : (n + 1) * each] for n in range(first, first + directions)]
        starts = [one[first : first + directions] for one in states]
        if first and dropout and train:
            x = torch.dropout(x, dropout, True)
        if lengths is None:
            x, *finals = _layer(kind, x, starts, _Weights.of(own))
            last.append(finals)
        else:
            runs = [
                _within_lengths(
                    kind, x, lengths, [one[d : d + 1] for one in starts], _Weights.of([own[d]]), d
                )
                for d in range(directions)
            ]
            x = torch.cat([run[0] for run in runs], 2)
            last += [run[1:] for run in runs]
    return [x, *(torch.cat(parts) for parts in zip(*last, strict=True))]


def _layer(kind: str, x: Tensor, states: list[Tensor], weights: _Weights) -> list[Tensor]:
    def reordered(weight: Tensor) -> Tensor:
        width = weight.shape[1] // len(GATES[kind])
        return torch.cat([weight[:, gate * width : (gate + 1) * width] for gate in GATES[kind]], 1)

    w, r, projection = reordered(weights.input), reordered(weights.state), weights.projection
    bias = torch.cat([reordered(one) for one in weights.biases], 1) if weights.biases else None
    if projection is not None:
        # ONNX has no proj_size, so the state is kept as it is before its projection.
        x, w = _with_first_state(x, w, r, states[0])
        r, states = r @ projection, [torch.zeros_like(states[1]), states[1]]
    y, *last = torch.ops.convert_fleet.recurrent(kind, x, w, r, bias, states)
    if projection is not None:
        y, last[0] = y @ projection.mT, last[0] @ projection.mT
    return [y.transpose(1, 2).flatten(2), *last]


def _with_first_state(x: Tensor, w: Tensor, r: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """A projected first state enters as more features, of the step at which its direction starts."""
    steps, starts, directions = torch.arange(x.shape[0])[:, None, None], (0, x.shape[0] - 1), range(len(w))
    features = [torch.where(steps == starts[d], state[d], 0.0) for d in directions]
    columns = [torch.stack([r[d] * float(d == own) for d in directions]) for own in directions]
    return torch.cat([x, *features], 2), torch.cat([w, *columns], 2)


def _within_lengths(
    kind: str, x: Tensor, lengths: Tensor, states: list[Tensor], weights: _Weights, direction: int
) -> list[Tensor]:
    """One direction of a layer, which runs on through the padding and is read where each sequence ends.

    ONNX has `sequence_lens` for this, but TensorRT's parser lets an LSTM's cell change beyond those.
    """
    steps, rows = torch.arange(x.shape[0])[:, None], torch.arange(x.shape[1])
    is_real = steps < lengths

    def at(sequences: Tensor, places: Tensor) -> Tensor:
        return sequences.flatten(0, 1)[places * x.shape[1] + rows]

    backwards = torch.where(is_real, lengths - 1 - steps, steps)
    x = at(x, backwards) if direction else x
    y = _layer(kind, x, states, weights)[0]
    last = [at(y, lengths[None] - 1)]
    if kind == "lstm":
        last.append(_last_cell(x, y, is_real[..., None], states, weights))
    return [at(y, backwards) if direction else y, *last]


def _last_cell(x: Tensor, y: Tensor, is_real: Tensor, states: list[Tensor], weights: _Weights) -> Tensor:
    """What each step added to the cell, times what the later ones kept. The outputs tell all the gates."""
    before = torch.cat([states[0], y])[:-1]
    gates = x @ weights.input[0].T + before @ weights.state[0].T + sum(weights.biases)
    enters, keeps, content = (gates.unflatten(2, (4, -1))[:, :, gate] for gate in range(3))
    added = torch.cat([states[1], torch.where(is_real, enters.sigmoid() * content.tanh(), 0.0)])
    lost = torch.cat([torch.where(is_real, functional.softplus(-keeps), 0.0), torch.zeros_like(states[1])])
    return (added * (-lost.flip(0).cumsum(0).flip(0)).exp()).sum(0, keepdim=True)
