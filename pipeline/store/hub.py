"""A Hugging Face repository at one commit, read-only: `hf://org/name[@revision][/path]`."""

import re
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from pipeline.core.errors import NotFoundError, StoreError, import_extra
from pipeline.store.base import Entry, Readable, copy_and_hash, is_within
from pipeline.store.folder import explained
from pipeline.store.hub_trees import Notes, Tree, Trees, is_commit
from pipeline.store.outage import PASSING_STATUSES, causes, outage_of, tls_refusal

T = TypeVar("T")
_TIMEOUT_S = 30
_RATE_WINDOW_S = 300  # the hub counts requests over five minutes
_WINDOWS_WAITED = 3
_OFFLINE_REMEDY = "Run once without HF_HUB_OFFLINE, with the same HF_HOME."
_URI = re.compile(r"hf://(?P<repo>[^/@]+(?:/[^/@]+)?)(?:@(?P<revision>refs/\w+/[^/]+|[^/]+))?/?(?P<path>.*)")
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.py", "*.jinja", "*.tiktoken", "*.codes")
# A repository often holds the same weights several times. The first of these forms that it has is taken.
_WEIGHT_FORMS = (
    ("model.safetensors", "model-*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model.bin", "pytorch_model-*.bin", "pytorch_model.bin.index.json"),
    ("*.safetensors", "*.safetensors.index.json"),
    ("*.pt", "*.pth", "*.bin", "*.ckpt"),
    ("*.onnx", "*.onnx.data", "*.onnx_data"),
)


class HubRepository(Readable):
    def __init__(self, uri: str, notes: Notes | None = None) -> None:
        match = _URI.fullmatch(uri)
        if not match:
            raise StoreError(f"{uri} names no repository", "Write hf://org/name, or hf://org/name@revision.")
        self._repo, self._revision, self._root = match["repo"], match["revision"], match["path"].strip("/")
        self._hub = import_extra("huggingface_hub", "hub", f"The source {uri}")
        self._api = self._hub.HfApi()
        self._trees = Trees(self._hub, self._repo, notes)
        self._shown = f"hf://{self._repo}" + (f"@{self._revision}" if self._revision else "")

    @cached_property
    def _tree(self) -> Tree:
        revision, is_offline = self._revision or "main", self._hub.constants.HF_HUB_OFFLINE
        if (is_offline or is_commit(revision)) and (known := self._trees.recall(revision)):
            return known
        info = self._ask(
            lambda: self._api.model_info(
                self._repo, revision=self._revision, files_metadata=True, timeout=_TIMEOUT_S
            )
        )
        tree = Tree(info.sha, {file.rfilename: file.size or 0 for file in info.siblings})
        self._trees.remember(revision, tree)
        return tree

    @property
    def commit(self) -> str:
        return self._revision if is_commit(self._revision or "") else self._tree.commit

    def _name(self, path: str) -> str:
        return "/".join(part for part in (self._root, path) if part)

    def uri(self, path: str = "") -> str:
        return f"hf://{self._repo}@{self.commit}/{self._name(path)}".rstrip("/")

    def list(self, prefix: str = "") -> Iterator[Entry]:
        """The one file named, or what a folder's model needs: its small files and one form of its weights."""
        start = self._name(prefix)
        sizes = {name: size for name, size in self._tree.sizes.items() if is_within(name, start)}
        for name in [start] if start in sizes else _needed(sorted(sizes), start):
            yield Entry(name[len(self._root) :].lstrip("/"), sizes[name], self.commit, 0.0)

    def download(self, path: str, file: Path, version: str | None = None) -> str:
        name, commit = self._name(path), self.commit
        cached = self._hub.try_to_load_from_cache(self._repo, name, revision=commit)
        if not isinstance(cached, str):
            cached = self._ask(lambda: self._api.hf_hub_download(self._repo, name, revision=commit))
        with explained(file), Path(cached).open("rb") as source:
            return copy_and_hash(source, file)

    def _ask(self, request: Callable[[], T]) -> T:
        """The hub's client retries neither a look-up, nor a download that is answered with a 5xx."""
        if self._hub.constants.HF_HUB_OFFLINE:
            raise StoreError(f"{self._shown} is not wholly in this machine's hub cache", _OFFLINE_REMEDY)
        outage, failing_since, windows = outage_of("The hub", self._api.endpoint), None, 0
        while True:
            outage.refuse_if_just_given_up()
            try:
                answer = request()
            except Exception as error:  # the client raises its own errors, its HTTP library's and the OS's
                fault = _passing_fault(error)
                if fault is None:
                    raise self._explain(error) from error
                if (pause := _pause_asked_for(error)) and windows < _WINDOWS_WAITED:
                    windows += 1
                    outage.end()
                else:
                    failing_since = time.monotonic() if failing_since is None else failing_since
                    pause = outage.pause_after(fault, failing_since)
                time.sleep(pause)
            else:
                outage.end()
                return answer

    def _explain(self, error: Exception) -> StoreError:
        if (status := getattr(_response(error), "status_code", None)) in (401, 403, 404):
            remedy = "Check the name and revision; for a private or gated model, set HF_TOKEN."
            return NotFoundError(f"{self._shown} does not exist or is not open to you ({status})", remedy)
        if refusal := tls_refusal(error):
            remedy = "Check HF_ENDPOINT. For a private authority, set SSL_CERT_FILE to its certificate."
            return StoreError(f"{self._shown}: the hub cannot be used, since {refusal}", remedy)
        # The text of an HTTP error holds the URL, which may be signed or hold a password.
        fault = f"HTTP {status}" if status else error
        return StoreError(f"Cannot read {self._shown}: {fault}", "Check the name and the network.")


def _response(error: Exception) -> Any:
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if response is not None), None)


def _passing_fault(error: Exception) -> str | None:
    if (response := _response(error)) is not None:
        return f"HTTP {response.status_code}" if response.status_code in PASSING_STATUSES else None
    if tls_refusal(error):
        return None
    # By name, because the client's HTTP library differs between its versions.
    names = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    return min(names & {"NetworkError", "TimeoutException", "RemoteProtocolError"}, default=None)


def _pause_asked_for(error: Exception) -> float:
    response = _response(error)
    if response is None or response.status_code != 429:
        return 0
    asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", "")) or re.search(
        r"\bt=(\d+)", response.headers.get("RateLimit", "")
    )
    return min(int(asked[1]), _RATE_WINDOW_S) + 1 if asked else 0


def _needed(names: list[str], start: str) -> list[str]:
    by_folder: dict[str, list[str]] = {}
    for name in names:
        folder = PurePosixPath(name[len(start) :].lstrip("/")).parent
        # sentence-transformers keeps its later modules in folders such as 1_Pooling.
        if not folder.parts or re.fullmatch(r"\d+_\w+", str(folder)):
            by_folder.setdefault(str(folder), []).append(name)
    needed = []
    for files in by_folder.values():
        weights = next((found for form in _WEIGHT_FORMS if (found := _matching(files, form))), [])
        needed += weights + [
            name for name in _matching(files, _SMALL_FILES) if not name.endswith(".index.json")
        ]
    return sorted(needed)


def _matching(names: list[str], patterns: tuple[str, ...]) -> list[str]:
    return [name for name in names if any(fnmatch(PurePosixPath(name).name, pattern) for pattern in patterns)]
