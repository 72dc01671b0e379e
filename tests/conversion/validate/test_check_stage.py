import numpy as np
import pytest

from pipeline.conversion.validate.check_stage import Check, Evidence
from pipeline.conversion.validate.measure import measure
from pipeline.core.batches import Batch, read_batches, write_batches
from pipeline.core.tolerance import Limits
from pipeline.runtime.graph.storage import save_graph
from pipeline.runtime.judging.verdict import judge
from pipeline.zoo.schema import DEFAULT_TOLERANCES
from tests.support.graphs import floats, parse


@pytest.mark.parametrize(("weight_seed", "passes"), [(0, True), (1, False)])
def test_check_measures_the_graph_against_the_reference(stages, tmp_path, weight_seed, passes):
    x = floats(5, 8)
    for part in ("validation", "shapes"):
        write_batches(tmp_path / "in" / part, [Batch("opt", {"x": x}, 5, 5)])
        write_batches(tmp_path / "ref" / part, [Batch("opt", {"y": x @ floats(8, 20)}, 5, 5)])
    text = "(float[n,8] x) => (float[n,20] y) { y = MatMul(x, w) }"
    save_graph(parse(text, w=floats(8, 20, seed=weight_seed)), tmp_path / "graph")
    evidence = Evidence(stages.add(tmp_path / "in"), stages.add(tmp_path / "ref"), logits=("y",))

    metrics = stages.call(Check(stages.add(tmp_path / "graph"), evidence)).info.metrics

    assert metrics.samples == 5
    assert (judge(metrics, Limits(**DEFAULT_TOLERANCES["fp32"])) == []) == passes


def test_the_answers_to_the_validation_set_are_kept_and_those_at_the_corners_are_not(tmp_path):
    batches = [Batch(str(n), {"x": np.full(2, n)}, count=1, size=2) for n in range(2)]
    write_batches(tmp_path / "validation", batches)
    write_batches(tmp_path / "shapes", batches[:1])
    metrics = measure(lambda arrays: {"x": arrays["x"] + 1}, tmp_path, tmp_path, answers=tmp_path / "answers")
    kept = [(batch.count, batch.arrays["x"].tolist()) for batch in read_batches(tmp_path / "answers")]
    assert kept == [(1, [1, 1]), (1, [2, 2])]
    assert metrics.outputs["x"].unequal_values == 2
