"""Measuring what a task computes from a model's graphs together, against the whole model's own forward()."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import ClassVar

import numpy as np

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.conversion.validate.check_stage import Measured
from pipeline.conversion.validate.measure import summarize
from pipeline.core.batches import Arrays, Batch, read_batches, write_batches
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature, TensorSpec
from pipeline.core.tasks import Graph, TwoTowers
from pipeline.runtime.preprocess.stacking import Padding
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

SCORES = "logits_per_image"
_MOST_SAMPLES = 32  # of each graph: every image is scored against every text
_MAX_COSINE_ERROR = 1e-4  # far above fp32's noise

Batches = Mapping[str, Artifact]  # for each graph, a folder with the batches of its validation set


@dataclass(frozen=True, kw_only=True)
class TaskReference(ModelStage[TwoTowers]):
    """Reads the task's constants from the weights, and writes the model's own scores as one batch."""

    name: ClassVar[str] = "reference"

    samples: Batches
    answers: Batches  # what PyTorch's towers give for them, each alone

    def run(self, workspace: Workspace) -> TwoTowers:
        from pipeline.conversion.checkpoint.formats.two_towers import ONE_TOWER, task_of
        from pipeline.conversion.checkpoint.loading import load_network, torch_threads

        inputs = {
            k: v for each in self.samples.values() for k, v in _some_samples(workspace.open(each)).items()
        }
        signature = Signature(tuple(TensorSpec(k, v.dtype.name, v.shape) for k, v in inputs.items()))
        with self.open_source(workspace) as source, torch_threads(workspace.threads):
            network = load_network(source, signature)
            task, own = task_of(network.model), network.run(inputs).get(SCORES)
        ours = _scores(task, self.answers, workspace)
        allowed = _MAX_COSINE_ERROR * task.logit_scale
        if own is None or own.shape != ours.shape or not np.allclose(ours, own, rtol=0, atol=allowed):
            raise ModelError(
                f"{type(network.model).__name__} does not compute {SCORES} as a scale times the cosine of "
                "its two towers' vectors, plus a bias, so two graphs would not give its answers",
                ONE_TOWER,
            )
        write_batches(workspace.out, [Batch("0", {SCORES: own}, len(own), len(own))])
        return task


@dataclass(frozen=True)
class CheckTask(Stage[Measured]):
    """Runs the task on the answers that a variant's graphs gave when they were measured."""

    name = "check"
    libraries = ("numpy",)

    task: TwoTowers
    answers: Batches
    reference: Artifact

    def run(self, workspace: Workspace) -> Measured:
        [expected] = read_batches(workspace.open(self.reference))
        return Measured(
            summarize([({SCORES: _scores(self.task, self.answers, workspace)}, expected)], [SCORES])
        )


def _scores(task: TwoTowers, answers: Batches, workspace: Workspace) -> np.ndarray:
    given = {graph: _some_samples(workspace.open(files)) for graph, files in answers.items()}
    passing_on = {graph: Graph(arrays, dict) for graph, arrays in given.items()}  # its inputs are its answers
    return task.run(passing_on, {k: v for arrays in given.values() for k, v in arrays.items()})[SCORES]


def _some_samples(folder: Path) -> Arrays:
    """From all over the set, as one batch. Shorter texts are padded with zeros, their masks too."""
    every = ({k: v[row] for k, v in b.arrays.items()} for b in read_batches(folder) for row in range(b.count))
    step = math.ceil(sum(batch.count for batch in read_batches(folder)) / _MOST_SAMPLES)
    rows = list(islice(every, None, None, step))
    shapes = {name: max(row[name].shape for row in rows) for name in rows[0]}
    return {name: np.stack([Padding().fit(name, row[name], shapes[name]) for row in rows]) for name in shapes}
