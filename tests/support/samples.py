import json
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.conversion.data.samples_stage import DataEntry
from pipeline.conversion.data.steps import sample
from pipeline.core.batches import read_batches
from pipeline.core.signature import DimRange, Signature, TensorSpec
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.zoo.schema import Model
from tests.support.stages import LocalStages


def signature(*inputs, **dims):
    """Inputs as (name, dtype, shape), and dims as (min, opt, max)."""
    ranges = {"batch": (1, 4, 8), **dims}
    used = {dim for spec in inputs for dim in spec[2]}
    profile = {dim: DimRange(*sizes) for dim, sizes in ranges.items() if dim in used}
    return Signature(tuple(TensorSpec(*spec) for spec in inputs), (profile,))


FEATURES = signature(("x", "float32", ("batch", 3)))


def features(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 3), np.float32)


def described_in(root, signature, preprocess, assets):
    described = root / "described"
    signature.save(described / "signature")
    if preprocess:
        if preprocess["kind"] == "image":
            preprocess = dict.fromkeys(("size", "resize", "mean", "std")) | preprocess
        (described / "assets/preprocess").mkdir(parents=True)
        (described / "assets/preprocess/preprocess.json").write_text(json.dumps(preprocess))
    if assets:
        assets.save_pretrained(described / "assets/preprocess")
    return described


class Sampled:
    """What the samples stage makes of a model's `data`. `assets` saves files beside preprocess.json."""

    def __init__(self, folder, signature, data, preprocess=None, assets=None, graph=ONLY_GRAPH, **model_keys):
        root = Path(tempfile.mkdtemp(dir=folder, prefix=".stages"))
        described = described_in(root, signature, preprocess, assets)
        data = data if isinstance(data, dict) else {"validation": data}
        data = {key: str(entry) if isinstance(entry, Path) else entry for key, entry in data.items()}
        model = Model(name="m", source="/m.pt", targets=("cpu",), tolerance={}, data=data, **model_keys)
        stages = self._stages = LocalStages(root)
        self.result = stages.recipe(sample, model, stages.add(described), graph)
        self.info = self.result.info
        self._folder = stages.folder(self.result)

    def fetched(self):
        return {entry.path for stage in self._stages.ran if stage.name == "fetch" for entry in stage.files}

    def assert_as_from_the_whole(self, folder):
        """Given every file of the validation data, the stage makes the same samples and warnings."""
        entry = DataEntry(self._stages.add(folder), str(folder))
        whole = self._stages.call(replace(self._stages.ran[-1], validation=entry))
        assert (self.result.artifact.digest, self.info) == (whole.artifact.digest, whole.info)

    def batches(self, name="validation"):
        return list(read_batches(self._folder / name))

    def rows(self, input_name, name="validation"):
        """The real samples of one input."""
        return [row for batch in self.batches(name) for row in batch.arrays[input_name][: batch.count]]


def factory(folder, body):
    """A data entry whose factory has this body."""
    file = Path(tempfile.mkdtemp(dir=folder)) / "make.py"
    file.write_text(
        "import numpy as np\ndef samples():\n" + "".join(f"    {line}\n" for line in body.splitlines())
    )
    return {"factory": f"{file}:samples"}
