"""A release as a function of named arrays, whatever its backend."""

import os
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, Self, Unpack

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError, UnschedulableError
from pipeline.core.nesting import dotted
from pipeline.core.signature import Signature, TensorSpec
from pipeline.core.tasks import EncodeAndGenerate, Generating, Graph
from pipeline.runtime.checkout import check_out
from pipeline.runtime.generation.options import Options
from pipeline.runtime.generation.prompts import is_one_prompt, listed
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.generation.writer import Pieces, Writer
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.prediction.predictor import Predictor
from pipeline.runtime.preprocess.raw import Asked
from pipeline.runtime.recommendation import release_to_serve
from pipeline.runtime.runners.protocol import Runner
from pipeline.store import Buckets, open_store

_PREPROCESS = "assets/preprocess"


class LoadedRelease:
    """Call it with a dict of arrays, `predict` or `generate`. `close`, or a `with` block's end, frees it."""

    def __init__(
        self, manifest: Manifest, runners: Mapping[str, Runner], resources: ExitStack, folder: Path
    ) -> None:
        self.manifest = manifest
        signatures = {name: graph.signature for name, graph in manifest.graphs.items()}
        self.inputs = tuple(spec for signature in signatures.values() for spec in signature.inputs)
        self.runs_on = next(iter(runners.values())).runs_on
        self._graphs = {
            name: Graph([spec.name for spec in signature.inputs], partial(_run, runners[name], signature))
            for name, signature in signatures.items()
        }
        self._predictor = Predictor(manifest, self._graphs, folder)
        self.labels = self._predictor.labels
        self._writer: Writer | None = None
        self._untold_settings: tuple[str, ...] = ()
        if isinstance(manifest.task, Generating):
            writer = Writer(Generator(signatures, runners), manifest.task.decoding, folder / _PREPROCESS)
            self._writer = resources.enter_context(closing(writer))
            self._untold_settings = manifest.task.decoding.ignored
        self.close = weakref.finalize(self, resources.close)

    def __call__(self, inputs: Mapping[str, Any]) -> Arrays:
        """Arrays that the model does not take are ignored, so a tokenizer's result can be passed as it is.

        An input with a dotted name may be given under that name, or nested as the model's forward() takes it.
        """
        variant, names = self.manifest.variant, [spec.name for spec in self.inputs]
        self._require_open()
        if isinstance(self.manifest.task, EncodeAndGenerate):
            return self.manifest.task.run(self._graphs, {})  # which says to call `generate`
        if not isinstance(inputs, Mapping):
            remedy = f"Its keys are {', '.join(names)}. For raw data, call its `predict`."
            remedy = "For texts, call its `generate`." if self._writer else remedy
            raise ModelError(f"{variant} takes a dict of arrays", remedy)
        flat = dotted(inputs, names)
        given = {name: np.asarray(flat[name]) for name in names if name in flat}
        if not given and len(self._graphs) > 1:
            choices = (
                f"{', '.join(graph.inputs)} for its {name} graph" for name, graph in self._graphs.items()
            )
            raise ModelError(f"No input of {variant} was given", f"It takes {'; and '.join(choices)}.")
        return self.manifest.task.run(self._graphs, given)

    def predict(
        self,
        samples: Any = None,
        *,
        texts: Any = None,
        images: Any = None,
        truncate: bool = False,
        prompt_name: str | None = None,
        sample_rate: int | None = None,
    ) -> Any:
        """The outputs by name for texts, images, recordings or arrays: for one, or for any number of them.

        A model that generates gives its texts instead, as `generate` does.
        """
        self._require_open()
        if sample_rate is not None and not sample_rate > 0:
            raise ModelError(f"sample_rate is {sample_rate}", "Give the number of samples in a second.")
        if self._writer is None:
            return self._predictor(
                samples, Asked(truncate, prompt_name, sample_rate), texts=texts, images=images
            )
        given = [each for each in (samples, texts, images) if each is not None]
        if len(given) != 1 or truncate or prompt_name:
            raise ModelError(f"{self.manifest.variant} generates, and takes its prompts as `generate` does")
        return self.generate(given[0], sample_rate=sample_rate) if sample_rate else self.generate(given[0])

    def generate(self, prompts: Any, **options: Unpack[Options]) -> Any:
        """The new text for one prompt, or a list of them for a list of prompts."""
        texts = self._open_writer().texts(listed(prompts), options)
        return texts[0] if is_one_prompt(prompts) else texts

    def generate_ids(self, prompts: Any, **options: Unpack[Options]) -> Any:
        """As `generate`, with the ids of the new tokens in place of each text."""
        tokens = self._open_writer().tokens(listed(prompts), options)
        return tokens[0] if is_one_prompt(prompts) else tokens

    def stream(self, prompt: Any, **options: Unpack[Options]) -> Pieces:
        """One prompt's new text, in pieces as it is made. Closing the stream frees its cache."""
        writer = self._open_writer()
        if not is_one_prompt(prompt):
            raise ModelError("`stream` takes one prompt", "Give a list of prompts to `generate`.")
        return self._while_open(writer.pieces(prompt, options))

    def _while_open(self, pieces: Pieces) -> Pieces:
        """It also keeps the release alive, which a caller may hold only through its stream."""
        with closing(pieces):
            self._require_open()
            for piece in pieces:
                yield piece
                self._require_open()

    def _open_writer(self) -> Writer:
        self._require_open()
        if self._writer is None:
            raise ModelError(
                f"{self.manifest.variant} does not generate",
                "Call it with a dict of arrays. To generate with a decoder, give it `task: generate` in the "
                "zoo and run again.",
            )
        ignored, self._untold_settings = self._untold_settings, ()
        if ignored:
            warnings.warn(
                f"The checkpoint of {self.manifest.variant} asks for {', '.join(ignored)}, which `generate` "
                "does not carry out. Its text may differ from that of transformers.",
                RuntimeWarning,
                stacklevel=3,
            )
        return self._writer

    def _require_open(self) -> None:
        if not self.close.alive:
            raise ModelError(f"{self.manifest.variant} has been closed", "Load it again.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    release: str | os.PathLike[str],
    *,
    strict: bool = False,
    threads: int | None = None,
    buckets: Buckets | None = None,
) -> LoadedRelease:
    """Check a release's digests and load it. `release` is its folder, its variant's or its target's.

    Where this machine cannot load the artifact, its graph runs on the CPU with a warning, unless `strict`.
    """
    store = open_store(os.fspath(release), buckets)
    folder = release_to_serve(store)
    with ExitStack() as resources:
        checkout = resources.enter_context(check_out(store, folder))
        if refusal := checkout.refusal():
            cause = f"This machine cannot load {checkout.manifest.variant}. {refusal}"
            if strict:
                raise UnschedulableError(cause)
            warnings.warn(f"{cause} Its graph runs on the CPU instead.", RuntimeWarning, stacklevel=2)
        runners = {
            graph: resources.enter_context(checkout.runner(graph, emulated=bool(refusal), threads=threads))
            for graph in checkout.manifest.graphs
        }
        return LoadedRelease(checkout.manifest, runners, resources.pop_all(), checkout.path)


def _run(runner: Runner, signature: Signature, inputs: Arrays) -> Arrays:
    if missing := [spec.name for spec in signature.inputs if spec.name not in inputs]:
        names = ", ".join(spec.name for spec in signature.inputs)
        raise ModelError(f"No array was given for {', '.join(missing)}", f"Give all of {names}.")
    arrays = {spec.name: _conformed(inputs[spec.name], spec) for spec in signature.inputs}
    signature.require_validated({name: array.shape for name, array in arrays.items()})
    return runner(arrays)


def _conformed(given: np.ndarray, spec: TensorSpec) -> np.ndarray:
    if not spec.fits(given.shape):
        raise ModelError(f"{spec.name} has shape {list(given.shape)}, and the model takes {list(spec.shape)}")
    if given.dtype.kind not in "biufV":
        raise ModelError(f"{spec.name} is {given.dtype}, and the model takes {spec.dtype}")
    array = np.asarray(given, spec.dtype, order="C")
    if array.dtype.kind in "biu" and array.dtype != given.dtype and (array != given).any():
        raise ModelError(f"{spec.name} has values that its type, {spec.dtype}, cannot hold")
    return array
