"""Fetching a model's source, and finding out what the model takes."""

import posixpath
from dataclasses import dataclass, replace
from typing import TypedDict

from pipeline.convert.checkpoint.describe_stage import Describe, Described
from pipeline.convert.checkpoint.source import CONFIG_FILE, HUB_WEIGHTS, INDEX_SUFFIX, Loading, holds_weights
from pipeline.convert.checkpoint.unpack_stage import ListParts, Unpack
from pipeline.convert.context import Steps
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.inputs.fetch_stage import Fetched
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")


class ModelStageFields(TypedDict):
    source: Artifact
    code: Code | None
    loading: Loading
    location: str
    graph: str


@dataclass(frozen=True)
class Opened:
    fetched: Eventual[Fetched]  # the user's files, as they keep them
    source: Artifact  # the files that make the model: those, or what an archive holds
    code: Code | None
    loading: Loading
    location: str  # what messages call the folder of `source`
    graph: str = ONLY_GRAPH

    @property
    def fields(self) -> ModelStageFields:
        return ModelStageFields(
            source=self.source, code=self.code, loading=self.loading, location=self.location, graph=self.graph
        )

    @property
    def is_hub_folder(self) -> bool:
        return CONFIG_FILE in self.source.files and any(name in self.source.files for name in HUB_WEIGHTS)


async def open_checkpoint(steps: Steps, model: Model) -> Opened:
    fetched, files, location = await _complete(steps, model.source, await steps.fetch(model.source, "source"))
    factory = model.architecture
    code = await steps.code(factory.factory, factory.args) if factory else None
    loading = Loading(model.key, model.submodule, model.trust_pickle, model.trust_remote_code)
    return Opened(fetched, files, code, loading, location)


async def describe(steps: Steps, model: Model, opened: Opened) -> Eventual[Described]:
    """Keyed without the weights wherever they have no say, so that fine-tunes share it."""
    tokenizer = None
    if model.preprocess and model.preprocess.tokenizer:
        tokenizer = _without_weights((await steps.fetch(model.preprocess.tokenizer, "tokenizer")).artifact)
    if model.architecture:
        opened = replace(opened, source=Artifact(), loading=Loading())
    elif opened.is_hub_folder:
        opened = replace(opened, source=_without_weights(opened.source))
    stage = Describe(
        **opened.fields,
        inputs=model.inputs,
        dims=model.dims,
        inherited_dims=model.inherited_dims,
        preprocess=model.preprocess and model.preprocess.model_copy(update={"tokenizer": None}),
        tokenizer=tokenizer,
    )
    return await steps.run(stage)


async def _complete(
    steps: Steps, uri: str, fetched: Eventual[Fetched]
) -> tuple[Eventual[Fetched], Artifact, str]:
    """Everything that was fetched, the files that make the model, and what to call their folder."""
    files = fetched.artifact
    parent, name = posixpath.split(uri)
    is_file = list(files.files) == [name]
    location = parent if is_file else uri
    only = next(iter(files.files)).lower() if len(files.files) == 1 else ""
    if only.endswith(_ARCHIVE_SUFFIXES):
        unpacked = await steps.run(Unpack(files, location))
        if unpacked.info is not False:
            return fetched, unpacked.artifact, posixpath.join(location, *files.files)
    elif is_file and only.endswith((".onnx", INDEX_SUFFIX)):
        listed = await steps.run(ListParts(files, location))
        files |= listed.artifact  # nothing, but in a plan it may be pending
        for part in listed.info or ():
            found, folder = await steps.fetch(f"{parent}/{part}", f"source {part}"), posixpath.dirname(part)
            files |= found.artifact.under(folder) if folder else found.artifact
        return replace(fetched, artifact=files), files, location
    return fetched, files, location


def _without_weights(artifact: Artifact) -> Artifact:
    return replace(
        artifact, files={name: blob for name, blob in artifact.files.items() if not holds_weights(name)}
    )
