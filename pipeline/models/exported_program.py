"""torch.export archives."""

from pathlib import Path
from typing import Any

import torch

from pipeline.errors import ModelError
from pipeline.models.description import Description
from pipeline.models.source import Source


def read(file: Path, trusted: bool) -> Any:
    raise ModelError(f"{file} is a torch.export archive", "Save its state dict instead.")


def load(file: Path, trusted: bool) -> torch.nn.Module:
    return read(file, trusted).module()


def describe(source: Source) -> Description:
    return Description()
