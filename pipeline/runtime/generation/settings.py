"""Reading a checkpoint's generation settings as transformers' greedy `generate` does."""

from collections.abc import Mapping
from typing import Any

from pipeline.core.errors import ModelError
from pipeline.core.tasks import Decoding

# What would change greedy tokens and is not carried out, each with the value that asks for nothing.
_NOT_CARRIED_OUT = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "dola_layers": None,
    "stop_strings": None,
    "return_timestamps": False,
    "watermarking_config": None,
}


def decoding_of(config: Mapping[str, Any], *, has_encoder: bool = False) -> Decoding:
    """`config` is a `GenerationConfig` as a dict."""
    config = {key: value for key, value in config.items() if value is not None}
    ends = _tokens(config.get("eos_token_id"))
    banned = map(tuple, config.get("bad_words_ids", ()))
    pads = [token for token in (*_tokens(config.get("pad_token_id")), *ends) if token >= 0]
    return Decoding(
        end_tokens=ends,
        pad_token=pads[0] if pads else 0,
        start_tokens=_start_tokens(config) if has_encoder else (),
        languages={name.strip("<|>"): token for name, token in config.get("lang_to_id", {}).items()},
        after_language=_after_language(config) if "lang_to_id" in config else (),
        forced_first_token=config.get("forced_bos_token_id"),
        forced_last_tokens=_tokens(config.get("forced_eos_token_id")),
        suppressed_tokens=_tokens(config.get("suppress_tokens")),
        suppressed_first_tokens=_tokens(config.get("begin_suppress_tokens")),
        banned_sequences=tuple(words for words in banned if len(words) > 1 or words[0] not in ends),
        min_length=config.get("min_length", 0),
        min_new_tokens=config.get("min_new_tokens"),
        repetition_penalty=float(config.get("repetition_penalty", 1)),
        no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
        encoder_no_repeat_ngram_size=config.get("encoder_no_repeat_ngram_size", 0),
        ignored=tuple(key for key, idle in _NOT_CARRIED_OUT.items() if config.get(key, idle) != idle),
    )


def _tokens(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())


def _start_tokens(config: Mapping[str, Any]) -> tuple[int | None, ...]:
    start = config.get("decoder_start_token_id", config.get("bos_token_id"))
    if start is None:
        raise ModelError(
            "The checkpoint does not say which token the decoder starts with",
            "Set decoder_start_token_id in its generation_config.json.",
        )
    if "no_timestamps_token_id" not in config and "lang_to_id" not in config:
        return (start,)
    if "language" in config and "lang_to_id" in config:
        return (start, _language(config), *_after_language(config))
    if "task" in config and "task_to_id" in config:
        rest = [None, config["task_to_id"][config["task"]]]
    else:
        rest = [token for _, token in config.get("forced_decoder_ids", ())] or [None]
    if "lang_to_id" not in config:
        rest = [token for token in rest if token is not None]
    last = _tokens(config.get("no_timestamps_token_id"))
    return (start, *rest, *(token for token in last if [token] != rest[-1:]))


def _language(config: Mapping[str, Any]) -> int:
    language = config["language"]
    if (token := config["lang_to_id"].get(f"<|{str(language).lower().strip('<|>')}|>")) is None:
        raise ModelError(
            f"generation_config.json has the language {language!r}, which is not in its lang_to_id",
            "Give the language's code there, such as `en`.",
        )
    return token


def _after_language(config: Mapping[str, Any]) -> tuple[int, ...]:
    task = config.get("task_to_id", {}).get(config.get("task", "transcribe"))
    return _tokens(task) + _tokens(config.get("no_timestamps_token_id"))
