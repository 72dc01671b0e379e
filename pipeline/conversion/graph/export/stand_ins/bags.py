"""EmbeddingBag as a look-up and a reduction. The exporter writes a Loop over the bags."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class _Table:
    weight: Tensor
    max_norm: float | None
    norm_type: float

    def rows(self, ids: Tensor) -> Tensor:
        rows = functional.embedding(ids, self.weight)
        if self.max_norm is None:
            return rows
        norms = torch.linalg.vector_norm(rows, self.norm_type, -1, keepdim=True)
        return torch.where(norms > self.max_norm, rows * (self.max_norm / (norms + 1e-7)), rows)

    def pooled(self, ids: Tensor, shares: Tensor | None, is_max: bool) -> Tensor:
        """One row for each row of `ids`. An id whose share is zero is left out."""
        if shares is None:
            return self.rows(ids).amax(1) if is_max else self.rows(ids).sum(1)
        if is_max:  # those left out repeat one that counts
            counted = ids.gather(1, shares.argmax(1, keepdim=True))
            return self.rows(torch.where(shares > 0, ids, counted)).amax(1)
        return (shares[:, None] @ self.rows(ids))[:, 0]


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    mode: str = "mean",
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
    **for_training: Any,
) -> Tensor:
    table, is_max, shares = _Table(weight, max_norm, norm_type), mode == "max", per_sample_weights
    if padding_idx is not None:
        counts = (input != padding_idx % weight.shape[0]).to(weight.dtype)
        shares = counts if shares is None else counts * shares
    if offsets is not None:
        shares = torch.ones_like(input, dtype=weight.dtype) if shares is None else shares
        pooled, counts = _ragged(table, input, shares, offsets.long(), include_last_offset, is_max)
    elif shares is None:
        return table.rows(input).mean(1) if mode == "mean" else table.pooled(input, None, is_max)
    else:
        pooled, counts = table.pooled(input, shares, is_max), shares.sum(1, keepdim=True)
    if is_max:
        return torch.where(counts > 0, pooled, 0.0)
    return pooled / counts.clamp(min=1) if mode == "mean" else pooled


def _ragged(
    table: _Table, ids: Tensor, shares: Tensor, offsets: Tensor, has_end: bool, is_max: bool
) -> tuple[Tensor, Tensor]:
    """Each bag's row and its sum of shares, by way of tensors whose sizes do not depend on the offsets.

    The ids are cut into tiles as wide as the mean bag. A bag is its head, which runs to the next cut, and
    then its part of each tile that starts within it. Scattering every id's row would be far slower.
    """
    total = ids.shape[0]
    edges = offsets if has_end else torch.cat([offsets, offsets.new_full((1,), total)])
    starts, ends = edges[:-1, None], edges[1:, None]
    width = total // starts.shape[0] + 1
    ids, shares = (
        functional.pad(ids, (0, 1)),
        functional.pad(shares, (0, 1)),
    )  # what is past an end reads these

    def pieces(firsts: Tensor, lasts: Tensor) -> tuple[Tensor, Tensor]:
        places = firsts + torch.arange(width)
        places = torch.where(places < lasts, places, total)
        return table.pooled(ids[places], shares[places], is_max), shares[places].sum(1, keepdim=True)

    first_tiles = (starts + (width - 1)).div(width, rounding_mode="trunc")
    heads, head_counts = pieces(starts, torch.minimum(ends, first_tiles * width))
    # A tile belongs to the last bag that starts at or before it.
    numbers = torch.arange(starts.shape[0])
    begun = numbers.new_zeros(starts.shape[0] + 1).scatter_add(0, first_tiles[:, 0], torch.ones_like(numbers))
    owners = begun.cumsum(0)[:-1] - 1
    tiles, tile_counts = pieces(numbers[:, None] * width, ends[owners])
    counts = head_counts.scatter_add(0, owners[:, None], tile_counts)
    places = owners[:, None].expand_as(tiles)
    if not is_max:
        return heads.scatter_add(0, places, tiles), counts
    heads, tiles = (
        torch.where(head_counts > 0, heads, -torch.inf),
        torch.where(tile_counts > 0, tiles, -torch.inf),
    )
    return heads.scatter_reduce(0, places, tiles, "amax"), counts


def _embedding(
    input: Tensor, weight: Tensor, max_norm: float | None = None, norm_type: float = 2, **for_training: Any
) -> Tensor:
    return NotImplemented if max_norm is None else _Table(weight, max_norm, norm_type).rows(input)


# torch.nn.functional hands a mode all but the tensors by name.
STAND_INS: dict[Any, Callable[..., Any]] = {
    functional.embedding_bag: _embedding_bag,
    functional.embedding: _embedding,
}
