"""Copying a release from one output to another. Each file is checked where it is read and where it lands."""

import tempfile
from contextlib import suppress
from pathlib import Path

from pipeline.core.filenames import MANIFEST_FILE
from pipeline.operations.outputs.holdings import Served
from pipeline.runtime.checkout import REMEDY
from pipeline.runtime.current import validation_path
from pipeline.runtime.manifest import NEWEST_FORMAT
from pipeline.runtime.sealed import DamagedError, unseal
from pipeline.store import Store, is_local


def missing_files(destination: Store, served: Served, *, is_current: bool) -> list[str]:
    """Those that are absent or wrong, with the manifest last: a folder that has one is whole.

    In a release that is current already, only files that were written after the manifest are read.
    """
    folder = served.folder
    listed = {entry.path.removeprefix(f"{folder}/"): entry for entry in destination.list(folder)}
    has_manifest = (
        MANIFEST_FILE in listed and destination.sha256(f"{folder}/{MANIFEST_FILE}") == served.release
    )
    trusted_before = listed[MANIFEST_FILE].modified if has_manifest and is_current else 0

    def is_there(name: str) -> bool:
        entry, expected = listed.get(name), served.manifest.files[name]
        if entry is None or entry.size != expected.size:
            return False
        return entry.modified < trusted_before or destination.sha256(entry.path) == expected.sha256

    missing = [name for name in served.manifest.files if not is_there(name)]
    return [*missing, MANIFEST_FILE] if missing or not has_manifest else []


def copy_file(source: Store, destination: Store, served: Served, name: str) -> None:
    path = f"{served.folder}/{name}"
    sha256 = served.release if name == MANIFEST_FILE else served.manifest.files[name].sha256
    with tempfile.TemporaryDirectory() as scratch:
        if is_local(source.uri()):
            file, found = Path(source.uri(path)), source.sha256(path)
        else:
            found = source.download(path, file := Path(scratch, "file"))
        if found != sha256:
            raise DamagedError(f"{source.uri(path)} does not match its digest in the manifest", REMEDY)
        destination.upload(file, path, sha256)
    if destination.sha256(path) != sha256:
        raise DamagedError(f"{destination.uri(path)} did not arrive as it was sent", "Promote again.")


def later_validation(source: Store, destination: Store, served: Served) -> bytes | None:
    """The source's record of a later run of the release, unless the destination has one as recent."""
    path = validation_path(served.manifest.variant, served.release)
    if not source.stat(path):
        return None
    record = source.read(path)
    run_id = unseal(record, source.uri(path), newest=NEWEST_FORMAT)["run_id"]
    if destination.stat(path):
        with suppress(DamagedError):
            if (
                unseal(destination.read(path), destination.uri(path), newest=NEWEST_FORMAT)["run_id"]
                >= run_id
            ):
                return None
    return record
