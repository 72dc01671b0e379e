"""Folders, S3 and the hub behind one interface, and the cache that lives in them."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pipeline.core.errors import StoreError, import_extra
from pipeline.store.base import Entry, Readable, Store
from pipeline.store.folder import FolderStore

if TYPE_CHECKING:
    from pipeline.store.hub_trees import Notes

__all__ = ["Buckets", "Entry", "Readable", "Store", "is_local", "open_source", "open_store"]


class BucketSettings(Protocol):
    @property
    def profile(self) -> str | None: ...

    @property
    def endpoint(self) -> str | None: ...


Buckets = Mapping[str, BucketSettings | Mapping[str, str]]


def is_local(uri: str) -> bool:
    return "://" not in uri


def open_store(uri: str | Path, buckets: Buckets | None = None) -> Store:
    uri = str(uri)
    if is_local(uri) and not uri.startswith("s3:"):
        return FolderStore(Path(uri).expanduser().absolute())
    bucket, _, root = uri.removeprefix("s3://").partition("/")
    if not uri.startswith("s3://") or not bucket:
        raise StoreError(
            f"{uri} is neither a folder nor an S3 location", "Write a path or s3://bucket/prefix."
        )
    import_extra("boto3", "s3", "A bucket")
    from pipeline.store.s3 import S3Store

    settings = (buckets or {}).get(bucket, {})
    if not isinstance(settings, Mapping):
        return S3Store(bucket, root, settings.profile, settings.endpoint)
    if unknown := sorted(settings.keys() - {"profile", "endpoint"}):
        raise StoreError(f"The bucket {bucket} has no setting {unknown[0]!r}", "Give profile or endpoint.")
    return S3Store(bucket, root, **settings)


def open_source(uri: str, buckets: Buckets | None = None, notes: "Notes | None" = None) -> Readable:
    """A file or folder to read from, which may also be on the hub."""
    if uri.startswith("hf://"):
        from pipeline.store.hub import HubRepository

        return HubRepository(uri, notes)
    return open_store(uri, buckets)
