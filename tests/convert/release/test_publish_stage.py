"""When a file is hashed again on its way into a release."""

import os

import pytest

from pipeline.convert.release.publish_stage import Publish
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.execution import execute
from pipeline.scheduler.node_cache import FOLDER_VARIABLE, NodeCache
from pipeline.store.artifact import Result

ENGINE = b"e" * 100_000


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Spoils the node's copy of an engine and publishes it. Gives the outcome, and the published bytes."""
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)
    cache, published = Cache(str(tmp_path / "out")), tmp_path / "out/release/model.plan"
    (tmp_path / "built").mkdir()
    (tmp_path / "built/model.plan").write_bytes(ENGINE)
    artifact = cache.add_folder(tmp_path / "built")

    def run(spoil=lambda file: None, prefix=""):
        node = NodeCache.from_environment(tmp_path / "scratch")
        with node.checkout(artifact, cache) as folder:
            spoil(folder / "model.plan")
        outcome = execute(Publish("release", ((prefix, artifact),), "{}"), "key", cache, node, 1)
        return outcome, published.read_bytes() if published.exists() else None

    return run


def overwrite(file):
    file.write_bytes(b"x" * len(ENGINE))


def rot(file):
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_that_rotted_on_a_node_is_refused_and_then_fetched_again(publish, tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "node"))
    failure, published = publish(rot)
    assert failure.kind == "stale" and published is None
    assert publish()[1] == ENGINE


def test_a_users_file_is_always_hashed(publish):
    assert publish(rot, prefix="assets/")[0].kind == "stale"


def test_a_runs_own_copy_is_not_hashed_twice_but_a_write_to_it_shows(publish, monkeypatch):
    monkeypatch.setattr("pipeline.scheduler.workspace.file_sha256", lambda _: pytest.fail("hashed again"))
    for outcome, published in (publish(), publish(overwrite)):
        assert isinstance(outcome, Result) and published == ENGINE
