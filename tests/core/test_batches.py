import numpy as np

from pipeline.core.batches import Batch, keeping_answers, read_batches, remembering_first, write_batches


def test_only_the_very_first_inputs_are_answered_from_memory():
    calls = []

    def double(inputs):
        calls.append(inputs)
        return {"y": inputs["x"] * 2}

    run = remembering_first(double)
    for x in ([1, 1], [1], [1, 2], [1, 1]):
        assert run({"mask": np.ones(1), "x": np.array(x)})["y"].tolist() == [2 * value for value in x]
    assert len(calls) == 3


def test_the_answers_to_a_set_are_kept_and_later_ones_are_not(tmp_path):
    batches = [Batch(str(n), {"x": np.full(2, n)}, count=1, size=2) for n in range(2)]
    write_batches(tmp_path / "inputs", batches)
    run = keeping_answers(lambda arrays: {"y": arrays["x"] + 1}, tmp_path / "inputs", tmp_path / "answers")
    for batch in (*batches, batches[0]):
        run(batch.arrays)
    kept = [(batch.count, batch.arrays["y"].tolist()) for batch in read_batches(tmp_path / "answers")]
    assert kept == [(1, [1, 1]), (1, [2, 2])]
