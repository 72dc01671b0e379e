"""Describing any source: its signature, and the assets that turn raw data into its inputs."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.convert.checkpoint.description import Description, Overrides, resolve_signature
from pipeline.convert.checkpoint.kinds import Kind, kind_of
from pipeline.convert.checkpoint.source import Source
from pipeline.core.signature import Signature


def describe(source: Source, overrides: Overrides, assets: Path) -> Signature:
    """Writes `preprocess/` and `labels.json` under `assets`, where there is something to write."""
    folder = assets / "preprocess"
    folder.mkdir(parents=True)
    description = _own_description(source, overrides, folder)
    description = replace(description, preprocess=_preprocessing(description, overrides, folder))
    signature = resolve_signature(description, overrides)
    if description.preprocess:
        (folder / "preprocess.json").write_text(json.dumps(description.preprocess, indent=2))
    if description.labels:
        (assets / "labels.json").write_text(json.dumps(description.labels, indent=2))
    return signature


def _own_description(source: Source, overrides: Overrides, folder: Path) -> Description:
    # Each library is imported only for the sources that need it.
    match kind_of(source):
        case Kind.TIMM:
            from pipeline.convert.checkpoint.formats import timm_folder

            return timm_folder.describe(source, overrides)
        case Kind.TRANSFORMERS:
            from pipeline.convert.checkpoint.formats import transformers_inputs

            return transformers_inputs.describe(source, overrides, folder)
        case Kind.ONNX:
            from pipeline.convert.checkpoint.formats import onnx_file

            return onnx_file.describe(source, overrides)
        case Kind.EXPORTED_PROGRAM:
            from pipeline.convert.checkpoint.formats import exported_program

            return exported_program.describe(source)
    return Description()


def _preprocessing(description: Description, overrides: Overrides, folder: Path) -> Mapping[str, Any] | None:
    """Folders have applied the zoo's `preprocess` to their own; for other sources it stands alone."""
    given = overrides.preprocess
    if description.preprocess or given is None:
        return description.preprocess
    if overrides.tokenizer:
        from pipeline.convert.checkpoint.formats.transformers_inputs import save_tokenizer

        save_tokenizer(overrides.tokenizer, folder)
        return {"kind": "text"}
    if given.sample_rate:
        return {"kind": "audio", "sample_rate": given.sample_rate}
    # What is null here comes from the input's shape, or is left undone.
    return {"kind": "image", "size": given.image_size, "resize": None, "mean": given.mean, "std": given.std}
