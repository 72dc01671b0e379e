"""When a file is hashed again on its way into a release."""

import os

import pytest

from pipeline.conversion.release.publish_stage import Publish
from pipeline.scheduler.cache import Cache
from pipeline.scheduler.execution import execute
from pipeline.scheduler.node_cache import NodeCache
from pipeline.scheduler.results import Result

ENGINE = b"e" * 100_000


@pytest.fixture
def publish(tmp_path):
    """Spoils the node's copy of an engine and publishes it. Gives the outcome, and the published bytes."""
    cache, published = Cache(str(tmp_path / "out")), tmp_path / "out/release/model.plan"
    (tmp_path / "built").mkdir()
    (tmp_path / "built/model.plan").write_bytes(ENGINE)
    artifact = cache.add_folder(tmp_path / "built")

    def run(spoil=lambda file: None):
        node = NodeCache(tmp_path / "node", 2**30)
        with node.checkout(artifact, cache) as folder:
            spoil(folder / "model.plan")
        outcome = execute(Publish("release", (("model", "", artifact),), "{}"), "key", cache, node, 1)
        return outcome, published.read_bytes() if published.exists() else None

    return run


def overwrite(file):
    file.write_bytes(b"x" * len(ENGINE))


def rot(file):
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_that_rotted_on_a_node_is_refused_and_then_fetched_again(publish):
    failure, published = publish(rot)
    assert failure.kind == "stale" and published is None
    assert publish()[1] == ENGINE


def test_a_copy_that_was_written_to_is_fetched_again(publish):
    for outcome, published in (publish(), publish(overwrite)):
        assert isinstance(outcome, Result) and published == ENGINE
