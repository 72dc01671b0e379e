"""Fetching a model's source, and finding out what the model takes."""

import posixpath
from dataclasses import dataclass, replace
from typing import TypedDict

from pipeline.conversion.checkpoint.adapters.base_location import SET_BASE, base_within, hub_base
from pipeline.conversion.checkpoint.adapters.files import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    ADAPTER_WEIGHTS,
    BASE_FOLDER,
    only,
    replaced_tokenizer,
    with_adapters_settings,
    without,
)
from pipeline.conversion.checkpoint.adapters.merge_stage import Merge, ReadAdapter
from pipeline.conversion.checkpoint.describe_stage import Describe, Described
from pipeline.conversion.checkpoint.source import (
    CONFIG_FILE,
    HUB_WEIGHTS,
    INDEX_SUFFIX,
    Loading,
    holds_weights,
    may_be_a_model,
)
from pipeline.conversion.checkpoint.unpack_stage import ListParts, Unpack
from pipeline.conversion.context import StageFailedError, Steps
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
    base_commit: str | None = None  # of an adapter's base on the hub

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
    opened = Opened(fetched, files, code, loading, location)
    return await _on_its_base(steps, model, opened) if _is_adapter(model, opened) else opened


async def describe(steps: Steps, model: Model, opened: Opened) -> Eventual[Described]:
    """Keyed without the weights wherever they have no say, so that fine-tunes share it."""
    tokenizer = None
    if model.preprocess and model.preprocess.tokenizer:
        tokenizer = _without_weights((await steps.fetch(model.preprocess.tokenizer, "tokenizer")).artifact)
    if model.architecture:
        opened = replace(opened, source=Artifact(), loading=Loading())
    elif opened.is_hub_folder:
        opened = replace(opened, source=_without_weights(without(opened.source, f"{ADAPTER_FOLDER}/*")))
    stage = Describe(
        **opened.fields,
        inputs=model.inputs,
        dims=model.dims,
        inherited_dims=model.inherited_dims,
        preprocess=model.preprocess and model.preprocess.model_copy(update={"tokenizer": None}),
        tokenizer=tokenizer,
    )
    return await steps.run(stage)


def _is_adapter(model: Model, opened: Opened) -> bool:
    """A factory's checkpoint or an exported graph is the model, whatever lies beside it."""
    names = opened.source.files
    is_exported = any(name.endswith(".onnx") for name in names) and names.keys().isdisjoint(ADAPTER_WEIGHTS)
    has_settings = ADAPTER_CONFIG in names and not (model.architecture or is_exported)
    if model.base and not has_settings and not opened.source.pending:
        raise ModelError(f"{opened.location} has no {ADAPTER_CONFIG}, so it has no base", "Remove `base:`.")
    if has_settings and opened.is_hub_folder and not model.base:
        raise ModelError(
            f"{opened.location} holds both an adapter and a whole model, which may have it merged in already",
            f"Remove {ADAPTER_CONFIG} to convert that model, or set `base:` to convert the adapter.",
        )
    return has_settings or bool(model.base)


async def _on_its_base(steps: Steps, model: Model, adapter: Opened) -> Opened:
    """The base's folder as the adapter changes it. `fetched` has both, so provenance and rollbacks do too."""
    read = await steps.run(ReadAdapter(only(adapter.source, ADAPTER_CONFIG), adapter.location))
    settings = read.info
    if model.base:
        base = await _open_base(steps, model, adapter, model.base)
    elif settings is None:  # a plan cannot yet tell which it is
        base = replace(adapter, source=read.artifact)
    elif folder := base_within(settings, adapter.source):
        base = replace(
            adapter, source=adapter.source.subfolder(folder), location=f"{adapter.location}/{folder}"
        )
    else:
        base = await _open_base(steps, model, adapter, hub_base(settings, model, adapter.location))
    if not base.source.pending and not (base.is_hub_folder and ADAPTER_CONFIG not in base.source.files):
        raise ModelError(f"The adapter's base {base.location} is not the folder of a whole model", SET_BASE)
    pools = settings is None or settings.task_type in (None, "FEATURE_EXTRACTION")
    files = with_adapters_settings(base.source, adapter.source, pools=pools)
    own = only(adapter.source, ADAPTER_CONFIG, CONFIG_FILE, *ADAPTER_WEIGHTS)
    merged = await steps.run(
        Merge(
            source=files,
            loading=replace(adapter.loading, submodule=None, task=None),
            location=base.location,
            adapter=own,
            bases_tokenizer=replaced_tokenizer(base.source, adapter.source),
            adapter_location=adapter.location,
        )
    )
    return replace(
        base, source=files | own.under(ADAPTER_FOLDER) | merged.artifact, location=adapter.location
    )


async def _open_base(steps: Steps, model: Model, adapter: Opened, uri: str) -> Opened:
    try:
        fetched = await steps.fetch(uri, "source base")
    except StageFailedError as error:
        message = f"The base of {adapter.location} cannot be read. {error} {SET_BASE}"
        raise StageFailedError(error.stage, replace(error.failure, message=message), error.log) from error
    fetched, files, location = await _complete(steps, model.model_copy(update={"source": uri}), fetched)
    both = replace(adapter.fetched, artifact=adapter.fetched.artifact | fetched.artifact.under(BASE_FOLDER))
    commit = fetched.info.commit if fetched.info else None
    return replace(adapter, fetched=both, source=files, location=location, base_commit=commit)


async def _complete(
    steps: Steps, model: Model, fetched: Eventual[Fetched]
) -> tuple[Eventual[Fetched], Artifact, str]:
    """Everything that was fetched, the files that make the model, and what to call their folder."""
    files, uri = fetched.artifact, model.source
    parent, name = posixpath.split(uri)
    is_file = list(files.files) == [name]
    location = parent if is_file else uri
    single = next(iter(files.files)).lower() if len(files.files) == 1 else ""
    if archive := _archive(list(files.files), model):
        unpacked = await steps.run(Unpack(replace(files, files={archive: files.files[archive]}), location))
        if unpacked.info is not False:
            return fetched, unpacked.artifact, posixpath.join(location, archive)
    elif is_file and single.endswith((".onnx", INDEX_SUFFIX)):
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
