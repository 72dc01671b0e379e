"""The cases with which a release proves itself on another machine."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path

from pipeline.conversion.release.golden.lookalikes import lookalikes
from pipeline.conversion.release.golden.made_up_cases import made_up_cases
from pipeline.conversion.release.golden.outlines import load_outlines, outline, save_outlines
from pipeline.core.batches import Run, count_samples, read_batches
from pipeline.core.signature import Signature
from pipeline.runtime.golden_cases import GoldenCase, read_case, write_case
from pipeline.runtime.judging.replay import FEWEST_SAMPLES, figures_on
from pipeline.runtime.preprocess.layout import Layout
from pipeline.scheduler.stage import Stage
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact


@dataclass(frozen=True)
class OutlineSamples(Stage[None]):
    """Writes the coarse figures that are all that made-up cases know of the user's data."""

    name = "outline"
    libraries = ("numpy",)

    signature: Artifact
    samples: Artifact  # calibration/, validation/ and shapes/

    def run(self, workspace: Workspace) -> None:
        layout, samples = Layout(Signature.load(workspace.open(self.signature))), workspace.open(self.samples)
        sets = [folder for name in ("calibration", "validation") if (folder := samples / name).is_dir()]
        larger, corners = max(sets, key=count_samples), list(read_batches(samples / "shapes"))
        inputs = layout.signature.inputs
        save_outlines(
            workspace.out, {s.name: outline(s, layout, read_batches(larger), corners) for s in inputs}
        )


@dataclass(frozen=True)
class Cases:
    can_prove: bool  # whether any output varies over them


@dataclass(frozen=True)
class MadeUpGolden(Stage[Cases]):
    """Writes cases of made-up inputs. It is not given the user's samples, so it cannot pass one on."""

    name = "golden"
    libraries = ("numpy", "onnxruntime")

    signature: Artifact
    outlines: Artifact
    real_outputs: Artifact  # only to tell whether the cases saturate the model
    exact: Artifact  # the graph in fp32
    # For a narrower precision: its graph, and this stage's result for fp32, which all variants share.
    variant: Artifact | None = None
    chosen: Artifact | None = None

    def run(self, workspace: Workspace) -> Cases:
        layout = Layout(Signature.load(workspace.open(self.signature)))
        ways = lookalikes(layout, load_outlines(workspace.open(self.outlines)))
        load_exact = cache(partial(_session, workspace, self.exact))  # a variant seldom needs it
        variant = _session(workspace, self.variant) if self.variant else load_exact()
        exact: Run = (lambda inputs: load_exact()(inputs)) if self.variant else variant
        chosen = sorted(workspace.open(self.chosen).glob("*.json")) if self.chosen else []
        real_outputs = read_batches(workspace.open(self.real_outputs))
        cases = made_up_cases(ways, layout, exact, variant, real_outputs, list(map(read_case, chosen)))
        return _write(workspace.out, cases)


@dataclass(frozen=True)
class SampledGolden(Stage[Cases]):
    """Writes cases of validation samples. Their errors one by one are in the manifest already."""

    name = "golden"
    libraries = ("onnxruntime",)

    inputs: Artifact  # batches in validation/ and shapes/
    reference: Artifact  # the outputs for those batches
    graph: Artifact

    def run(self, workspace: Workspace) -> Cases:
        sides = workspace.open(self.inputs), workspace.open(self.reference)
        run = _session(workspace, self.graph)
        cases = [case for case in _cases(*sides, "shapes") if not case.is_too_large]
        # The corners repeat the first samples, so only the largest of them counts.
        samples = max(case.batch_size for case in cases)
        for number, case in enumerate(islice(_cases(*sides, "validation"), 1, FEWEST_SAMPLES), start=1):
            if samples >= FEWEST_SAMPLES:
                break
            cases.append(replace(case, name=f"extra{number}"))
            samples += case.batch_size
        together = figures_on(cases, [run(case.inputs) for case in cases])
        errors = {name: e for name, each in together.items() if isinstance(e := each.signal_error, float)}
        return _write(workspace.out, [replace(case, signal_errors=errors) for case in cases])


def _cases(inputs: Path, reference: Path, part: str) -> Iterator[GoldenCase]:
    for batch, expected in zip(read_batches(inputs / part), read_batches(reference / part), strict=True):
        yield GoldenCase(batch.name, batch.arrays, expected.arrays, batch.size)


def _session(workspace: Workspace, graph: Artifact) -> Run:
    from pipeline.runtime.runners.emulation import faithful_session

    (scratch := workspace.scratch / graph.digest).mkdir(exist_ok=True)
    return faithful_session(workspace.open(graph), scratch, workspace.threads)


def _write(folder: Path, cases: list[GoldenCase]) -> Cases:
    for case in cases:
        write_case(folder, case)
    return Cases(any(case.signal_errors for case in cases))
