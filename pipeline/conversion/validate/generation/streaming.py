"""Stepping a variant through the trials, and comparing its logits with PyTorch's as they come."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.conversion.validate.generation.trials import Trial
from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError
from pipeline.core.tasks import ONLY_GRAPH, STEP_DECODER
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.judging.comparison import kl_divergences, log_probabilities
from pipeline.runtime.judging.figures import Figures, Metrics
from pipeline.runtime.runners.protocol import LOGITS

STEPS = "steps through the cache"
_SAME = 0.01  # between the logits of two equal calls, since an engine need not add in one order
# From an unpadded text, an encoder's sample and a count: the logits after that many last tokens.
Original = Callable[[np.ndarray, Arrays, int], np.ndarray]


def spool_truth(original: Original, trials: Iterable[Trial], folder: Path) -> None:
    """To scratch files, so that PyTorch and the variant are never in memory together."""
    for number, trial in enumerate(trials):
        for row in np.flatnonzero(trial.compared.any(axis=1)):
            tokens = trial.tokens[row][trial.mask[row] != 0]
            source = {name: array[row : row + 1] for name, array in trial.source.items()}
            np.save(folder / f"{number}-{row}.npy", original(tokens, source, int(trial.compared[row].sum())))


def compare(generator: Generator, trials: Iterable[Trial], truth: Path) -> Metrics:
    tallies: dict[str, _Tally] = defaultdict(_Tally)
    for number, trial in enumerate(trials):
        width = trial.tokens.shape[1]
        for column, logits in _logits(generator, trial):
            for row in np.flatnonzero(trial.compared[:, column]):
                following = trial.tokens[row, column + 1] if column + 1 < width else None
                # Mapped anew for each token, since the pages that were read stay with a mapping.
                expected = np.load(truth / f"{number}-{row}.npy", mmap_mode="r")[column - width]
                token = _compared(logits[row], expected, following)
                tallies[trial.case].add(token)
                if not trial.case and column >= trial.prompt:
                    tallies[STEPS].add(token)
        if not number:
            _require_same_last_logits(generator, trial)
    figures = {case: {LOGITS: tally.figures()} for case, tally in tallies.items()}
    outputs = figures.pop("")
    return Metrics(samples=tallies[""].tokens, outputs=outputs, shapes=figures)


def _require_same_last_logits(generator: Generator, trial: Trial) -> None:
    """`generate` asks only for a prompt's last logits, which a runner may fetch in a way of its own."""

    def last(*, alone: bool) -> np.ndarray:
        with generator.start(trial.source, capacity=trial.prompt) as sequences:
            tokens, mask = trial.tokens[:, : trial.prompt], trial.mask[:, : trial.prompt]
            return sequences.feed(tokens, mask, last_only=alone)[:, -1]

    if not np.allclose(last(alone=True), last(alone=False), rtol=_SAME, atol=_SAME, equal_nan=True):
        raise ModelError(
            "A prompt's last logits change when they are fetched alone, as `generate` fetches them",
            "The fault is in the backend, and not in the model. Use another target.",
        )


def _logits(generator: Generator, trial: Trial) -> Iterator[tuple[int, np.ndarray]]:
    """Each column, and the logits after it."""
    width = trial.tokens.shape[1]
    try:
        if trial.last_call:
            step = generator.runs[STEP_DECODER if generator.has_encoder else ONLY_GRAPH]
            yield width - 1, step(trial.last_call)[LOGITS][:, -1]
            return
        with generator.start(trial.source, capacity=width) as sequences:
            for start, end in zip(
                (0, *range(trial.prompt, width)), range(trial.prompt, width + 1), strict=True
            ):
                logits = sequences.feed(trial.tokens[:, start:end], trial.mask[:, start:end])
                if logits.shape[:2] != (len(trial.tokens), end - start):
                    raise ModelError(f"It gave logits of shape {list(logits.shape)} for {end - start} tokens")
                yield from enumerate(logits.swapaxes(0, 1), start)
    except ModelError as error:
        where = f"At the {trial.case}" if trial.case else "On the validation set"
        raise ModelError(
            f"{where} ({len(trial.tokens)} × {width} tokens): {error.cause}", error.remedy
        ) from error


@dataclass(frozen=True)
class _Token:
    problem: str | None = None
    kl: float = 0.0
    agrees: bool = False
    losses: tuple[float, float] | None = None  # the variant's and PyTorch's, on the token that follows


def _compared(actual: np.ndarray, expected: np.ndarray, following: int | None) -> _Token:
    if actual.shape != expected.shape:
        return _Token(f"has {actual.size} scores for a token, and the reference {expected.size}")
    if not np.isfinite(expected.max()):
        return _Token("is NaN in the reference itself, so the model or its data is at fault")
    if not np.isfinite(actual.max()):
        return _Token("has NaN or infinity where the reference has none")
    ours, theirs = log_probabilities(actual), log_probabilities(expected)
    losses = None if following is None else (-ours[following], -theirs[following])
    return _Token(None, float(kl_divergences(ours, theirs)), bool(ours.argmax() == theirs.argmax()), losses)


class _Tally:
    def __init__(self) -> None:
        self.problem: str | None = None
        self.tokens = self.agreed = self.followed = 0
        self.kl, self.losses = 0.0, np.zeros(2)

    def add(self, token: _Token) -> None:
        self.problem = self.problem or token.problem
        self.tokens += 1
        self.kl += token.kl
        self.agreed += token.agrees
        if token.losses:
            self.followed += 1
            self.losses += token.losses

    def figures(self) -> Figures:
        if self.problem:
            return Figures(problem=self.problem)
        with np.errstate(all="ignore"):
            ours, theirs = (_if_finite(each) for each in np.exp(self.losses / self.followed))
        return Figures(
            samples=self.tokens,
            logits=True,
            kl=_if_finite(self.kl / self.tokens),
            top1_agreement=self.agreed / self.tokens,
            perplexity=ours,
            reference_perplexity=theirs,
        )


def _if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
