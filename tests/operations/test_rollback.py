import pytest

from pipeline.core.errors import UsageError
from pipeline.core.variants import Variant
from pipeline.runtime.current import Current, promote, read_current
from pipeline.runtime.manifest import read_manifest, write_validation
from pipeline.runtime.sealed import DamagedError
from tests.support.releases import flip, linear
from tests.support.reports import command

NET = Variant("net", "t", "fp32")


@pytest.fixture
def rollback(publish, out):
    def roll_back(*flags, model="net"):
        command("rollback", out, model, "--target", "t", "--precision", "fp32", *flags)
        return read_current(publish.store, NET)

    return roll_back


def test_each_rollback_goes_further_back_and_going_forward_lifts_the_hold(publish, rollback):
    first, second, third = (publish(linear(seed))[-64:] for seed in range(3))
    current = rollback()
    assert (current.release, current.rolled_back, current.inputs) == (second, True, "inputs of 0002")
    assert rollback().release == first
    with pytest.raises(UsageError, match=f"no earlier release.*{third[:12]}"):
        rollback()
    current = rollback("--release", third[:8])
    assert (current.release, current.rolled_back) == (third, False)


def test_a_run_that_was_under_way_does_not_undo_it(publish, rollback):
    first, second = publish()[-64:], publish(linear(1))[-64:]
    rollback()
    assert (
        promote(publish.store, NET, Current(second, "validated", "inputs of 0001", "0002")).release == first
    )


def test_the_status_is_the_earlier_releases_own(publish, rollback):
    unproven, proven = (publish(linear(seed), backend="tensorrt-rtx")[-64:] for seed in range(2))
    write_validation(publish.store, proven, read_manifest(publish.store, f"{NET.folder}/{proven}"))
    publish()
    assert rollback().status == "validated"
    current = rollback()
    assert (current.release, current.status) == (unproven, "built")


def test_a_bad_request_or_a_damaged_release_changes_nothing(publish, rollback, out):
    flip(out / publish() / "model.onnx")
    publish(linear(1))
    before = read_current(publish.store, NET)
    with pytest.raises(DamagedError, match=r"model\.onnx"):
        rollback()
    for release in ("", "../x"):
        with pytest.raises(UsageError, match="no whole release"):
            rollback("--release", release)
    with pytest.raises(UsageError, match="has no release"):
        rollback(model="other")
    assert rollback("--release", before.release) == before


def edit_pointer(out, old, new):
    pointer = out / NET.folder / "current.json"
    pointer.write_text(pointer.read_text().replace(old, new))


def test_naming_a_release_mends_a_pointer_that_was_edited_by_hand(publish, rollback, out):
    first, second = publish()[-64:], publish(linear(1))[-64:]
    edit_pointer(out, second, first)
    with pytest.raises(DamagedError, match=f"name the release.*{first[:12]}"):
        rollback()
    current = rollback("--release", first)
    assert (current.release, current.rolled_back) == (first, True)


def test_a_damaged_run_id_does_not_keep_new_releases_out(publish, out):
    first = publish()[-64:]
    edit_pointer(out, '"run_id": "0', '"run_id": "9')
    second = publish(linear(1))[-64:]
    current = read_current(publish.store, NET)
    assert (current.release, current.previous) == (second, (first,))
