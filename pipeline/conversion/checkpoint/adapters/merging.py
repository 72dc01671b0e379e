"""Merging an adapter into its base, and writing what then differs from the base."""

import hashlib
import json
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from pipeline.conversion.checkpoint.adapters import attaching, heads, tokens
from pipeline.conversion.checkpoint.adapters.files import MERGED_FILE
from pipeline.conversion.checkpoint.adapters.layout import Layout, tied_names, untie
from pipeline.conversion.checkpoint.formats import transformers_folder
from pipeline.conversion.checkpoint.formats.transformers_inputs import has_tokenizer
from pipeline.conversion.checkpoint.kinds import Kind, kind_of
from pipeline.conversion.checkpoint.locating import read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError
from pipeline.core.wording import some_of


def write_merged(base: Source, adapter: Path, bases_tokenizer: Path | None, out: Path) -> None:
    if (kind := kind_of(base)) is not Kind.TRANSFORMERS:
        raise ModelError(
            f"The adapter's base {base.folder} is {kind.value}", "Set `base:` to a transformers folder."
        )
    state = attaching.read_weights(adapter, base.loading.trust_pickle)
    changes, config = heads.config_changes(base, adapter, state), transformers_folder.read_config(base)
    has_other_head = config.architectures not in (None, changes["architectures"])
    config.update(changes)
    module = attaching.load_base(base, config)
    ties, before = tied_names(module), {name: _digest(tensor) for name, tensor in module.state_dict().items()}
    if has_other_head:
        attaching.forget_head(module)
    rows = heads.saved_vocabulary(module, state)
    base_rows = module.get_input_embeddings().num_embeddings if rows else None
    if bases_tokenizer and has_tokenizer(base.folder):
        tokens.require_rows(
            base, bases_tokenizer, rows or getattr(config.get_text_config(), "vocab_size", None)
        )

    module = _merged(attaching.attach(module, adapter, state), adapter)
    _require_whole(module, base, adapter)
    groups = [_equal_among(module, names) for names in ties]
    repeated = {name for parts in groups for names in parts for name in names[1:]}
    changed = {
        name: tensor.contiguous()
        for name, tensor in module.state_dict().items()
        if name not in repeated and _digest(tensor) != before[name]
    }
    (out / MERGED_FILE).parent.mkdir()
    # The version brings an upgrade of peft into the keys of the stages that run the unmerged model.
    save_file(changed, out / MERGED_FILE, {"peft": attaching.library().__version__})
    Layout(base_rows, [names for parts in groups for names in parts[1:]]).write(out)
    _write_config(read_json(base.folder / CONFIG_FILE), changes, rows, out / CONFIG_FILE)


def _merged(wrapped: Any, adapter: Path) -> Any:
    # Unmerged, an adapter on one of two tied layers leaves the other as it was.
    untie(wrapped, [[name] for names in tied_names(wrapped) for name in names[1:]])
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*tie_word_embeddings")  # the advice that is followed above
            return wrapped.merge_and_unload()
    except (ValueError, RuntimeError, NotImplementedError) as error:
        raise ModelError(f"peft cannot merge {adapter}: {error}", "Train it without that option.") from error


def _require_whole(module: Any, base: Source, adapter: Path) -> None:
    is_classifier = bool(heads.label_weights(type(module), module.config))
    absent = [
        name
        for name in attaching.without_values(module.state_dict())
        if transformers_folder.matters(name) or (is_classifier and "pooler" in name.split("."))
    ]
    if absent:
        raise ModelError(
            f"Neither {adapter} nor its base {base.folder} holds all of {some_of(absent, 5)}, "
            f"which {type(module).__name__} needs",
            "Train with those layers in `modules_to_save`, or set `base:` to the model that has them. "
            "After resizing the embeddings, save with `save_embedding_layers=True`.",
        )


def _equal_among(module: Any, names: list[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for name in names:
        weight = module.get_parameter(name)
        same = next((group for group in groups if torch.equal(module.get_parameter(group[0]), weight)), None)
        if same is None:
            groups.append([name])
        else:
            same.append(name)
    return groups


def _write_config(config: dict[str, Any], changes: dict[str, Any], rows: int | None, file: Path) -> None:
    if "id2label" in changes:
        config.pop("num_labels", None)
    if rows:
        (config.get("text_config") or config)["vocab_size"] = rows
    file.write_text(json.dumps(config | changes, indent=2))


def _digest(tensor: torch.Tensor) -> bytes:
    """In place of a copy, which would double the memory."""
    return hashlib.sha256(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data).digest()
