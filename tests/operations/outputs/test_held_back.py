import shlex
import shutil
from dataclasses import replace

import pytest

from pipeline.core.signature import OutputSpec
from pipeline.reports.run_files import write_run
from pipeline.runtime.manifest import read_manifest
from pipeline.runtime.recommendation import Recommendation, read_recommendation, write_recommendation
from pipeline.runtime.run_ids import new_run_id
from pipeline.store import open_store
from tests.support.outputs import FP32, INT8, current, reissue, roll_back, scored, stamps
from tests.support.releases import flip
from tests.support.reports import command, run, variant

ENGINE = {
    "version": "10.9.0",
    "platform": "linux-x86_64",
    "gpu": "L4",
    "compute_capability": 89,
    "version_compatible": False,
    "hardware_compatible": None,
}


def signature(output):
    return read_manifest(open_store(output), f"{FP32.folder}/{current(output)}").graphs["model"].signature


def test_a_checkpoint_that_staging_rolled_back_in_one_variant_reaches_production_in_none(outputs):
    outputs.promote()
    outputs.night(1)
    roll_back(outputs.staging, INT8)
    assert f"withdrawn by a rollback of cpu/int8 in {outputs.staging}" in outputs.promote(exit_code=1)
    assert outputs.serves(FP32) == outputs.serves(INT8) == 0


def test_a_rollback_in_staging_arrives_as_one(outputs):
    outputs.promote_nights(0, 1)
    roll_back(outputs.staging, INT8)
    said = outputs.promote()
    assert "rolled back  net/cpu/int8" in said and "still serves a withdrawn checkpoint" in said
    roll_back(outputs.staging, FP32)
    assert "warning" not in outputs.promote()
    assert outputs.serves(FP32) == outputs.serves(INT8) == 0
    assert outputs.promote() == "2 unchanged.\n"


def test_a_rollback_in_production_passes_over_what_staging_has_withdrawn(outputs):
    outputs.promote_nights(0, 1)
    roll_back(outputs.staging)
    outputs.promote_nights(2)
    roll_back(outputs.production, FP32)
    assert outputs.serves() == 0


def test_what_production_rolled_back_stays_out_until_it_is_reinstated_there(outputs):
    outputs.promote_nights(0, 1)
    roll_back(outputs.production)
    reissue(outputs.staging)  # another release, of the same checkpoint
    said = outputs.promote("--accept-breaking", "--accept-downgrade", exit_code=1)
    assert "2 held back" in said and outputs.serves(FP32) == outputs.serves(INT8) == 0
    command(*shlex.split(said.split("`")[1])[1:])
    assert "2 promoted" in outputs.promote()


def test_a_rollback_within_one_checkpoint_arrives_and_one_that_production_never_needed_does_not(outputs):
    outputs.promote()
    reissue(outputs.staging)
    roll_back(outputs.staging, FP32)
    outputs.promote()
    command("reinstate", outputs.staging, "net")
    reissue(outputs.staging)
    assert "1 promoted" in outputs.promote()
    roll_back(outputs.staging, FP32)
    assert "1 rolled back" in outputs.promote() and outputs.serves() == 0


@pytest.mark.parametrize("where", ["staging", "production"])
def test_a_damaged_record_of_withdrawals_stops_the_model(outputs, where):
    outputs.promote_nights(0, 1)
    roll_back(getattr(outputs, where))
    flip(getattr(outputs, where) / "models/net/withdrawn.json")
    before = stamps(outputs.production)
    assert "withdrawn.json is damaged" in outputs.promote(exit_code=1)
    assert stamps(outputs.production) == before


@pytest.mark.parametrize("where", ["staging", "production"])
def test_a_retired_model_is_left_alone(outputs, where):
    outputs.promote()
    outputs.night(1)
    command("retire", getattr(outputs, where), "net")
    before, said = stamps(outputs.production), outputs.promote()
    assert f"retired in {getattr(outputs, where)}" in said and ("still serves" in said) == (
        where == "staging"
    )
    assert stamps(outputs.production) == before
    command("retire", getattr(outputs, where), "net", "--undo")
    assert "2 promoted" in outputs.promote()


def test_a_release_that_no_longer_passes_or_has_left_the_zoo_is_not_promoted(outputs):
    store, fault = open_store(outputs.staging), f"Release {outputs.release(0)[:12]} no longer passes."
    write_run(store, run(variant("net", status="rejected", deployed_error=fault), run_id=new_run_id(store)))
    said = outputs.promote(exit_code=1)
    assert fault in said and "net/cpu/int8: It has left the zoo" in said
    assert not stamps(outputs.production)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda old: {"inputs": (replace(old.inputs[0], name="z"),)}, "input x is gone"),
        (lambda old: {"outputs": (OutputSpec("y", "float32", ("batch", 8)),)}, "output y was [batch, 16]"),
        (lambda old: {"profiles": ({"batch": replace(old.profiles[0]["batch"], max=4)},)}, "took 1 to 8"),
    ],
)
def test_what_would_break_callers_waits_to_be_accepted(outputs, change, said):
    outputs.promote()
    old = signature(outputs.staging)
    reissue(outputs.staging, graph={"signature": replace(old, **change(old))})
    assert said in outputs.promote("--accept-downgrade", exit_code=1) and outputs.serves() == 0
    assert "1 promoted" in outputs.promote("--accept-breaking")


