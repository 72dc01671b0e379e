"""Which of an output's files convert-fleet can show that it wrote. `gc` removes no others."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import PurePosixPath
from typing import get_args

from pipeline.core.errors import UsageError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.variants import Precision
from pipeline.reports.run_files import read_table
from pipeline.reports.running import REFRESH_S, marker_path
from pipeline.runtime.checkout import checked_manifest
from pipeline.runtime.current import RELEASE_ID, VALIDATIONS_FOLDER
from pipeline.runtime.manifest import NEWEST_FORMAT, FileDigest, Manifest
from pipeline.runtime.run_ids import RUN_ID
from pipeline.runtime.sealed import DamagedError, unseal
from pipeline.scheduler.cache import BLOBS, HISTORIES, RESULTS, blob_path, result_path
from pipeline.store import Entry, Store
from pipeline.store.folder import UNFINISHED_WRITE

Files = dict[str, Entry]  # by path within a folder
VARIANT_FOLDER = re.compile(rf"models/[^/]+/[^/]+/(?:{'|'.join(get_args(Precision))})")
_WRITTEN_IN = re.compile(
    rf"{VARIANT_FOLDER.pattern}(/{VALIDATIONS_FOLDER}|/{RELEASE_ID.pattern}(/.+)?)?"
    r"|models/[^/]+(/[^/]+)?"
    rf"|runs(/{RUN_ID.pattern}(/logs/.+)?)?"
    rf"|({BLOBS}|{RESULTS})/[0-9a-f]{{2}}|{HISTORIES}|cache/shared(/.+)?"
)
_LOG = re.compile(r"logs/[^/]+/[\w.-]*\.log")
_TIMINGS = re.compile(r"cache/shared/timing-[0-9a-f]{64}")


def is_timing_cache(entry: Entry) -> bool:
    return bool(_TIMINGS.fullmatch(entry.path))


def is_unfinished_write(entry: Entry) -> bool:
    folder, _, name = entry.path.rpartition("/")
    return bool(UNFINISHED_WRITE.fullmatch(name) and _WRITTEN_IN.fullmatch(folder))


def is_cache_entry(entry: Entry) -> bool:
    digest = PurePosixPath(entry.path).stem
    return bool(RELEASE_ID.fullmatch(digest)) and entry.path in (blob_path(digest), result_path(digest))


def own_manifest(store: Store, folder: str) -> Manifest | None:
    """Of a folder that is named like a release. None if it is damaged, or a copy from elsewhere."""
    with suppress(DamagedError):
        return checked_manifest(store, f"{folder}/")
    return None


def of_release(store: Store, files: Files, manifest: Manifest) -> list[Entry]:
    """The manifest comes last, so that a removal which is cut off can be finished."""

    def is_as_published(entry: Entry, listed: FileDigest) -> bool:
        is_untouched = entry.modified < files[MANIFEST_FILE].modified
        return entry.size == listed.size and (is_untouched or store.sha256(entry.path) == listed.sha256)

    present = ((files[name], listed) for name, listed in manifest.files.items() if name in files)
    return [*(entry for entry, listed in present if is_as_published(entry, listed)), files[MANIFEST_FILE]]


def of_half_written_release(store: Store, files: Files, others: Collection[Manifest]) -> list[Entry]:
    """Files with a name that the variant's `others` have, and with their content or a cached blob's."""

    def is_a_copy(name: str) -> bool:
        published = {manifest.files[name].sha256 for manifest in others if name in manifest.files}
        if not published:
            return False
        sha256 = store.sha256(files[name].path)
        return sha256 in published or store.stat(blob_path(sha256)) is not None

    return [files[name] for name in filter(is_a_copy, files)]


def is_validation(store: Store, entry: Entry) -> bool:
    with suppress(DamagedError):
        proof = unseal(store.read(entry.path), entry.path, newest=NEWEST_FORMAT)
        return proof.get("release") == PurePosixPath(entry.path).stem
    return False


def of_run(store: Store, run_id: str, files: Files) -> list[Entry]:
    """`run.json` comes first, as it says that the rest is whole, and logs before what vouches for them."""
    marker = PurePosixPath(marker_path(run_id)).name
    try:
        logs = sorted(set(read_table(store, run_id, "stages")["log"].drop_null().to_pylist()))
    except UsageError:  # it was killed, at most one refresh after its last mark
        ended = files[marker].modified + REFRESH_S if marker in files else 0
        logs = [name for name, entry in files.items() if _LOG.fullmatch(name) and entry.modified <= ended]
    names = ("run.json", *logs, "report.html", "variants.arrow", "layers.arrow", "stages.arrow", marker)
    return [files[name] for name in names if name in files]
