"""A Hugging Face repository at one commit, read-only: `hf://org/name[@revision][/path]`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.core.errors import NotFoundError, StoreError, import_extra
from pipeline.store.base import Entry, Readable, copy_and_hash, is_within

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
    def __init__(self, uri: str) -> None:
        match = _URI.fullmatch(uri)
        if not match:
            raise StoreError(f"{uri} names no repository", "Write hf://org/name, or hf://org/name@revision.")
        self._repo, self._revision, self._root = match["repo"], match["revision"], match["path"].strip("/")
        self._hub = import_extra("huggingface_hub", "hub", f"The source {uri}")

    @cached_property
    def _info(self) -> Any:
        with self._explained():
            return self._hub.model_info(self._repo, revision=self._revision, files_metadata=True)

    @property
    def commit(self) -> str:
        pinned = self._revision and re.fullmatch(r"[0-9a-f]{40}", self._revision)
        return self._revision if pinned else self._info.sha

    def _name(self, path: str) -> str:
        return "/".join(part for part in (self._root, path) if part)

    def uri(self, path: str = "") -> str:
        return f"hf://{self._repo}@{self.commit}/{self._name(path)}".rstrip("/")

    def list(self, prefix: str = "") -> Iterator[Entry]:
        """The one file named, or what a folder's model needs: its small files and one form of its weights."""
        start = self._name(prefix)
        sizes = {
            file.rfilename: file.size or 0 for file in self._info.siblings if is_within(file.rfilename, start)
        }
        for name in [start] if start in sizes else _needed(sorted(sizes), start):
            yield Entry(name[len(self._root) :].lstrip("/"), sizes[name], self.commit, 0.0)

    def download(self, path: str, file: Path, version: str | None = None) -> str:
        with self._explained():
            cached = self._hub.hf_hub_download(self._repo, self._name(path), revision=self.commit)
        with Path(cached).open("rb") as source:
            return copy_and_hash(source, file)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        name = f"hf://{self._repo}" + (f"@{self._revision}" if self._revision else "")
        try:
            yield
        except Exception as error:  # the hub's client raises its own errors, its HTTP library's and the OS's
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                remedy = "Check the name and revision; for a private or gated model, set HF_TOKEN."
                raise NotFoundError(
                    f"{name} does not exist or is not open to you ({status})", remedy
                ) from error
            raise StoreError(f"Cannot read {name}: {error}", "Check the name and the network.") from error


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
