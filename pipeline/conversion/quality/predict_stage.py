"""The stages that run a model over the labelled samples, and keep what the metric needs of each answer.

Each returns the score, or None for a metric that only compares two models. None of them knows a limit.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import ClassVar

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.conversion.quality.metrics.rows import save_rows
from pipeline.conversion.quality.metrics.scoring import Scoring
from pipeline.conversion.validate.original import as_a_function
from pipeline.core.backends import TRAITS
from pipeline.core.batches import Batch, Run, read_batches
from pipeline.core.installed import installed_version
from pipeline.core.labels import read_labels
from pipeline.core.signature import Signature
from pipeline.core.task_metrics import Marks
from pipeline.core.tasks import Decoding
from pipeline.core.variants import BackendName
from pipeline.runtime.generation.search import generate_tokens
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.generation.text import Tokenizer
from pipeline.runtime.runners.registry import get_backend
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

PREDICT = "predict"


@dataclass(frozen=True)
class Questions:
    samples: Artifact  # batches, with their labels
    scoring: Scoring
    signatures: Mapping[str, Artifact]  # of the graphs that answer: one, unless they generate
    has_labels: bool = True
    decoding: Decoding | None = None  # of an encoder-decoder, which answers with a text
    tokenizer: Artifact = field(default_factory=Artifact)  # for that text

    @property
    def library_versions(self) -> dict[str, str | None]:
        return {name: installed_version(name) for name in self.scoring.libraries}

    def loaded_signatures(self, workspace: Workspace) -> dict[str, Signature]:
        return {name: Signature.load(workspace.open(files)) for name, files in self.signatures.items()}

    def put_to(self, workspace: Workspace, runs: Mapping[str, Run]) -> Marks | None:
        folder, rows = workspace.open(self.samples), []
        write = self._writer(workspace, runs, self.decoding) if self.decoding else None
        run = next(iter(runs.values()))
        with self.scoring.load(workspace) as scorer:
            answers = read_labels(folder)
            for batch in read_batches(folder):
                labels = next(answers) if self.has_labels else [None] * batch.count
                if write:
                    rows += scorer.reduce_texts(write(batch), labels)
                else:
                    rows += scorer.reduce(batch, run(batch.arrays), labels)
            save_rows(workspace.out, rows)
            return Marks(scorer.score(rows), scorer.guess(rows)) if self.has_labels else None

    def _writer(
        self, workspace: Workspace, runs: Mapping[str, Run], decoding: Decoding
    ) -> Callable[[Batch], list[str]]:
        """Greedy, by the loop that a release's `generate` goes through."""
        generator = Generator(self.loaded_signatures(workspace), runs)
        tokenizer, size = Tokenizer(workspace.open(self.tokenizer)), generator.batch[-1]

        def write(batch: Batch) -> list[str]:
            real = {name: array[: batch.count] for name, array in batch.arrays.items()}
            lots = ({k: v[at : at + size] for k, v in real.items()} for at in range(0, batch.count, size))
            answers = (tokens for lot in lots for tokens in generate_tokens(generator, decoding, lot, None))
            return ["".join(tokenizer.pieces(tokens)) for tokens in answers]

        return write


@dataclass(frozen=True, kw_only=True)
class PredictOriginal(ModelStage[Marks | None]):
    name: ClassVar[str] = PREDICT
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "onnxruntime")

    questions: Questions
    outputs: tuple[str | int, ...] = ()

    def library_versions(self) -> dict[str, str | None]:
        return super().library_versions() | self.questions.library_versions

    def run(self, workspace: Workspace) -> Marks | None:
        signatures = self.questions.loaded_signatures(workspace)
        with self.open_source(workspace) as source:
            if not self.questions.decoding:
                with as_a_function(source, signatures[self.graph], self.outputs, workspace) as run:
                    return self.questions.put_to(workspace, {self.graph: run})
            from pipeline.conversion.checkpoint.generation.original import runs_of
            from pipeline.conversion.checkpoint.loading import torch_threads

            with torch_threads(workspace.threads):
                return self.questions.put_to(workspace, runs_of(source, signatures))


@dataclass(frozen=True)
class PredictEmulated(Stage[Marks | None]):
    """Runs lowered graphs on the CPU, rounding wherever they say so."""

    name = PREDICT
    libraries = ("onnxruntime",)

    questions: Questions
    graphs: Mapping[str, Artifact]

    def library_versions(self) -> dict[str, str | None]:
        return super().library_versions() | self.questions.library_versions

    def run(self, workspace: Workspace) -> Marks | None:
        from pipeline.runtime.runners.emulation import faithful_session

        runs = {}
        with ExitStack() as stack:
            for name, files in self.graphs.items():
                (scratch := workspace.scratch / name).mkdir()
                session = faithful_session(workspace.open(files), scratch, workspace.threads)
                runs[name] = stack.enter_context(closing(session))
            return self.questions.put_to(workspace, runs)


@dataclass(frozen=True)
class PredictBuilt(Stage[Marks | None]):
    """Runs the artifacts themselves, on their own hardware."""

    name = PREDICT

    questions: Questions
    artifacts: Mapping[str, Artifact]  # each laid out as a one-graph release
    backend: BackendName
    gpu: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)  # with `gpu`: the hardware that it runs on

    def library_versions(self) -> dict[str, str | None]:
        return TRAITS[self.backend].versions_that_run_it() | self.questions.library_versions

    def run(self, workspace: Workspace) -> Marks | None:
        backend = get_backend(self.backend)
        with ExitStack() as stack:
            runs = {
                name: stack.enter_context(closing(backend.open(workspace.open(files), workspace.threads)))
                for name, files in self.artifacts.items()
            }
            return self.questions.put_to(workspace, runs)
