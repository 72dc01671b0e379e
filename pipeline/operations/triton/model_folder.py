"""One model's folder in a Triton repository: whose it is, and adding a version to it safely."""

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import msgspec

from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError, NotFoundError
from pipeline.core.filenames import GRAPH_FILE
from pipeline.operations.own_files import own_manifest
from pipeline.operations.triton.config import config_of
from pipeline.operations.triton.needs import Needs, needs_of
from pipeline.operations.triton.pin import names_its_versions, pinned, unpinned, version_being_written
from pipeline.operations.triton.shipment import Shipment
from pipeline.runtime.current import RELEASE_ID
from pipeline.runtime.sealed import DamagedError, seal, typed, unseal
from pipeline.store import Store, is_local
from pipeline.store.artifact import digest_of
from pipeline.store.base import LocalFile

CONFIG_FILE = "config.pbtxt"
RECORD_FILE = "release.json"  # in a version's folder, and written last
_ARTIFACTS = sorted({traits.artifact for traits in TRAITS.values() if traits.triton_platform})
_VERSION = re.compile(r"0|[1-9][0-9]*")


@dataclass(frozen=True)
class _Origin:
    """What a version was written from."""

    release: str  # its folder in the output
    content: str  # a digest of the files that Triton loads, the graph and its inputs
    config: str = ""  # a digest of the config as it was generated
    output: str | None = None  # older records name none
    needs: Needs | None = None  # of a plan; older records have none
    promoted_from: str = ""


