"""From the queries of a transformers detector to its final boxes, scores and labels."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.conversion.checkpoint.module.arguments import Call

_PROBES = (1009, 3), (5, 4)  # queries and classes: more than any processor keeps, and fewer
_PROBE_SIZE = 30, 50


@dataclass(frozen=True)
class Decoding:
    """With a softmax, the last class is "no object". With a sigmoid, a query may give several detections."""

    is_softmax: bool
    most: int | None = None  # else as many as there are queries

    def __call__(self, logits: Tensor, boxes: Tensor, height: Tensor, width: Tensor) -> dict[str, Tensor]:
        """`boxes` are centres and sizes from 0 to 1. `height` and `width` have a value for each image."""
        _, queries, classes = logits.shape
        if self.is_softmax:
            best, labels = logits.softmax(-1)[..., :-1].max(-1)
            scores, rows = best.topk(queries)
            labels = labels.gather(1, rows)
        else:
            scores, places = logits.sigmoid().flatten(1).topk(min(self.most or queries, queries * classes))
            rows = places // classes
            labels = places - rows * classes
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        corners = torch.cat([centres - halves, centres + halves], -1)
        chosen = corners.gather(1, rows[..., None].expand(-1, -1, 4))
        pixels = torch.stack([width, height, width, height], -1)[:, None]
        return {"boxes": chosen * pixels, "scores": scores, "labels": labels}


def decoding_of(processor: Any) -> Decoding | None:
    """The one that gives what the processor's own method gives. That method cannot be traced."""
    random = np.random.default_rng(0)  # in float64, where no two scores are equal
    probes = [
        (
            torch.tensor(random.normal(size=(1, queries, classes))),
            torch.tensor(random.random((1, queries, 4))),
        )
        for queries, classes in _PROBES
    ]
    try:
        truths = [
            processor.post_process_object_detection(
                SimpleNamespace(logits=logits, pred_boxes=boxes), threshold=0, target_sizes=[_PROBE_SIZE]
            )[0]
            for logits, boxes in probes
        ]
    except (AttributeError, TypeError):  # it has no such method, or one that needs more than these outputs
        return None
    size = torch.tensor(_PROBE_SIZE, dtype=torch.float32)[:, None]
    for decoding in (Decoding(True), Decoding(False), Decoding(False, len(truths[0]["scores"]))):
        if all(_same(decoding(*probe, *size), truth) for probe, truth in zip(probes, truths, strict=True)):
            return decoding
    return None


def _same(ours: Mapping[str, Tensor], truth: Mapping[str, Tensor]) -> bool:
    order = truth["scores"].argsort(descending=True)
    return all(
        value[0].shape == truth[name].shape and torch.allclose(value[0], truth[name][order], atol=1e-4)
        for name, value in ours.items()
    )


def with_detections(call: Call, decoding: Decoding, *, keeps_all: bool) -> Call:
    """With `keeps_all`, the model's own outputs keep their positions, for the zoo to choose among."""

    def detect(model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        own = call(model, inputs)
        found = decoding(own["logits"], own["pred_boxes"], *_image_sizes(inputs))
        if keeps_all:
            return {**own, **found}
        # Queries that are an encoder's best proposals change places with any rounding.
        has_fixed_queries = not any(name.startswith("enc_outputs") for name in own)
        return found | {name: own[name] for name in ("logits", "pred_boxes") if has_fixed_queries}

    return detect


def _image_sizes(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The heights and the widths without the padding, which is below and to the right."""
    if (mask := inputs.get("pixel_mask")) is not None:
        return mask[:, :, 0].float().sum(1), mask[:, 0].float().sum(1)
    pixels = next(tensor for tensor in inputs.values() if tensor.ndim == 4)
    height, width = (torch.full((1,), side).float() for side in pixels.shape[2:])
    return height, width
