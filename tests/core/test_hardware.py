import pytest

from pipeline.core import hardware
from pipeline.core.hardware import CAPABILITY_LABEL, PRODUCT_LABEL, Device


@pytest.mark.parametrize(
    ("text", "gpu", "capability"),
    [
        *((text, "sm89", 89) for text in ("sm89", "SM_89", "8.9", "89", "compute_89")),
        ("12.0", "sm120", 120),
        ("l4", "L4", 89),
        ("NVIDIA H100", "H100", 90),
        ("GeForce RTX4090", "RTX-4090", 89),
        ("RTX A6000", "RTX-A6000", 86),
        ("A100 80GB", "A100-80GB", 80),
        ("Z9", "Z9", None),
    ],
)
def test_spellings(text, gpu, capability):
    assert (hardware.canonical_gpu(text), hardware.compute_capability(gpu)) == (gpu, capability)


@pytest.mark.parametrize(
    ("name", "gpu", "matches"),
    [
        ("NVIDIA L4", "L4", True),
        ("NVIDIA L40S", "L4", False),
        ("NVIDIA L40S", "sm89", True),
        ("NVIDIA L40S", "sm80", False),
        ("NVIDIA A10G", "A10", False),
        ("NVIDIA A100-SXM4-40GB", "A100", True),
        ("NVIDIA A100-SXM4-40GB", "A100-80GB", False),
        ("NVIDIA A100 80GB PCIe", "A100-80G", True),
        ("NVIDIA GeForce RTX 4090", "RTX-4090", True),
    ],
)
def test_a_device_is_matched_by_whole_words(name, gpu, matches):
    assert hardware.device_matches(Device(name, 89), gpu) == matches


@pytest.mark.parametrize(
    ("gpu", "given", "node", "matches"),
    [
        ("sm89", {}, {PRODUCT_LABEL: "L40S"}, True),
        ("sm89", {}, {CAPABILITY_LABEL: "sm89"}, True),
        ("sm89", {}, {PRODUCT_LABEL: "A100"}, False),
        ("L4", {}, {PRODUCT_LABEL: "L40"}, False),
        ("A100-80GB", {}, {PRODUCT_LABEL: "A100"}, True),
        ("L4", {"pool": "in(a, b)"}, {"pool": "b"}, True),
        ("L4", {"pool": "a"}, {PRODUCT_LABEL: "L4"}, False),
        ("L4", {"pool": "!spot"}, {"pool": "spot"}, False),
        ("L4", {"pool": "!in(spot)"}, {}, True),
    ],
)
def test_selectors(gpu, given, node, matches):
    assert (
        any(hardware.labels_match(selector, node) for selector in hardware.selectors(gpu, given)) == matches
    )
