"""The model that an adapter was trained in: its class, its labels and its vocabulary."""

import copy
from pathlib import Path
from typing import Any

import torch

from pipeline.conversion.checkpoint.adapters.settings import AUTO_CLASSES, Settings, read_settings
from pipeline.conversion.checkpoint.formats.transformers_folder import library, model_class, read_config
from pipeline.conversion.checkpoint.formats.transformers_inputs import has_tokenizer, load_tokenizer
from pipeline.conversion.checkpoint.locating import read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError

State = dict[str, torch.Tensor]

PEFT_PREFIX = "base_model.model."
_ODD_SIZE = 7919  # a number of labels that no other axis has


def config_changes(base: Source, adapter: Path, state: State) -> dict[str, Any]:
    """To the base's config.json, but for the vocabulary. peft saves no configuration of the model."""
    config, settings = read_config(base), read_settings(adapter)
    own_class = model_class(base, config).__name__
    config.architectures = [_class_name(settings, config) or own_class]
    changes: dict[str, Any] = {"architectures": config.architectures}
    saved = (_saved_size(state, name) for name in label_weights(model_class(base, config), config))
    if count := next(filter(None, saved), None):
        labels = _own_labels(adapter, count)
        if labels or (count, config.architectures) != (config.num_labels, [own_class]):
            labels = labels or [f"LABEL_{index}" for index in range(count)]
            changes["id2label"] = dict(enumerate(labels))
            changes["label2id"] = {label: index for index, label in enumerate(labels)}
            changes["problem_type"] = None
    if settings.task_type == "SEQ_CLS" and has_tokenizer(base.folder):
        # A decoder classifies its last token, which it tells from the padding by this id.
        padding = load_tokenizer(base.folder, base.loading.trust_remote_code).pad_token_id
        if padding != getattr(config, "pad_token_id", padding):
            changes["pad_token_id"] = padding
    return changes


def label_weights(cls: Any, config: Any) -> list[str]:
    """The names of the weights that have a row for each label."""
    config = copy.deepcopy(config)
    config.num_labels = _ODD_SIZE
    with torch.device("meta"):
        return [name for name, weight in cls(config).named_parameters() if weight.shape[:1] == (_ODD_SIZE,)]


def saved_vocabulary(module: Any, state: State) -> int | None:
    """The rows of the token embedding, if the adapter holds it and they are not the base's."""
    try:
        table = module.get_input_embeddings()
    except NotImplementedError:
        return None
    if not isinstance(table, torch.nn.Embedding):
        return None
    names = [
        name for name, weight in module.named_parameters(remove_duplicate=False) if weight is table.weight
    ]
    rows = next(filter(None, (_saved_size(state, name) for name in names)), None)
    return None if rows == table.num_embeddings else rows


def _saved_size(state: State, name: str) -> int | None:
    owner, _, attribute = f"{PEFT_PREFIX}{name}".rpartition(".")
    keys = (f"{owner}.{wrapper}{attribute}" for wrapper in ("", "base_layer.", "token_adapter.base_layer."))
    return next((len(state[key]) for key in keys if key in state and state[key].ndim), None)


def _class_name(settings: Settings, config: Any) -> str | None:
    """None where the base's own class is the best guess. A wrong one fits none of the adapter's weights."""
    if not settings.task_type:
        return settings.auto_mapping.base_model_class if settings.auto_mapping else None
    auto = AUTO_CLASSES[settings.task_type]
    if remote := (getattr(config, "auto_map", None) or {}).get(auto):
        return remote.rpartition(".")[2]
    try:
        with torch.device("meta"):
            return type(getattr(library(), auto).from_config(copy.deepcopy(config))).__name__
    except ValueError:  # such as Whisper, which is trained as SEQ_2_SEQ_LM and has another auto class
        return None


def _own_labels(adapter: Path, count: int) -> list[str] | None:
    file = adapter / CONFIG_FILE
    if not (names := read_json(file).get("id2label") if file.is_file() else None):
        return None
    if not isinstance(names, dict) or names.keys() != {str(index) for index in range(count)}:
        raise ModelError(
            f"The id2label of {file} does not name the {count} labels of the adapter's head",
            "Correct it, or remove the file.",
        )
    return [str(names[str(index)]) for index in range(count)]