def test_an_engine_that_needs_other_servers_waits_too(outputs):
    outputs.promote()
    reissue(outputs.staging, backend="tensorrt", graph={"built_for": ENGINE})
    assert "it needed onnxruntime and needs tensorrt" in outputs.promote(exit_code=1)
    outputs.promote("--accept-breaking")
    reissue(outputs.staging, graph={"built_for": ENGINE | {"version": "11.0.0", "gpu": "L40S"}})
    assert "10.9.0 and needs 11.0.0; it needed L4 and needs L40S" in outputs.promote(exit_code=1)


def test_a_recommendation_does_not_send_callers_to_a_variant_that_breaks_them(outputs):
    old = signature(outputs.staging)
    recommend(outputs.staging, "fp32")
    outputs.promote()
    shutil.rmtree(outputs.production / INT8.folder)
    reissue(outputs.staging, INT8, graph={"signature": replace(old, outputs=(OutputSpec("z"),))})
    recommend(outputs.staging, "int8")
    assert "int8 is not recommended" in outputs.promote(exit_code=1)
    assert recommended(outputs.production) == "fp32"


def recommend(output, precision):
    store = open_store(output)
    write_recommendation(store, "net", "cpu", Recommendation(precision, "", new_run_id(store)))


def recommended(output):
    return read_recommendation(open_store(output), "net", "cpu").precision


def test_a_recommendation_does_not_bring_back_what_production_rolled_back(outputs):
    outputs.promote()
    outputs.night(1)
    recommend(outputs.staging, "int8")
    outputs.promote()
    roll_back(outputs.production, FP32)
    assert recommended(outputs.production) == "fp32"
    assert "int8 is not recommended. It was withdrawn" in outputs.promote(exit_code=1)
    assert recommended(outputs.production) == "fp32"


def test_a_recommendation_does_not_lead_to_a_worse_checkpoint_through_a_new_variant(outputs):
    reissue(outputs.staging, quality=scored(0.9))
    recommend(outputs.staging, "fp32")
    outputs.promote()
    shutil.rmtree(outputs.production / INT8.folder)
    outputs.night(1)
    for each in (FP32, INT8):
        reissue(outputs.staging, each, quality=scored(0.5))
    recommend(outputs.staging, "int8")
    assert "int8 is not recommended. It would be a step back" in outputs.promote(exit_code=1)
    assert recommended(outputs.production) == "fp32"
    outputs.promote("--accept-downgrade")
    assert recommended(outputs.production) == "int8"


def test_a_recommendation_follows_a_rollback_in_staging_to_an_older_checkpoint(outputs):
    outputs.night(1)
    recommend(outputs.staging, "int8")
    outputs.promote()
    roll_back(outputs.staging, FP32)
    outputs.promote()
    assert recommended(outputs.production) == "fp32" and outputs.serves() == 0


def test_swapped_outputs_do_not_take_staging_back(outputs):
    outputs.promote()
    outputs.night(1)
    swapped = command("promote", outputs.production, outputs.staging)
    assert swapped.exit_code == 1 and "Check which output is FROM" in swapped.stdout
    assert current(outputs.staging) == outputs.release(1)
    command("promote", outputs.production, outputs.staging, "--accept-downgrade")
    assert current(outputs.staging) == outputs.release(0)


def test_a_release_that_is_only_built_does_not_replace_a_validated_one(outputs):
    outputs.promote()
    reissue(outputs.staging, status="built")
    assert "it is only built" in outputs.promote("--accept-breaking", exit_code=1)
    assert "1 promoted" in outputs.promote("--accept-downgrade")


@pytest.mark.parametrize(
    ("metric", "within", "past"), [(("accuracy", True), 0.86, 0.8), (("my_cost", False), 1.1, 1.4)]
)
def test_a_release_that_scores_much_worse_on_the_same_data_waits(outputs, metric, within, past):
    for score in (0.9, within):
        reissue(outputs.staging, quality=scored(score, *metric))
        outputs.promote()
    reissue(outputs.staging, quality=scored(past, *metric))
    assert f"its {metric[0]} is {past}, and the current one's is {within}" in outputs.promote(exit_code=1)
    reissue(outputs.staging, quality=scored(past, *metric, basis="a harder holdout"))
    assert "1 promoted" in outputs.promote()
