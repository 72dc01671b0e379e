import numpy as np

from pipeline.core.batches import remembering_first


def test_only_the_very_first_inputs_are_answered_from_memory():
    calls = []

    def double(inputs):
        calls.append(inputs)
        return {"y": inputs["x"] * 2}

    run = remembering_first(double)
    for x in ([1, 1], [1], [1, 2], [1, 1]):
        assert run({"mask": np.ones(1), "x": np.array(x)})["y"].tolist() == [2 * value for value in x]
    assert len(calls) == 3
