"""The shared cache under `OUTPUT/cache/`: blobs by digest, and the result of each stage by its key."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from pipeline.core.errors import NotFoundError, StaleInputError
from pipeline.store import Buckets, is_local, open_source, open_store
from pipeline.store.artifact import Artifact, Blob, file_sha256

T = TypeVar("T")
CACHE_FORMAT = 2
BLOBS = "cache/blobs"
RESULTS = "cache/results"
HISTORIES = "cache/models"
_SHARED = "cache/shared"
CHEAPER_TO_SEND = 64 << 10  # bytes: asking whether such a blob is there costs as much as sending it


def blob_path(sha256: str) -> str:
    return f"{BLOBS}/{sha256[:2]}/{sha256}"


def result_path(key: str) -> str:
    return f"{RESULTS}/{key[:2]}/{key}.json"


def _as_record(value: bytes) -> bytes:
    sha256 = hashlib.sha256(value).hexdigest().encode()
    return b'{"format":%d,"sha256":"%s","value":%s}' % (CACHE_FORMAT, sha256, value)


def typed(stored: object, kind: type[T]) -> T | None:
    """None for what another version wrote in another form, which only costs the work again."""
    try:
        return msgspec.convert(stored, kind)
    except msgspec.ValidationError:
        return None


class Cache:
    def __init__(self, output: str, buckets: Buckets | None = None) -> None:
        self.store = open_store(output, buckets)
        self.buckets = dict(buckets or {})

    def read_record(self, path: str, kind: type[T]) -> T | None:
        """None for a record that is missing, damaged or in another format: each only costs the work again."""
        try:
            text = self.store.read(path)
        except NotFoundError:
            return None
        value = text.partition(b'"value":')[2][:-1]
        return typed(json.loads(value), kind) if text == _as_record(value) else None

    def write_record(self, path: str, value: object) -> None:
        text = json.dumps(msgspec.to_builtins(value), separators=(",", ":"))
        self.store.write(path, _as_record(text.encode()))

    def add_file(self, file: Path) -> Blob:
        blob = Blob(file_sha256(file), file.stat().st_size)
        stored = self.store.stat(blob_path(blob.sha256)) if blob.size > CHEAPER_TO_SEND else None
        if stored is None or stored.size != blob.size:
            self.store.upload(file, blob_path(blob.sha256), blob.sha256)
        return blob

    def add_folder(self, folder: Path, known: Mapping[str, Blob] | None = None) -> Artifact:
        """Store the folder's files, except the `known` ones, which have a digest and a home already."""
        blobs = dict(known or {})
        for file in sorted(folder.rglob("*")):
            path = file.relative_to(folder).as_posix()
            if file.is_file() and path not in blobs:
                blobs[path] = self.add_file(file)
        return Artifact(blobs)

    def download(self, blob: Blob, file: Path) -> None:
        location = blob.origin or self.store.uri(blob_path(blob.sha256))
        try:
            sha256 = open_source(location, self.buckets).download("", file)
        except NotFoundError:
            elsewhere = " on this worker" if blob.origin and is_local(blob.origin) else ""
            raise StaleInputError(f"{location} is missing{elsewhere}", digest=blob.sha256) from None
        if sha256 != blob.sha256:
            if not blob.origin:
                self.store.delete([blob_path(blob.sha256)])  # so that it is stored anew
            raise StaleInputError(f"{location} no longer has the recorded SHA-256", digest=blob.sha256)

    def drop_damaged(self, artifact: Artifact) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            for blob in artifact.files.values():
                if not blob.origin:
                    with suppress(StaleInputError):
                        self.download(blob, Path(scratch, "blob"))

    def read_shared(self, name: str) -> bytes | None:
        """Data that makes a stage faster without deciding its result, such as a timing cache."""
        return self.read_record(f"{_SHARED}/{name}", bytes)

    def write_shared(self, name: str, data: bytes) -> None:
        self.write_record(f"{_SHARED}/{name}", data)


class ReadOnlyNotes:
    """The cache's shared data for a plan, which writes nothing."""

    def __init__(self, cache: Cache) -> None:
        self.read_shared = cache.read_shared

    def write_shared(self, name: str, data: bytes) -> None:
        return
