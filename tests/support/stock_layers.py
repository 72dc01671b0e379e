"""Modules that each hold many forms of one family of stock layers, with their signatures."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tests.support.models import signature_of


class Transformers(nn.Module):
    signature = signature_of(x=("batch", "steps", 8), bias=("steps", "steps"))

    def __init__(self):
        super().__init__()
        self.whole = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)

    def forward(self, x, bias):
        causal = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        padding = (x[..., 0] > 0) & (torch.arange(x.shape[1]) > 0)
        return {
            "any_mask": self.whole(x, x, src_mask=bias, tgt_mask=causal),
            "bool": self.whole.encoder(x, causal < 0, padding),
            "hinted": self.whole.encoder(x, causal, is_causal=True),
        }


class Packed(nn.Module):
    signature = signature_of({"steps": (3, 4, 7)}, x=("batch", "steps", 4))

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, 2, bidirectional=True)
        self.projected = nn.LSTM(4, 6, bidirectional=True, proj_size=4)
        self.gru, self.rnn = nn.GRU(4, 4, bias=False), nn.RNN(4, 3, nonlinearity="relu", batch_first=True)

    def forward(self, x):
        lengths = (x[:, 1:, 0] > 0.3).sum(1).clamp(min=1)  # none is as long as the padding
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        y, (h, c) = self.lstm(packed)
        y, again = pad_packed_sequence(y, batch_first=True)
        first = torch.stack([x[:, 0], x[:, 1]])
        projected, (state, _) = self.projected(packed, (first, torch.cat([first, first[..., :2]], 2)))
        falling, order = lengths.sort(descending=True)
        in_order = pack_padded_sequence(x[order].transpose(0, 1), falling)
        _, last = self.gru(PackedSequence(in_order.data.tanh(), in_order.batch_sizes))
        return {
            "states": h + c,
            "lengths": again,
            "pooled": y.mean(1) + y.max(1).values + (y.softmax(1) * y).sum(1),
            "ends": y[:, -1] + y[torch.arange(x.shape[0]), lengths - 1],
            "projected": pad_packed_sequence(projected, padding_value=2.0, total_length=x.shape[1])[0],
            "state": state,
            "sorted": last.sum(1),
            "plain": self.rnn(x)[0],
        }


class Pools(nn.Module):
    signature = signature_of({"h": (2, 6, 11), "w": (1, 8, 13)}, x=("batch", 6, "h", "w"))

    def forward(self, x):
        best, places = functional.adaptive_max_pool2d(x.round(), (2, 3), return_indices=True)
        return {
            "line": functional.adaptive_avg_pool1d(x[:, 0], 4),
            "plane": nn.AdaptiveAvgPool2d((3, None))(x),
            "volume": functional.adaptive_avg_pool3d(x[:, None], (4, 1, 2)),
            "largest": nn.AdaptiveMaxPool2d((1, 5))(x),
            "dividing": functional.adaptive_max_pool3d(x[:, None], (3, None, None)),
            "best": best,
            "places": places,
        }


class Bags(nn.Module):
    signature = signature_of(x=("batch", "words"))

    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(5, 3))

    def forward(self, x):
        ids = (2 * x.abs()).long().clamp(max=4)
        # Bags of many lengths, some of them empty.
        edges = functional.pad(torch.where(x[:, 0] > 0, (x > -1).sum(1), 0).cumsum(0), (1, 0))

        def bag(ids, offsets=None, **options):
            return functional.embedding_bag(ids, self.table, offsets, **options)

        flat, closed = ids.flatten(), torch.cat([edges, edges.new_full((1,), x.numel())])
        return {
            "mean": bag(ids),
            "padded": bag(ids, padding_idx=0),
            "max": bag(ids, mode="max", padding_idx=-4),
            "weighted": bag(ids, mode="sum", per_sample_weights=x, padding_idx=1),
            "ragged_mean": bag(flat, edges, padding_idx=0),
            "ragged_max": bag(flat, edges, mode="max", padding_idx=0),
            "ragged_sum": bag(
                flat, closed, mode="sum", per_sample_weights=x.flatten(), include_last_offset=True
            ),
        }


class Masks(nn.Module):
    signature = signature_of(x=("batch", "steps", 4))

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        y, z, rows = x.clone(), x.clone(), x[..., 0] > 0
        y[y.abs() < 1] = y[y.abs() < 1] * 0.1
        y[y > 0] += y[y > 0].log()
        earlier = y[rows]
        y[rows] = 3
        z[rows] = self.layer(earlier).relu()
        z[~rows, 1] = -z[~rows][:, 2]
        z[..., x[0, 0] > 0] *= 2
        y[x[..., 1] > 0] = self.layer.bias
        some = x >= x.max() - 1
        return {
            "y": y,
            "z": z,
            "scattered": x.masked_scatter(x > 0, z),
            "reduced": torch.stack([x[some].mean(), x[some].min(), x[rows].sum(), x[some].var(correction=0)]),
            "typed": x.sum().to(x[rows]).sum(),
            "columns": x[some.any(2)].mean(0),
        }


class Functions(nn.Module):
    signature = signature_of({"h": (4, 6, 9), "w": (5, 8, 10)}, x=("batch", 4, "h", "w"))

    def forward(self, x):
        a, b = x[:, 0], x[:, 1]
        return {
            "distances": [torch.cdist(a, b, p) for p in (1, 2, torch.inf)],
            "many": torch.cdist(a[..., :3], torch.arange(90.0).view(30, 3)),
            "ranks": [x.median(), *x.median(2), x.kthvalue(2, 1, True).values, x.amin()],
            "running": [*x.round().cummax(1), x.cummin(1).values, (2 * x).round().cumprod(2)],
            "found": torch.searchsorted(a.abs().cumsum(-1), b, right=True),
            "among": torch.isin(a.long(), torch.tensor([0, 2]), invert=True),
            "pointwise": functional.rrelu(a) + torch.hypot(a, b),
            "sums": functional.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True, divisor_override=3),
            "areas": functional.interpolate(x, scale_factor=0.6, mode="area"),
        }
