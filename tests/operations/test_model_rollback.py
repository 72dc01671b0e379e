import pytest

from pipeline.core.errors import FleetError, StoreError, UsageError
from pipeline.runtime.sealed import DamagedError
from pipeline.store.folder import FolderStore
from tests.support.releases import flip
from tests.support.reports import command
from tests.support.service import STRICT, marked
from tests.support.triton import tree


def roll_back(service, *flags):
    return command("rollback", service.out, "net", *flags).stdout


def seeds(service):
    return [service.serves(f"cpu/{precision}")[1] for precision in ("fp32", "int8")]


def test_all_variants_go_back_a_checkpoint_at_a_time_and_runs_keep_them_there(service):
    service.night(0)
    service.night(1)
    service.fleet.run(force=True)  # a second release of one checkpoint is no step back
    last = service.night(2).variants[0].release[-64:]
    roll_back(service)
    assert seeds(service) == [1, 1] and service.serves() == ("int8", 1)
    assert marked(service.fleet.run()) == ["int8"] and seeds(service) == [1, 1]
    roll_back(service)
    assert seeds(service) == [0, 0]
    with pytest.raises(UsageError, match="no earlier checkpoint"):
        roll_back(service)
    roll_back(service, "--release", last[:10])
    assert seeds(service) == [2, 2]
    assert not any(row.warnings for row in service.fleet.run().variants)


def test_it_goes_past_a_checkpoint_that_a_variant_never_had(service):
    service.night(0)
    service.night(1, tolerance=STRICT)
    service.night(2)
    assert "has no release in cpu/int8" in roll_back(service)
    assert seeds(service) == [0, 0]


def test_a_variant_that_never_left_the_earlier_checkpoint_stays(service):
    service.night(0)
    service.night(1, tolerance=STRICT)
    assert "unchanged" in roll_back(service) and seeds(service) == [0, 0]


def test_a_variant_with_nowhere_to_go_stops_it_unless_partial(service):
    service.night(0, ["fp32"])
    service.night(1)
    before = tree(service.out)
    with pytest.raises(UsageError, match=r"no release in cpu/int8.*--partial"):
        roll_back(service)
    with pytest.raises(UsageError, match="together with --target"):
        roll_back(service, "--precision", "int8")
    with pytest.raises(UsageError, match="no release of net for target l4"):
        roll_back(service, "--target", "l4")
    assert tree(service.out) == before
    assert "Roll it back too" in roll_back(service, "--partial")
    assert seeds(service) == [0, 1] and service.serves() == ("fp32", 0)


def test_a_damaged_release_moves_nothing_and_one_that_is_cut_off_is_finished(service, monkeypatch):
    graph = service.out / service.night(0).variants[1].release / "model.onnx"
    service.night(1)
    flip(graph)
    before = tree(service.out)
    with pytest.raises(DamagedError, match=r"model\.onnx"):
        roll_back(service)
    assert tree(service.out) == before
    flip(graph)

    def update(store, path, change, update=FolderStore.update):
        if path.endswith("int8/current.json"):
            raise StoreError("The disk is full")
        update(store, path, change)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "update", update)
        with pytest.raises(FleetError, match="stopped at net/cpu/int8"):
            roll_back(service)
    roll_back(service)
    assert seeds(service) == [0, 0]


def test_the_recommendation_leaves_a_checkpoint_that_another_variant_withdrew(service):
    service.night(0)
    service.night(1)
    assert "now the recommended" in roll_back(service, "--target", "cpu", "--precision", "fp32")
    assert service.serves() == ("fp32", 0)
    assert marked(service.fleet.run()) == ["fp32"] and service.serves() == ("fp32", 0)
    roll_back(service)
    assert marked(service.fleet.run()) == ["int8"] and service.serves() == ("int8", 0)


def test_a_run_that_was_under_way_does_not_recommend_what_was_withdrawn(service, monkeypatch):
    from pipeline.fleet import conversion

    def recommend(*arguments, recommend=conversion.recommend):
        roll_back(service, "--target", "cpu", "--precision", "fp32")
        return recommend(*arguments)

    service.night(0)
    service.speedup = 3
    monkeypatch.setattr(conversion, "recommend", recommend)
    service.night(1)
    assert service.serves() == ("fp32", 0)
