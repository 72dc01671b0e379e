"""Recording the calls that generation makes, as the samples of each graph."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from pipeline.conversion.validate.generation.trials import Text, Trial, longest_prompt, trial_of
from pipeline.core.batches import Arrays, Batch, write_batches
from pipeline.core.signature import DimRange
from pipeline.core.tasks import ENCODER, FIRST_DECODER, ONLY_GRAPH
from pipeline.runtime.generation.sequences import Generator

Call = tuple[str, Batch]  # a graph, and its inputs

_FEW_TOKENS = 8
_PIECE = 128  # the logits of this many tokens are in memory at once


class _RecordedError(Exception):
    """The last call has been seen, and its answer is of no use."""


def calls_of(generator: Generator, trial: Trial, name: str = "") -> list[Call]:
    calls: list[Call] = []
    count, size = int(trial.compared.any(axis=1).sum()), len(trial.tokens)
    width = trial.tokens.shape[1]

    def recording(graph: str, inputs: Arrays) -> Arrays:
        calls.append((graph, Batch(name, inputs, count, size)))
        if graph != ENCODER and sequences.length + inputs["input_ids"].shape[1] == width:
            raise _RecordedError
        return generator.runs[graph](inputs)

    recorder = replace(generator, runs={graph: partial(recording, graph) for graph in generator.runs})
    with suppress(_RecordedError), recorder.start(trial.source) as sequences:
        sequences.feed(trial.tokens[:, : trial.prompt], last_only=True)
        for column in range(trial.prompt, width):
            sequences.feed(trial.tokens[:, column : column + 1])
    return calls


def short_calls(generator: Generator, texts: Sequence[Text], length: int = _FEW_TOKENS) -> Iterator[Call]:
    """For each text a prompt and a step. None is padded: what a graph gives there has no right answer."""
    for text in texts:
        yield from _prompt_and_step(generator, [text], length)


def corner_calls(generator: Generator, texts: Sequence[Text]) -> list[Call]:
    """Small ones, for which the outputs can be stored. The trials reach the largest sizes."""
    cases = {"min": ([texts[0]], 1)}
    if 2 in generator.batch:
        cases["batch-of-2"] = ([texts[-1], replace(texts[0], source=texts[-1].source)], _FEW_TOKENS // 2)
    corners = []
    for case, (rows, length) in cases.items():
        calls = _prompt_and_step(generator, rows, length)
        names = [case] * len(calls) if generator.has_encoder else [f"prompt-{case}", f"step-{case}"]
        corners += [(graph, replace(b, name=name)) for (graph, b), name in zip(calls, names, strict=True)]
    return corners


def _prompt_and_step(generator: Generator, texts: Sequence[Text], length: int) -> list[Call]:
    prompt = min(length, longest_prompt(generator), generator.context - 1)
    rows = [Text(text.tokens.take(range(prompt + 1), mode="wrap"), text.source) for text in texts]
    return calls_of(generator, trial_of("", rows, generator, prompt))


def whole_calls(generator: Generator, texts: Iterable[Text], step_bytes: int) -> Iterator[Call]:
    """Each text as a prompt. Where steps have their own graph, also as many of them as fit in the bytes."""
    texts = list(texts)
    for text in texts:
        prompt = min(len(text.tokens), longest_prompt(generator))
        yield from calls_of(
            generator, trial_of("", [Text(text.tokens[:prompt], text.source)], generator, prompt)
        )
    for number, text in enumerate(texts if generator.has_encoder else ()):
        if step_bytes <= 0:
            return
        length = 1 + number * 7 % max(len(text.tokens) - 1, 1)  # from all over the outputs
        graph, step = _prompt_and_step(_taking_any_length(generator), [text], length)[-1]
        step_bytes -= sum(array.nbytes for array in step.arrays.values())
        yield graph, step


def fullest_cache_trial(text: Text, generator: Generator) -> Trial:
    """`text` fills the context."""
    trial = trial_of(
        "fullest cache", [replace(text, given=len(text.tokens))], generator, len(text.tokens) - 1
    )
    _, last = calls_of(_taking_any_length(generator), trial)[-1]
    return replace(trial, last_call=last.arrays)


def _taking_any_length(generator: Generator) -> Generator:
    """PyTorch is not bound to the profiles, and need not go one token at a time."""
    graph, most = (FIRST_DECODER, generator.context - 1) if generator.has_encoder else (ONLY_GRAPH, _PIECE)
    signature = generator.signatures[graph]
    new = next(spec.shape[1] for spec in signature.inputs if spec.name == "input_ids")
    if isinstance(new, int):
        return generator
    profiles = tuple({**profile, new: DimRange(1, 1, most)} for profile in signature.profiles)
    return replace(
        generator, signatures={**generator.signatures, graph: replace(signature, profiles=profiles)}
    )


def write_calls(out: Path, folder: str, graphs: Iterable[str], calls: Iterable[Call]) -> None:
    """Each graph's calls as the batches in `<graph>/<folder>/`."""
    recorded = list(calls)
    for graph in graphs:
        own = (batch for name, batch in recorded if name == graph)
        write_batches(out / graph / folder, (replace(b, name=b.name or str(n)) for n, b in enumerate(own)))
