"""The stage that runs PyTorch on the user's samples, for each graph's calls and for the trials."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np

from pipeline.conversion.checkpoint.model_stage import ModelStage
from pipeline.conversion.data.samples_stage import CALIBRATION_CALLS
from pipeline.conversion.validate.generation import calls, trials
from pipeline.conversion.validate.generation.continuations import save_originals
from pipeline.conversion.validate.generation.trials import Text, Trial
from pipeline.core.batches import Arrays, read_batches
from pipeline.core.signature import Signature
from pipeline.core.tasks import Generating
from pipeline.runtime.generation.search import generate_tokens, start_tokens
from pipeline.runtime.generation.sequences import Generator
from pipeline.scheduler.workspace import Workspace
from pipeline.store.artifact import Artifact

TRIALS, CONTINUATIONS = "trials", "continuations"
_FEW_TEXTS = 4
_REHEARSED_TEXTS, _REHEARSED_TOKENS = 8, 32
_NEW_TOKENS = 48  # of an encoder-decoder's output
_STEP_BYTES = 1 << 28  # each step of an encoder-decoder holds the keys of all that was encoded


@dataclass(frozen=True, kw_only=True)
class RecordCalls(ModelStage[None]):
    """Writes `trials/`, `continuations/` and, in a folder named after each graph, its sets of samples."""

    name: ClassVar[str] = "reference"

    task: Generating
    signatures: Mapping[str, Artifact]
    samples: Artifact  # a decoder's texts, or an encoder's inputs
    calibration_tokens: int
    validation_tokens: int

    def run(self, workspace: Workspace) -> None:
        from pipeline.conversion.checkpoint.generation.original import runs_of
        from pipeline.conversion.checkpoint.loading import torch_threads

        signatures = {name: Signature.load(workspace.open(files)) for name, files in self.signatures.items()}
        samples, out = workspace.open(self.samples), workspace.out
        with self.open_source(workspace) as source, torch_threads(workspace.threads):
            runs = runs_of(source, signatures)
            generator = Generator(signatures, runs)
            if (samples / "calibration").is_dir():
                texts = self._texts(generator, samples / "calibration", self.calibration_tokens)
                few = calls.short_calls(generator, texts[:_REHEARSED_TEXTS], _REHEARSED_TOKENS)
                calls.write_calls(out, "calibration", runs, calls.whole_calls(generator, texts, _STEP_BYTES))
                calls.write_calls(out, CALIBRATION_CALLS, runs, few)
                calls.write_calls(out, "calibration-shapes", runs, calls.corner_calls(generator, texts))
            texts = self._texts(
                generator, samples / "validation", self.validation_tokens, trials.LONGEST_TEXT
            )
            calls.write_calls(out, "validation", runs, calls.short_calls(generator, texts[:_FEW_TEXTS]))
            calls.write_calls(out, "shapes", runs, calls.corner_calls(generator, texts))
            trials.write_trials(out / TRIALS, self._trials(generator, texts, samples / "shapes"))
            save_originals(out / CONTINUATIONS, generator, self.task.decoding, texts)

    def _texts(
        self, generator: Generator, folder: Path, tokens: int, longest: int | None = None
    ) -> list[Text]:
        rows = (
            {name: array[row : row + 1] for name, array in batch.arrays.items()}
            for batch in read_batches(folder)
            for row in range(batch.count)
        )
        if generator.has_encoder:
            return [self._answer(generator, source) for source in rows]
        limit = trials.longest_prompt(generator)
        # Batches come by length, and the first few must be of all lengths.
        texts = [row["input_ids"][0] for row in rows]
        drawn = (texts[number] for number in np.random.default_rng(0).permutation(len(texts)))
        return trials.within(drawn, min(longest or limit, limit), tokens)

    def _answer(self, generator: Generator, source: Arrays) -> Text:
        """PyTorch's own greedy output, on which a variant is then teacher-forced."""
        decoding = self.task.decoding
        filled = {name: array.repeat(generator.batch.start, axis=0) for name, array in source.items()}
        start = start_tokens(generator, decoding, filled)[0]
        known = msgspec.structs.replace(decoding, start_tokens=tuple(start.tolist()))
        [new] = generate_tokens(generator, known, source, min(_NEW_TOKENS, generator.context - len(start)))
        return Text(np.array([*start, *new]), source, len(start))

    def _trials(self, generator: Generator, texts: list[Text], corners: Path) -> Iterator[Trial]:
        if generator.has_encoder:
            yield from (trials.trial_of("", [text], generator, text.given) for text in texts)
            yield from _at_the_encoders_corners(generator, texts[0], corners)
        else:
            yield from trials.decoder_trials(texts, generator, self.task.decoding.pad_token)
        full = Text(trials.run_on(texts, generator.context), texts[0].source)
        yield trials.longest_prompt_trial(full, generator)
        yield calls.fullest_cache_trial(full, generator)


def _at_the_encoders_corners(generator: Generator, text: Text, corners: Path) -> Iterator[Trial]:
    tokens = text.tokens[: text.given + 8]
    for batch in read_batches(corners):
        sources = ({name: a[row : row + 1] for name, a in batch.arrays.items()} for row in range(batch.size))
        rows = [Text(tokens, source, text.given) for source in islice(sources, generator.batch[-1])]
        yield trials.of_its_ends(
            trials.trial_of(f"encoder's {batch.name} shape", rows, generator, text.given)
        )
