"""Whose a model in a repository is, and which of an output's models belong there."""

import shutil
import signal

import pytest

from pipeline.operations.gc import collect
from pipeline.runtime.sealed import seal, unseal
from pipeline.store import open_store
from tests.support.fleet import CPU, Fleet
from tests.support.releases import linear
from tests.support.triton import served, ship, tree

CONFIG = b'name: "net"\nbackend: "python"\n'


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


def without_its_output(repository, version=1):
    """As the first release of convert-fleet wrote it."""
    record = repository / f"net/{version}/release.json"
    content = unseal(record.read_bytes(), "")
    record.write_bytes(seal({key: content[key] for key in ("release", "content", "config")}))


def assert_refused(out, repository, cause, **variant):
    before = tree(repository / "net")
    result = ship(out, repository, **variant)
    assert result.exit_code == 1 and cause in result.stdout and "--take-over net" in result.stdout
    assert tree(repository / "net") == before


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.pbtxt": CONFIG, "1/model.py": b"pass"}, "has a version 1"),
        ({"7/model.onnx": b"theirs", "7/release.json": b"{}"}, "has a version 7"),
        ({"config.pbtxt": CONFIG}, "has a config"),
        ({"labels.txt": b"cat"}, "has files"),
    ],
)
def test_a_hand_made_model_is_replaced_only_on_request(publish, out, repository, files, cause):
    for name, data in files.items():
        open_store(repository).write(f"net/{name}", data)
    ours = (out / publish() / "model.onnx").read_bytes()
    publish(name="other")
    assert_refused(out, repository, cause)
    assert (repository / "other/1/model.onnx").exists()

    assert ship(out, repository, "--take-over", "net").exit_code == 0
    assert served(open_store(repository))[0] == {"model.onnx": ours}
    assert set(files.values()) <= set(tree(repository / "net").values())
    assert ship(out, repository).stdout.endswith("2 unchanged.\n")


def test_a_version_added_by_hand_is_not_buried(publish, out, repository):
    publish()
    ship(out, repository)
    open_store(repository).write("net/2/model.onnx", b"a fix")
    assert_refused(out, repository, "has a version 2")


@pytest.mark.parametrize("names_its_output", [True, False])
def test_a_model_of_another_output_or_precision_is_left(publish, out, repository, tmp_path, names_its_output):
    publish()
    ship(out, repository)
    if not names_its_output:
        without_its_output(repository)
    publish(precision="fp16")
    assert_refused(out, repository, "was written from net/t/fp32", precision="fp16")
    publish.store = open_store(tmp_path / "elsewhere")
    publish()  # even with the same graph
    assert_refused(tmp_path / "elsewhere", repository, "was written from net/t/fp32")


def test_an_output_that_has_moved_keeps_its_models(publish, out, repository, tmp_path):
    publish()
    ship(out, repository)
    publish(linear(1))
    assert "net: version 2" in ship(out.rename(tmp_path / "moved"), repository).stdout


def test_a_record_that_names_no_output_is_followed_after_its_release_is_forgotten(publish, out, repository):
    first = publish()
    ship(out, repository)
    without_its_output(repository)
    before = tree(repository)
    assert ship(out, repository).stdout.startswith("unchanged") and tree(repository) == before
    publish()
    assert ship(out, repository).stdout.startswith("unchanged")
    shutil.rmtree((out / first).parent)
    publish(linear(1))
    assert "net: version 2" in ship(out, repository).stdout


def test_an_empty_highest_version_is_cleared_away(publish, out, repository):
    publish()
    ship(out, repository)
    without_its_output(repository)
    before = tree(repository)
    (repository / "net/2").mkdir()
    (repository / f"net/2/.{'0' * 32}.partial").write_bytes(b"half")
    assert ship(out, repository).exit_code == 0 and tree(repository) == before


@pytest.mark.usefixtures("in_process")
class TestWhatHasLeftTheZoo:
    @pytest.fixture
    def shipped(self, fleet, repository):
        def into_a_new_repository(target="cpu"):
            shutil.rmtree(repository, ignore_errors=True)
            assert ship(fleet.out, repository, target=target).exit_code == 0
            return open_store(repository).folders()

        for name in "ab":
            fleet.onnx_model(name)
        fleet.run()
        return into_a_new_repository

    def test_a_removed_model_is_skipped_but_followed_where_it_is_served(self, fleet, shipped, repository):
        assert shipped() == ["a", "b"]
        del fleet.models["b"]
        fleet.run()
        assert "b: version 1; it has left the zoo" in ship(fleet.out, repository, target="cpu").stdout
        assert shipped() == ["a"]
        collect(str(fleet.out), 1)
        assert shipped() == ["a"]
        assert "b/cpu/fp32 has left the zoo" in ship(fleet.out, repository, target="cpu").stdout
        fleet.onnx_model("b")
        fleet.run(only=["b"])
        fleet.run(only=["a"])
        collect(str(fleet.out), 1)
        assert shipped() == ["a", "b"]

    def test_a_removed_variant_is_skipped(self, fleet, shipped):
        fleet.zoo["targets"]["edge"] = CPU
        fleet.models["b"]["targets"] = ["edge"]
        fleet.run()
        assert (shipped("cpu"), shipped("edge")) == (["a"], ["a", "b"])

    def test_a_model_that_a_run_passed_over_or_failed_has_not_left(self, fleet, shipped, in_process):
        fleet.run(only=["a"])
        assert shipped() == ["a", "b"]
        (fleet.folder / "b.onnx").unlink()
        assert not fleet.run().ok and shipped() == ["a", "b"]
        fleet.onnx_model("a", seed=1)
        in_process.before = lambda job: signal.raise_signal(signal.SIGINT)
        assert fleet.run().interrupted and shipped() == ["a", "b"]

    def test_nor_have_those_of_a_star_source_that_cannot_be_listed(self, fleet, shipped):
        fleet.models["b"] |= {"name": "b{match}", "source": "new/*.onnx"}
        (fleet.folder / "new").mkdir()
        (fleet.folder / "b.onnx").rename(fleet.folder / "new/1.onnx")
        assert fleet.run().ok
        shutil.rmtree(fleet.folder / "new")
        assert not fleet.run().ok and "b1" in shipped()

    def test_nor_has_one_whose_only_run_was_killed(self, fleet, shipped):
        fleet.onnx_model("c")
        (fleet.out / "runs" / fleet.run().run_id / "run.json").unlink()
        assert shipped() == ["a", "b", "c"]

    def test_two_zoos_that_share_an_output_each_speak_for_their_own(self, fleet, shipped, tmp_path):
        other = Fleet(tmp_path / "other")
        other.zoo["output"] = str(fleet.out)
        for name in "cd":
            other.onnx_model(name)
        other.run()
        del fleet.models["b"]
        fleet.run()
        assert shipped() == ["a", "c", "d"]
        collect(str(fleet.out), 1)
        assert shipped() == ["a", "c", "d"]

    def test_a_zoo_is_known_at_a_new_path(self, fleet, shipped, tmp_path):
        fleet.run(only=["b"])
        fleet.folder = shutil.copytree(fleet.folder, tmp_path / "job", ignore=shutil.ignore_patterns("out"))
        del fleet.models["b"]
        fleet.run()
        assert shipped() == ["a"]

    def test_a_zoo_is_known_by_its_path_when_all_its_models_change(self, fleet, shipped):
        fleet.models.clear()
        fleet.onnx_model("c")
        fleet.run()
        assert shipped() == ["c"]
