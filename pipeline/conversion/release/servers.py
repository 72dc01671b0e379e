"""What a new engine would need of the machines that load the current one."""

from collections.abc import Iterator

from pipeline.conversion.attempt import Attempt, Order
from pipeline.core.variants import BuiltFor
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.runners.tensorrt.backend import AMPERE, version_fits


def new_needs(order: Order, published: Manifest, attempt: Attempt, *, unasked: bool = False) -> list[str]:
    """With `unasked`, not those that the zoo asks for by a new `version` or `gpu`."""
    if order.traits.gpu == "none" or published.backend != order.target.backend:
        return []
    needs: list[str] = []
    for name, made in attempt.graphs.items():
        if name not in published.graphs or not (made.built and made.built.info):
            continue
        old, new, pin = published.graphs[name].built_for, made.built.info.built_for, order.target.version
        is_asked = unasked and pin and not f"{old['version']}.".startswith(f"{pin}.")
        # A new `version` does not ask for another platform.
        before = new | {"platform": old["platform"]} if is_asked else old
        needs += software_changes(published.backend, before, new)
        if not (unasked and published.hardware.gpu != order.target.gpu):
            needs += gpu_changes(old, new)
    return list(dict.fromkeys(needs))


def software_changes(backend: str, old: BuiltFor, new: BuiltFor) -> Iterator[str]:
    if old["platform"] != new["platform"]:
        yield f"it needed {old['platform']} and needs {new['platform']}"
    if not version_fits(new, old["version"]) or old["version_compatible"] > new["version_compatible"]:
        was, now = (side["version"] + " or later" * side["version_compatible"] for side in (old, new))
        yield f"it needed {backend} {was} and needs {now}"


def gpu_changes(old: BuiltFor, new: BuiltFor) -> Iterator[str]:
    level, capability = new["hardware_compatible"], old["compute_capability"]
    is_wider = (level == "ampere_plus" and (capability or 0) >= AMPERE) or (
        level and not old["hardware_compatible"] and capability == new["compute_capability"]
    )
    if _gpus(old) != _gpus(new) and not is_wider:
        yield f"it needed {_gpus(old)} and needs {_gpus(new)}"


def _gpus(built_for: BuiltFor) -> str:
    if built_for["hardware_compatible"] == "ampere_plus":
        return f"sm{AMPERE} or newer"
    if "gpu" in built_for and not built_for["hardware_compatible"]:
        return built_for["gpu"]
    return f"sm{built_for['compute_capability']}"