class TritonModel:
    """The folder of one graph. Hold the repository's lock from `other_owner` to the end of `update`."""

    def __init__(self, repository: Store, shipment: Shipment, graph: str) -> None:
        self.repository, self.graph, self.name = repository, graph, shipment.names[graph]
        self._shipment, self._config_path = shipment, f"{self.name}/{CONFIG_FILE}"
        manifest, output = shipment.manifest, shipment.output.uri()
        files, signature = manifest.files_of(graph), manifest.graphs[graph].signature
        # The longer name first: a graph needs its data file as soon as it appears.
        names = (
            name for name in sorted(files, reverse=True) if name.startswith(TRAITS[manifest.backend].artifact)
        )
        self._served = {name: files[name] for name in names}
        content = [
            self._served,
            files[GRAPH_FILE],
            {"inputs": signature.inputs, "profiles": signature.profiles},
        ]
        self._origin = _Origin(
            shipment.folder,
            digest_of(msgspec.to_builtins(content)),
            output=os.path.realpath(output) if is_local(output) else output,
            needs=needs_of(manifest, graph),
            promoted_from=shipment.current.promoted_from,
        )

    @property
    def needs(self) -> Needs | None:
        return self._origin.needs

    @property
    def needed_before(self) -> Needs | None:
        """By the version that was served when the folder was last looked at."""
        return self._record.needs if self._record else None

    @cached_property
    def _generated(self) -> str:
        return config_of(self._shipment.checkout, self.graph, self.name)

    def require_loadable(self) -> None:
        """Raises if Triton could not load what `update` would write."""
        if not self.has_the_release() or self.needed_before != self.needs:
            _ = self._generated

    def follows_this_output(self) -> bool:
        self._look()
        return self._record is not None and self._is_ours(self._record)

    def has_the_release(self) -> bool:
        return self.follows_this_output() and self._has_our_content(self._record)

    def wrote(self, name: str) -> bool:
        """Whether another folder of the repository was last written from this variant of this output."""
        record = _last_record(self.repository, name)
        return record is not None and self._is_ours(record)

    def written_files(self, name: str) -> list[str]:
        """Those that a folder's versions may have from this model of this output, in any variant."""
        shipment, names = self._shipment, (*_ARTIFACTS, f"{GRAPH_FILE}.data", RECORD_FILE)
        paths = []
        for version in _versions_of(self.repository, name):
            if record := _read_record(self.repository, name, version):
                is_here = record.output == self._origin.output or own_manifest(
                    shipment.output, record.release
                )
                if self._is_ours(record) or (
                    is_here and record.release.split("/")[1] == shipment.variant.model
                ):
                    paths += [f"{name}/{version}/{file}" for file in names]
        return paths

    def has_an_edited_config(self, name: str) -> bool:
        record = _last_record(self.repository, name)
        return record is None or record.config != self.repository.sha256(f"{name}/{CONFIG_FILE}")

    def update(self, *, is_ours: bool) -> tuple[bool, list[str]]:
        """Whether anything was written, and what to say."""
        try:
            self._undo_unfinished()
            return self._bring_up_to_date(is_ours=is_ours)
        except BaseException:
            with suppress(FleetError):  # the next call does it then
                self._look()
                self._undo_unfinished()
            raise

    def _look(self) -> None:
        stored = ""
        with suppress(NotFoundError):
            stored = self.repository.read(self._config_path).decode(errors="surrogateescape")
        self._config, self._begun = unpinned(stored), version_being_written(stored)
        self._versions = _versions_of(self.repository, self.name)
        finished = (version for version in reversed(self._versions) if version != self._begun)
        records = ((version, _read_record(self.repository, self.name, version)) for version in finished)
        self._last_finished, self._record = next((pair for pair in records if pair[1]), (0, None))
        self._unrecorded = [version for version in self._versions if version > self._last_finished]

    def _bring_up_to_date(self, *, is_ours: bool) -> tuple[bool, list[str]]:
        highest, found = max(self._versions, default=0), self._config
        record = self._record if is_ours and not self._unrecorded else None
        is_same, origin = self._has_our_content(record), self._origin
        is_whole = is_same and all(
            self._sha256(f"{self.name}/{highest}/{name}") == file.sha256
            for name, file in self._served.items()
        )
        # The record of a plan that has no needs is from before today's rules for a config.
        is_outdated = record is not None and record.needs != origin.needs
        if is_whole and found and not is_outdated:
            if record and record.release != origin.release and record.output != origin.output:
                # Only its release ties it to this output, and `gc` will remove that.
                self._write_record(highest, record.config)
            return False, [f"version {highest}"]

        version = highest + (not is_whole)
        notes = [f"version {version}"]
        if is_same and not is_whole:
            notes.append(f"the files of version {highest} are not those that were written")
        config = generated = self._generated
        if found and record and record.config == _digest(generated):
            config = found  # with the user's edits
        elif found and found != generated and _digest(found) != (self._record and self._record.config):
            kept = f"{CONFIG_FILE}.before-{'upgrade' if is_whole else version}"
            self.repository.write(f"{self.name}/{kept}", _encoded(found))
            notes.append(f"its edited config was replaced, and is kept as {kept}")
        if is_whole:
            if config != found:
                self.repository.write(self._config_path, _encoded(config))
            self._write_record(version, _digest(generated))
        else:
            self._add_version(version, self._files(generated), config)
        if names_its_versions(config):
            notes.append(f"Triton serves only the versions that `version_policy` names in {CONFIG_FILE}")
        return not is_whole or config != found, notes

    def _write_record(self, version: int, config_digest: str) -> None:
        self.repository.write(f"{self.name}/{version}/{RECORD_FILE}", self._sealed_origin(config_digest))

    def _has_our_content(self, record: _Origin | None) -> bool:
        return record is not None and record.content == self._origin.content

    def _sealed_origin(self, config_digest: str) -> bytes:
        return seal(asdict(replace(self._origin, config=config_digest)))

    def _files(self, generated: str) -> dict[str, bytes | LocalFile]:
        folder = self._shipment.checkout.folder(self.graph)
        files = {name: LocalFile(folder / name, file.sha256) for name, file in self._served.items()}
        return {**files, RECORD_FILE: self._sealed_origin(_digest(generated))}

    def _add_version(self, version: int, files: dict[str, bytes | LocalFile], config: str) -> None:
        repository, found = self.repository, self._config
        if not self._exists():
            in_version = {f"{version}/{name}": content for name, content in files.items()}
            repository.add_folder(self.name, {**in_version, CONFIG_FILE: _encoded(config)})
        elif config == found and repository.has_atomic_folders:
            repository.add_folder(f"{self.name}/{version}", files)
        else:
            if found:
                served = self._last_finished or version - 1
                repository.write(self._config_path, _encoded(pinned(found, served, version)))
            repository.add_folder(f"{self.name}/{version}", files)
            repository.write(self._config_path, _encoded(config))

    def _undo_unfinished(self) -> None:
        """Take back what a call that failed or was killed had begun."""
        repository, data = self.repository, f"{GRAPH_FILE}.data"
        for version in self._unrecorded:
            if version == self._begun or self._file_names(version) <= {data}:
                repository.delete(
                    f"{self.name}/{version}/{name}" for name in (RECORD_FILE, *_ARTIFACTS, data)
                )
        for version in self._versions:
            repository.tidy(f"{self.name}/{version}")
        repository.tidy(self.name)
        if self._begun:
            repository.write(self._config_path, _encoded(self._config))
        if self._unrecorded or self._begun:
            self._look()

    def other_owner(self) -> str | None:
        """None if the folder is free, or follows this variant of this output."""
        self._look()
        record = self._record
        if record and not self._is_ours(record):
            variant = "/".join(record.release.split("/")[1:4])
            return f"was written from {variant} of {record.output or 'an output that it does not name'}"
        for version in self._unrecorded:
            if version != self._begun and not self._holds_only_our_files(version):
                return f"has a version {version} that was not written from this output"
        if record or not self._exists():
            return None
        known = {CONFIG_FILE, *map(str, self._versions)}
        if any(entry.path.split("/")[1] not in known for entry in self.repository.list(f"{self.name}/")):
            return "has files that convert-fleet did not write"
        if self._config and self._config != self._generated:
            return "has a config that convert-fleet did not write"
        return None

    def _is_ours(self, record: _Origin) -> bool:
        """A release's id also identifies an output that has been moved, unless a promotion copied it."""
        folder, _, release = record.release.rpartition("/")
        shipment = self._shipment
        if folder not in shipment.lineage:
            return False
        return record.output == self._origin.output or (
            record.promoted_from == self._origin.promoted_from
            and (
                release in (shipment.current.release, *shipment.current.previous)
                or release in shipment.output.folders(folder)
            )
        )

    def _holds_only_our_files(self, version: int) -> bool:
        """For a version with no record: its writing was cut off, or somebody else made it."""
        output = self._shipment.output
        published = {
            (name, file.sha256)
            for folder in self._shipment.lineage
            for release in filter(RELEASE_ID.fullmatch, output.folders(folder))
            if (manifest := own_manifest(output, f"{folder}/{release}"))
            for name, file in manifest.files_of(self.graph).items()
        }
        names = self._file_names(version) - {RECORD_FILE}
        return all((name, self._sha256(f"{self.name}/{version}/{name}")) in published for name in names)

    def _exists(self) -> bool:
        return bool(self._versions or self.repository.folders(self.name)) or any(
            self.repository.list(self.name)
        )

    def _file_names(self, version: int) -> set[str]:
        folder = f"{self.name}/{version}/"
        return {entry.path.removeprefix(folder) for entry in self.repository.list(folder)}

    def _sha256(self, path: str) -> str | None:
        with suppress(NotFoundError):
            return self.repository.sha256(path)
        return None


def plans_in(repository: Store) -> dict[str, Needs]:
    """What the highest version of each model needs, whichever output it came from."""
    highest = {name: max(_versions_of(repository, name), default=0) for name in repository.folders()}
    records = {name: _read_record(repository, name, version) for name, version in highest.items() if version}
    return {name: record.needs for name, record in sorted(records.items()) if record and record.needs}


def _versions_of(repository: Store, name: str) -> list[int]:
    return sorted(map(int, filter(_VERSION.fullmatch, repository.folders(name))))


def _last_record(repository: Store, name: str) -> _Origin | None:
    versions = reversed(_versions_of(repository, name))
    return next(filter(None, (_read_record(repository, name, each) for each in versions)), None)


def _read_record(repository: Store, name: str, version: int) -> _Origin | None:
    path = f"{name}/{version}/{RECORD_FILE}"
    with suppress(NotFoundError, DamagedError):
        return typed(unseal(repository.read(path), repository.uri(path)), _Origin, repository.uri(path))
    return None


def _encoded(config: str) -> bytes:
    return config.encode(errors="surrogateescape")


def _digest(config: str) -> str:
    return hashlib.sha256(_encoded(config)).hexdigest()
