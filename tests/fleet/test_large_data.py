"""What a data folder of many files costs: in downloads, in records and in a night with no change."""

import io
import json

import numpy as np
import pytest

from pipeline.operations.gc import collect
from pipeline.scheduler.inputs import fetch_stage
from pipeline.store import open_store
from tests.support.flaky_proxy import FlakyProxy
from tests.support.fleet import ran, weights

pytestmark = pytest.mark.usefixtures("in_process")
FILES, TAKEN = 120, 8
READS_BESIDE_IT = f"""
import os, numpy as np
def samples():
    return [np.load(os.path.join(os.path.dirname(__file__), "data", f"{{n}}.npy")) for n in range({FILES})]
"""


def npy(seed, *rows):
    np.save(content := io.BytesIO(), weights(seed, *rows, 32))
    return content.getvalue()


def fill(uri, *rows):
    store = open_store(uri)
    for number in range(FILES):
        store.write(f"{number}.npy", npy(number, *rows))
    return store


def add_models(fleet, data, count=1):
    for seed in range(count):
        fleet.onnx_model(f"net{seed}", seed, data={"validation": data.uri()}, validation={"samples": TAKEN})


@pytest.fixture(params=["folder", "s3"])
def data(request, fleet):
    is_local = request.param == "folder"
    return fill(
        fleet.folder / "data" if is_local else f"s3://{request.getfixturevalue('minio').new_bucket()}"
    )


@pytest.fixture
def drawn(in_process):
    """The names of the files that the samples were last read from."""
    names = []

    def note(job):
        if entry := getattr(job.stage, "validation", None):
            names[:] = entry.content.files

    in_process.before = note
    return names


def test_a_prefix_is_downloaded_only_where_it_is_read(fleet, minio):
    bucket = minio.new_bucket()
    add_models(fleet, fill(f"s3://{bucket}/data"), 2)
    with FlakyProxy(minio.port) as proxy:
        fleet.zoo["buckets"] = {bucket: {"endpoint": proxy.endpoint}}
        assert fleet.run().ok
        assert TAKEN <= len({line for line in proxy.requests if line.endswith(".npy")}) <= TAKEN + 2
        proxy.requests.clear()
        assert not ran(fleet.run()) and len(proxy.requests) == 1  # the listing


def test_a_local_folder_is_copied_only_where_it_is_read(fleet, in_process):
    add_models(fleet, data := fill(fleet.folder / "data"))
    in_process.before = as_on_a_cluster
    assert fleet.run().ok
    assert TAKEN <= len(copies_of(data, fleet)) <= TAKEN + 2


def as_on_a_cluster(job):
    if isinstance(job.stage, fetch_stage.Fetch):
        object.__setattr__(job.stage, "copy_local_files", True)


def copies_of(data, fleet):
    blobs = {file.name for file in fleet.out.glob("cache/blobs/*/*")}
    return blobs & {data.sha256(entry.path) for entry in data.list()}


def test_only_a_change_that_reaches_the_samples_runs_anything_after_them(fleet, data, drawn):
    add_models(fleet, data)
    fleet.run()
    pointer, read = fleet.current("net0/cpu/fp32"), drawn[1]
    unread = next(name for number in range(50, FILES) if (name := f"{number}.npy") not in drawn)

    data.write(unread, npy(1000))
    assert not fleet.plan().to_run and not ran(fleet.run())

    for entry in list(data.list()):
        data.write(entry.path, data.read(entry.path))
    assert set(ran(fleet.run())) <= {"fetch"} and fleet.current("net0/cpu/fp32") == pointer

    data.write(read, npy(1001))
    assert "validate" in {stage.stage for stage in fleet.plan().to_run} and "validate" in ran(fleet.run())
    assert fleet.current("net0/cpu/fp32")["inputs"] != pointer["inputs"]

    data.delete([read])
    assert "validate" in ran(fleet.run()) and read not in drawn

    data.write("bulk.npy", npy(1002, 1000))
    assert "validate" in ran(fleet.run()) and "bulk.npy" in drawn


def test_a_file_that_changes_after_the_listing_is_not_kept_under_the_old_key(fleet, data, in_process):
    add_models(fleet, data)
    changed = []

    def change_one(job):
        if job.stage.name == "fetch" and len(job.stage.files) == TAKEN and not changed:
            changed.append(job.key)
            data.write(job.stage.files[1].path, npy(1000))

    in_process.before = change_one
    assert fleet.run().ok
    assert not list(fleet.out.glob(f"cache/results/*/{changed[0]}.json"))
    assert not ran(fleet.run())


def test_models_that_read_the_same_shards_share_one_record_of_them(fleet, minio, monkeypatch):
    bucket = minio.new_bucket()
    add_models(fleet, fill(fleet.folder / "data", 2), 3)
    fleet.zoo["output"] = f"s3://{bucket}/out"
    assert fleet.run().ok
    output = open_store(fleet.zoo["output"])
    records = [output.read(entry.path) for entry in output.list("cache/models")]
    assert len(records) == 3 and all(record.count(b"/data/") == 2 for record in records)

    digested, digest_of = [], fetch_stage.digest_of
    monkeypatch.setattr(
        fetch_stage, "digest_of", lambda files: digested.append(len(files)) or digest_of(files)
    )
    with FlakyProxy(minio.port) as proxy:
        fleet.zoo["buckets"] = {bucket: {"endpoint": proxy.endpoint}}
        assert not ran(fleet.run())
    assert sum("cache/results" in line for line in proxy.requests) == 1
    assert digested.count(FILES) == 2  # their names and sizes, and their markers


def test_models_share_one_record_of_the_many_files_that_a_factory_reads(fleet):
    for name in ("one", "other"):  # equal code, which has one key, beside different files
        fill(fleet.folder / name / "data").write("0.npy", npy(len(name)))
        (fleet.folder / name / "make.py").write_text(READS_BESIDE_IT)
        for seed in range(2):
            fleet.onnx_model(
                f"{name}{seed}", seed, data={"validation": {"factory": f"{name}/make.py:samples"}}
            )
    assert ran(fleet.run())["samples"] == 2
    assert not any(".npy" in file.read_text() for file in fleet.out.glob("cache/models/*"))
    collect(str(fleet.out), keep=1)
    assert not ran(fleet.run())

    (fleet.folder / "one/data/1.npy").write_bytes(npy(1000))
    before = fleet.current("one0/cpu/fp32")["inputs"]
    assert ran(fleet.run())["samples"] == 1 and fleet.current("one0/cpu/fp32")["inputs"] != before


def test_gc_keeps_what_a_shared_record_names_while_a_model_needs_it(fleet, in_process):
    add_models(fleet, data := fill(fleet.folder / "data", 2), 2)
    in_process.before = as_on_a_cluster
    fleet.run()
    collect(str(fleet.out), keep=1)
    assert len(copies_of(data, fleet)) == FILES and not ran(fleet.run())

    for model in fleet.models.values():
        model["data"] = {"validation": "validation.npz"}
    fleet.run()
    collect(str(fleet.out), keep=1)
    assert not copies_of(data, fleet)
    records = (json.loads(file.read_text()) for file in fleet.out.glob("cache/results/*/*"))
    assert max(len(record["value"]["artifact"]["files"]) for record in records) < FILES
