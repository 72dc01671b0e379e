"""The texts that a variant is stepped through, and how each is cut into a prompt and single tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from pipeline.core.batches import Arrays, Batch, read_batches, write_batches
from pipeline.runtime.generation.sequences import Generator

LONGEST_TEXT = 128  # of an ordinary trial, in tokens
_ROWS = 4  # the logits of a whole batch are in memory at once
_STEPPED_SHARE = 4  # one token in this many is fed alone
_PADDING = 3
_SHORT = 8
_COMPARED_OF_LONG = 64


@dataclass(frozen=True)
class Text:
    tokens: np.ndarray
    source: Arrays = field(default_factory=dict)  # one sample of an encoder's inputs
    given: int = 1  # the first tokens, of which only the last predicts anything


@dataclass(frozen=True)
class Trial:
    """One batch, padded on the left. Its first `prompt` columns are fed together, and the rest one by one."""

    case: str  # empty for the validation set
    tokens: np.ndarray
    mask: np.ndarray
    compared: np.ndarray  # whether the logits after a token count
    prompt: int
    source: Arrays = field(default_factory=dict)
    # A step's inputs for the last token, with PyTorch's cache. It stands in for hundreds of steps.
    last_call: Arrays = field(default_factory=dict)


def trial_of(
    case: str, texts: Sequence[Text], generator: Generator, prompt: int, width: int = 0, pad_token: int = 0
) -> Trial:
    """Texts that only fill the smallest batch are not compared."""
    rows = list(islice(cycle(texts), max(len(texts), generator.batch.start)))
    lengths = np.array([len(text.tokens) for text in rows])[:, None]
    to_the_end = np.arange(max(width, lengths.max()), 0, -1)
    mask = to_the_end <= lengths
    tokens = np.full(mask.shape, pad_token, np.int64)
    tokens[mask] = np.concatenate([text.tokens for text in rows])
    compared = to_the_end <= lengths + 1 - np.array([text.given for text in rows])[:, None]
    compared[len(texts) :] = False
    source = {name: np.concatenate([text.source[name] for text in rows]) for name in rows[0].source}
    return Trial(case, tokens, mask.astype(np.int64), compared, prompt, source)


def longest_prompt(generator: Generator) -> int:
    return generator.next_call(generator.batch.start, 0, generator.context)[1]


def within(texts: Iterable[np.ndarray], longest: int, tokens: int) -> list[Text]:
    """The first texts, cut, until they have this many tokens."""
    taken: list[Text] = []
    for text in texts:
        if tokens <= 0 and len(taken) > 1:
            break
        taken.append(Text(text[:longest]))
        tokens -= len(taken[-1].tokens)
    return taken


def decoder_trials(texts: Sequence[Text], generator: Generator, pad_token: int) -> Iterator[Trial]:
    """The validation set, a batch with much padding, and the largest batch."""
    most, limit = generator.batch[-1], longest_prompt(generator)
    size, ordered = min(max(_ROWS, generator.batch.start), most), sorted(texts, key=lambda t: len(t.tokens))
    for start in range(0, len(ordered), size):
        rows = ordered[start : start + size]
        width, shortest = len(rows[-1].tokens), len(rows[0].tokens)
        steps = min(max(width // _STEPPED_SHARE, 1), shortest - 1)
        yield trial_of("", rows, generator, width - steps, pad_token=pad_token)

    width = min(2 * _SHORT, limit + 2, generator.context)
    lengths = (max(width - _PADDING * (1 + row % _ROWS), min(3, width - 1)) for row in range(size))
    rows = [Text(run_on(texts, length, row)) for row, length in enumerate(lengths)]
    steps = min(len(row.tokens) - 1 for row in rows)
    yield trial_of("left-padded batch", rows, generator, min(width - steps, limit), width, pad_token)

    width = min(_SHORT, limit)
    rows = [Text(run_on(texts, width, row)) for row in range(most)]
    yield of_its_ends(trial_of("largest batch", rows, generator, max(width - 2, 1)))


def of_its_ends(trial: Trial) -> Trial:
    """Only its first and its last row are compared, since PyTorch takes them one by one."""
    trial.compared[1:-1] = False
    return trial


def longest_prompt_trial(text: Text, generator: Generator) -> Trial:
    """`text` fills the context."""
    prompt = longest_prompt(generator)
    cut = Text(text.tokens[: prompt + 2], text.source, max(prompt + 3 - _COMPARED_OF_LONG, 1))
    return trial_of("longest prompt", [cut], generator, prompt)


def run_on(texts: Sequence[Text], length: int, first: int = 0) -> np.ndarray:
    """The texts one after another, as often as it takes."""
    first %= len(texts)
    return np.resize(np.concatenate([text.tokens for text in (*texts[first:], *texts[:first])]), length)


def write_trials(folder: Path, trials: Iterable[Trial]) -> None:
    def batch(trial: Trial) -> Batch:
        arrays = {"tokens": trial.tokens, "mask": trial.mask, "compared": trial.compared}
        arrays |= {f"source/{name}": array for name, array in trial.source.items()}
        arrays |= {f"call/{name}": array for name, array in trial.last_call.items()}
        size = len(trial.tokens)
        return Batch(trial.case, arrays | {"prompt": np.array([trial.prompt])}, size, size)

    write_batches(folder, map(batch, trials))


def read_trials(folder: Path) -> Iterator[Trial]:
    for batch in read_batches(folder):
        arrays = batch.arrays
        source, call = (
            {name.removeprefix(part): array for name, array in arrays.items() if name.startswith(part)}
            for part in ("source/", "call/")
        )
        prompt = int(arrays["prompt"][0])
        yield Trial(batch.name, arrays["tokens"], arrays["mask"], arrays["compared"], prompt, source, call)
