"""The stages that measure generation as a whole. They do not judge, so a new tolerance runs nothing."""

import gc
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, cast

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.conversion.speed.latency import clock_for
from pipeline.conversion.speed.tokens import load_signatures, opened, token_latencies_ms
from pipeline.conversion.validate.generation.continuations import Continuation, side_by_side
from pipeline.conversion.validate.generation.record_stage import CONTINUATIONS, TRIALS
from pipeline.conversion.validate.generation.streaming import compare, spool_truth
from pipeline.conversion.validate.generation.trials import read_trials
from pipeline.core.backends import TRAITS
from pipeline.core.tasks import Generating
from pipeline.core.variants import BackendName
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.judging.figures import Metrics
from pipeline.runtime.runners.protocol import Runner
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class Streamed:
    metrics: Metrics
    continuations: list[Continuation]
    # Where the artifacts themselves ran:
    validated_on: str | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True, kw_only=True)
class CheckGeneration(ModelStage[Streamed]):
    """Steps the lowered graphs through the trials on the CPU, rounding wherever they say so."""

    name: ClassVar[str] = "check"
    libraries: ClassVar[tuple[str, ...]] = (*ModelStage.libraries, "onnxruntime")

    task: Generating
    signatures: Mapping[str, Artifact]
    graphs: Mapping[str, Artifact]
    recorded: Artifact  # trials/ and continuations/
    preprocess: Artifact

    def run(self, workspace: Workspace) -> Streamed:
        from pipeline.runtime.runners.emulation import faithful_session

        truth, runs = self._truth(workspace), {}
        with ExitStack() as stack:
            for name, files in self.graphs.items():
                (scratch := workspace.scratch / name).mkdir()
                session = faithful_session(workspace.open(files), scratch, workspace.threads)
                runs[name] = stack.enter_context(closing(session))
            return self._measure(
                workspace, Generator(load_signatures(workspace, self.signatures), runs), truth
            )

    def _truth(self, workspace: Workspace) -> Path:
        from pipeline.conversion.checkpoint.generation.original import last_logits
        from pipeline.conversion.checkpoint.loading import load_network, torch_threads

        (folder := workspace.scratch / "truth").mkdir()
        graph = self.task.graphs[0]
        signature = load_signatures(workspace, self.signatures)[graph]
        with self.open_source(workspace) as source, torch_threads(workspace.threads):
            original = partial(last_logits, load_network(replace(source, graph=graph), signature).model)
            spool_truth(original, read_trials(workspace.open(self.recorded) / TRIALS), folder)
        del original
        gc.collect()  # a module refers to itself
        return folder

    def _measure(self, workspace: Workspace, generator: Generator, truth: Path) -> Streamed:
        recorded, assets = workspace.open(self.recorded), workspace.open(self.preprocess)
        metrics = compare(generator, read_trials(recorded / TRIALS), truth)
        if any(
            figures.problem
            for each in (metrics.outputs, *metrics.shapes.values())
            for figures in each.values()
        ):
            return Streamed(metrics, [])
        return Streamed(
            metrics, side_by_side(recorded / CONTINUATIONS, generator, self.task.decoding, assets)
        )


@dataclass(frozen=True, kw_only=True)
class ValidateGeneration(CheckGeneration):
    """The same with the artifacts themselves, on their own hardware. `graphs` then holds those too."""

    name: ClassVar[str] = "validate"
    libraries: ClassVar[tuple[str, ...]] = ModelStage.libraries

    backend: BackendName
    gpu: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)

    def library_versions(self) -> dict[str, str | None]:
        return super().library_versions() | TRAITS[self.backend].versions_that_run_it()

    def run(self, workspace: Workspace) -> Streamed:
        truth, first = self._truth(workspace), next(read_trials(workspace.open(self.recorded) / TRIALS))
        open_with = partial(opened, workspace, self.backend, self.signatures, self.graphs)
        is_threaded = TRAITS[self.backend].runs_on_cpu and workspace.threads > 1  # the clock sees one thread
        with ExitStack() as stack:
            generator = stack.enter_context(open_with(workspace.threads))
            streamed = self._measure(workspace, generator, truth)
            runs_on = cast(Runner, generator.runs[self.task.graphs[-1]]).runs_on
            if is_threaded:
                stack.close()
                generator = stack.enter_context(open_with(1))
            [token_ms] = token_latencies_ms([generator], first, clock_for(self.backend))
        return replace(streamed, validated_on=runs_on, tokens_per_second=1000 / token_ms)
