"""`manifest.json`: what a release holds, what it was made from, and what was measured.

A release that has since run on its hardware has a later proof under `validations/`. Both files are format 1
for one pass of one graph, whose keys lie at the top, and format 2 for any other task.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from pipeline.core.errors import NotFoundError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.layout import own_path
from pipeline.core.scores import TaskScore
from pipeline.core.signature import Signature
from pipeline.core.tasks import ONLY_GRAPH, OnePass, Task
from pipeline.core.tolerance import Limits
from pipeline.core.variants import BackendName, BuiltFor, Precision, Status, Variant
from pipeline.runtime.current import RELEASE_ID, validation_path
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.sealed import DamagedError, seal, typed, unseal
from pipeline.store import Store

NEWEST_FORMAT = 2


@dataclass(frozen=True)
class FileDigest:
    sha256: str
    size: int


@dataclass(frozen=True)
class Provenance:
    """The checkpoint that a release was made from."""

    digest: str
    files: dict[str, str]  # the SHA-256 of each
    commit: str | None = None  # of a hub source
    graph: str | None = None  # a digest of the float graphs that it gave; older releases have none
    base_commit: str | None = None  # of an adapter's base on the hub, whose files are under `.base/`


@dataclass(frozen=True)
class Hardware:
    gpu: str | None = None
    compute_capability: int | None = None


@dataclass(frozen=True, kw_only=True)
class GraphRecord:
    built_for: BuiltFor  # decides whether a machine can load the artifact
    signature: Signature
    passes: dict[str, int] = field(default_factory=dict)
    metrics: Metrics
    latency_ms: float | None = None
    quantized_share: float | None = None
    calibration_samples: int | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    model: str
    target: str
    precision: Precision
    backend: BackendName
    status: Status  # when it was published, unless this is what `as_proven` gave
    run_id: str
    files: dict[str, FileDigest]  # by path within the release
    source: Provenance
    versions: dict[str, str | None] = field(default_factory=dict)
    hardware: Hardware = Hardware()
    tolerance: Limits
    validation_data: str | None = None
    validated_on: str | None = None
    task: Task = field(default_factory=OnePass)
    graphs: dict[str, GraphRecord]
    task_metrics: Metrics | None = None  # of what the task computes from the graphs together
    tokens_per_second: float | None = None  # of a model that generates, where its artifacts ran
    quality: TaskScore | None = None  # on the user's labels
    shows_args: bool = False  # whether the file holds the `args` of a metric, as only older ones do

    @property
    def variant(self) -> Variant:
        return Variant(self.model, self.target, self.precision)

    def files_of(self, graph: str) -> dict[str, FileDigest]:
        """By the path that each would have in a release of that graph alone."""
        return {own: file for path, file in self.files.items() if (own := own_path(graph, path))}

    def to_bytes(self) -> bytes:
        return _sealed(self, self.task)

    @classmethod
    def from_bytes(cls, data: bytes, uri: str) -> "Manifest":
        content = _unsealed(data, uri)
        metric = content.get("tolerance", {}).get("metric") or {}
        return typed(content | {"shows_args": bool(metric.get("args"))}, cls, uri)


@dataclass(frozen=True)
class _GraphProof:
    metrics: Metrics
    latency_ms: float | None


@dataclass(frozen=True)
class _Proof:
    release: str
    run_id: str
    validated_on: str | None
    graphs: dict[str, _GraphProof]
    task_metrics: Metrics | None = None
    tokens_per_second: float | None = None
    quality: TaskScore | None = None


def _sealed(record: Manifest | _Proof, task: Task) -> bytes:
    content = msgspec.to_builtins(record)
    content.pop("shows_args", None)
    if record.quality is None:
        content.pop("quality", None)
    if not isinstance(task, OnePass):
        return seal(content, NEWEST_FORMAT)
    of_format_2 = ("task", "graphs", "task_metrics", "tokens_per_second")
    flat = {key: value for key, value in content.items() if key not in of_format_2}
    return seal(flat | content["graphs"][ONLY_GRAPH])


def _unsealed(data: bytes, uri: str) -> dict[str, Any]:
    content = unseal(data, uri, newest=NEWEST_FORMAT)
    return {"graphs": {ONLY_GRAPH: content}} | content


def release_id(manifest: bytes) -> str:
    return hashlib.sha256(manifest).hexdigest()


def read_manifest(store: Store, folder: str) -> Manifest:
    path = f"{folder}/{MANIFEST_FILE}".lstrip("/")
    return Manifest.from_bytes(store.read(path), store.uri(path))


def read_manifests(store: Store, variant: Variant) -> dict[str, Manifest]:
    """Those that can be read, by release."""
    found = {}
    for name in filter(RELEASE_ID.fullmatch, store.folders(variant.folder)):
        with suppress(NotFoundError, DamagedError):
            found[name] = read_manifest(store, f"{variant.folder}/{name}")
    return found


def write_validation(store: Store, release: str, measured: Manifest) -> None:
    """Record that a release's very files have run on their hardware, with the figures that `measured` has."""
    graphs = {name: _GraphProof(graph.metrics, graph.latency_ms) for name, graph in measured.graphs.items()}
    proof = _Proof(
        release,
        measured.run_id,
        measured.validated_on,
        graphs,
        measured.task_metrics,
        measured.tokens_per_second,
        measured.quality,
    )
    store.write(validation_path(measured.variant, release), _sealed(proof, measured.task))


def as_proven(store: Store, release: str, manifest: Manifest) -> Manifest:
    """With the status and figures of its later proof. Raises NotFoundError if it has none."""
    path = validation_path(manifest.variant, release)
    proof = typed(_unsealed(store.read(path), store.uri(path)), _Proof, store.uri(path))
    if (proof.release, proof.graphs.keys()) != (release, manifest.graphs.keys()):
        raise DamagedError(f"{store.uri(path)} is the proof of another release", "Delete it.")
    return replace(
        manifest,
        status="validated",
        validated_on=proof.validated_on,
        graphs={name: replace(graph, **vars(proof.graphs[name])) for name, graph in manifest.graphs.items()},
        task_metrics=proof.task_metrics,
        tokens_per_second=proof.tokens_per_second,
        quality=proof.quality or manifest.quality,
    )
