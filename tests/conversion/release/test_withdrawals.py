"""What a rollback withdrew stays withdrawn until a person says otherwise."""

import shutil

import numpy as np
import onnx
import pytest

from pipeline.conversion.release.withdrawals import Withdrawal
from pipeline.core.errors import UsageError
from tests.support.fleet import ran, statuses, weights
from tests.support.releases import flip
from tests.support.reports import command
from tests.support.triton import ship

pytestmark = pytest.mark.usefixtures("in_process")
NET = "net/cpu/fp32"


def publish(fleet, seed, **keys):
    fleet.onnx_model("net", seed, **keys)
    report = fleet.run()
    assert report.ok
    return report.variants[0].release[-64:]


def roll_back(fleet, *flags, precision="fp32"):
    return command("rollback", fleet.out, "net", "--target", "cpu", "--precision", precision, *flags).stdout


def new_data(fleet, name="validation"):
    np.savez(fleet.folder / f"{name}.npz", x=weights(7, 48, 32))


def current(fleet, variant=NET):
    return fleet.current(variant)["release"]


def record(fleet):
    return fleet.out / "models/net/withdrawn.json"


def keep_only_the_pointer(fleet, release):
    """As the first version left a rollback after `gc --keep 1`."""
    record(fleet).unlink()
    for manifest in list((fleet.out / "models" / NET).glob("*/manifest.json")):
        if manifest.parent.name != release:
            shutil.rmtree(manifest.parent)


@pytest.fixture
def good(fleet):
    """The release of checkpoint 0, current again after a rollback from checkpoint 1."""
    release = publish(fleet, 0)
    publish(fleet, 1)
    roll_back(fleet)
    return release


@pytest.mark.parametrize("recorded", [True, False])
def test_it_outlasts_gc_new_data_a_lost_cache_and_newer_releases(fleet, good, recorded):
    if not recorded:
        keep_only_the_pointer(fleet, good)
    command("gc", fleet.out, "--keep", "1")
    shutil.rmtree(fleet.out / "cache")
    newer = publish(fleet, 2)
    assert newer != good
    command("gc", fleet.out, "--keep", "1")
    new_data(fleet)
    assert publish(fleet, 1, skip_passes=["simplify"]) == newer == current(fleet)
    assert command("verify", fleet.out).exit_code == 0
    report = fleet.run()
    assert not ran(report) and "convert-fleet reinstate OUTPUT net" in report.variants[0].warnings[0]


def test_with_nothing_left_to_say_what_was_withdrawn_nothing_is_published(fleet, good):
    keep_only_the_pointer(fleet, good)
    shutil.rmtree(fleet.out / "runs")
    assert publish(fleet, 2) == good
    command("reinstate", fleet.out, "net")
    assert publish(fleet, 2) != good


@pytest.mark.parametrize("lost", ["{}/model.onnx", "{}/manifest.json", "current.json"])
def test_a_lost_file_does_not_bring_it_back_and_the_good_checkpoint_mends_it(fleet, good, lost):
    (fleet.out / "models" / NET / lost.format(good)).unlink()
    pointer = fleet.current(NET)
    (row,) = fleet.run().variants
    assert (row.status, row.failed_stage, fleet.current(NET)) == ("rejected", "publish", pointer)
    assert publish(fleet, 0) == current(fleet)


@pytest.mark.parametrize("recorded", [True, False])
def test_two_rollbacks_withdraw_both_checkpoints(fleet, recorded):
    first, *_ = [publish(fleet, seed) for seed in range(3)]
    roll_back(fleet)
    roll_back(fleet)
    if not recorded:
        record(fleet).unlink()
    new_data(fleet)
    assert publish(fleet, 2) == publish(fleet, 1) == first


def test_renaming_it_or_saving_it_again_makes_no_new_checkpoint(fleet, good):
    (fleet.folder / "net.onnx").rename(fleet.folder / "final.onnx")
    fleet.models["net"]["source"] = "final.onnx"
    assert fleet.run().ok and current(fleet) == good
    model = onnx.load(fleet.folder / "final.onnx")
    model.graph.initializer[0].doc_string = "saved again"
    onnx.save(model, fleet.folder / "final.onnx")
    assert fleet.run(force=True).ok and current(fleet) == good


def test_other_variants_get_no_new_release_of_it_and_say_that_they_serve_it(fleet):
    precisions = {"precisions": ["fp32", "fp16"]}
    publish(fleet, 0, **precisions)
    publish(fleet, 1, **precisions)
    assert "net/cpu/fp16: Its current release is of a withdrawn checkpoint" in roll_back(fleet)
    serving = current(fleet, "net/cpu/fp16")
    fleet.models["net"]["precisions"].append("int8")
    new_data(fleet)
    report = fleet.run()
    assert list(statuses(report).values()) == ["validated", "validated", "rejected"]
    assert "withdrawn by a rollback of cpu/fp32" in report.variants[1].warnings[0]
    assert (current(fleet, "net/cpu/fp16"), fleet.current("net/cpu/int8")) == (serving, None)
    assert "held back: net/cpu/int8" in command("report", fleet.out).stdout


