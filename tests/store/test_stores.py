"""A folder and a bucket behave alike."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.store import open_store, s3
from pipeline.store.base import ChangedError


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    if request.param == "folder":
        return open_store(tmp_path / "store")
    return open_store(f"s3://{request.getfixturevalue('minio').new_bucket()}/some prefix/")


def test_files_are_written_listed_read_and_deleted(store):
    for path in ("a/b/é +.txt", "a/c", "ab/d"):
        store.write(path, path.encode())
    assert [entry.path for entry in store.list("a")] == ["a/b/é +.txt", "a/c"]
    assert [entry.size for entry in store.list("a/c")] == [3]
    assert store.read("a/b/é +.txt").decode() == "a/b/é +.txt" and store.folders() == ["a", "ab"]
    store.delete(["a/b/é +.txt", "never/there"])
    assert store.folders("a") == [] and store.stat("a/b/é +.txt") is None and not list(store.list("z"))
    with pytest.raises(NotFoundError, match="a/z does not exist"):
        store.read("a/z")


@pytest.mark.parametrize("size", [0, 3 << 20, 65 << 20])
def test_a_transfer_gives_the_digest_of_what_arrived(store, tmp_path, size):
    content = os.urandom(size)
    (tmp_path / "up").write_bytes(content)
    store.upload(tmp_path / "up", "file")
    assert store.download("file", tmp_path / "new/down") == hashlib.sha256(content).hexdigest()
    assert (tmp_path / "new/down").read_bytes() == content


def test_another_version_than_the_one_listed_is_refused(store, tmp_path):
    store.write("file", b"old")
    listed = store.stat("file")
    store.write("file", b"newer")
    with pytest.raises(ChangedError):
        store.download("file", tmp_path / "down", listed.version)


def test_names_that_xml_or_a_url_must_escape_are_listed_as_they_are(store):
    names = ["a&<b>/c", "d +%41/é", "e\tf"]
    for name in names:
        store.write(name, b"")
    assert [entry.path for entry in store.list()] == names and store.folders() == ["a&<b>", "d +%41"]


def test_racing_updates_lose_nothing(store):
    def add_one(_):
        store.update("counter", lambda count: str(int(count or 0) + 1).encode())

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(add_one, range(24)))
    assert store.read("counter") == b"24" and [entry.path for entry in store.list()] == ["counter"]


def test_a_full_disk_is_named(store):
    store.write("file", b"x" * 100_000)
    with pytest.raises(StoreError, match=r"No space left.*Free some space"):
        store.download("file", Path("/dev/full"))


def test_a_bucket_copies_only_what_the_server_knows_to_have_the_digest(minio, tmp_path, monkeypatch):
    store, sha256 = open_store(f"s3://{minio.new_bucket()}/prefix"), hashlib.sha256(b"good").hexdigest()
    (tmp_path / "up").write_bytes(b"good")
    store.upload(tmp_path / "up", "blob é", sha256)
    assert store.copy("blob é", "copy", sha256) and store.read("copy") == b"good"
    metadata = minio.client.head_object(Bucket=store.bucket, Key="prefix/blob é")["Metadata"]
    minio.client.put_object(Bucket=store.bucket, Key="prefix/blob é", Body=b"evil", Metadata=metadata)
    for limit in ("_SINGLE_PUT_BYTES", "_DIGESTED_PUT_BYTES"):
        monkeypatch.setattr(s3, limit, 0)
    store.upload(tmp_path / "up", "large", sha256)
    assert not any(store.copy(source, "other", sha256) for source in ("blob é", "missing", "large"))
    assert store.stat("other") is None and store.read("large") == b"good"
