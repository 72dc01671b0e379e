"""adapter_config.json. Whoever wrote it is not trusted, so peft sees it only once it has been vetted."""

from pathlib import Path
from typing import Any

import msgspec

from pipeline.conversion.checkpoint.adapters.files import ADAPTER_CONFIG
from pipeline.conversion.checkpoint.locating import read_json
from pipeline.core.errors import ModelError

SAVE_AGAIN = "Correct it, or save the adapter again with save_pretrained."
SAVE_MERGED = "Save the model that `merge_and_unload()` gives, and point `source:` at that."
AUTO_CLASSES = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "FEATURE_EXTRACTION": "AutoModel",
}
# Some of peft's other methods load files, models or code that the configuration names.
_METHODS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")
_PROMPT_METHODS = ("PROMPT_TUNING", "MULTITASK_PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING", "ADAPTION_PROMPT")
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "arrow_config", "layer_replication")
# The others rewrite the base's weights with the help of data or chance, which cannot be repeated.
_REPEATABLE_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "pissa", "olora")
# These have no say in what a trained adapter computes, and some name a file or a Python module.
_NOT_FOR_PEFT = frozenset(
    {
        *("base_model_name_or_path", "revision", "auto_mapping", "task_type", "peft_version"),
        *("megatron_config", "megatron_core", "runtime_config"),
        *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    }
)


class _SavedClass(msgspec.Struct, frozen=True):
    base_model_class: str = ""


class Settings(msgspec.Struct, frozen=True):
    peft_type: str
    task_type: str | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    auto_mapping: _SavedClass | None = None  # peft writes it where there is no task


class _Options(msgspec.Struct):
    """peft checks no types, and would take the text "false" for true."""

    r: int = 0
    lora_alpha: float = 0
    lora_dropout: float = 0
    use_dora: bool | None = None
    use_rslora: bool | None = None
    fan_in_fan_out: bool | None = None
    ensure_weight_tying: bool | None = None
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None


def read_settings(folder: Path) -> Settings:
    raw = read_json(file := folder / ADAPTER_CONFIG)
    try:
        settings = msgspec.convert(raw, Settings)
        msgspec.convert(raw, _Options)
    except msgspec.ValidationError as error:
        raise ModelError(f"{file} is not as peft writes it: {error}", SAVE_AGAIN) from error
    method = settings.peft_type
    if method in _PROMPT_METHODS:
        raise ModelError(
            f"{file} is of {method}, which adds learned tokens to each input and cannot be merged",
            "Train with a method that changes weights, such as LoRA.",
        )
    if method not in _METHODS:
        raise ModelError(
            f"{file} has the peft_type {method!r}, and only {', '.join(_METHODS)} are merged", SAVE_MERGED
        )
    if settings.task_type and settings.task_type not in AUTO_CLASSES:
        raise ModelError(
            f"{file} has the task_type {settings.task_type}, which is none of {', '.join(AUTO_CLASSES)}",
            SAVE_AGAIN,
        )
    if used := [option for option in _UNMERGEABLE_OPTIONS if raw.get(option)]:
        raise ModelError(
            f"{file} sets {used[0]}, with which an adapter cannot be merged into its base's weights",
            "Train without it.",
        )
    if (start := raw.get("init_lora_weights")) not in _REPEATABLE_STARTS:
        raise ModelError(
            f"{file} has init_lora_weights {start}, which changed the base in a way that cannot be repeated",
            f"Save the adapter with `path_initial_model_for_weight_conversion`. Or else: {SAVE_MERGED}",
        )
    return settings


def options_for_peft(folder: Path) -> dict[str, Any]:
    read_settings(folder)
    return {
        key: value for key, value in read_json(folder / ADAPTER_CONFIG).items() if key not in _NOT_FOR_PEFT
    }
