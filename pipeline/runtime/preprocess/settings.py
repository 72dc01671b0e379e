"""`preprocess.json`: how raw data becomes a graph's inputs. Users read it in a release's `assets/`."""

import json
from pathlib import Path
from typing import Literal

import msgspec

SETTINGS_FILE = "preprocess.json"


class _Settings(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    pass


class TextSettings(_Settings, frozen=True, kw_only=True, tag="text"):
    """The tokenizer's files lie beside it."""

    lower_case: bool = False
    prompt: str = ""  # goes before every text
    prompts: dict[str, str] = {}  # all that the model knows, by name
    include_prompt: bool = True
    padding: Literal["max_length"] | None = None  # where the answer changes with the amount of padding
    padding_side: Literal["left", "right"] = "right"
    end_token_id: int | None = None  # where the answer is read at this token, so that made-up texts need it
    counts_end_tokens: bool = False  # the model refuses a batch unless each text has equally many


class ImageSettings(_Settings, frozen=True, kw_only=True, tag="image"):
    """What is None comes from the input's shape, or is left undone."""

    size: tuple[int, int] | None  # height and width
    resize: int | None
    crop_mode: str | None = None
    crop_pct: float | None = None
    interpolation: str | None = None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    any_size: bool = False  # `size` is only the usual one, and any within the signature's range will do


class AudioSettings(_Settings, frozen=True, tag="audio"):
    sample_rate: int


class ProcessorSettings(_Settings, frozen=True, tag="processor"):
    """A transformers image processor or feature extractor lies beside it."""

    backend: Literal["pil"] | None = None  # where a release resizes images itself, and so without PyTorch


PreprocessSettings = TextSettings | ImageSettings | AudioSettings | ProcessorSettings


def save_settings(settings: PreprocessSettings, folder: Path) -> None:
    (folder / SETTINGS_FILE).write_text(json.dumps(msgspec.to_builtins(settings), indent=2))


def load_settings(folder: Path) -> PreprocessSettings:
    return msgspec.json.decode((folder / SETTINGS_FILE).read_bytes(), type=PreprocessSettings)
