"""What this machine, or a cluster, can build and run."""

import platform
import uuid
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

from pipeline.conversion.engine.probe_stage import Probe
from pipeline.conversion.engine.steps import pin_of
from pipeline.conversion.release.inputs import library_versions
from pipeline.core.backends import TRAITS
from pipeline.core.errors import FleetError
from pipeline.core.installed import installed_version
from pipeline.core.variants import BackendName
from pipeline.runtime.runners.registry import load_refusal
from pipeline.scheduler.inputs.listing import list_matches, list_source
from pipeline.scheduler.jobs import Pin
from pipeline.scheduler.ray.connection import Connection
from pipeline.scheduler.ray.nodes import Need, Node, hardware_seen
from pipeline.scheduler.ray.private_ray import has_locally, local_gpu, usable_cpus
from pipeline.store import open_store
from pipeline.zoo.safe_output import require_safe_output
from pipeline.zoo.schema import Target, Zoo

Level = Literal["ok", "note", "problem"]
Remark = tuple[Level, str, str]  # with its subject and its text


def examine(zoo: Zoo | None, address: str | None) -> Iterator[Remark]:
    versions = ", ".join(f"{name} {version}" for name, version in library_versions().items())
    yield "ok", "software", f"Python {platform.python_version()}, ray {installed_version('ray')}, {versions}"
    if not (installed_version("transformers") and installed_version("timm")):
        yield "note", "hub models", "need the 'hub' extra: pip install '.[hub]'"
    yield "ok", "this machine", f"{usable_cpus()} CPUs, {local_gpu() or 'no NVIDIA GPU'}"
    yield from map(_runtime, TRAITS)

    nodes = None
    with closing(Connection(address)) as connection:
        if not connection.is_private:
            nodes = connection.open()
            yield "ok", "cluster", f"{sum(node.cpus for node in nodes):g} CPUs; {hardware_seen(nodes)}"
    if zoo:
        yield from _locations(zoo)
        for name, target in zoo.targets.items():
            level, text = _on_this_machine(target) if nodes is None else _on(target, nodes)
            yield level, f"target {name}", text


def _runtime(backend: BackendName) -> Remark:
    try:
        probed = Probe(backend).ask()
    except FleetError as error:
        return "note", backend, str(error)
    if TRAITS[backend].gpu == "none" and (refusal := load_refusal(backend, probed)):
        return "note", backend, f"{probed['version']}. {refusal}"
    return "ok", backend, probed["version"]


def _locations(zoo: Zoo) -> Iterator[Remark]:
    store, trial = open_store(zoo.output, zoo.buckets), f"cache/doctor-{uuid.uuid4().hex}"
    try:
        require_safe_output(zoo)
        store.write(trial, b"")
        store.delete([trial])
        yield "ok", "output", f"{zoo.output} can be written"
    except FleetError as error:
        yield "problem", "output", str(error)
    named = (
        (model.source, model.base, data.calibration, data.validation, data.labels and data.labels.file)
        for model in zoo.models
        for data in [model.data]
    )
    uris, problems = dict.fromkeys(uri for group in named for uri in group if isinstance(uri, str)), 0
    for uri in uris:
        try:
            (list_matches if "*" in uri else list_source)(uri, zoo.buckets)
        except FleetError as error:
            problems += 1
            yield "problem", "input", str(error)
    if not problems:
        yield "ok", "inputs", f"all {len(uris)} sources and data sets are there"


def _on_this_machine(target: Target) -> tuple[Level, str]:
    try:
        probed = Probe(target.backend, pinned_version=target.version).ask()
    except FleetError as error:
        return "problem", str(error)
    pin = pin_of(target)
    if pin and not has_locally(pin):
        return _without_hardware(target, pin, "This machine")
    if pin is None and (refusal := load_refusal(target.backend, probed)):
        return "problem", refusal
    return "ok", "builds and runs here"


def _on(target: Target, nodes: list[Node]) -> tuple[Level, str]:
    pin = pin_of(target)
    matching = [node for node in nodes if Need(1, 0, pin).allows(node)]
    if pin and not matching:
        return _without_hardware(target, pin, "The cluster")
    return "ok", f"{len(matching)} nodes match by their labels; a run checks their devices and runtimes"


def _without_hardware(target: Target, pin: Pin, where: str) -> tuple[Level, str]:
    if TRAITS[target.backend].gpu == "optional" and target.require == "built":
        return "note", f"{where} has no {pin}: engines are built on a CPU and not run, so they are `built`."
    return "problem", f"{where} has no {pin}: its variants are `unschedulable` unless such a node joins."
