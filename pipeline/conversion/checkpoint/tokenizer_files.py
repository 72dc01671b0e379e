"""Opening a checkpoint's tokenizer. What it reads as its vocabulary is published, so that must be its own."""

from pathlib import Path
from typing import Any

from pipeline.conversion.checkpoint.locating import inside_folder, read_json
from pipeline.core.errors import ModelError, import_extra

# transformers opens what these name, wherever it is.
_ALWAYS_READ = ("vocab", "merges", "gguf_file")
_READ_WITHOUT_TOKENIZER_JSON = ("_file", "_spm")


def open_tokenizer(folder: Path, trusted: bool) -> Any:
    _refuse_other_files(folder)
    transformers = import_extra("transformers", "hub", "A tokenizer")
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)


def _refuse_other_files(folder: Path) -> None:
    """Many folders name paths of the machine that trained them. Those are not there, and do no harm."""
    if not (file := folder / "tokenizer_config.json").is_file():
        return
    settings = read_json(file)
    for name in settings.get("fast_tokenizer_files") or ():
        inside_folder(name, file)
    suffixes = () if (folder / "tokenizer.json").is_file() else _READ_WITHOUT_TOKENIZER_JSON
    for key, value in settings.items():
        is_read = isinstance(value, str) and (key in _ALWAYS_READ or key.endswith(suffixes))
        if is_read and (Path(value).is_file() or (".." in value and (folder / value).is_file())):
            raise ModelError(
                f"{file} names a path as its {key}",
                "Remove that key, and put the vocabulary in the same folder.",
            )
