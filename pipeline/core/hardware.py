"""GPUs: what a target asks for, which node labels offer it, and what is really in the machine."""

import ctypes
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from pipeline.core.errors import UnschedulableError

# Ray sets the first label by itself. The second is for clusters that group nodes by capability.
PRODUCT_LABEL = "ray.io/accelerator-type"
CAPABILITY_LABEL = "convert-fleet/compute-capability"

_PRODUCTS_BY_CAPABILITY = {
    capability: products.split()
    for capability, products in {
        70: "V100",
        75: "T4 RTX-2060 RTX-2070 RTX-2080 QUADRO-RTX-4000 QUADRO-RTX-5000 QUADRO-RTX-6000 QUADRO-RTX-8000",
        80: "A100 A100-40G A100-80G A30 A800",
        86: "A2 A10 A10G A16 A40 RTX-A2000 RTX-A4000 RTX-A4500 RTX-A5000 RTX-A5500 RTX-A6000 "
        "RTX-3050 RTX-3060 RTX-3070 RTX-3080 RTX-3090",
        89: "L4 L20 L40 L40S RTX-4050 RTX-4060 RTX-4070 RTX-4080 RTX-4090 "
        "RTX-2000-ADA RTX-4000-ADA RTX-4500-ADA RTX-5000-ADA RTX-5880-ADA RTX-6000-ADA",
        90: "H20 H100 H200 H800 GH200",
        100: "B200 GB200",
        103: "B300 GB300",
        120: "RTX-PRO-2000 RTX-PRO-4000 RTX-PRO-4500 RTX-PRO-5000 RTX-PRO-6000 "
        "RTX-5050 RTX-5060 RTX-5070 RTX-5080 RTX-5090",
        121: "GB10",
    }.items()
}
_GEFORCE = re.compile(r"[GR]TX-\d\d[5-9]0")
_GEFORCE_EDITIONS = ("", "-Ti", "-SUPER", "-Ti-SUPER", "-D", "-Laptop-GPU", "-Ti-Laptop-GPU")
_CAPABILITY = re.compile(r"(?:sm|compute)?[-_ ]?(\d{1,2})\.?(\d)", re.IGNORECASE)

Selector = dict[str, str]


@dataclass(frozen=True)
class Device:
    name: str
    compute_capability: int  # 89 for 8.9

    def __str__(self) -> str:
        return f"{self.name} (sm{self.compute_capability})"


def canonical_gpu(text: str) -> str:
    """`sm89` for any spelling of a compute capability; `RTX-4090` for any spelling of a product."""
    if match := _CAPABILITY.fullmatch(text.strip()):
        return f"sm{match[1]}{match[2]}"
    return "-".join(_words(text))


def compute_capability(gpu: str) -> int | None:
    """None for a product that is not in the table."""
    if gpu.startswith("sm"):
        return int(gpu[2:])
    products = _PRODUCTS_BY_CAPABILITY.items()
    return next((cc for cc, names in products if any(_is_product(gpu, name) for name in names)), None)


def device_matches(device: Device, gpu: str) -> bool:
    if gpu.startswith("sm"):
        return device.compute_capability == compute_capability(gpu)
    return _is_product(device.name, gpu)


def selectors(gpu: str | None, labels: Mapping[str, str]) -> list[Selector]:
    """Ray label selectors for the hardware; any one will do. The first is what an autoscaler is asked for."""
    if labels or gpu is None:
        return [dict(labels)]
    names = _product_labels(gpu)
    by_product = [{PRODUCT_LABEL: f"in({','.join(names)})" if len(names) > 1 else names[0]}] if names else []
    return [*by_product, {CAPABILITY_LABEL: gpu}] if gpu.startswith("sm") else by_product


@cache
def _product_labels(gpu: str) -> tuple[str, ...]:
    """What a node with such a card may be labelled. Where cards share a label, the probe tells them apart."""
    if gpu.startswith("sm"):
        # A Quadro has the label of the Ada card with its number, which is far more likely to be meant.
        products = [name for name in _PRODUCTS_BY_CAPABILITY.get(int(gpu[2:]), ()) if "QUADRO" not in name]
    else:
        known = [name for names in _PRODUCTS_BY_CAPABILITY.values() for name in names]
        products = [gpu, *(name for name in known if _is_product(gpu, name) or _is_product(name, gpu))]
    names = [*products, *map(_model, products)]
    # Ray keeps the whole name of a GeForce, and a selector has no wildcard.
    for model in filter(_GEFORCE.fullmatch, dict.fromkeys(map(_model, products))):
        editions = [f"GeForce-{model}{edition}" for edition in _GEFORCE_EDITIONS]
        names += [name for name in editions if gpu.startswith("sm") or _is_product(name, gpu)]
    return tuple(dict.fromkeys(names))


def _model(product: str) -> str:
    """As Ray labels any card but a GeForce: up to its number, so `RTX-6000` for an RTX 6000 Ada."""
    return re.sub(r"(\d[A-Z0-9]*)-.*", r"\1", product.removeprefix("QUADRO-"))


def labels_match(selector: Mapping[str, str], labels: Mapping[str, str]) -> bool:
    """Ray's selector syntax: `value`, `in(a,b)`, and either after a `!`."""
    for key, wanted in selector.items():
        listed = re.fullmatch(r"in\((.*)\)", wanted.lstrip("!"))
        values = [value.strip() for value in listed[1].split(",")] if listed else [wanted.lstrip("!")]
        if (labels.get(key) in values) == wanted.startswith("!"):
            return False
    return True


def _words(name: str) -> list[str]:
    words = re.findall(r"RTX(?=\d)|[A-Z0-9]+", name.upper())
    return [word for word in words if word not in ("NVIDIA", "GEFORCE", "TESLA")]


def _is_product(name: str, product: str) -> bool:
    def parts(text: str) -> set[str]:
        return {re.sub(r"(?<=\d)GB$", "G", word) for word in _words(text)}

    # An RTX PRO 6000 is no edition of an RTX 6000.
    return parts(product) <= parts(name) and ("PRO" in parts(name)) == ("PRO" in parts(product))


def probe_device() -> Device:
    """The first GPU that this process may use, as the CUDA driver describes it."""
    remedy = "Check the NVIDIA driver (nvidia-smi) and that the container was given a GPU."
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnschedulableError("This machine has no CUDA driver", remedy) from error

    def call(function: str, *arguments: object) -> None:
        if status := getattr(cuda, function)(*arguments):
            raise UnschedulableError(f"No usable GPU: {function} returned CUDA error {status}", remedy)

    device, major, minor = (ctypes.c_int() for _ in range(3))
    name = ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDeviceGetName", name, len(name), device)
    call("cuDeviceGetAttribute", ctypes.byref(major), 75, device)  # COMPUTE_CAPABILITY_MAJOR
    call("cuDeviceGetAttribute", ctypes.byref(minor), 76, device)  # COMPUTE_CAPABILITY_MINOR
    return Device(name.value.decode(), major.value * 10 + minor.value)
