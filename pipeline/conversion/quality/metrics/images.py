"""Mean IoU of masks, and COCO's mean average precision of boxes."""

import io
import math
from contextlib import redirect_stdout
from functools import lru_cache
from typing import Any

import numpy as np
from scipy import ndimage
from sklearn import metrics

from pipeline.conversion.quality.metrics.interval import OnSubset
from pipeline.conversion.quality.metrics.rows import Row, Rows, column, owners
from pipeline.conversion.quality.metrics.scorer import CHECK_THE_METRIC, Answer, Scorer, just_above
from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError, import_extra

_VOID = 255
_MOST_DETECTIONS = 100  # of a class in an image, as in COCO


class MeanIou(Scorer):
    usual_outputs = ("logits", "out")
    groups = 20
    undefined_when = "no pixel has a label"

    def row(self, answer: Answer, label: Any) -> Row:
        """The cells of the image's confusion matrix that are not zero."""
        output, mask = self.scored_output(answer), np.asarray(label)
        mask = mask[0] if mask.ndim == 3 and len(mask) == 1 else mask
        if mask.ndim != 2 or output.ndim not in (2, 3) or mask.dtype.kind not in "iubf":
            raise self.misfit(output, mask)
        predicted, classes = _classes_of_pixels(output, mask.shape)
        mask = mask.astype(np.int64)
        is_counted = (mask >= 0) & ((mask != _VOID) | (classes > _VOID))
        if (highest := mask.max(initial=0, where=is_counted)) >= classes:
            raise ModelError(
                f"A mask has the class {highest}, and the model has the classes 0 to {classes - 1}",
                f"Number the classes from 0, and give {_VOID} to the pixels that do not count.",
            )
        cells, pixels = np.unique((mask * classes + predicted)[is_counted], return_counts=True)
        return {"label": cells // classes, "predicted": cells % classes, "pixels": pixels}

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        labels, predicted, pixels = (column(rows, name) for name in ("label", "predicted", "pixels"))
        owner = owners(rows, "label")

        def mean_iou(kept: np.ndarray) -> float:
            if not (own := kept[owner]).any():
                return math.nan
            return metrics.jaccard_score(
                labels[own], predicted[own], average="macro", sample_weight=pixels[own]
            )

        return mean_iou

    def guess(self, rows: Rows) -> float | None:
        """As many pixels of each class as it gives, but anywhere."""
        labels, predicted, pixels = (column(rows, name) for name in ("label", "predicted", "pixels"))
        classes = max(labels.max(), predicted.max()) + 1
        true, found = (np.bincount(each, pixels, classes) / pixels.sum() for each in (labels, predicted))
        true, found = true[occurs := true + found > 0], found[occurs]
        chance = np.mean(true * found / (true + found - true * found))
        return just_above(float(chance)) if np.ptp(labels) else None


def _classes_of_pixels(output: np.ndarray, size: tuple[int, ...]) -> tuple[np.ndarray, int]:
    """At the mask's size, and how many classes there are."""
    maps = output[None] if output.ndim == 2 else output
    first, middle, last = maps.shape
    # The height and the width are the two neighbouring axes whose proportions are nearest the mask's.
    if abs(math.log(first * size[1] / middle / size[0])) < abs(math.log(middle * size[1] / last / size[0])):
        maps = np.moveaxis(maps, 2, 0) if output.ndim == 3 else maps
    if maps.dtype.kind != "f":
        rows, columns = (_stretch(*sides).argmax(axis=1) for sides in zip(maps.shape[1:], size, strict=True))
        return maps[0][np.ix_(rows, columns)].astype(np.int64).clip(0), max(int(maps.max()) + 1, _VOID)
    threshold = 0.5 if maps.min() >= 0 and maps.max() <= 1 else 0
    if maps.shape[1:] != size:
        maps = _stretch(maps.shape[1], size[0]) @ maps.clip(-1e30) @ _stretch(maps.shape[2], size[1]).T
    return ((maps[0] > threshold).astype(np.int64), 2) if len(maps) == 1 else (maps.argmax(axis=0), len(maps))


@lru_cache(maxsize=16)
def _stretch(have: int, want: int) -> np.ndarray:
    """Linear interpolation as a matrix, which is far quicker than resizing each class's map."""
    return ndimage.zoom(
        np.eye(have, dtype=np.float32), (want / have, 1), order=1, mode="nearest", grid_mode=True
    )


class MeanAveragePrecision(Scorer):
    groups = 10
    takes_logits = False
    undefined_when = "no image has a labelled box"

    def row(self, answer: Answer, label: Any) -> Row:
        outputs = answer.outputs
        found = [name for name in outputs if name.rpartition(".")[2] == "boxes"]
        prefix = (self.output or (found[0] if len(found) == 1 else "")).removesuffix("boxes")
        names = [f"{prefix}{name}" for name in ("boxes", "scores", "labels")]
        if not all(name in outputs for name in names):
            raise ModelError(
                f"map needs the outputs boxes, scores and labels, and the model returns {', '.join(outputs)}",
                "Return those. If there are several sets, name the boxes of one in `quality.output`.",
            )
        boxes, scores, classes = (self.numbers(outputs, name) for name in names)
        truth = np.asarray(label, np.float64)
        if truth.size and (truth.ndim != 2 or truth.shape[1] != 5):
            raise ModelError(
                f"map needs x1, y1, x2, y2 and a class for each box, and a label is {list(truth.shape)}",
                CHECK_THE_METRIC,
            )
        if self.sorted_classes is not None and classes.max(initial=0) >= self.sorted_classes:
            self.require_known_order(int(classes.max()) + 1)
        detections = np.column_stack([boxes, classes, scores])[(classes >= 0) & (scores != 0)]
        return {"label": truth.reshape(-1, 5), "found": detections.astype(np.float32)}

    def on_subsets(self, rows: Rows, reference: Rows) -> OnSubset:
        """Boxes are matched once, and only the curves are drawn anew for each subset."""
        with redirect_stdout(io.StringIO()):
            evaluation = import_extra("pycocotools.cocoeval", "metrics", self.name).COCOeval(
                _coco(rows, "label"), _coco(rows, "found"), "bbox"
            )
            settings = evaluation.params
            settings.areaRng, settings.areaRngLbl, settings.maxDets = (
                [[0, math.inf]],
                ["all"],
                [_MOST_DETECTIONS],
            )
            evaluation.evaluate()
        matches = evaluation.evalImgs

        def mean_precision(kept: np.ndarray) -> float:
            evaluation.evalImgs = [each if each and kept[each["image_id"]] else None for each in matches]
            with redirect_stdout(io.StringIO()):
                evaluation.accumulate()
            precision = evaluation.eval["precision"]
            return float(precision[precision >= 0].mean()) if (precision >= 0).any() else math.nan

        return mean_precision

    def is_smooth(self, outputs: Arrays) -> bool:
        return False

    def worth(self, rows: Rows) -> float:
        return max(len(column(rows, "label")), 1)


def _coco(rows: Rows, name: str) -> Any:
    coco = import_extra("pycocotools.coco", "metrics", "map").COCO()
    boxes = zip(owners(rows, name).tolist(), column(rows, name).tolist(), strict=True)
    coco.dataset = {
        "images": [{"id": image} for image in range(len(rows))],
        "categories": [{"id": int(each)} for each in np.unique(column(rows, "label")[:, 4])],
        "annotations": [
            {
                "id": number,
                "image_id": image,
                "category_id": int(category),
                "bbox": [x1, y1, x2 - x1, y2 - y1],
                "area": abs((x2 - x1) * (y2 - y1)),
                "score": score[0] if score else 1,
                "iscrowd": 0,
            }
            for number, (image, (x1, y1, x2, y2, category, *score)) in enumerate(boxes, start=1)
        ],
    }
    coco.createIndex()
    return coco
