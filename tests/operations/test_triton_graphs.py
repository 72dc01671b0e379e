"""A release of several graphs is several of Triton's models."""

import pytest

from pipeline.core.errors import StoreError
from pipeline.store import open_store
from pipeline.store.folder import FolderStore
from tests.support.releases import towers
from tests.support.triton import config_in, served, ship, tree


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "repository"


def test_each_graph_is_a_model_and_only_one_that_changed_gets_a_version(publish, out, repository):
    publish(towers())
    assert ship(out, repository).stdout.endswith("2 written.\n")
    release = out / publish(towers(image=1))
    said = ship(out, repository).stdout
    assert "net-text: version 1" in said and "net-image: version 2" in said
    for graph, inputs in {"text": ["words", "mask"], "image": ["pixels"]}.items():
        config = config_in((repository / f"net-{graph}/config.pbtxt").read_bytes())
        assert (config.name, [each.name for each in config.input]) == (f"net-{graph}", inputs)
        files = {"model.onnx": (release / graph / "model.onnx").read_bytes()}
        assert served(open_store(repository), config.name) == (files, 8)


def test_no_graph_is_written_while_anothers_folder_is_somebody_elses(publish, out, repository):
    publish(towers())
    open_store(repository).write("net-image/1/model.onnx", b"theirs")
    before, result = tree(repository), ship(out, repository)
    assert result.exit_code == 1 and "net-image has a version 1" in result.stdout
    assert tree(repository) == before
    assert ship(out, repository, "--take-over", "net").stdout.endswith("2 written.\n")


def test_two_models_never_share_a_folder(publish, out, repository, tmp_path):
    publish(towers())
    ship(out, repository)
    publish(name="net-text")
    before, result = tree(repository), ship(out, repository, "--take-over", "net-text")
    assert result.stdout.endswith("2 unchanged, 1 failed.\n") and "Rename one" in result.stdout
    assert tree(repository) == before
    assert ship(out, tmp_path / "new").stdout.endswith("2 failed.\n")


@pytest.mark.parametrize(("then", "now", "stale"), [(None, towers(), "net"), (towers(), None, "net-image")])
def test_the_folder_of_a_graph_that_the_model_no_longer_has_is_named(
    publish, out, repository, then, now, stale
):
    open_store(repository).write("net-mine/1/model.onnx", b"theirs")
    publish(then)
    ship(out, repository)
    publish(now)
    said = ship(out, repository).stdout
    assert f"delete {repository / stale} to stop serving" in said and "net-mine" not in said


def test_graphs_that_were_left_at_two_releases_are_pointed_out_and_mended(
    publish, out, repository, monkeypatch
):
    def add_folder(store, path, files, add=FolderStore.add_folder):
        if path.startswith("net-image"):
            raise StoreError("The disk is full")
        add(store, path, files)

    publish(towers())
    ship(out, repository)
    publish(towers(text=1, image=1))
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "add_folder", add_folder)
        result = ship(out, repository)
    assert result.exit_code == 1 and "does not match the new net-text: The disk is full" in result.stdout
    assert "net-image: version 2" in ship(out, repository).stdout
