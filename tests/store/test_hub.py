import hashlib
import shutil

import huggingface_hub
import pytest
from huggingface_hub import constants

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.scheduler.inputs.listing import list_source
from pipeline.store import open_source
from tests.support.certificates import server_context
from tests.support.flaky_proxy import FlakyProxy
from tests.support.hub import COMMIT


@pytest.fixture
def fetch(tmp_path):
    def fetch(uri):
        listing = list_source(uri, {})
        source = open_source(listing.location)
        digests = {entry.path: source.download(entry.path, tmp_path / "file") for entry in listing.files}
        assert listing.commit == COMMIT and len(digests) == 2
        assert digests["model.safetensors"] == hashlib.sha256(b"weights").hexdigest()

    return fetch


@pytest.mark.parametrize(
    ("part", "fault"), [("/api/", 429), ("/api/", 502), ("/api/", "drop"), ("GET /org/net/resolve", 502)]
)
def test_a_passing_fault_is_retried(hub, fetch, naps, part, fault):
    hub.faults = {part: [fault] * 3}
    fetch("hf://org/net")
    assert not hub.faults[part]


@pytest.mark.parametrize("headers", [{"Retry-After": "200"}, {"RateLimit": '"api";r=0;t=200'}])
def test_a_rate_limit_is_waited_out(hub, fetch, naps, headers):
    hub.faults, hub.fault_headers = {"/api/models": [429]}, headers
    fetch("hf://org/net")
    assert naps == [201]


def test_a_hub_that_is_gone_is_waited_for_once(hub, fetch, naps):
    hub.faults = {"/": [502] * 1000}
    for name in ("one", "other"):
        with pytest.raises(StoreError, match=r"The hub could not be reached for 90 s \(HTTP 502\)"):
            fetch(f"hf://org/{name}")
    assert sum(naps) < 100


def test_a_refusal_or_a_bad_certificate_is_an_error_at_once(hub, fetch, naps, tmp_path, monkeypatch):
    hub.faults = {"/api/models": [401]}
    with pytest.raises(NotFoundError, match="HF_TOKEN"):
        fetch("hf://org/net")
    with FlakyProxy(hub.server_port, server_context(tmp_path / "unknown.pem")) as proxy:
        monkeypatch.setattr(constants, "ENDPOINT", proxy.endpoint)
        with pytest.raises(StoreError, match="certificate is not trusted"):
            fetch("hf://org/net")
    assert not naps


def test_an_error_does_not_quote_the_url(hub, fetch):
    hub.faults = {"/api/models": [410]}
    with pytest.raises(StoreError, match="410") as raised:
        fetch("hf://org/net")
    assert hub.endpoint not in str(raised.value)


@pytest.mark.parametrize("uri", ["hf://org/net", f"hf://org/net@{COMMIT}"])
@pytest.mark.parametrize("warmed_by", ["a run", "hf download"])
def test_offline_needs_only_a_warm_cache(hub, fetch, monkeypatch, uri, warmed_by):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(StoreError, match="Run once without HF_HUB_OFFLINE"):
            fetch(uri)
    if warmed_by == "a run":
        fetch("hf://org/net")
    else:
        huggingface_hub.HfApi().snapshot_download("org/net")
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fetch(uri)
    assert not hub.requests


def test_a_branch_is_looked_up_every_time(hub, fetch):
    fetch("hf://org/net")
    hub.requests.clear()
    fetch("hf://org/net")
    assert len(hub.requests) == 1


def test_a_pinned_commit_is_looked_up_once_even_by_a_new_driver(hub, fleet, in_process):
    fleet.onnx_model("net")["source"] = f"hf://org/net@{COMMIT}/net.onnx"
    hub.files = {"net.onnx": (fleet.folder / "net.onnx").read_bytes()}
    assert fleet.run().ok
    shutil.rmtree(hub.home)
    hub.requests.clear()
    assert fleet.run().ok and not hub.requests
