import numpy as np
import pytest

from pipeline.runtime.judging.comparison import class_scores


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 3, 16, 16), 1), ((1, 150, 32, 32), 1), ((1, 21, 48, 64), 1), ((1, 48, 64, 21), 3), ((2, 9, 5), 2)],
)
def test_each_pixel_or_token_is_a_decision(shape, axis):
    logits = np.random.default_rng(0).normal(size=shape)
    assert class_scores(logits).argmax(1).tolist() == logits.argmax(axis).ravel().tolist()
