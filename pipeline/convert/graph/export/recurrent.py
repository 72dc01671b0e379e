"""LSTM and GRU layers whose sequence length stays dynamic.

To work out such a layer's output shape, the exporter unrolls it, and so fixes the length. While a model is
traced, these operators stand in: they state their shapes, and become the same ONNX nodes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from pipeline.convert.checkpoint.module import private_api

_OPTIONS = "bool has_biases, int num_layers, float dropout, bool train, bool bidirectional, bool batch_first"

_library = torch.library.Library("convert_fleet", "FRAGMENT")
_library.define(f"lstm(Tensor input, Tensor[] hx, Tensor[] params, {_OPTIONS}) -> (Tensor, Tensor, Tensor)")
_library.define(f"gru(Tensor input, Tensor hx, Tensor[] params, {_OPTIONS}) -> (Tensor, Tensor)")


def translations() -> dict[Any, Any]:
    from onnxscript.function_libs.torch_lib.ops import core  # slow to import, and only an export needs it

    return {
        torch.ops.convert_fleet.lstm.default: core.aten_lstm,
        torch.ops.convert_fleet.gru.default: core.aten_gru,
    }


@contextmanager
def dynamic_lengths() -> Iterator[None]:
    def standing_in(name: str) -> Any:
        original = getattr(private_api.RECURRENT_FUNCTIONS, name)
        stand_in = getattr(torch.ops.convert_fleet, name)

        def call(*arguments: Any) -> Any:
            # A packed sequence has its batch sizes second, and the weights fourth.
            is_padded = isinstance(arguments[3], bool)
            is_traced = is_padded and torch.compiler.is_exporting()
            return stand_in(*arguments) if is_traced else original(*arguments)

        return mock.patch.object(private_api.RECURRENT_FUNCTIONS, name, call)

    with standing_in("lstm"), standing_in("gru"):
        yield


def _shapes(sequence: torch.Tensor, state: Any, weights: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    states = [state] if isinstance(state, torch.Tensor) else state
    directions = 2 if options[4] else 1
    output = sequence.new_empty(*sequence.shape[:2], directions * states[0].shape[-1])
    return output, *(one.new_empty(one.shape) for one in states)


for _name in ("lstm", "gru"):
    torch.library.register_fake(f"convert_fleet::{_name}", _shapes, lib=_library)
