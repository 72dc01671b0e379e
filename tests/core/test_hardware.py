import pytest
from ray._private.accelerators.nvidia_gpu import NvidiaGPUAcceleratorManager
from ray._private.label_utils import validate_label_selector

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
        ("RTX 6000 Ada", "RTX-6000-ADA", 89),
        ("Quadro RTX 6000", "QUADRO-RTX-6000", 75),
        ("RTX 6000", "RTX-6000", None),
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
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX-6000", False),
        ("Quadro RTX 6000", "RTX-6000-ADA", False),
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
        ("RTX-4090", {}, {PRODUCT_LABEL: "RTX-4090"}, True),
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


CARDS = [  # as the driver names it, as a zoo may, and its compute capability
    ("Tesla T4", "T4", 75),
    ("Tesla V100-SXM2-16GB", "V100", 70),
    ("NVIDIA A100-SXM4-80GB", "A100 80GB", 80),
    ("NVIDIA A10G", "A10G", 86),
    ("NVIDIA L4", "L4", 89),
    ("NVIDIA L40S", "L40S", 89),
    ("NVIDIA H100 80GB HBM3", "H100", 90),
    ("NVIDIA GH200 480GB", "GH200", 90),
    ("NVIDIA GeForce RTX 2080 Ti", "RTX 2080 Ti", 75),
    ("NVIDIA GeForce RTX 3070", "RTX 3070", 86),
    ("NVIDIA GeForce RTX 3050 Ti Laptop GPU", "RTX 3050", 86),
    ("NVIDIA GeForce RTX 4070 Ti SUPER", "RTX 4070 Ti", 89),
    ("NVIDIA GeForce RTX 4090", "RTX4090", 89),
    ("NVIDIA GeForce RTX 5090 D", "RTX 5090", 120),
    ("NVIDIA RTX A6000", "RTX A6000", 86),
    ("NVIDIA RTX 5880 Ada Generation", "RTX 5880 Ada", 89),
    ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", 89),
    ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000", 120),
]


def is_selected(card, gpu):
    node = {PRODUCT_LABEL: NvidiaGPUAcceleratorManager._gpu_name_to_accelerator_type(card)}
    selectors = hardware.selectors(hardware.canonical_gpu(gpu), {})
    assert not any(map(validate_label_selector, selectors))
    return any(hardware.labels_match(selector, node) for selector in selectors)


@pytest.mark.parametrize(("card", "short", "capability"), CARDS)
def test_the_label_that_ray_gives_a_card_is_selected_by_its_names_and_no_others(card, short, capability):
    for gpu in (card, short, f"sm{capability}"):
        assert is_selected(card, gpu)
        assert hardware.device_matches(Device(card, capability), hardware.canonical_gpu(gpu))
        assert hardware.compute_capability(hardware.canonical_gpu(gpu)) == capability
    others = {name for _, product, cc in CARDS for name in (product, f"sm{cc}")} - {short, f"sm{capability}"}
    assert [gpu for gpu in others if is_selected(card, gpu)] == []


def test_a_card_that_is_not_in_the_table_is_selected_by_name():
    assert is_selected("NVIDIA GeForce GTX 1660 SUPER", "GTX 1660")
    assert is_selected("NVIDIA RTX 3500 Ada Generation Laptop GPU", "RTX 3500 Ada")


def test_an_edition_selects_no_other_and_a_quadro_is_found_by_name():
    assert not is_selected("NVIDIA GeForce RTX 4070", "RTX 4070 Ti")
    assert is_selected("Quadro RTX 6000", "Quadro RTX 6000")
