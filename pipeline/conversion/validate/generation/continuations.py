"""A few greedy continuations, by which a person can compare a variant with PyTorch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.conversion.validate.generation.trials import Text
from pipeline.core.batches import Batch, read_batches, write_batches
from pipeline.core.tasks import Decoding
from pipeline.runtime.generation.search import generate_tokens
from pipeline.runtime.generation.sequences import Generator

_SHOWN = 3
_NEW_TOKENS = 20
_FILE = "original.json"


@dataclass(frozen=True)
class Continuation:
    """It holds the user's text, so it belongs in a run's report and never in a release."""

    prompt: str
    original: str
    converted: str


def save_originals(folder: Path, generator: Generator, decoding: Decoding, texts: Sequence[Text]) -> None:
    """A decoder is prompted with the first half of each text."""
    halves = (text.tokens[None, : (len(text.tokens) + 1) // 2] for text in texts)
    prompts = [text.source or {"input_ids": half} for text, half in zip(texts[:_SHOWN], halves, strict=False)]
    write_batches(folder, (Batch(str(number), arrays, 1, 1) for number, arrays in enumerate(prompts)))
    (folder / _FILE).write_bytes(msgspec.json.encode(_continued(folder, generator, decoding)))


def side_by_side(folder: Path, generator: Generator, decoding: Decoding, assets: Path) -> list[Continuation]:
    decode = _decoder(assets)
    prompts = (
        decode(b.arrays["input_ids"][0].tolist())
        if "input_ids" in b.arrays
        else f"(sample {int(b.name) + 1})"
        for b in read_batches(folder)
    )
    originals = msgspec.json.decode((folder / _FILE).read_bytes(), type=list[list[int]])
    rows = zip(prompts, originals, _continued(folder, generator, decoding), strict=True)
    return [Continuation(prompt, decode(original), decode(own)) for prompt, original, own in rows]


def _continued(folder: Path, generator: Generator, decoding: Decoding) -> list[list[int]]:
    inputs = [batch.arrays for batch in read_batches(folder)]
    if generator.has_encoder:
        most = min(_NEW_TOKENS, generator.context - len(decoding.start_tokens))
        return [generate_tokens(generator, decoding, source, most)[0] for source in inputs]
    prompts, size = [arrays["input_ids"][0].tolist() for arrays in inputs], generator.batch[-1]
    most = min(_NEW_TOKENS, generator.context - max(map(len, prompts)))
    batches = (prompts[start : start + size] for start in range(0, len(prompts), size))
    return [tokens for batch in batches for tokens in generate_tokens(generator, decoding, batch, most)]


def _decoder(assets: Path) -> Callable[[list[int]], str]:
    if not (file := assets / "tokenizer.json").is_file():
        return lambda tokens: " ".join(map(str, tokens))
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(file)).decode
