"""The tokenizer that comes with an adapter."""

from pathlib import Path

from pipeline.conversion.checkpoint.formats.transformers_inputs import has_tokenizer, load_tokenizer
from pipeline.conversion.checkpoint.source import Source
from pipeline.core.errors import ModelError


def require_rows(source: Source, bases_tokenizer: Path, rows: int | None) -> None:
    """Some bases have a token without a row themselves, which is none of the adapter's doing."""
    trusted = source.loading.trust_remote_code
    if not rows or (tokens := len(load_tokenizer(source.folder, trusted))) <= rows:
        return
    if not has_tokenizer(bases_tokenizer) or tokens > len(load_tokenizer(bases_tokenizer, trusted)):
        raise ModelError(
            f"The adapter's tokenizer has {tokens:,} tokens, and the embedding only {rows:,} rows",
            "Save the adapter with `save_embedding_layers=True`.",
        )
