"""How long one token takes, through the cache."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager

from pipeline.conversion.speed.latency import Clock
from pipeline.conversion.validate.generation.trials import Trial
from pipeline.core.signature import Signature
from pipeline.core.variants import BackendName
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.runners.registry import get_backend
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

_PROMPT, _STEPS = 16, 8
_SECONDS_EACH = 0.2


@contextmanager
def opened(
    workspace: Workspace,
    backend: BackendName,
    signatures: Mapping[str, Artifact],
    artifacts: Mapping[str, Artifact],
    threads: int,
) -> Iterator[Generator]:
    """Each graph's files are laid out as those of a one-graph release."""
    with ExitStack() as stack:
        runs = {
            name: stack.enter_context(closing(get_backend(backend).open(workspace.open(files), threads)))
            for name, files in artifacts.items()
        }
        yield Generator(load_signatures(workspace, signatures), runs)


def load_signatures(workspace: Workspace, signatures: Mapping[str, Artifact]) -> dict[str, Signature]:
    return {name: Signature.load(workspace.open(files)) for name, files in signatures.items()}


def token_latencies_ms(generators: Sequence[Generator], trial: Trial, clock: Clock) -> list[float]:
    """Of a step of the smallest batch, after a short prompt. As in `latencies_ms`, the best turn counts."""
    rounds = [[_take_turn(generator, trial, clock) for generator in generators]]
    enough = clock() + _SECONDS_EACH * len(generators)
    while len(rounds) < 2 or clock() < enough:
        rounds.append([_take_turn(generator, trial, clock) for generator in generators])
    return [1000 * min(turns) for turns in zip(*rounds, strict=True)]


def _take_turn(generator: Generator, trial: Trial, clock: Clock) -> float:
    rows, steps = generator.batch.start, min(_STEPS, generator.context - 1)
    prompt = min(_PROMPT, trial.prompt, generator.context - steps)
    tokens = trial.tokens[-rows:].take(range(prompt + steps), axis=1, mode="wrap")
    source = {name: array[-rows:] for name, array in trial.source.items()}
    with generator.start(source, capacity=prompt + steps) as sequences:
        sequences.feed(tokens[:, :prompt], last_only=True)
        start = clock()
        for column in range(prompt, prompt + steps):
            sequences.feed(tokens[:, column : column + 1], last_only=True)
        return (clock() - start) / steps
