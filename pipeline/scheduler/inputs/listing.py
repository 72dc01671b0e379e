"""What is at the locations that a zoo names. Only listings: nothing is downloaded here."""

import asyncio
import re
from collections import defaultdict
from pathlib import Path

from pipeline.core.errors import NotFoundError, StoreError
from pipeline.scheduler.inputs.code_files import CodeFiles, find_code
from pipeline.scheduler.inputs.fetch_stage import Fetch
from pipeline.scheduler.stage import Stage
from pipeline.store import Buckets, Entry, Readable, open_source
from pipeline.store.hub_trees import Notes

MAX_FILES = 1_000_000


class Listings:
    """Each location and each piece of code is listed once in a run, however many models name it."""

    def __init__(self, buckets: Buckets, zoo_folder: Path, notes: Notes | None = None) -> None:
        self._notes = notes
        self._buckets = buckets
        self._zoo_folder = zoo_folder
        self._files: dict[str, asyncio.Future[Fetch]] = {}
        self._code: dict[str, asyncio.Future[CodeFiles]] = {}

    def files(self, uri: str) -> "asyncio.Future[Fetch]":
        if uri not in self._files:
            listing = asyncio.to_thread(list_source, uri, self._buckets, self._notes)
            self._files[uri] = asyncio.ensure_future(listing)
        return self._files[uri]

    async def matches(self, pattern: str) -> dict[str, Fetch]:
        found = await asyncio.to_thread(list_matches, pattern, self._buckets)
        for listing in found.values():
            self._files[listing.location] = asyncio.Future()
            self._files[listing.location].set_result(listing)
        return found

    def code(self, reference: str) -> "asyncio.Future[CodeFiles]":
        if reference not in self._code:
            found = asyncio.to_thread(find_code, reference, self._zoo_folder)
            self._code[reference] = asyncio.ensure_future(found)
        return self._code[reference]

    def forget(self, stage: Stage) -> None:
        """If the stage fetches files, they have changed, and are listed again when next asked for."""
        if isinstance(stage, Fetch):
            self._code.clear()
            for uri, listing in list(self._files.items()):
                if listing.done() and not listing.exception() and listing.result().includes(stage):
                    del self._files[uri]


def list_source(uri: str, buckets: Buckets, notes: Notes | None = None) -> Fetch:
    source = open_source(uri, buckets, notes)
    files = _visible(source, uri)
    if not files:
        raise NotFoundError(f"{uri} does not exist, or is an empty folder", "Check the path in the zoo.")
    return Fetch(source.uri(), tuple(files), getattr(source, "commit", None))


def list_matches(pattern: str, buckets: Buckets) -> dict[str, Fetch]:
    """The sources that a pattern matches, by the text that its stars stand for, from one listing."""
    root = pattern[: pattern.index("*")].rpartition("/")[0]
    # A star stays within one name, and a match is a whole file or folder.
    wanted = "([^/]+)".join(re.escape(part) for part in pattern[len(root) + 1 :].rstrip("/").split("*"))
    matcher = re.compile(f"{wanted}(?=/{'' if pattern.endswith('/') else '|$'})")
    source = open_source(root or "/", buckets)
    grouped: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in _visible(source, root):
        if match := matcher.match(entry.path):
            inner = entry.path[match.end() :].lstrip("/")
            grouped["-".join(match.groups()), match[0]].append(entry._replace(path=inner))
    matches = {text: Fetch(source.uri(path), tuple(files)) for (text, path), files in grouped.items()}
    if len(matches) < len(grouped):
        raise StoreError(f"Two matches of {pattern} would give one name", "Use a pattern with one star.")
    if not matches:
        raise NotFoundError(f"Nothing matches {pattern}", "Check the pattern in the zoo.")
    return matches


def _visible(source: Readable, uri: str) -> list[Entry]:
    """Without hidden files. That also drops an S3 key with a `..` in it, which could leave its folder."""
    files = []
    for entry in source.list():
        if not any(part.startswith(".") or part == "__pycache__" for part in entry.path.split("/")):
            files.append(entry._replace(modified=0.0))  # the version alone says whether it changed
        if len(files) > MAX_FILES:
            raise StoreError(f"{uri} holds more than {MAX_FILES:,} files", "Name a smaller folder.")
    return files
