"""Packed sequences, as padded ones beside their lengths."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline.conversion.checkpoint.module import private_api
from pipeline.conversion.graph.export.stand_ins.masking.selections import Selections
from pipeline.conversion.graph.export.stand_ins.recurrent import GATES, run_layers

_LONGEST = -1  # what pad_packed_sequence is told, and hands on unless it has a total_length


@dataclass
class _BatchSizes:
    """Takes the place of `PackedSequence.batch_sizes`, and answers only what torch.nn asks of that."""

    lengths: Tensor
    is_real: Tensor  # [steps, batch]
    device = torch.device("cpu")

    def size(self, axis: int) -> int:
        is_unpacking = sys._getframe(1).f_code is nn.utils.rnn.pad_packed_sequence.__code__
        return _LONGEST if is_unpacking else self._refuse()

    def __getitem__(self, step: Any) -> int:
        return self.lengths.shape[0] if isinstance(step, int) and step == 0 else self._refuse()

    def _refuse(self) -> NoReturn:
        raise NotImplementedError("a PackedSequence's batch_sizes depend on the data; use the lengths")


@contextmanager
def packed_sequences(selections: Selections) -> Iterator[None]:
    functions = private_api.RECURRENT_FUNCTIONS
    stand_ins: dict[str, Any] = {
        private_api.PACK: _pack,
        private_api.UNPACK: partial(_unpack, selections),
        **{kind: partial(_run, kind, getattr(functions, kind)) for kind in GATES},
    }
    with ExitStack() as patches:
        patches.enter_context(mock.patch.multiple(functions, **stand_ins))
        for layer in (nn.RNNBase, nn.LSTM):  # their check of a packed sequence fixes the batch size
            patches.enter_context(mock.patch.object(layer, "check_forward_args", lambda *_: None))
        yield


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Any]:
    x = x.transpose(0, 1) if batch_first else x
    is_real = torch.arange(x.shape[0])[:, None] < lengths
    return x[is_real], _BatchSizes(lengths, is_real)


def _padded(data: Tensor, sizes: _BatchSizes, padding: float) -> Tensor:
    padded = torch.full((*sizes.is_real.shape, *data.shape[1:]), padding, dtype=data.dtype)
    padded[sizes.is_real] = data
    return padded


def _run(kind: str, original: Any, *arguments: Any) -> Any:
    if not isinstance(arguments[1], _BatchSizes):
        return original(*arguments)
    data, sizes, state, weights, *options = arguments
    x = _padded(data, sizes, 0)
    y, *last = run_layers(kind, x, sizes.lengths, state, weights, options)
    return y[sizes.is_real], *last


def _unpack(
    selections: Selections, data: Tensor, sizes: _BatchSizes, batch_first: bool, padding: float, total: int
) -> tuple[Tensor, Tensor]:
    padded = _padded(data, sizes, padding)
    if total is not _LONGEST:
        more = (0, 0) * (padded.ndim - 1) + (0, total - padded.shape[0])
        padded = functional.pad(padded, more, value=padding)
    padded = padded.transpose(0, 1) if batch_first else padded
    if total is _LONGEST:
        padded = selections.prefix(padded, int(batch_first), sizes.lengths.amax(0))
    return padded, sizes.lengths
