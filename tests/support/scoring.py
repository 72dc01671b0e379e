"""Taking arrays through a metric as a stage does."""

import numpy as np

from pipeline.conversion.quality.metrics.scoring import scorer_for
from pipeline.core.batches import Batch


def reduced(scorer, outputs, labels, inputs=None, size=7):
    """In batches of `size`, of which the last is filled up with copies."""
    outputs = outputs if isinstance(outputs, dict) else {"output": outputs}
    samples, rows = len(next(iter(outputs.values()))), []
    for start in range(0, samples, size):
        real = np.arange(start, min(start + size, samples))
        filled = np.resize(real, size)
        batch = Batch("", {name: array[filled] for name, array in (inputs or {}).items()}, len(real), size)
        own = None if labels is None else [labels[index] for index in real]
        rows += scorer.reduce(batch, {name: array[filled] for name, array in outputs.items()}, own)
    return rows


def score(metric, outputs, labels, inputs=None, **options):
    scorer = scorer_for(metric, **options)
    return scorer.score(reduced(scorer, outputs, labels, inputs))


def compare(metric, outputs, reference, labels, size=7):
    scorer = scorer_for(metric)
    return scorer.compare(*(reduced(scorer, each, labels, size=size) for each in (outputs, reference)))


def classified(samples=60, classes=8, seed=0):
    """Logits, and labels that they mostly get right."""
    random = np.random.default_rng(seed)
    labels = random.permutation(samples) % classes
    return (random.normal(size=(samples, classes)) + 1.5 * np.eye(classes)[labels]).astype("f4"), labels
