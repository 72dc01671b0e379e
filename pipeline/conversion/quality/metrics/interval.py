"""How far a figure of a whole set might be from the one that endless samples would give."""

import math
from collections.abc import Callable

import numpy as np
from scipy import stats

# A figure of the samples for which a mask is true, or NaN if they do not define it.
OnSubset = Callable[[np.ndarray], float]

_TAIL = 0.025
# Something that was never seen in n samples may still befall this many in n.
_UNSEEN = -math.log(_TAIL)


def half_width(figure: OnSubset, samples: int, groups: int, one_sample: float) -> float:
    """Of the 95% interval. `one_sample` is how much a single sample can move the figure.

    By the standard error alone, a few samples that happen to agree would be certain.
    """
    seen = stats.t.isf(_TAIL, max(min(groups, samples) - 1, 1)) * standard_error(figure, samples, groups)
    return math.hypot(seen, _UNSEEN * one_sample)


def standard_error(figure: OnSubset, samples: int, groups: int) -> float:
    """A jackknife over random groups, which is quicker than a bootstrap and repeats no sample."""
    groups = min(groups, samples)
    group_of = np.random.default_rng(0).permutation(samples) % groups
    figures = np.array([figure(group_of != group) for group in range(groups)] if groups > 1 else [])
    figures = figures[np.isfinite(figures)]
    return math.sqrt((len(figures) - 1) * figures.var()) if figures.size else 0.0


def effective_samples(counts: np.ndarray) -> float:
    """What samples are worth to a metric that weighs classes equally, given how many each class has."""
    counts = counts[counts > 0]
    return float(len(counts) ** 2 / (1 / counts).sum()) if counts.size else 1.0
