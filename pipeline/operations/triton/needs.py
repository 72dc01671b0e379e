"""What a Triton server must have to load a model, and whether one server can load them all."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.core.backends import TRAITS
from pipeline.core.wording import some_of
from pipeline.runtime.graph.storage import load_graph
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.runners.protocol import PLUGINS_FOLDER
from pipeline.runtime.runners.tensorrt.backend import AMPERE, version_fits

_USUAL_IR_VERSION = 10  # that of a graph from PyTorch


@dataclass(frozen=True)
class Needs:
    """Those of one plan."""

    version: str
    platform: str
    version_compatible: bool = False
    gpu: str | None = None  # where only that product will do
    compute_capability: int | None = None
    or_newer_gpu: bool = False
    plugins: dict[str, str] = field(default_factory=dict)  # the SHA-256 of each library, by its name

    @property
    def tensorrt(self) -> str:
        later = f" or a later {self.version.partition('.')[0]}.x" if self.version_compatible else ""
        return f"TensorRT {self.version}{later}"

    @property
    def card(self) -> str:
        if self.gpu or self.compute_capability is None:
            return self.gpu or "any GPU"
        return f"sm{self.compute_capability}{' or newer' if self.or_newer_gpu else ''}"

    def loads_in_tensorrt_of(self, other: "Needs") -> bool:
        return version_fits(
            {"version": self.version, "version_compatible": self.version_compatible}, other.version
        )

    def loads_on_card_of(self, other: "Needs") -> bool:
        if self.gpu:
            return other.gpu == self.gpu
        if self.or_newer_gpu:
            return (other.compute_capability or 0) >= (self.compute_capability or 0)
        return self.compute_capability in (None, other.compute_capability)

    def __str__(self) -> str:
        return _server(self, self, [self])


def needs_of(manifest: Manifest, graph: str) -> Needs | None:
    """None unless the artifact is a plan."""
    traits, built_for = TRAITS[manifest.backend], manifest.graphs[graph].built_for
    if not (traits.builds and traits.triton_platform):
        return None
    level, prefix = built_for.get("hardware_compatible"), f"{PLUGINS_FOLDER}/"
    return Needs(
        version=built_for["version"],
        platform=built_for["platform"],
        version_compatible=bool(built_for.get("version_compatible")),
        gpu=None if level else built_for.get("gpu"),
        compute_capability=AMPERE if level == "ampere_plus" else built_for.get("compute_capability"),
        or_newer_gpu=level == "ampere_plus",
        plugins={
            path.removeprefix(prefix): file.sha256
            for path, file in manifest.files_of(graph).items()
            if path.startswith(prefix)
        },
    )


def newer_onnx_runtime(folder: Path) -> str | None:
    """What to say of a graph that only a recent ONNX Runtime reads."""
    model = load_graph(folder)
    if model.ir_version <= _USUAL_IR_VERSION:
        return None
    return (
        f"Triton's ONNX Runtime must read IR version {model.ir_version} and opset {model.opset_imports['']}. "
        "If it does not, export the source with opset 20 and run the zoo again."
    )


def one_server(plans: Mapping[str, Needs]) -> str | None:
    """The server that loads the plans of all these models, if there is one."""
    needs = list(plans.values())
    if not needs or any(conflicts(plans)):
        return None
    version, card = _suits_all(needs, Needs.loads_in_tensorrt_of), _suits_all(needs, Needs.loads_on_card_of)
    assert version and card
    return _server(version, card, needs)


def conflicts(plans: Mapping[str, Needs]) -> Iterator[str]:
    """Why no one server loads them all: for each cause, which models need what."""
    needs = list(plans.values())
    if needs and not _suits_all(needs, Needs.loads_in_tensorrt_of):
        yield _grouped({name: each.tensorrt for name, each in plans.items()})
    if needs and not _suits_all(needs, Needs.loads_on_card_of):
        yield _grouped({name: each.card for name, each in plans.items()})
    if len({each.platform for each in needs}) > 1:
        yield _grouped({name: each.platform for name, each in plans.items()})
    for library in sorted({library for each in needs for library in each.plugins}):
        digests = {name: each.plugins[library] for name, each in plans.items() if library in each.plugins}
        if len(set(digests.values())) > 1:
            yield _grouped({name: f"{library} of SHA-256 {sha[:12]}" for name, sha in digests.items()})


def _suits_all(needs: Sequence[Needs], loads: Callable[[Needs, Needs], bool]) -> Needs | None:
    """The strictest need that meets all the others."""
    suiting = [offer for offer in needs if all(loads(each, offer) for each in needs)]
    return min(suiting, key=lambda n: (n.version_compatible, not n.gpu, n.or_newer_gpu), default=None)


def _server(version: Needs, card: Needs, plans: Sequence[Needs]) -> str:
    settings = ["version-compatible=true"] if any(each.version_compatible for each in plans) else []
    if libraries := sorted({library for each in plans for library in each.plugins}):
        settings.append(f"plugins={';'.join(f'PLUGINS/{library}' for library in libraries)}")
    flags = shlex.join(f"--backend-config=tensorrt,{setting}" for setting in settings)
    return f"{version.tensorrt} on {card.card}" + (f", started with {flags}" if flags else "")


def _grouped(wanted: Mapping[str, str]) -> str:
    models = defaultdict(list)
    for name, what in wanted.items():
        models[what].append(name)
    return "; ".join(f"{what} for {some_of(names, 5)}" for what, names in models.items())
