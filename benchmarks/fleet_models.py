"""The fleet benchmark's checkpoints and data, written as the files that both sides then read."""

import shutil
import sys
from itertools import islice
from pathlib import Path

import numpy as np

# Each architecture's hub repository, and how the script has to load it.
ARCHITECTURES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "sentence"),
    "resnet18": ("timm/resnet18.a1_in1k", "timm"),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "text"),
    "resnet50": ("timm/resnet50.a1_in1k", "timm"),
    "dinov2": ("facebook/dinov2-small", "image"),
    "mpnet": ("sentence-transformers/all-mpnet-base-v2", "sentence"),
}
TEXT_KINDS = ("sentence", "text")
DIMS = {"batch": {"min": 1, "opt": 8, "max": 8}, "sequence": {"min": 4, "opt": 32, "max": 64}}
COMPUTE_CAPABILITIES = (86, 89)
SPLITS = ("calibration", "validation")


def data_path(data: Path, kind: str, split: str) -> Path:
    return data / (f"{split}.txt" if kind in TEXT_KINDS else split)


def write_data(data: Path, samples: int) -> None:
    from PIL import Image

    sys.path.insert(0, str(Path(__file__).parents[1] / "configs"))
    from demo_data import photos, sentences

    for split in SPLITS:
        (data / split).mkdir(parents=True)
        for number, photo in enumerate(islice(photos(split), samples)):
            Image.fromarray(photo).save(data / split / f"{number:04d}.jpg", quality=95)
        (data / f"{split}.txt").write_text("\n".join(sentences(split)[:samples]))


def write_fine_tune(folder: Path, architecture: str, seed: int) -> None:
    """The hub's folder, with each float weight changed by about a hundredth of itself."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file, save_file

    patterns = ["*.json", "*.txt", "model.safetensors"]
    original = snapshot_download(
        ARCHITECTURES[architecture][0], allow_patterns=patterns, ignore_patterns=["onnx/*", "openvino/*"]
    )
    if not folder.exists():
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("model.safetensors"))
    generator = np.random.default_rng(seed)
    state = load_file(Path(original, "model.safetensors"))
    for name, weight in state.items():
        if weight.dtype == np.float32:
            state[name] = weight * (0.99 + 0.02 * generator.random(weight.shape, np.float32))
    save_file(state, folder / "model.safetensors", metadata={"format": "pt"})
