"""Choosing one sequence's next token from its logits, by the rules of its `Decoding`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from pipeline.core.errors import ModelError
from pipeline.core.tasks import Decoding


@dataclass(frozen=True)
class Sampling:
    """A draw from the `top_k` likeliest tokens, and from the fewest of those that have `top_p` together."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def draw(self, scores: np.ndarray, random: np.random.Generator) -> int:
        tokens = np.arange(len(scores))
        if self.top_k and self.top_k < len(scores):
            tokens = np.flatnonzero(scores >= np.partition(scores, -self.top_k)[-self.top_k])
        if self.top_p < 1:
            tokens = tokens[np.argsort(-scores[tokens])]
        total = np.exp((scores[tokens].astype(np.float64) - scores.max()) / self.temperature).cumsum()
        kept = total[np.searchsorted(total, self.top_p * total[-1])]
        return int(tokens[np.searchsorted(total, random.random() * kept, side="right")])


class Chooser:
    """It keeps what the rules need to know of earlier tokens, so that a step never reads them all again."""

    def __init__(
        self,
        decoding: Decoding,
        start: Sequence[int],
        source: Sequence[int],
        *,
        last: int | None,
        sampling: Sampling | None,
        number: int,
    ) -> None:
        """`last` is the length at which the caller stops, and `number` tells one seed's sequences apart."""
        self._decoding, self._last, self._sampling = decoding, last, sampling
        self._tokens = list(start)
        self._first = len(start) + (len(start) == 1 and decoding.forced_first_token is not None)
        self._min_length = (
            decoding.min_length if decoding.min_new_tokens is None else len(start) + decoding.min_new_tokens
        )
        self._suppressed = np.array(decoding.suppressed_tokens, np.intp)
        self._seen: np.ndarray | None = None  # for each token of the vocabulary
        self._banned = _Banned()
        self._banned.add(decoding.banned_sequences)
        self._banned.add(_ngrams(start, decoding.no_repeat_ngram_size))
        self._banned.add(_ngrams(source, decoding.encoder_no_repeat_ngram_size))
        if sampling:
            self._random = np.random.default_rng(np.random.SeedSequence(sampling.seed, spawn_key=(number,)))

    def choose(self, logits: np.ndarray) -> int:
        scores = self._scores(logits)
        token = int(scores.argmax())  # or the first NaN
        if not scores[token] < np.inf:
            raise ModelError(
                f"The model's logits are not finite after {len(self._tokens)} tokens",
                "Use a release in a wider precision.",
            )
        if self._sampling and scores[token] > -np.inf:
            token = self._sampling.draw(scores, self._random)
        self._tokens.append(token)
        if self._seen is not None:
            self._seen[token] = True
        if size := self._decoding.no_repeat_ngram_size:
            self._banned.add(_ngrams(self._tokens[-size:], size))
        return token

    def _scores(self, logits: np.ndarray) -> np.ndarray:
        """In the order of transformers' logits processors."""
        rules, length, scores = self._decoding, len(self._tokens), logits.astype(np.float32)
        if rules.repetition_penalty != 1:
            if self._seen is None:
                self._seen = np.isin(np.arange(len(scores)), self._tokens)
            seen, penalty = scores[self._seen], np.float32(rules.repetition_penalty)
            scores[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        _forbid(scores, self._banned.after(self._tokens))
        if length < self._min_length:
            _forbid(scores, rules.end_tokens)
        if length == 1 and rules.forced_first_token is not None:
            _force(scores, [rules.forced_first_token])
        if length + 1 == self._last and rules.forced_last_tokens:
            _force(scores, rules.forced_last_tokens)
        _forbid(scores, self._suppressed)
        if length == self._first:
            _forbid(scores, rules.suppressed_first_tokens)
        return scores


class _Banned:
    """Runs of tokens that may not be completed."""

    def __init__(self) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = defaultdict(set)
        self._lengths: set[int] = set()

    def add(self, runs: Iterable[Sequence[int]]) -> None:
        for *before, last in runs:
            self._endings[tuple(before)].add(last)
            self._lengths.add(len(before))

    def after(self, tokens: list[int]) -> list[int]:
        tails = (tuple(tokens[len(tokens) - length :]) for length in self._lengths if length <= len(tokens))
        return [token for tail in tails for token in self._endings.get(tail, ())]


def _ngrams(tokens: Sequence[int], size: int) -> Iterable[Sequence[int]]:
    return (tokens[start : start + size] for start in range(len(tokens) - size + 1)) if size else ()


def _forbid(scores: np.ndarray, tokens: Sequence[int] | np.ndarray) -> None:
    if len(tokens):
        places = np.asarray(tokens)
        scores[places[(places >= 0) & (places < len(scores))]] = -np.inf


def _force(scores: np.ndarray, tokens: Sequence[int]) -> None:
    scores[:] = -np.inf
    scores[list(tokens)] = 0
