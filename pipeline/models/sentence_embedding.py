"""sentence-transformers folders: the steps that modules.json lists after the transformer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.errors import ModelError
from pipeline.models.files import inside_folder, read_json
from pipeline.models.source import CONFIG_FILE, Loading, Source
from pipeline.models.weights import load_weights

_MODULES_FILE = "modules.json"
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

    def __init__(self, modes: list[str], steps: list[nn.Module]) -> None:
        super().__init__()
        self.modes = modes
        self.steps = nn.Sequential(*steps)

    def forward(self, result: Any, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        tokens = result[0]
        mask = inputs["attention_mask"] if "attention_mask" in inputs else torch.ones_like(tokens[..., 0])
        mask = mask.unsqueeze(-1).to(tokens.dtype)
        pooled = [_pool(mode, tokens, mask) for mode in self.modes]
        return {"sentence_embedding": self.steps(torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0])}


def _pool(mode: str, tokens: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return tokens[:, 0]
    if mode == "max":
        return tokens.masked_fill(mask == 0, torch.finfo(torch.float16).min).amax(1)
    if mode in ("weightedmean", "lasttoken"):
        mask = mask * torch.ones_like(mask).cumsum(1)
    if mode == "lasttoken":
        mask = (mask == mask.amax(1, keepdim=True)).to(tokens.dtype)
    count = mask.sum(1).clamp(min=1)
    return (tokens * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class _Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / CONFIG_FILE)
        path = str(config.get("activation_function", "torch.nn.Tanh"))
        activation = getattr(nn, path.rpartition(".")[2], None) if path.startswith("torch.nn.") else None
        if activation is None or config.get("use_residual"):
            raise ModelError(f"{folder} is not a linear layer with an activation from torch.nn", _REMEDY)
        self.linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        self.activation_function = activation()

    def forward(self, embedding: Tensor) -> Tensor:
        return self.activation_function(self.linear(embedding))


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return nn.functional.normalize(embedding, dim=-1)


def is_present(folder: Path) -> bool:
    """A cross-encoder's folder may list modules too, but pools nothing."""
    return (folder / _MODULES_FILE).is_file() and len(_steps(folder)) > 1


def text_settings(folder: Path) -> dict[str, Any]:
    file = folder / "sentence_bert_config.json"
    return read_json(file) if file.is_file() else {}


def load(source: Source, with_weights: bool) -> SentenceEmbedding:
    steps = _steps(source.folder)
    kinds = [kind for kind, _ in steps]
    if kinds[:2] != ["Transformer", "Pooling"] or not {"Dense", "Normalize"}.issuperset(kinds[2:]):
        raise ModelError(
            f"{source.folder / _MODULES_FILE} lists {', '.join(kinds)}; "
            "only Transformer and Pooling, then Dense or Normalize, are known",
            _REMEDY,
        )
    settings = source.folder / "config_sentence_transformers.json"
    if settings.is_file() and read_json(settings).get("truncate_dim"):
        raise ModelError(f"{settings} shortens the embedding with truncate_dim", _REMEDY)
    layers: list[nn.Module] = []
    for kind, folder in steps[2:]:
        layers.append(_Dense(folder) if kind == "Dense" else _Normalize())
        if kind == "Dense" and with_weights:
            load_weights(
                layers[-1], Source(folder, loading=Loading(trust_pickle=source.loading.trust_pickle))
            )
    return SentenceEmbedding(_pooling_modes(steps[1][1] / CONFIG_FILE), layers)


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
    if not config.get("include_prompt", True):
        raise ModelError(
            f"{file} leaves a prompt out of the pooling, and the inputs do not mark one", _REMEDY
        )
    return modes
