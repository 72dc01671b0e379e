import hashlib
import os

import onnx
import pytest

from pipeline.core.errors import StoreError
from pipeline.store import open_store, outage, s3, s3_client
from pipeline.zoo.schema import Bucket
from tests.support.certificates import server_context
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
def https(minio, tmp_path, monkeypatch):
    with FlakyProxy(minio.port, server_context(tmp_path / "trusted.pem")) as proxy:
        monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "trusted.pem"))
        proxy.bucket = minio.new_bucket()
        proxy.store = open_store(f"s3://{proxy.bucket}", {proxy.bucket: {"endpoint": proxy.endpoint}})
        yield proxy


@pytest.mark.parametrize("server", ["proxy", "https"])
@pytest.mark.parametrize(
    "fault", ["503", "503 SlowDown", "429", "400 BadDigest", "reset", "lost", "cut", "garbled"]
)
def test_a_passing_fault_is_retried(request, server, naps, tmp_path, fault):
    if (server, fault) == ("proxy", "garbled"):
        fault = "409 OperationAborted"
    proxy, content = request.getfixturevalue(server), os.urandom(2 << 20)
    (tmp_path / "up").write_bytes(content)
    for operation in (
        lambda: proxy.store.upload(tmp_path / "up", "file"),
        lambda: proxy.store.download("file", tmp_path / "down"),
        lambda: (tmp_path / "read").write_bytes(proxy.store.read("file")),
    ):
        proxy.faults = [fault] * 4  # more than botocore takes by itself
        operation()
    assert (tmp_path / "down").read_bytes() == (tmp_path / "read").read_bytes() == content
    assert not proxy.faults


def test_a_connection_dropped_in_the_handshake_is_retried(https, naps):
    admitted = iter([False] * 4)
    https.verify_request = lambda *_: next(admitted, True)
    https.store.write("file", b"kept")
    assert len(naps) == 4 and https.store.read("file") == b"kept"


@pytest.mark.parametrize(
    ("flaw", "said"),
    [("authority", "not trusted"), ("name", "not trusted|another name"), ("bundle", "cannot be read")],
)
def test_a_bad_certificate_is_an_error_at_once(minio, naps, tmp_path, monkeypatch, flaw, said):
    tls = server_context(tmp_path / "name.pem", "127.0.0.2" if flaw == "name" else "127.0.0.1")
    server_context(tmp_path / "authority.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / f"{flaw}.pem"))
    with FlakyProxy(minio.port, tls) as proxy, pytest.raises(StoreError, match=f"({said}).*AWS_CA_BUNDLE"):
        open_store("s3://bucket", {"bucket": {"endpoint": proxy.endpoint}}).read("file")
    assert not naps and proxy.connections <= 1


def test_half_a_minute_away_is_outlasted_and_an_outage_is_waited_for_once(proxy, naps):
    proxy.faults = ["reset"] * 20
    proxy.store.write("file", b"kept")
    assert sum(naps) > 30 and naps[0] < naps[-1] and proxy.store.read("file") == b"kept"
    proxy.faults = ["503"] * 1000
    naps.clear()
    for pause in (0, 0, outage.QUIET_S):
        naps.append(pause)
        with pytest.raises(StoreError, match=f"s3://{proxy.bucket} could not be reached for 90 s .HTTP 503"):
            proxy.store.read("file")
    assert 90 <= sum(naps) - outage.QUIET_S < 100 and proxy.store.gone
    proxy.faults = []
    naps.append(outage.QUIET_S)
    assert proxy.store.read("file") == b"kept" and not proxy.store.gone


def test_a_later_outage_gets_a_wait_of_its_own(proxy, naps):
    proxy.faults = ["reset"] * 1000
    with pytest.raises(StoreError):
        proxy.store.write("file", b"")
    naps.append(3600)
    proxy.faults = ["reset"] * 10
    proxy.store.write("file", b"kept")
    assert proxy.store.read("file") == b"kept"


@pytest.mark.parametrize(("fault", "request_part"), [("503", "partNumber=2"), ("lost", "?uploadId")])
def test_a_fault_in_a_large_upload_repeats_no_other_part(
    proxy, naps, tmp_path, monkeypatch, fault, request_part
):
    monkeypatch.setattr(s3, "_SINGLE_PUT_BYTES", 0)
    (tmp_path / "up").write_bytes(content := os.urandom(9 << 20))
    proxy.faults = [fault] * (4 if fault == "503" else 1)
    proxy.spoils = lambda request: request_part in request and (fault == "503" or request.startswith("POST"))
    proxy.store.upload(tmp_path / "up", "file")
    assert not proxy.faults and sum("partNumber=1" in request for request in proxy.requests) == 1
    assert proxy.store.read("file") == content


@pytest.mark.parametrize("fault", ["lost", "409 ConditionalRequestConflict"])
def test_an_update_is_applied_once(proxy, naps, fault):
    proxy.spoils = lambda request: request.startswith("PUT")
    for expected in (b"x", b"xx"):
        proxy.faults = [fault]
        proxy.store.update("file", lambda content: (content or b"") + b"x")
        assert not proxy.faults and proxy.store.read("file") == expected


def test_a_copy_that_fails_inside_a_200_is_retried(proxy, naps, tmp_path):
    (tmp_path / "up").write_bytes(b"kept")
    proxy.store.upload(tmp_path / "up", "file", sha256 := hashlib.sha256(b"kept").hexdigest())
    proxy.faults, proxy.spoils = ["200 InternalError"] * 4, lambda request: request.startswith("PUT")
    assert proxy.store.copy("file", "copy", sha256) and proxy.store.read("copy") == b"kept"


def test_keys_that_a_delete_was_too_busy_for_are_deleted(proxy, naps):
    proxy.store.write("file", b"")
    proxy.faults = ["200 <DeleteResult><Error><Key>file</Key><Code>SlowDown</Code></Error></DeleteResult>"]
    proxy.store.delete(["file"])
    assert not proxy.faults and not proxy.store.stat("file")


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ("400 ExpiredToken", "credentials have expired"),
        ("400 KMS.DisabledException", "KMS key"),
        ("403 AccessDenied", "s3:ListBucket"),
        ("403 InvalidObjectState", "archived"),
        ("403 RequestTimeTooSkewed", "clock"),
    ],
)
def test_what_only_aws_answers_is_explained(proxy, naps, answer, said):
    proxy.faults = [answer] * 10
    with pytest.raises(StoreError, match=said):
        proxy.store.read("file")
    assert sum(naps) < 10


def test_credentials_that_were_renewed_are_read_again(proxy, naps, monkeypatch):
    with monkeypatch.context() as stale:
        stale.setenv("AWS_SECRET_ACCESS_KEY", "stale")
        s3_client.forget_credentials()
        with pytest.raises(StoreError, match="denied"):
            proxy.store.write("file", b"")
    proxy.faults = ["400 ExpiredToken"] * 10
    proxy.spoils = lambda _: s3_client.client_for(None, proxy.endpoint, bucket_outage) is stale_client
    bucket_outage = outage.outage_of(f"s3://{proxy.bucket}", proxy.endpoint)
    stale_client = s3_client.client_for(None, proxy.endpoint, bucket_outage)
    proxy.store.write("file", b"kept")
    assert proxy.store.read("file") == b"kept"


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
    requests = requests_when_unchanged(["a", "b"])
    clock_readings = sum("max-keys=1&" in request for request in requests)  # of the run, not of a model
    assert (len(requests) - clock_readings, clock_readings) == (6, 3)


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
