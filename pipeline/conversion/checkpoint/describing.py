"""Describing any source: its signature, and the assets that turn raw data into its inputs."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.conversion.checkpoint.description import Description, Overrides, resolve_signature
from pipeline.conversion.checkpoint.formats import image_range, timm_folder
from pipeline.conversion.checkpoint.kinds import FOLDER_KINDS, Kind, kind_of
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.core.tasks import (
    ENCODER,
    ONLY_GRAPH,
    EncodeAndGenerate,
    Generating,
    OnePass,
    TwoTowers,
    folder_of,
)
from pipeline.runtime.preprocess.settings import (
    AudioSettings,
    ImageSettings,
    PreprocessSettings,
    TextSettings,
    save_settings,
)


def task_of(source: Source, overrides: Overrides) -> Generating | None:
    """Of a model that generates."""
    if (kind := kind_of(source)) is not Kind.TRANSFORMERS:
        if not source.loading.task:
            return None
        raise ModelError(
            f"`task: generate` needs a transformers folder, and the source is {kind.value}",
            "Remove `task`, or point `source:` at what `save_pretrained` wrote.",
        )
    from pipeline.conversion.checkpoint.formats.transformers_folder import library

    library()  # which says what to install, as the imports below would not
    from pipeline.conversion.checkpoint.generation import decoder, encoder_decoder

    task = encoder_decoder.task_of(source, overrides)
    return decoder.task_of(source) if source.loading.task and not task else task


def describe_graphs(
    source: Source, overrides: Overrides, task: Generating | None, out: Path
) -> dict[str, Signature]:
    """Writes each graph's `assets/` in its folder. An encoder-decoder's are all with its encoder."""
    if isinstance(task, EncodeAndGenerate):
        from pipeline.conversion.checkpoint.generation import encoder_decoder

        return encoder_decoder.describe(source, overrides, out / folder_of(ENCODER) / "assets/preprocess")
    return {
        graph: describe(replace(source, graph=graph), overrides, out / folder_of(graph) / "assets")
        for graph in (task.graphs if task else graphs_of(source))
    }


def graphs_of(source: Source) -> tuple[str, ...]:
    if kind_of(source) is not Kind.TRANSFORMERS:
        return OnePass.graphs
    from pipeline.conversion.checkpoint.formats import two_towers

    return TwoTowers.graphs if two_towers.is_present(source) else OnePass.graphs


def describe(source: Source, overrides: Overrides, assets: Path) -> Signature:
    """Of one graph. Writes `preprocess/` and `labels.json` under `assets`, if it has them."""
    folder = assets / "preprocess"
    folder.mkdir(parents=True)
    if source.loading.task and source.graph == ONLY_GRAPH:
        from pipeline.conversion.checkpoint.generation import decoder

        return decoder.describe(source, overrides, folder)
    if source.graph != ONLY_GRAPH:
        from pipeline.conversion.checkpoint.formats import two_towers

        overrides = two_towers.own_overrides(overrides, source.graph)
        description = image_range.with_range(partial(two_towers.describe, source, folder=folder), overrides)
    elif overrides.tokenizer and overrides.shapes_images:
        raise ModelError("`preprocess` mixes kinds of data", "Keep the image keys, or tokenizer.")
    elif kind_of(source) in FOLDER_KINDS:
        description = image_range.with_range(partial(_own_description, source, folder=folder), overrides)
    else:
        description = _own_description(source, overrides, folder)
    settings = description.preprocess or _settings_from_zoo(overrides, folder)
    signature = resolve_signature(description, overrides)
    if settings:
        save_settings(settings, folder)
    if description.labels:
        (assets / "labels.json").write_text(json.dumps(description.labels, indent=2))
    if source.graph == ONLY_GRAPH:
        return signature
    # Profiles that differ only in the other tower's dims.
    distinct = [each for at, each in enumerate(signature.profiles) if each not in signature.profiles[:at]]
    return replace(signature, profiles=tuple(distinct))


def _own_description(source: Source, overrides: Overrides, folder: Path) -> Description:
    # PyTorch and ONNX are imported only for the sources that need them.
    match kind_of(source):
        case Kind.TIMM:
            return timm_folder.describe(source, overrides)
        case Kind.TRANSFORMERS:
            from pipeline.conversion.checkpoint.formats import transformers_inputs

            return transformers_inputs.describe(source, overrides, folder)
        case Kind.ONNX:
            from pipeline.conversion.checkpoint.formats import onnx_file

            return onnx_file.describe(source, overrides)
        case Kind.EXPORTED_PROGRAM:
            from pipeline.conversion.checkpoint.formats import exported_program

            return exported_program.describe(source)
    return Description()


def _settings_from_zoo(overrides: Overrides, folder: Path) -> PreprocessSettings | None:
    """For a source that has no preprocessing of its own. Folders apply the zoo's `preprocess` to theirs."""
    if overrides.tokenizer:
        from pipeline.conversion.checkpoint.formats.transformers_inputs import save_tokenizer

        save_tokenizer(overrides.tokenizer, folder)
        return TextSettings()
    if (given := overrides.preprocess) is None:
        return None
    if given.sample_rate:
        return AudioSettings(given.sample_rate)
    return ImageSettings(size=given.image_size, resize=None, mean=given.mean, std=given.std)
