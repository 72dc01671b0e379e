"""The files that `convert-fleet init` writes."""

import io
from importlib import resources
from pathlib import Path

import numpy as np
from safetensors.numpy import save

from pipeline.core.errors import UsageError

ZOO_FILE = "zoo.yaml"

_FEATURES, _WIDTH, _SCORES = 32, 64, 16  # as in templates/zoo.yaml


def write_starter(folder: Path) -> list[Path]:
    """Writes all of the files or, if any is there already, none."""
    contents = {folder / name: content for name, content in _contents().items()}
    try:
        if taken := [str(file) for file in contents if file.exists() or file.is_symlink()]:
            raise UsageError(
                f"{', '.join(taken)} already exist{'s' * (len(taken) == 1)}, so nothing was written",
                "Name another folder: convert-fleet init DIR.",
            )
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in contents.items():
            with file.open("xb") as stream:
                stream.write(content)
    except OSError as error:
        raise UsageError(
            f"{error.filename or folder} cannot be written: {error.strerror}",
            "Name a folder that you can write to.",
        ) from None
    return list(contents)


def _contents() -> dict[str, bytes]:
    templates = resources.files("pipeline.zoo") / "templates"
    generator = np.random.default_rng(0)
    weights = {}
    for layer, inputs, outputs in (("hidden", _FEATURES, _WIDTH), ("head", _WIDTH, _SCORES)):
        weights[f"{layer}.weight"] = generator.standard_normal((outputs, inputs), np.float32) * inputs**-0.5
        weights[f"{layer}.bias"] = generator.standard_normal(outputs, np.float32) * 0.1
    return {
        ZOO_FILE: (templates / ZOO_FILE).read_bytes(),
        "nets.py": (templates / "nets.py").read_bytes(),
        "ranker.safetensors": save(weights),
        "calibration.npz": _npz(generator.standard_normal((256, _FEATURES), np.float32)),
        "validation.npz": _npz(generator.standard_normal((128, _FEATURES), np.float32)),
    }


def _npz(features: np.ndarray) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, features=features)
    return stream.getvalue()
