"""The tokenizer that comes with an adapter."""

from pathlib import Path

from pipeline.convert.checkpoint.formats.transformers_inputs import has_tokenizer, load_tokenizer
from pipeline.convert.checkpoint.locating import inside_folder, read_json
from pipeline.convert.checkpoint.source import Source
from pipeline.core.errors import ModelError

# transformers opens what these name, wherever it is.
_PATH_KEYS = ("vocab", "merges", "gguf_file")
_FALLBACK_PATH_KEYS = ("vocab_file", "merges_file")


def refuse_paths(folder: Path) -> None:
    """What a tokenizer reads as its vocabulary is published."""
    if not (file := folder / "tokenizer_config.json").is_file():
        return
    settings = read_json(file)
    for name in settings.get("fast_tokenizer_files") or ():
        inside_folder(name, file)
    keys = _PATH_KEYS if (folder / "tokenizer.json").is_file() else _PATH_KEYS + _FALLBACK_PATH_KEYS
    if named := [key for key in keys if isinstance(settings.get(key), str)]:
        raise ModelError(
            f"The tokenizer_config.json of the adapter or its base names a path as its {named[0]}",
            "Remove that key, and put the vocabulary in the same folder.",
        )


def require_rows(source: Source, bases_tokenizer: Path, rows: int | None) -> None:
    """Some bases have a token without a row themselves, which is none of the adapter's doing."""
    trusted = source.loading.trust_remote_code
    if not rows or (tokens := len(load_tokenizer(source.folder, trusted))) <= rows:
        return
    refuse_paths(bases_tokenizer)
    if not has_tokenizer(bases_tokenizer) or tokens > len(load_tokenizer(bases_tokenizer, trusted)):
        raise ModelError(
            f"The adapter's tokenizer has {tokens:,} tokens, and the embedding only {rows:,} rows",
            "Save the adapter with `save_embedding_layers=True`.",
        )
