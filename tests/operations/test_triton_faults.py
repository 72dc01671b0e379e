"""Whenever writing a repository stops, Triton has a whole version and a config that fits it."""

import errno
import itertools
import os
import shutil
from dataclasses import replace

import onnx
import pytest

from pipeline.core.errors import StoreError
from pipeline.core.signature import DimRange
from pipeline.operations.triton.pin import pinned, unpinned, version_being_written
from pipeline.runtime.current import Current, promote
from pipeline.runtime.manifest import FileDigest, read_manifest, release_id
from pipeline.store import open_store
from pipeline.store.artifact import file_sha256
from pipeline.store.s3 import S3Store
from tests.support.releases import linear
from tests.support.triton import config_in, served, ship, tree

EDIT = b"version_policy: { latest: { num_versions: 1 } }\ndynamic_batching { }\n"
CHANGES = {"a new model": None, "new weights": 8, "new shapes": 64}


def release_with_a_data_file(publish, seed, max_batch):
    """Publishes a graph as a large one is stored, and returns what `served` should."""
    small = publish(linear(seed), profiles=({"batch": DimRange(1, 4, max_batch)},))
    work = shutil.copytree(publish.output / small, publish.output.parent / f"large-{seed}")
    onnx.save(linear(seed), work / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    files = {f.name: FileDigest(file_sha256(f), f.stat().st_size) for f in work.glob("model.onnx*")}
    manifest = read_manifest(publish.store, small)
    manifest = replace(manifest, files=manifest.files | files)
    (work / "manifest.json").write_bytes(manifest.to_bytes())
    name = release_id(manifest.to_bytes())
    folder = work.rename(publish.output / manifest.variant.folder / name)
    promote(publish.store, manifest.variant, Current(name, manifest.status, "", manifest.run_id))
    return {name: (folder / name).read_bytes() for name in files}, max_batch


@pytest.fixture(params=CHANGES)
def change(request, publish, out, tmp_path):
    """A repository that is behind the output, what it serves, and what it should."""
    start, old, max_batch = tmp_path / "start", None, CHANGES[request.param]
    start.mkdir()
    if max_batch:
        old = release_with_a_data_file(publish, 0, 8)
        ship(out, start)
        with (start / "net/config.pbtxt").open("ab") as config:
            config.write(EDIT)
    return start, old, release_with_a_data_file(publish, 1, max_batch or 8)


def assert_the_next_call_finishes(out, store, old, new):
    assert ship(out, store.uri()).exit_code == 0 and served(store) == new
    assert not [entry.path for entry in store.scan("") if "partial" in entry.path]
    assert version_being_written(store.read("net/config.pbtxt").decode()) is None
    if old:
        kept_in = "net/config.pbtxt" if old[1] == new[1] else "net/config.pbtxt.before-2"
        assert store.read(kept_in).endswith(EDIT)


def before_each_write(patch, action, owner=os, names=("fsync", "replace", "mkdir")):
    def preceded(real):
        return lambda *arguments, **options: action() or real(*arguments, **options)

    for name in names:
        patch.setattr(owner, name, preceded(getattr(owner, name)))


def test_a_kill_at_any_point_in_a_folder(change, out, tmp_path):
    start, old, new = change
    states = [tree(start)]

    def remember():
        if tree(start) != states[-1]:
            states.append(tree(start))

    with pytest.MonkeyPatch.context() as patch:
        before_each_write(patch, remember)
        ship(out, start)
    assert len(states) > 6
    for index, state in enumerate(states):
        (root := tmp_path / f"killed-{index}").mkdir()
        for path, data in sorted(state.items()):
            (root / path).mkdir() if data is False else (root / path).write_bytes(data)
        store = open_store(root)
        assert (served(store) if "net" in store.folders() else None) in (old, new)
        assert_the_next_call_finishes(out, store, old, new)


@pytest.mark.parametrize("stays_full", [False, True])
def test_a_full_disk_at_any_point(change, out, tmp_path, stays_full):
    start, old, new = change
    for failing in itertools.count():
        root, calls = shutil.copytree(start, tmp_path / f"full-{failing}"), itertools.count()

        def fail(calls=calls, failing=failing):
            if (call := next(calls)) == failing or (stays_full and call > failing):
                raise OSError(errno.ENOSPC, "No space left on device")

        with pytest.MonkeyPatch.context() as patch:
            before_each_write(patch, fail)
            result = ship(out, root)
        if next(calls) <= failing:
            break
        store = open_store(root)
        if result.exit_code:
            assert "No space left" in result.stdout
            assert (served(store) if store.folders() else None) == old
            assert store.folders("net") == (["1"] if old else [])
            assert stays_full or tree(start).items() <= tree(root).items()
        assert_the_next_call_finishes(out, store, old, new)
    assert failing > 6


def test_a_bucket_that_goes_away_at_any_point(change, out, minio):
    (start, old, new), bucket = change, minio.new_bucket()
    for failing in itertools.count():
        store, calls = open_store(f"s3://{bucket}/{failing}"), itertools.count()
        for path, data in tree(start).items():
            if data:
                store.write(path, data)

        def fail(calls=calls, failing=failing):
            if next(calls) >= failing:
                raise StoreError("It is away")

        with pytest.MonkeyPatch.context() as patch:
            before_each_write(patch, fail, S3Store, ("write", "upload", "delete"))
            if ship(out, store.uri()).exit_code == 0:
                break
        if old:
            assert served(store) == old
        else:
            assert not store.stat("net/config.pbtxt")
            assert store.stat("net/1/model.onnx.data") or not store.stat("net/1/model.onnx")
        assert_the_next_call_finishes(out, store, old, new)
    assert failing >= 4


@pytest.mark.parametrize(
    "config",
    [
        'name: "net"',
        'name: "net" version_policy: { all {} }, max_batch_size: 2\r\n',
        "version_policy {\n  latest {\n    num_versions: 2  # two\n  }\n}\n",
        'name: "version_policy { all {} }"  # version_policy { all {} } was too much\n',
    ],
)
def test_a_pin_overrides_any_policy_and_comes_off_without_a_trace(config):
    held, expected = pinned(config, 3, 4), config_in(config.encode())
    expected.version_policy.specific.versions[:] = [3]
    assert config_in(held.encode()) == expected
    assert (version_being_written(held), unpinned(held)) == (4, config)
    assert unpinned(f"# added meanwhile\n{held}") == f"# added meanwhile\n{config}"
