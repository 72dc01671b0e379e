import os
from types import SimpleNamespace

import onnx
import pytest

from pipeline.core.errors import StoreError
from pipeline.store import open_store, s3
from pipeline.zoo.schema import Bucket
from tests.support.flaky_proxy import FlakyProxy
from tests.support.fleet import CPU
from tests.support.precision import mlp


@pytest.fixture
def proxy(minio):
    with FlakyProxy(minio.port) as proxy:
        proxy.bucket = minio.new_bucket()
        proxy.store = open_store(f"s3://{proxy.bucket}", {proxy.bucket: Bucket(endpoint=proxy.endpoint)})
        yield proxy


@pytest.fixture
def naps(monkeypatch):
    """The back-off's sleeps, which pass at once."""
    naps = []
    monkeypatch.setattr(s3, "time", SimpleNamespace(sleep=naps.append, monotonic=lambda: sum(naps)))
    return naps


@pytest.mark.parametrize("fault", ["503", "reset", "cut"])
def test_a_passing_fault_is_retried(proxy, tmp_path, fault):
    content = os.urandom(3 << 20)
    (tmp_path / "up").write_bytes(content)
    for operation in (
        lambda: proxy.store.upload(tmp_path / "up", "file"),
        lambda: proxy.store.download("file", tmp_path / "down"),
        lambda: (tmp_path / "read").write_bytes(proxy.store.read("file")),
    ):
        proxy.faults = [fault, fault]
        operation()
    assert (tmp_path / "down").read_bytes() == (tmp_path / "read").read_bytes() == content
    assert not proxy.faults


def test_half_a_minute_away_is_outlasted_but_not_for_ever(proxy, naps):
    proxy.faults = ["reset"] * 20
    proxy.store.write("file", b"kept")
    assert sum(naps) > 30 and naps[0] < naps[-1] and proxy.store.read("file") == b"kept"
    proxy.faults = ["503"] * 1000
    with pytest.raises(StoreError, match="could not be reached for 90 s"):
        proxy.store.read("file")


def test_denied_access_is_an_error_at_once_and_shows_no_secret(minio, naps, tmp_path, monkeypatch):
    (tmp_path / "credentials").write_text(
        "[guest]\naws_access_key_id=guest\naws_secret_access_key=wrong-secret"
    )
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    bucket = minio.new_bucket()
    with pytest.raises(StoreError, match=f"s3://{bucket}/file: access is denied") as raised:
        open_store(f"s3://{bucket}", {bucket: Bucket(profile="guest")}).write("file", b"")
    assert not naps and "wrong-secret" not in str(raised.value)


def test_listings_go_on_past_one_page(proxy, monkeypatch):
    monkeypatch.setattr(s3, "_PAGE", 2)
    paths = [f"{n}/file" for n in range(5)]
    for path in paths:
        proxy.store.write(path, b"")
    assert [entry.path for entry in proxy.store.list()] == paths and len(proxy.store.folders()) == 5
    proxy.store.delete(paths)
    assert not list(proxy.store.list())


def test_an_unchanged_model_costs_three_requests(proxy, fleet, in_process, minio):
    def requests_when_unchanged(names):
        for seed, name in enumerate(names):
            fleet.onnx_model(name, seed, precisions=["fp32", "fp16"])["source"] = (
                f"s3://{proxy.bucket}/{name}.onnx"
            )
            minio.client.upload_file(str(fleet.folder / f"{name}.onnx"), proxy.bucket, f"{name}.onnx")
        assert fleet.run().ok
        proxy.requests.clear()
        assert fleet.run().ok
        return [request for request in proxy.requests if "runs" not in request and "?delete" not in request]

    fleet.zoo |= {
        "output": f"s3://{proxy.bucket}/out",
        "buckets": {proxy.bucket: {"endpoint": proxy.endpoint}},
    }
    assert len(requests_when_unchanged(["a", "b"])) == 6


def test_no_large_file_is_sent_twice(proxy, fleet, in_process):
    fleet.zoo |= {
        "output": f"s3://{proxy.bucket}/out",
        "buckets": {proxy.bucket: {"endpoint": proxy.endpoint}},
        "targets": {"one": CPU, "other": CPU},
    }
    fleet.onnx_model("net", data={})
    onnx.save(mlp(256), fleet.folder / "net.onnx")
    report = fleet.run()
    sent = [body for body in proxy.bodies if len(body) > 256 * 256 * 4]
    published = {proxy.store.read(f"out/{row.release}/model.onnx") for row in report.variants}
    assert report.ok and len(sent) == len(set(sent)) <= 2 and published <= set(sent)


def test_an_endpoint_with_no_scheme_is_explained(minio):
    with pytest.raises(StoreError, match="not a URL"):
        open_store(
            "s3://bucket", {"bucket": Bucket.model_construct(endpoint=f"127.0.0.1:{minio.port}")}
        ).read("x")
