"""The models of the int8 benchmark, each prepared once: its ONNX file, its samples and PyTorch's outputs."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

from pipeline.zoo.schema import DEFAULT_TOLERANCES, Model

_DATA = Path(__file__).parents[1] / "configs" / "demo_data.py"
_BATCH = {"batch": {"min": 1, "opt": 8, "max": 8}}
_PHOTOS = ("photos", _BATCH)
_SENTENCES = ("sentences", _BATCH | {"sequence": {"min": 64, "opt": 64, "max": 64}})

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", *_SENTENCES, ["sentence_embedding"]),
    "distilbert": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", *_SENTENCES, []),
    "vit-base": ("google/vit-base-patch16-224", *_PHOTOS, []),
    "dinov2-small": ("facebook/dinov2-small", *_PHOTOS, []),
    "resnet18": ("timm/resnet18.a1_in1k", *_PHOTOS, []),
    "resnet50": ("timm/resnet50.a1_in1k", *_PHOTOS, []),
}


def zoo_model(name: str, samples: int) -> Model:
    source, factory, dims, outputs = MODELS[name]
    splits = ("calibration", "validation")
    return Model.model_validate(
        {
            "name": name,
            "source": f"hf://{source}",
            "targets": ["any"],
            "dims": [dims],
            "outputs": outputs,
            "data": {split: {"factory": f"{_DATA}:{factory}", "args": {"split": split}} for split in splits},
            "calibration": {"samples": samples},
            "validation": {"samples": 256},
            "tolerance": DEFAULT_TOLERANCES,
        }
    )


def prepare_model(name: str, folder: Path, threads: int) -> None:
    """Writes a folder for each part, and then `logits.json` to show that it is done."""
    from pipeline.conversion.data.steps import sample
    from pipeline.core.tasks import ONLY_GRAPH
    from tests.support.stages import LocalStages

    stages = LocalStages(folder / "stages", threads)
    few, many = zoo_model(name, 64), zoo_model(name, 640)
    prepared = stages.prepare(few)
    more = replace(prepared, samples=stages.recipe(sample, many, prepared.described, ONLY_GRAPH))
    parts = {
        "graph": prepared.rewritten,
        "signature": prepared.signature,
        "reference": prepared.reference,
        "samples": prepared.samples,
        "samples-640": more.samples,
    }
    for part, artifact in parts.items():
        shutil.copytree(stages.folder(artifact), folder / part, dirs_exist_ok=True)
    for part, start in {"samples": (few, prepared), "samples-640": (many, more)}.items():
        (folder / part / "prepared.pickle").write_bytes(pickle.dumps(start))  # where our own tool starts
    (folder / "logits.json").write_text(json.dumps(prepared.reference.info.logits))
