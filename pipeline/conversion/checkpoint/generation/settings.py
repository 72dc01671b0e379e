"""A checkpoint's generation settings, as transformers reads them."""

import json
from pathlib import Path
from typing import Any

from pipeline.conversion.checkpoint.formats.transformers_folder import library
from pipeline.conversion.checkpoint.locating import read_json
from pipeline.conversion.checkpoint.source import CONFIG_FILE, Source
from pipeline.core.errors import ModelError

SETTINGS_FILE = "generation_config.json"


def read_settings(source: Source) -> Any:
    """transformers' GenerationConfig. Older folders have the settings in config.json."""
    file, cls = source.folder / SETTINGS_FILE, library().GenerationConfig
    try:
        if file.is_file():
            return cls.from_dict(read_json(file))
        return cls.from_model_config(read_json(file := source.folder / CONFIG_FILE))
    except (ValueError, TypeError) as error:
        raise ModelError(
            f"transformers cannot use the settings in {file}: {error}", "Correct them."
        ) from error


def save_settings(settings: Any, folder: Path) -> None:
    """Not by `save_pretrained`, which refuses settings that it loads, such as an unused temperature."""
    kept = json.loads(settings.to_json_string())
    kept.pop("transformers_version", None)
    (folder / SETTINGS_FILE).write_text(json.dumps(kept, indent=2, sort_keys=True))
