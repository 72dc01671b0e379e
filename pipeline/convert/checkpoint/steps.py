"""The recipe for what all of a model's variants share: its graph, its samples and its true outputs."""

import asyncio
import posixpath
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from pipeline.convert.checkpoint.describe_stage import Describe
from pipeline.convert.checkpoint.source import CONFIG_FILE, HUB_WEIGHTS, INDEX_SUFFIX, Loading, holds_weights
from pipeline.convert.checkpoint.unpack_stage import ListParts, Unpack
from pipeline.convert.context import Prepared, Steps
from pipeline.convert.data.steps import sample
from pipeline.convert.graph.export.export_stage import CHECKPOINT_FOLDER, Bind, Export, ExportTemplate
from pipeline.convert.graph.rewrite_stage import Rewrite
from pipeline.convert.validate.reference_stage import BATCH_FOLDERS, Reference
from pipeline.store.artifact import Artifact, Result
from pipeline.zoo.schema import Model

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")

# Takes the rewritten graph, the signature and the samples.
Meanwhile = Callable[[Artifact, Artifact, Result], Awaitable[None]]


async def prepare(steps: Steps, model: Model, meanwhile: Meanwhile | None = None) -> Prepared:
    """`meanwhile` is work to get on with if a float graph is ready before the reference outputs."""
    source, opening = await _open(steps, model)
    described = await _describe(steps, model, Describe(**opening))
    signature = described.artifact.subfolder("signature")
    # Before the export, which is the slow step, so that bad data fails first.
    samples = await sample(steps, model, described)
    batches = Artifact()
    for folder in BATCH_FOLDERS:
        batches |= samples.artifact.subfolder(folder).under(folder)

    truth = Reference(
        **opening, signature=signature, samples=batches, outputs=model.outputs, logits=model.logits
    )

    async def graphs() -> tuple[Result, Result]:
        exported = _reading_from(opening["source"], await _export(steps, model, opening, described))
        rewritten = await steps.run(Rewrite(exported.artifact, model.skip_passes))
        if meanwhile and not referencing.done() and not exported.info.get("quantized"):
            await meanwhile(rewritten.artifact, signature, samples)
        return exported, rewritten

    making, referencing = asyncio.create_task(graphs()), asyncio.create_task(steps.run(truth))
    # Both finish, so that a model that fails in both is reported with the same error every time.
    both, reference = await asyncio.gather(making, referencing, return_exceptions=True)
    if isinstance(both, BaseException):
        raise both
    if isinstance(reference, BaseException):
        raise reference
    return Prepared(source, described, samples, *both, reference)


async def _export(steps: Steps, model: Model, opening: dict[str, Any], described: Result) -> Result:
    """By binding the weights to the architecture's template, unless a stage finds that this would not do."""
    fields = {**opening, "signature": described.artifact.subfolder("signature"), "outputs": model.outputs}
    architecture = described.artifact.subfolder("architecture")
    if not (model.architecture or architecture.files or _is_hub_folder(opening["source"])):
        return await steps.run(Export(**fields))
    loading = Loading(submodule=model.submodule, trust_remote_code=model.trust_remote_code)
    shared: dict[str, Any] = {**fields, "source": architecture, "loading": loading}
    result = await steps.run(ExportTemplate(**shared))
    if "declined" not in result.info:
        result = await steps.run(Bind(**fields, template=result.artifact))
    return await steps.run(Export(**fields), part="with weights") if "declined" in result.info else result


def _reading_from(source: Artifact, exported: Result) -> Result:
    """A cached graph may have been made from another copy of the checkpoint, which need not be there now."""
    own = source.under(CHECKPOINT_FOLDER).files
    files = {path: own.get(path, blob) for path, blob in exported.artifact.files.items()}
    return Result(replace(exported.artifact, files=files), exported.info)


def _is_hub_folder(source: Artifact) -> bool:
    return CONFIG_FILE in source.files and any(name in source.files for name in HUB_WEIGHTS)


async def _open(steps: Steps, model: Model) -> tuple[Result, dict[str, Any]]:
    """What was fetched, and the fields of a `ModelStage` that opens it."""
    source, files, location = await _complete(steps, model.source, await steps.fetch(model.source, "source"))
    factory = model.architecture
    return source, {
        "source": files,
        "code": await steps.code(factory.factory, factory.args) if factory else None,
        "loading": Loading(model.key, model.submodule, model.trust_pickle, model.trust_remote_code),
        "location": location,
    }


async def _complete(steps: Steps, uri: str, fetched: Result) -> tuple[Result, Artifact, str]:
    """Everything that was fetched, the files that make the model, and what to call their folder."""
    files = fetched.artifact
    parent, name = posixpath.split(uri)
    is_file = list(files.files) == [name]
    location = parent if is_file else uri
    only = next(iter(files.files)).lower() if len(files.files) == 1 else ""
    if only.endswith(_ARCHIVE_SUFFIXES):
        unpacked = await steps.run(Unpack(files, location))
        if unpacked.info.get("is_archive", True):
            return fetched, unpacked.artifact, posixpath.join(location, *files.files)
    elif is_file and only.endswith((".onnx", INDEX_SUFFIX)):
        listed = await steps.run(ListParts(files, location))
        files |= listed.artifact  # nothing, but in a plan it may be pending
        for part in listed.info.get("parts", ()):
            found, folder = await steps.fetch(f"{parent}/{part}", f"source {part}"), posixpath.dirname(part)
            files |= found.artifact.under(folder) if folder else found.artifact
        return Result(files, fetched.info), files, location
    return fetched, files, location


async def _describe(steps: Steps, model: Model, stage: Describe) -> Result:
    """Keyed without the weights wherever they have no say, so that fine-tunes share it."""
    tokenizer = None
    if model.preprocess and model.preprocess.tokenizer:
        tokenizer = _without_weights((await steps.fetch(model.preprocess.tokenizer, "tokenizer")).artifact)
    stage = replace(
        stage,
        inputs=model.inputs,
        dims=model.dims,
        inherited_dims=model.inherited_dims,
        preprocess=model.preprocess and model.preprocess.model_copy(update={"tokenizer": None}),
        tokenizer=tokenizer,
    )
    if model.architecture:
        stage = replace(stage, source=Artifact(), loading=Loading())
    elif _is_hub_folder(stage.source):
        stage = replace(stage, source=_without_weights(stage.source))
    return await steps.run(stage)


def _without_weights(artifact: Artifact) -> Artifact:
    return replace(
        artifact, files={name: blob for name, blob in artifact.files.items() if not holds_weights(name)}
    )
