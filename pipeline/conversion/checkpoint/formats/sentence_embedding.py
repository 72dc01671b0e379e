"""sentence-transformers folders: the steps that modules.json lists after the transformer."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.conversion.checkpoint.locating import inside_folder, read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Loading, Source
from pipeline.conversion.checkpoint.tokenizer_files import open_tokenizer
from pipeline.conversion.checkpoint.weights.assigning import load_weights
from pipeline.core.errors import ModelError
from pipeline.runtime.preprocess.settings import TextSettings

_MODULES_FILE = "modules.json"
_SETTINGS_FILE = "config_sentence_transformers.json"
_TEXT_FILE = "sentence_bert_config.json"
_REMEDY = "Set `architecture:` to a factory that builds this model."

# Older folders have a flag for each mode. The results are joined in this order.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class SentenceEmbedding(nn.Module):
    """Pools a transformer's tokens, then applies the folder's dense layers and normalization."""

    def __init__(self, modes: list[str], steps: list[nn.Module], skipped: int) -> None:
        super().__init__()
        self.modes = modes
        self.skipped = skipped  # the prompt's tokens, where the pooling leaves them out
        self.steps = nn.Sequential(*steps)

    def forward(self, result: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tokens = result[0]
        mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(tokens[..., 0])
        mask = mask.unsqueeze(-1).to(tokens.dtype)
        pooled = [_pool(mode, tokens, mask, self.skipped) for mode in self.modes]
        return {"sentence_embedding": self.steps(torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0])}


def _pool(mode: str, tokens: Tensor, mask: Tensor, skipped: int) -> Tensor:
    if mode == "cls" and not skipped:
        return tokens[:, 0]
    places = mask * mask.cumsum(1)  # from 1, whichever side is padded
    if skipped:
        mask = (places == skipped + 1 if mode == "cls" else places > skipped).to(tokens.dtype)
    if mode == "max":
        return tokens.masked_fill(mask == 0, torch.finfo(torch.float16).min).amax(1)
    if mode in ("weightedmean", "lasttoken"):
        mask = mask * places
    if mode == "lasttoken":
        mask = (mask == mask.amax(1, keepdim=True)).to(tokens.dtype)
    count = mask.sum(1).clamp(min=1)
    return (tokens * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def _dense(folder: Path) -> nn.Module:
    config = read_json(folder / CONFIG_FILE)
    path = str(config.get("activation_function", "torch.nn.Tanh"))
    activation = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
    if activation is None or config.get("use_residual"):
        raise ModelError(f"{folder} is not a linear layer with an activation from torch.nn", _REMEDY)
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    return nn.Sequential(OrderedDict(linear=linear, activation_function=activation()))


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


def is_present(folder: Path) -> bool:
    """A cross-encoder's folder may list modules too, but pools nothing."""
    return (folder / _MODULES_FILE).is_file() and len(_steps(folder)) > 1


def longest_text(folder: Path) -> int | None:
    return _optional_json(folder / _TEXT_FILE).get("max_seq_length")


def text_settings(folder: Path) -> TextSettings:
    settings = _optional_json(file := folder / _SETTINGS_FILE)
    prompts, name = settings.get("prompts") or {}, settings.get("default_prompt_name")
    if name is not None and name not in prompts:
        raise ModelError(f"{file} has no prompt called {name}, its default", "Correct default_prompt_name.")
    pooling = _optional_json(_steps(folder)[1][1] / CONFIG_FILE) if is_present(folder) else {}
    return TextSettings(
        lower_case=bool(_optional_json(folder / _TEXT_FILE).get("do_lower_case")),
        prompt=prompts.get(name) or "",
        prompts={key: text for key, text in prompts.items() if text},
        include_prompt=bool(pooling.get("include_prompt", True)),
    )


def _optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def unpooled_tokens(source: Source) -> int:
    """How many tokens the pooling skips: with `include_prompt: false`, the prompt's and any before them."""
    settings = text_settings(source.folder)
    if settings.include_prompt:
        return 0
    if not settings.prompt:
        file = _steps(source.folder)[1][1] / CONFIG_FILE
        raise ModelError(
            f"{file} leaves a prompt out of the pooling, and the model has no default prompt",
            f"Set default_prompt_name in {_SETTINGS_FILE}: the graph is made for that one prompt.",
        )
    tokenizer = open_tokenizer(source.folder, source.loading.trust_remote_code)
    ids = tokenizer(settings.prompt.lower() if settings.lower_case else settings.prompt).input_ids
    return len(ids) - (ids[-1] in tokenizer.all_special_ids)


def load(source: Source, with_weights: bool) -> SentenceEmbedding:
    steps = _steps(source.folder)
    kinds = [kind for kind, _ in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise ModelError(
            f"{source.folder / _MODULES_FILE} lists {', '.join(kinds)}; "
            "only Transformer and Pooling, then Dense or Normalize, are known",
            _REMEDY,
        )
    settings = source.folder / _SETTINGS_FILE
    if _optional_json(settings).get("truncate_dim"):
        raise ModelError(f"{settings} shortens the embedding with truncate_dim", _REMEDY)
    layers: list[nn.Module] = []
    loading = Loading(trust_pickle=source.loading.trust_pickle)
    for kind, folder in steps[2:]:
        layers.append(_dense(folder) if kind == "Dense" else _Normalize())
        if kind == "Dense" and with_weights:
            load_weights(layers[-1], Source(folder, loading=loading))
    return SentenceEmbedding(_pooling_modes(steps[1][1] / CONFIG_FILE), layers, unpooled_tokens(source))


def _steps(folder: Path) -> list[tuple[str, Path]]:
    file = folder / _MODULES_FILE
    steps = []
    for entry in read_json(file, list):
        path = str(entry.get("type"))
        kind = path.rpartition(".")[2] if path.startswith("sentence_transformers.") else path
        steps.append((kind, folder / inside_folder(entry.get("path", ""), file)))
    return steps


def _pooling_modes(file: Path) -> list[str]:
    config = read_json(file)
    named = config.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
    modes = [named] if isinstance(named, str) else named
    if not modes or not _POOLING_FLAGS.keys() >= set(modes):
        raise ModelError(f"{file} asks for no pooling, or for an unknown kind ({modes})", _REMEDY)
    return modes
