"""Fetching a model's source, and finding out what the model takes."""

import posixpath
from dataclasses import dataclass, replace
from typing import TypedDict

from pipeline.convert.checkpoint.describe_stage import Describe, Described
from pipeline.convert.checkpoint.source import (
    CONFIG_FILE,
    HUB_WEIGHTS,
    INDEX_SUFFIX,
    Loading,
    holds_weights,
    may_be_a_model,
)
from pipeline.convert.checkpoint.unpack_stage import ListParts, Unpack
from pipeline.convert.context import Steps
from pipeline.core.errors import ModelError
from pipeline.core.tasks import ONLY_GRAPH
from pipeline.scheduler.inputs.code import Code
from pipeline.scheduler.inputs.fetch_stage import Fetched
from pipeline.scheduler.results import Eventual
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model

_ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_MODEL_ARCHIVES = tuple(f"model{suffix}" for suffix in _ARCHIVE_SUFFIXES)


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
    fetched, files, location = await _complete(steps, model, await steps.fetch(model.source, "source"))
    factory = model.architecture
    code = await steps.code(factory.factory, factory.args) if factory else None
    loading = Loading(model.key, model.submodule, model.trust_pickle, model.trust_remote_code, model.task)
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
    steps: Steps, model: Model, fetched: Eventual[Fetched]
) -> tuple[Eventual[Fetched], Artifact, str]:
    """Everything that was fetched, the files that make the model, and what to call their folder."""
    files, uri = fetched.artifact, model.source
    parent, name = posixpath.split(uri)
    is_file = list(files.files) == [name]
    location = parent if is_file else uri
    only = next(iter(files.files)).lower() if len(files.files) == 1 else ""
    if archive := _archive(list(files.files), model):
        unpacked = await steps.run(Unpack(replace(files, files={archive: files.files[archive]}), location))
        if unpacked.info is not False:
            return fetched, unpacked.artifact, posixpath.join(location, archive)
    elif is_file and only.endswith((".onnx", INDEX_SUFFIX)):
        listed = await steps.run(ListParts(files, location))
        files |= listed.artifact  # nothing, but in a plan it may be pending
        for part in listed.info or ():
            found, folder = await steps.fetch(f"{parent}/{part}", f"source {part}"), posixpath.dirname(part)
            files |= found.artifact.under(folder) if folder else found.artifact
        return replace(fetched, artifact=files), files, location
    return fetched, files, location


def _archive(names: list[str], model: Model) -> str | None:
    """The one that holds the model. A training job also leaves its code and its logs in archives."""
    archives = [name for name in names if name.lower().endswith(_ARCHIVE_SUFFIXES)]
    if len(names) == 1:
        return next(iter(archives), None)
    if any(f"{model.key}/".startswith(f"{name}/") for name in names):
        return None
    named = [name for name in archives if posixpath.basename(name).lower() in _MODEL_ARCHIVES]
    loose = [name for name in names if may_be_a_model(name) and name not in named]
    if not loose:
        return found[0] if len(found := named or archives) == 1 else None
    # Weights beside an archive are what it unpacks to. Those in another folder may be of an earlier epoch.
    if named and not any(named[0].startswith(posixpath.join(posixpath.dirname(n), "")) for n in loose):
        raise ModelError(
            f"{model.source} holds both {named[0]} and {loose[0]}", "Point `source:` at one of them."
        )
    return None


def _without_weights(artifact: Artifact) -> Artifact:
    return replace(
        artifact, files={name: blob for name, blob in artifact.files.items() if not holds_weights(name)}
    )
