"""A model in two precisions whose timings a test decides, and what its output serves."""

import json

import numpy as np

import pipeline
from tests.support.fleet import weights

X = weights(7, 3, 32)
STRICT = {"int8": {"max_relative_error": 1e-7}}


class Service:
    def __init__(self, fleet):
        self.fleet, self.out, self.speedup = fleet, fleet.out, 2.0

    def night(self, seed=0, precisions=("fp32", "int8"), **keys):
        self.fleet.onnx_model("net", seed, precisions=list(precisions), **keys)
        return self.fleet.run()

    def recommendation(self, target="cpu"):
        return json.loads((self.out / "models/net" / target / "recommended.json").read_text())

    def serves(self, folder="cpu"):
        """The precision, and the seed of the weights, that a folder of the model loads."""
        with pipeline.load(self.out / "models/net" / folder) as model:
            errors = [np.abs(model({"x": X})["y"] - X @ weights(seed, 32, 16)).max() for seed in range(5)]
            assert min(errors) < 1
            return model.manifest.precision, int(np.argmin(errors))


def marked(report):
    return [row.precision for row in report.variants if row.recommended]
