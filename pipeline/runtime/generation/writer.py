"""Prompts in and new texts out: reading them, sharing them among batches, and checking that they fit."""

import warnings
from collections.abc import Generator as Stream
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.core.batches import Arrays
from pipeline.core.errors import SampleError
from pipeline.core.tasks import ENCODER, ONLY_GRAPH, Decoding
from pipeline.runtime.generation.options import Options, checked, in_language, sampling_of
from pipeline.runtime.generation.prompts import Reader, is_conversation
from pipeline.runtime.generation.search import steps
from pipeline.runtime.generation.sequences import Generator

Pieces = Stream[str, None, None]
_Steps = Stream[dict[int, int], None, None]

_READ_AHEAD = 128  # prompts, among which those of like length share a batch


class _Prompt(NamedTuple):
    number: int
    tokens: list[int]  # a decoder's
    source: Arrays  # an encoder's
    continued: list[int]  # the tokens of the text that the new one goes on from

    @property
    def size(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.source.values()] or [(len(self.tokens),)]


class Writer:
    """Each call has a cache of its own, so calls from several threads do not meet."""

    def __init__(self, generator: Generator, decoding: Decoding, preprocess: Path) -> None:
        self._generator, self._decoding = generator, decoding
        first = generator.signatures[ENCODER if generator.has_encoder else ONLY_GRAPH]
        self._reader = Reader(preprocess, first)

    def tokens(self, prompts: Sequence[Any], options: Options) -> list[list[int]]:
        return [tokens for _, tokens in self._answers(prompts, checked(options))]

    def texts(self, prompts: Sequence[Any], options: Options) -> list[str]:
        tokenizer, ends = self._reader.tokenizer, self._decoding.end_tokens
        return [
            "".join(tokenizer.pieces((token for token in tokens if token not in ends), continued))
            for continued, tokens in self._answers(prompts, checked(options))
        ]

    def pieces(self, prompt: Any, options: Options) -> Pieces:
        """A bad prompt is refused now, and the model runs only when a piece is asked for."""
        options, tokenizer = checked(options), self._reader.tokenizer
        read = self._read(prompt, 0, options, "The prompt")
        made, ends = self._steps([read], options), self._decoding.end_tokens

        def stream() -> Pieces:
            with closing(made):
                yield from tokenizer.pieces((step[0] for step in made if step[0] not in ends), read.continued)

        return stream()

    def close(self) -> None:
        self._reader.close()

    def _answers(self, prompts: Sequence[Any], options: Options) -> Iterator[tuple[list[int], list[int]]]:
        for start in range(0, len(prompts), _READ_AHEAD):
            read = [
                self._read(prompt, number, options, f"prompts[{number}]" if prompts[1:2] else "The prompt")
                for number, prompt in enumerate(prompts[start : start + _READ_AHEAD], start)
            ]
            made: dict[int, list[int]] = {prompt.number: [] for prompt in read}
            for batch in self._batches(read, options):
                for chosen in self._steps(batch, options):
                    for row, token in chosen.items():
                        made[batch[row].number].append(token)
            yield from ((prompt.continued, made[prompt.number]) for prompt in read)

    def _read(self, prompt: Any, number: int, options: Options, where: str) -> _Prompt:
        try:
            if self._generator.has_encoder:
                self._require_room(
                    len(in_language(self._decoding, options.get("language")).start_tokens), options
                )
                return _Prompt(number, [], self._reader.encoder_inputs(prompt, options), [])
            tokens = self._reader.tokens(prompt, options)
            self._require_room(len(tokens), options)
            return _Prompt(number, tokens, {}, [] if is_conversation(prompt) else tokens)
        except SampleError as error:
            raise error.at(where) from None

    def _require_room(self, taken: int, options: Options) -> None:
        context, new = self._generator.context, options.get("max_new_tokens") or 1
        if taken + new > context:
            first = f"Set max_new_tokens to {context - taken} or less" if taken < context else "Shorten it"
            raise SampleError(
                f"{taken} tokens and {new} new ones do not fit in the release's context of {context}",
                f"{first}, or widen `dims` and run again.",
            )

    def _batches(self, prompts: list[_Prompt], options: Options) -> Iterator[list[_Prompt]]:
        # A decoder's padding takes up context, which a sequence with no limit of its own may need.
        pads = self._reader.pads and (self._generator.has_encoder or options.get("max_new_tokens"))
        most = self._generator.batch.stop - 1
        for _, alike in groupby(sorted(prompts, key=lambda p: p.size), lambda p: pads or p.size):
            group = list(alike)
            yield from (group[start : start + most] for start in range(0, len(group), most))

    def _steps(self, batch: list[_Prompt], options: Options) -> _Steps:
        decoding, most = in_language(self._decoding, options.get("language")), options.get("max_new_tokens")
        inputs = (
            self._reader.batched([prompt.source for prompt in batch], decoding.pad_token)
            if self._generator.has_encoder
            else [prompt.tokens for prompt in batch]
        )
        numbers = [prompt.number for prompt in batch]
        made = steps(self._generator, decoding, inputs, most, sampling_of(options), numbers)
        return made if most else self._warning_if_cut(made)

    def _warning_if_cut(self, made: _Steps) -> _Steps:
        with closing(made):
            for chosen in made:
                yield chosen
        if not set(chosen.values()) <= set(self._decoding.end_tokens):
            warnings.warn(
                f"A text was cut off, since it filled the release's context of {self._generator.context} "
                "tokens. Give max_new_tokens, or widen `dims` and run again.",
                RuntimeWarning,
                stacklevel=2,
            )
