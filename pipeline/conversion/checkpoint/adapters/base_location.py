"""Where an adapter's base is. An adapter may name a hub model, but only the zoo may name a path."""

import posixpath
import re

from pipeline.conversion.checkpoint.adapters.files import ADAPTER_CONFIG
from pipeline.conversion.checkpoint.adapters.settings import Settings
from pipeline.conversion.checkpoint.source import CONFIG_FILE
from pipeline.core.errors import ModelError
from pipeline.store.artifact import Artifact
from pipeline.zoo.schema import Model

SET_BASE = "Set `base:` to the model that it was trained on: a path, s3://bucket/prefix or hf://org/name."

_WORD = r"\w[\w.-]*"
_HUB_NAME = re.compile(rf"{_WORD}(/{_WORD})?", re.ASCII)
_REVISION = re.compile(rf"(refs/\w+/)?{_WORD}", re.ASCII)


def base_within(settings: Settings, adapter: Artifact) -> str | None:
    """The subfolder of the adapter that it names as its base, if it does."""
    folder = posixpath.normpath(settings.base_model_name_or_path or ".")
    return folder if f"{folder}/{CONFIG_FILE}" in adapter.files else None


def hub_base(settings: Settings, model: Model, location: str) -> str:
    file, name, revision = f"{location}/{ADAPTER_CONFIG}", settings.base_model_name_or_path, settings.revision
    if not name:
        raise ModelError(f"{file} names no base model", SET_BASE)
    if not _HUB_NAME.fullmatch(name):
        # Its files would be read with our rights, and published under the adapter's name.
        raise ModelError(
            f"{file} names the base {name!r}, a path outside its folder, which only the zoo may do", SET_BASE
        )
    if revision and not _REVISION.fullmatch(revision):
        raise ModelError(f"{file} names the revision {revision!r}, which cannot be looked up", SET_BASE)
    if model.trust_remote_code or model.trust_pickle:
        raise ModelError(
            f"{file} chooses its base, {name}, and the zoo lets this model run code from its files", SET_BASE
        )
    return f"hf://{name}@{revision}" if revision else f"hf://{name}"
