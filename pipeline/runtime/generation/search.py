"""The loop that generates: one batch, one token at a time, until each sequence has ended."""

from collections.abc import Generator as Steps
from collections.abc import Sequence

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError
from pipeline.core.tasks import Decoding
from pipeline.runtime.generation.choosing import Chooser, Sampling
from pipeline.runtime.generation.sequences import Generator, Sequences

Prompts = Sequence[Sequence[int]] | Arrays  # a decoder's tokens, unpadded; or an encoder's inputs


def steps(
    generator: Generator,
    decoding: Decoding,
    prompts: Prompts,
    max_new_tokens: int | None,
    sampling: Sampling | None = None,
    numbers: Sequence[int] | None = None,
) -> Steps[dict[int, int], None, None]:
    """Yields the next token of each row that has not ended. Closing it frees the cache.

    Without `max_new_tokens` it goes on while the context has room. A row's number picks its random draws.
    """
    source = prompts if isinstance(prompts, dict) else None
    count = len(next(iter(source.values())) if source else prompts)
    rows = np.minimum(np.arange(max(count, generator.batch.start)), count - 1)  # the last fills the batch
    longest = len(decoding.start_tokens) if isinstance(prompts, dict) else max(map(len, prompts))
    most = max_new_tokens or generator.context - longest
    filled = source and {name: array[rows] for name, array in source.items()}
    with generator.start(filled, capacity=longest + most) as sequences:
        if isinstance(prompts, dict):
            starts = _begin(sequences, decoding, len(rows))
            sources = _source_tokens(prompts, count)
        else:
            starts = sources = [list(prompts[row]) for row in rows]
        tokens, mask = _left_padded([start[sequences.length :] for start in starts], decoding.pad_token)
        choosers = {
            row: Chooser(
                decoding,
                starts[row],
                sources[row],
                last=max_new_tokens and len(starts[row]) + max_new_tokens,
                sampling=sampling,
                number=numbers[row] if numbers else row,
            )
            for row in range(count)
        }
        logits = sequences.feed(tokens, mask, last_only=True)
        for left in reversed(range(most)):
            chosen = {row: chooser.choose(logits[row, -1]) for row, chooser in choosers.items()}
            choosers = {row: choosers[row] for row in chosen if chosen[row] not in decoding.end_tokens}
            yield chosen
            if not (left and choosers):
                return
            tokens = np.array([[chosen.get(row, decoding.pad_token)] for row in range(len(rows))])
            logits = sequences.feed(tokens, last_only=True)


def generate_tokens(
    generator: Generator,
    decoding: Decoding,
    prompts: Prompts,
    max_new_tokens: int | None,
    sampling: Sampling | None = None,
    numbers: Sequence[int] | None = None,
) -> list[list[int]]:
    """Each row's new tokens, with its end token if it came to one."""
    made: dict[int, list[int]] = {}
    for chosen in steps(generator, decoding, prompts, max_new_tokens, sampling, numbers):
        for row, token in chosen.items():
            made.setdefault(row, []).append(token)
    return list(made.values())


def start_tokens(generator: Generator, decoding: Decoding, source: Arrays) -> np.ndarray:
    """What each output of an encoder-decoder starts with, in the language that the model finds."""
    count = len(next(iter(source.values())))
    if None not in decoding.start_tokens:
        return np.array([decoding.start_tokens] * count)
    with generator.start(source, capacity=len(decoding.start_tokens)) as sequences:
        return np.array(_begin(sequences, decoding, count))


def _begin(sequences: Sequences, decoding: Decoding, count: int) -> list[list[int]]:
    """Each row's start tokens. Those before a language that is left to the model are fed, to find it."""
    start, found = decoding.start_tokens, [0] * count
    if not start:
        raise ModelError("The task does not say which token the decoder starts with")
    if None in start:
        logits = sequences.feed(np.array([start[: start.index(None)]] * count), last_only=True)
        languages = np.array(sorted(decoding.languages.values()))
        found = languages[logits[:, -1, languages].argmax(axis=1)].tolist()
    return [[language if token is None else token for token in start] for language in found]


def _source_tokens(source: Arrays, count: int) -> list[list[int]]:
    if "input_ids" not in source:
        return [[]] * count
    masks = source.get("attention_mask", np.ones_like(source["input_ids"]))
    return [tokens[mask != 0].tolist() for tokens, mask in zip(source["input_ids"], masks, strict=True)]


def _left_padded(rows: list[list[int]], pad_token: int) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max(), 0, -1) <= lengths[:, None]
    tokens = np.full(mask.shape, pad_token, np.int64)
    tokens[mask] = np.concatenate(rows)
    return tokens, mask
