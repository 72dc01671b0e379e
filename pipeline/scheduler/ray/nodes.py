"""The cluster's nodes, and how much of one a stage needs."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pipeline.core import hardware
from pipeline.scheduler.jobs import Job, Pin

GIB = 2**30
NODE_ID_LABEL = "ray.io/node-id"
_BASE_MEMORY = 3 * GIB // 2  # PyTorch and the exporter, with no model
_COPIES_OF_THE_WEIGHTS = 4


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    cpus: float
    gpus: float
    memory: float
    labels: Mapping[str, str]

    def __str__(self) -> str:
        return f"{self.host}:{self.id[:8]}"

    @property
    def hardware(self) -> str:
        names = [
            self.labels[key]
            for key in (hardware.PRODUCT_LABEL, hardware.CAPABILITY_LABEL)
            if key in self.labels
        ]
        own = [
            f"{key}={value}"
            for key, value in sorted(self.labels.items())
            if not key.startswith(("ray.io/", "convert-fleet/"))
        ]
        gpus = f"{self.gpus:g} {' '.join(names) or 'unlabelled'} GPU" if self.gpus else "no GPU"
        return gpus + (f" ({', '.join(own)})" if own else "")


def hardware_seen(nodes: Iterable[Node]) -> str:
    counts = Counter(node.hardware for node in nodes)
    return (
        "; ".join(f"{n} node{'s' * (n > 1)} with {kind}" for kind, n in sorted(counts.items())) or "no node"
    )


@dataclass(frozen=True)
class Need:
    """What a worker must have. Stages with equal needs share workers."""

    cpus: int
    memory: int
    pin: Pin | None = None
    avoid: frozenset[str] = frozenset()  # node ids

    @property
    def uses_gpu(self) -> bool:
        return self.pin is not None and self.pin.uses_gpu

    def allows(self, node: Node) -> bool:
        if node.id in self.avoid or (self.pin and not self.pin.matches(node.labels)):
            return False
        return node.gpus >= 1 if self.uses_gpu else node.cpus >= self.cpus and node.memory >= self.memory

    def __str__(self) -> str:
        cpus = f"{self.cpus} CPU" if self.cpus else ""
        memory = f"{self.memory / GIB:.1f} GiB of memory" if self.memory else ""
        return " and ".join(filter(None, [str(self.pin or ""), cpus, memory]))


def estimated_memory(job: Job) -> int:
    """In powers of two, so that models of a similar size can share a worker."""
    wanted = _BASE_MEMORY + _COPIES_OF_THE_WEIGHTS * job.checkpoint_bytes
    return job.memory or 1 << (wanted - 1).bit_length()


def stated_need(job: Job) -> Need:
    """What the zoo insists on."""
    return Need(job.cpus or 1, job.memory or 0, job.pin)


def need_of(job: Job, nodes: Sequence[Node]) -> Need:
    if job.pin and job.pin.uses_gpu:
        return Need(0, 0, job.pin)  # so that it never waits behind the CPU workers on its node
    cpus, memory = job.cpus or min(1 + job.checkpoint_bytes // GIB, 8), estimated_memory(job)
    # An estimate is no reason to wait for a node larger than any there is; what the zoo states is.
    if largest := max(filter(stated_need(job).allows, nodes), key=lambda node: node.memory, default=None):
        cpus = job.cpus or min(cpus, int(largest.cpus))
        memory = job.memory or min(memory, int(largest.memory))
    return Need(cpus, memory, job.pin)


def memory_limit(job: Job, node: Node) -> int:
    return job.memory or max(2 * estimated_memory(job), int(node.memory) // 2)