def test_a_rollback_within_one_checkpoint_holds_that_variant_alone(fleet):
    good = publish(fleet, 0, precisions=["int8"])
    new_data(fleet, "calibration")
    bad = publish(fleet, 0, precisions=["int8"])
    assert "Both are of one checkpoint" in roll_back(fleet, precision="int8")
    keys = {"precisions": ["int8", "fp32"], "calibration": {"samples": 40}}
    assert publish(fleet, 0, **keys) == good and current(fleet)
    command("reinstate", fleet.out, "net", "--release", bad[:12])
    assert publish(fleet, 0, **keys) not in (good, bad)


def test_naming_the_withdrawn_release_wants_it_back(fleet):
    publish(fleet, 0)
    second = publish(fleet, 1)
    roll_back(fleet)
    roll_back(fleet, "--release", second)
    (row,) = fleet.run().variants
    assert row.release.endswith(second) and not any("Rolled back" in text for text in row.warnings)


def test_a_damaged_record_holds_the_model_until_a_person_resets_it(fleet, good):
    flip(record(fleet))
    (row,) = fleet.run().variants
    assert row.status == "failed" and "withdrawn.json is damaged" in row.error and current(fleet) == good
    with pytest.raises(UsageError, match="no release of other"):
        command("reinstate", fleet.out, "other")
    command("reinstate", fleet.out, "net")
    assert publish(fleet, 1) != good


def test_saved_again_it_is_known_in_every_precision_and_with_other_data(fleet):
    precisions = {"precisions": ["int8", "fp16"]}
    good = publish(fleet, 0, **precisions)
    publish(fleet, 1, **precisions)
    assert "one checkpoint" not in roll_back(fleet, precision="int8")
    serving = current(fleet, "net/cpu/fp16")
    model = onnx.load(fleet.folder / "net.onnx")
    model.graph.initializer[0].doc_string = "saved again"
    onnx.save(model, fleet.folder / "net.onnx")
    new_data(fleet, "calibration")
    assert fleet.run().ok
    assert (current(fleet, "net/cpu/int8"), current(fleet, "net/cpu/fp16")) == (good, serving)


def test_weights_that_a_trainer_keeps_in_a_subfolder_are_not_the_checkpoint():
    withdrawn = Withdrawal("cpu", "fp32", "", "", {"model.pt": "bad", "step-1/model.pt": "good"}, "graph")
    resumed = {"model.pt": "next", "step-1/model.pt": "good", "step-2/model.pt": "bad"}
    assert not withdrawn.has_checkpoint(resumed, "other")
    assert not withdrawn.has_checkpoint({"model.pt": "good"}, "other")
    assert withdrawn.has_checkpoint({"model.pt": "bad"}, "other")


def test_mending_the_pointer_after_gc_ends_no_withdrawal(fleet, good):
    command("gc", fleet.out, "--keep", "1")
    pointer = fleet.out / "models" / NET / "current.json"
    pointer.write_text(pointer.read_text().replace("validated", "built"))
    roll_back(fleet, "--release", good)
    assert publish(fleet, 1) == good


def test_naming_a_release_wants_no_other_checkpoint_back(fleet):
    _, second, _ = [publish(fleet, seed) for seed in range(3)]
    roll_back(fleet)
    roll_back(fleet)
    command("gc", fleet.out, "--keep", "2")
    roll_back(fleet, "--release", second)
    assert publish(fleet, 2) == second


def test_triton_ships_it_in_no_other_variant_until_a_person_names_it(fleet, tmp_path):
    def to(repository):
        return ship(fleet.out, tmp_path / repository, target="cpu", precision="fp16")

    publish(fleet, 0, precisions=["fp32", "fp16"])
    to("behind")
    publish(fleet, 1, precisions=["fp32", "fp16"])
    to("serving")
    roll_back(fleet)
    assert to("behind").exit_code == to("new").exit_code == 1 and "WITHDRAWN" in to("serving").stdout
    assert not (tmp_path / "behind/net/2").exists() and not (tmp_path / "new/net").exists()
    bad = current(fleet, "net/cpu/fp16")
    roll_back(fleet, precision="fp16")
    assert "net: version 2" in to("serving").stdout
    roll_back(fleet, "--release", bad, precision="fp16")
    assert "net: version 2" in to("behind").stdout
