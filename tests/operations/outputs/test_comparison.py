import shutil
from dataclasses import replace

import pytest

from pipeline.core.errors import UsageError
from pipeline.reports.run_files import read_run, write_run
from pipeline.runtime.run_ids import new_run_id
from pipeline.store import open_store
from tests.support.outputs import FP32, INT8, reissue, roll_back, scored
from tests.support.reports import command

ANY_ERROR = ("--error", 9, "--signal", 9, "--latency", 1e9)


def diff(*names, exit_code=0):
    result = command("diff", *names, *ANY_ERROR)
    assert result.exit_code == exit_code, result.stdout
    return result.stdout


def test_two_outputs_differ_by_what_a_promotion_would_change(outputs):
    outputs.promote()
    assert diff(outputs.production, outputs.staging).endswith(": 2 unchanged.\n")
    outputs.night(1)
    shutil.rmtree(outputs.production / INT8.folder)
    said = diff(outputs.production, outputs.staging)
    assert (
        f"from release {outputs.release(0)[:12]} to {outputs.release(1)[:12]}\n  of another checkpoint"
        in said
    )
    assert f"net/cpu/int8\n  only in {outputs.staging}" in said
    assert "is the older one" in diff(outputs.staging, outputs.production)


def test_a_rollback_between_outputs_is_named_and_to_undo_it_is_a_regression(outputs):
    outputs.promote_nights(0, 1)
    roll_back(outputs.staging)
    assert diff(outputs.production, outputs.staging).endswith(": 2 rolled back.\n")
    assert f"rolled back in {outputs.staging}" in diff(outputs.staging, outputs.production, exit_code=1)


def test_what_breaks_callers_is_a_regression(outputs):
    outputs.promote()
    reissue(outputs.staging, backend="vulkan")
    assert "breaks callers: it needed onnxruntime" in diff(outputs.production, outputs.staging, exit_code=1)


@pytest.mark.parametrize("is_collected", [False, True])
def test_a_rollback_between_runs_is_named_and_what_it_gives_up_is_no_regression(outputs, is_collected):
    outputs.night(1)
    roll_back(outputs.staging)
    store, first = open_store(outputs.staging), read_run(open_store(outputs.nights[0]))
    first.variants[0].artifact_bytes *= 2
    write_run(store, replace(first, run_id=new_run_id(store)))
    if is_collected:
        shutil.rmtree(outputs.staging / FP32.folder / outputs.release(1))
    said = diff(outputs.staging)
    assert f"rolled back net/cpu/fp32\n  back from release {outputs.release(1)[:12]} to" in said
    assert "size" in said and said.endswith(": 2 rolled back.\n")


def test_a_name_that_is_neither_a_run_nor_an_output_is_explained(outputs):
    outputs.promote()
    with pytest.raises(UsageError, match="stagign holds no release"):
        command("diff", outputs.production, "stagign")
    with pytest.raises(UsageError, match="one name too many"):
        command("diff", outputs.staging, outputs.production, "1")


def test_a_lower_task_score_is_a_regression(outputs):
    reissue(outputs.staging, quality=scored(0.95))
    outputs.promote()
    assert "accuracy 0.95" in command("status", outputs.production).stdout
    reissue(outputs.staging, quality=scored(0.92, basis="another holdout"))
    said = diff(outputs.production, outputs.staging, exit_code=1)
    assert "accuracy 0.95 -> 0.92" in said and "different labelled data" in said
    diff(outputs.production, outputs.staging, "--score", 0.05)
