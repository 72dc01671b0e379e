import pytest

from pipeline.core.errors import StaleInputError
from pipeline.scheduler.cache import Cache, blob_path
from pipeline.scheduler.inputs.listing import list_source
from pipeline.scheduler.node_cache import NodeCache


@pytest.fixture
def cache(tmp_path):
    return Cache(str(tmp_path / "output"))


def artifact(cache, tmp_path, letter):
    (tmp_path / letter / "sub").mkdir(parents=True)
    (tmp_path / letter / "sub/file").write_text(letter * 100)
    return cache.add_folder(tmp_path / letter)


def test_the_least_recently_used_go_first_but_never_one_in_use(cache, tmp_path):
    node, folders = NodeCache(tmp_path / "node", 250), []
    with node.checkout(artifact(cache, tmp_path, "a"), cache) as in_use, node.temporary_folder() as scratch:
        for letter in "bcd":
            with node.checkout(artifact(cache, tmp_path, letter), cache) as folder:
                folders.append(folder)
        (scratch.parent / "left-by-a-dead-worker").mkdir()
        node.trim()
        assert [folder.exists() for folder in (in_use, *folders)] == [True, False, False, True]
        assert scratch.exists() and not (scratch.parent / "left-by-a-dead-worker").exists()


def test_a_copy_that_was_written_to_is_fetched_again(cache, tmp_path):
    node, files = NodeCache(tmp_path / "node", 1000), artifact(cache, tmp_path, "a")
    with node.checkout(files, cache) as folder:
        (folder / "sub/file").write_text("b" * 100)
    with node.checkout(files, cache) as folder:
        assert (folder / "sub/file").read_text() == "a" * 100


def test_a_corrupt_blob_is_refused_and_removed(cache, tmp_path):
    files = artifact(cache, tmp_path, "a")
    sha256 = files.files["sub/file"].sha256
    cache.store.write(blob_path(sha256), b"b" * 100)
    with pytest.raises(StaleInputError) as raised, NodeCache(tmp_path / "node", 1000).checkout(files, cache):
        pass
    assert raised.value.digest == sha256 and cache.store.stat(blob_path(sha256)) is None


def test_damaged_shared_data_counts_as_absent(cache):
    cache.write_shared("timing", b"fast\nkernels")
    assert cache.read_shared("timing") == b"fast\nkernels"
    cache.store.write("cache/shared/timing", cache.store.read("cache/shared/timing")[:-1])
    assert cache.read_shared("timing") is None


def test_artifacts_share_a_large_file_unless_it_was_written_to(cache, tmp_path):
    (tmp_path / "big").mkdir()
    (tmp_path / "big/weights").write_bytes(b"w" * 100_000)
    node, files = NodeCache(tmp_path / "node", 2**30), cache.add_folder(tmp_path / "big")
    with node.checkout(files, cache) as first, node.checkout(files.under("a"), cache) as second:
        assert (first / "weights").samefile(second / "a/weights")
        (first / "weights").write_bytes(b"x" * 100_000)
    for name in "ab":
        with node.checkout(files.under(name), cache) as folder:
            assert (folder / name / "weights").read_bytes() == b"w" * 100_000
    NodeCache(tmp_path / "node", 0).trim()
    assert not [path for path in (tmp_path / "node").rglob("*") if not path.is_dir()]


def test_a_local_file_that_changed_since_it_was_fetched_is_refused(stages, tmp_path):
    file = tmp_path / "weights"
    file.write_bytes(b"old")
    (blob,) = stages.call(list_source(str(file), {})).artifact.files.values()
    stages.cache.download(blob, tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == b"old"
    file.write_bytes(b"new")
    with pytest.raises(StaleInputError):
        stages.cache.download(blob, tmp_path / "copy")
