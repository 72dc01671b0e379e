"""One model's folder in a Triton repository: whose it is, and adding a version to it safely."""

import hashlib
import os
import re
import shlex
from contextlib import suppress
from typing import Any

import msgspec

from pipeline.core.errors import FleetError, NotFoundError
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.core.variants import Variant
from pipeline.operations.own_files import own_manifest
from pipeline.operations.triton.config import config_of
from pipeline.operations.triton.pin import names_its_versions, pinned, unpinned, version_being_written
from pipeline.runtime.checkout import Checkout, check_out
from pipeline.runtime.current import Current
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.runners.traits import GRAPH_FILE, TRAITS
from pipeline.runtime.sealed import DamagedError, seal, unseal
from pipeline.store import Store, is_local
from pipeline.store.artifact import digest_of
from pipeline.store.base import LocalFile

CONFIG_FILE = "config.pbtxt"
RECORD_FILE = "release.json"  # in a version's folder, and written last
_ARTIFACTS = (GRAPH_FILE, TRAITS["tensorrt"].artifact)
_VERSION = re.compile(r"0|[1-9][0-9]*")


class TritonModel:
    def __init__(
        self, repository: Store, output: Store, variant: Variant, current: Current, manifest: Manifest
    ) -> None:
        self.repository, self.output, self.variant = repository, output, variant
        self.current, self.manifest = current, manifest
        self.name, self.release = variant.model, f"{variant.folder}/{current.release}"
        self._config_path = f"{self.name}/{CONFIG_FILE}"
        # The longer name first: a graph needs its data file as soon as it appears.
        self._served = {
            name: manifest.files[name]
            for name in sorted(manifest.files, reverse=True)
            if name.startswith(TRAITS[manifest.backend].artifact)
        }
        signature = manifest.graphs[ONLY_GRAPH].signature
        interface = {"inputs": signature.inputs, "profiles": signature.profiles}
        self._origin = {
            "release": self.release,
            "output": os.path.realpath(output.uri()) if is_local(output.uri()) else output.uri(),
            "content": digest_of(msgspec.to_builtins([self._served, manifest.files[GRAPH_FILE], interface])),
        }

    def follows_this_output(self) -> bool:
        self._look()
        return bool(self._record) and self._is_ours(self._record)

    def has_the_release(self) -> bool:
        return self.follows_this_output() and self._record["content"] == self._origin["content"]

    def update(self, *, take_over: bool) -> tuple[bool, list[str]]:
        """Whether anything was written, and what to say."""
        with self.repository.exclusively():
            self.repository.tidy("")
            self._look()
            if (owner := self._other_owner()) and not take_over:
                raise FleetError(
                    f"{self.repository.uri(self.name)} {owner}, and was left as it is",
                    f"Use another repository, or replace it with --take-over {shlex.quote(self.name)}.",
                )
            try:
                self._undo_unfinished()
                return self._bring_up_to_date(is_ours=not owner)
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
        self._versions = sorted(map(int, filter(_VERSION.fullmatch, self.repository.folders(self.name))))
        finished = (version for version in reversed(self._versions) if version != self._begun)
        records = ((version, self._read_record(version)) for version in finished)
        self._last_finished, self._record = next((pair for pair in records if pair[1]), (0, {}))
        self._unrecorded = [version for version in self._versions if version > self._last_finished]

    def _bring_up_to_date(self, *, is_ours: bool) -> tuple[bool, list[str]]:
        highest, found = max(self._versions, default=0), self._config
        record = self._record if is_ours and not self._unrecorded else {}
        is_same = record.get("content") == self._origin["content"]
        is_whole = is_same and all(
            self._sha256(f"{self.name}/{highest}/{name}") == file.sha256
            for name, file in self._served.items()
        )
        if is_whole and record["release"] != self.release and record.get("output") != self._origin["output"]:
            # Only its release ties it to this output, and `gc` will remove that.
            self.repository.write(f"{self.name}/{highest}/{RECORD_FILE}", seal(record | self._origin))
        if is_whole and found:
            return False, [f"version {highest}"]

        version = highest + (not is_whole)
        notes = [f"version {version}"]
        if is_same and not is_whole:
            notes.append(f"the files of version {highest} are not those that were written")
        with check_out(self.output, self.release) as release:
            config = generated = config_of(release)
            if found and record.get("config") == _digest(generated):
                config = found  # with the user's edits
            elif found and found != generated and _digest(found) != self._record.get("config"):
                self.repository.write(f"{self._config_path}.before-{version}", _encoded(found))
                notes.append(f"its edited config was replaced, and is kept as {CONFIG_FILE}.before-{version}")
            if is_whole:
                self.repository.write(self._config_path, _encoded(config))
            else:
                self._add_version(version, self._files(release, generated), config)
        if names_its_versions(config):
            notes.append(f"Triton serves only the versions that `version_policy` names in {CONFIG_FILE}")
        return True, notes

    def _files(self, release: Checkout, generated: str) -> dict[str, bytes | LocalFile]:
        files = {name: LocalFile(release.path / name, file.sha256) for name, file in self._served.items()}
        return {**files, RECORD_FILE: seal(self._origin | {"config": _digest(generated)})}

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

    def _other_owner(self) -> str | None:
        """None if the folder is free, or follows this variant of this output."""
        record = self._record
        if record and not self._is_ours(record):
            variant = "/".join(record["release"].split("/")[1:4])
            return f"was written from {variant} of {record.get('output', 'an output that it does not name')}"
        for version in self._unrecorded:
            if version != self._begun and not self._holds_only_our_files(version):
                return f"has a version {version} that was not written from this output"
        if record or not self._exists():
            return None
        known = {CONFIG_FILE, *map(str, self._versions)}
        if any(entry.path.split("/")[1] not in known for entry in self.repository.list(f"{self.name}/")):
            return "has files that convert-fleet did not write"
        if self._config:
            with check_out(self.output, self.release) as release:
                if self._config != config_of(release):
                    return "has a config that convert-fleet did not write"
        return None

    def _is_ours(self, record: dict[str, Any]) -> bool:
        """A release's id is of one run's manifest, so it also identifies an output that has been moved."""
        folder, _, release = record["release"].rpartition("/")
        return folder == self.variant.folder and (
            record.get("output") == self._origin["output"]
            or release in (self.current.release, *self.current.previous)
            or release in self.output.folders(folder)
        )

    def _holds_only_our_files(self, version: int) -> bool:
        """For a version with no record: its writing was cut off, or somebody else made it."""
        manifests = [
            manifest
            for release in self.output.folders(self.variant.folder)
            if (manifest := own_manifest(self.output, f"{self.variant.folder}/{release}"))
        ]
        return all(
            self._sha256(f"{self.name}/{version}/{name}")
            in {manifest.files[name].sha256 for manifest in manifests if name in manifest.files}
            for name in self._file_names(version) - {RECORD_FILE}
        )

    def _exists(self) -> bool:
        return bool(self._versions or self.repository.folders(self.name)) or any(
            self.repository.list(self.name)
        )

    def _file_names(self, version: int) -> set[str]:
        folder = f"{self.name}/{version}/"
        return {entry.path.removeprefix(folder) for entry in self.repository.list(folder)}

    def _read_record(self, version: int) -> dict[str, Any]:
        path = f"{self.name}/{version}/{RECORD_FILE}"
        with suppress(NotFoundError, DamagedError):
            return unseal(self.repository.read(path), self.repository.uri(path))
        return {}

    def _sha256(self, path: str) -> str | None:
        with suppress(NotFoundError):
            return self.repository.sha256(path)
        return None


def _encoded(config: str) -> bytes:
    return config.encode(errors="surrogateescape")


def _digest(config: str) -> str:
    return hashlib.sha256(_encoded(config)).hexdigest()
