import json
import tempfile
from pathlib import Path

import numpy as np

from pipeline.conversion.data.labels.steps import labelled
from pipeline.conversion.data.steps import sample
from pipeline.core.batches import read_batches
from pipeline.core.labels import read_labels
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.zoo.schema import Model
from tests.support.samples import FEATURES, described_in
from tests.support.stages import LocalStages


def numbered(count, start=0):
    """Features of which the first is the row's number."""
    rows = np.arange(start, start + count, dtype=np.float32)
    return np.stack([rows, rows % 7 / 2, -rows], axis=1)


class LabelledSet:
    """What the labels stage makes of a model's `data`. `own` is the model's id2label."""

    def __init__(
        self, folder, data, labels="label", metric="accuracy", signature=FEATURES, own=None, preprocess=None,
        assets=None, **model_keys,
    ):  # fmt: skip
        root = Path(tempfile.mkdtemp(dir=folder, prefix=".stages"))
        described = described_in(root, signature, preprocess, assets)
        if own:
            (described / "assets").mkdir(exist_ok=True)
            (described / "assets/labels.json").write_text(json.dumps(own))
        is_whole = isinstance(data, dict) and "factory" not in data
        data = json.loads(
            json.dumps((data if is_whole else {"validation": data}) | {"labels": labels}, default=str)
        )
        model = Model(name="m", source="/m.pt", targets=("cpu",), tolerance={}, data=data, **model_keys)
        self.stages = LocalStages(root)
        files = self.stages.add(described)
        self.sampled = self.stages.recipe(sample, model, files, ONLY_GRAPH)
        self.result = self.stages.recipe(labelled, model, files, ONLY_GRAPH, metric, self.sampled.artifact)
        self.info, self.folder = self.result.info, self.stages.folder(self.result)

    def pairs(self, name=None, part="scored"):
        """Each real sample of one input, by default the first, with its label."""
        inputs = self.folder if part == "scored" else self.stages.folder(self.sampled)
        batches = zip(read_batches(inputs / part), read_labels(self.folder / part), strict=True)
        return [
            pair
            for batch, labels in batches
            for pair in zip(
                batch.arrays[name or next(iter(batch.arrays))][: batch.count], labels, strict=True
            )
        ]

    def by_number(self, part="scored"):
        """Of `numbered` features."""
        return {int(row[0]): np.asarray(label).tolist() for row, label in self.pairs(part=part)}
