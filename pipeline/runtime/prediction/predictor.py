"""A release's own preprocessing in front of its graphs."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError, SampleError
from pipeline.core.nesting import dotted
from pipeline.core.precisions import PRECISIONS
from pipeline.core.tasks import ONLY_GRAPH, Graph, TwoTowers, folder_of
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.prediction.calls import Answers, Calls, Row
from pipeline.runtime.prediction.given import checked, is_two_texts, samples_of
from pipeline.runtime.preprocess.conforming import as_array
from pipeline.runtime.preprocess.layout import Layout, Sample, shown_inputs
from pipeline.runtime.preprocess.preprocessing import Preprocessor, load_preprocessor
from pipeline.runtime.preprocess.raw import MEDIA_SUFFIXES, WIDEN, Asked
from pipeline.runtime.preprocess.settings import SETTINGS_FILE, load_settings
from pipeline.runtime.sealed import DamagedError

_LABELS = "assets/labels.json"


class Predictor:
    def __init__(self, manifest: Manifest, graphs: Mapping[str, Graph], folder: Path) -> None:
        self._task, self._variant = manifest.task, manifest.variant
        self._graphs = {
            name: _GraphPredictor(manifest, name, graph, folder) for name, graph in graphs.items()
        }
        self.labels: list[str] | None = (
            json.loads((folder / _LABELS).read_bytes()) if _LABELS in manifest.files else None
        )

    def __call__(self, samples: Any, asked: Asked, *, texts: Any, images: Any) -> Answers:
        named = {graph: each for graph, each in (("text", texts), ("image", images)) if each is not None}
        if isinstance(self._task, TwoTowers) and bool(named) == (samples is None):
            return self._of_towers(named or self._by_tower(samples), asked)
        given = [each for each in (samples, texts, images) if each is not None]
        if len(given) != 1:
            both = " or as `texts=` and `images=`" if isinstance(self._task, TwoTowers) else ""
            raise ModelError(f"{self._variant} takes its samples as one argument{both}")
        graph = self._graphs[ONLY_GRAPH]
        if named and graph.takes != ("text" if texts is not None else "images"):
            raise ModelError(f"{self._variant} takes {graph.takes or 'arrays'}")
        answers, is_one = graph(given[0], asked)
        return _first(answers) if is_one else answers

    def _of_towers(self, given: Mapping[str, Any], asked: Asked) -> Answers:
        made = {name: self._graphs[name](samples, asked) for name, samples in given.items()}
        vectors = {k: np.asarray(v) for answers, _ in made.values() for k, v in answers.items()}
        passing_on = {"both": Graph(vectors, dict)}
        answers: Answers = {**self._task.run(passing_on, vectors)}
        if "logits_per_image" in answers:
            rows, columns = (0 if made[name][1] else slice(None) for name in ("image", "text"))
            answers["logits_per_image"] = np.asarray(answers["logits_per_image"])[rows, columns]
        for own, is_one in made.values():
            answers |= _first(own) if is_one else {}
        return answers

    def _by_tower(self, samples: Any) -> dict[str, Any]:
        if isinstance(samples, Mapping):
            towers = {name: samples for name, graph in self._graphs.items() if graph.names & samples.keys()}
            return towers or dict.fromkeys(self._graphs, samples)
        several = samples_of(samples, "text", is_grey=False)
        values = [samples] if several is None else list(several)
        texts = [value for value in values if isinstance(value, str)]
        if name := next((t for t in texts if t.lower().endswith(MEDIA_SUFFIXES["images"])), None):
            raise ModelError(f"{name!r} may be a text or an image", "Give it as `texts=` or as `images=`.")
        return {"text" if texts else "image": samples if several is None else values}


class _GraphPredictor:
    def __init__(self, manifest: Manifest, name: str, graph: Graph, release: Path) -> None:
        self._manifest, self._release = manifest, release
        self._prefix = f"{folder_of(name)}assets/preprocess/"
        self._layout = Layout(manifest.graphs[name].signature)
        self._calls = Calls(self._layout, graph.run, PRECISIONS[manifest.precision].is_quantized)
        self.names = set(graph.inputs)

    @property
    def takes(self) -> str | None:
        return self._preprocessor.takes if self._preprocessor else None

    def __call__(self, given: Any, asked: Asked) -> tuple[Answers, bool]:
        """Also says whether it was given one sample and not a list of them."""
        if isinstance(given, Mapping) or self._preprocessor is None:
            return self._of_arrays(given)
        if self.takes == "text" and is_two_texts(given):
            raise ModelError(
                "A tuple of two texts may be one pair or two samples",
                "Give [(first, second)] for a pair, or [first, second] for two.",
            )
        first = self._layout.signature.inputs[0]
        several = samples_of(given, self._preprocessor.takes, is_grey=1 in first.shape[1::2])
        rows = self._rows(self._preprocessor, several, given, asked)
        return self._calls.of_rows(rows), several is None

    @cached_property
    def _preprocessor(self) -> Preprocessor | None:
        """Read when first needed, as a caller with arrays needs none of its libraries."""
        if self._prefix + SETTINGS_FILE not in self._manifest.files:
            return None
        folder = self._release / self._prefix
        listed = {self._release / name for name in self._manifest.files if name.startswith(self._prefix)}
        present = {file for file in folder.rglob("[!.]*") if file.is_file()}
        if differing := sorted(listed ^ present):  # a library would read whatever lies there
            fault = "is missing" if differing[0] in listed else "is not in the manifest"
            raise DamagedError(f"{differing[0]} {fault}", "Copy the release again, and load it.")
        return load_preprocessor(load_settings(folder), folder, self._layout)

    def _rows(
        self, preprocessor: Preprocessor, several: Iterable[Any] | None, one: Any, asked: Asked
    ) -> Iterator[Row]:
        for number, value in enumerate([one] if several is None else several):
            try:
                arrays = preprocessor.encode(checked(value, preprocessor.takes), asked)
                yield self._fitted(dict(arrays), preprocessor, asked)
            except SampleError as error:
                where = "The sample" if several is None else f"samples[{number}]"
                raise error.at(f"{where} ({value})" if isinstance(value, os.PathLike) else where) from None

    def _fitted(self, arrays: Arrays, preprocessor: Preprocessor, asked: Asked) -> Row:
        """Padded or cut to the nearest profile, as validation's samples were."""
        own = self._layout.sizes(Sample(arrays))
        (_, sizes), padding = self._layout.placed(own), preprocessor.padding()
        for spec in self._layout.signature.inputs:
            have, shape = arrays[spec.name].shape, self._layout.shape_of_one(spec, sizes)
            if not asked.may_cut and any(np.greater(have, shape)):
                raise SampleError(
                    f"it makes {spec.name} {list(have[1:])}, and the release takes at most {list(shape[1:])}",
                    WIDEN,
                )
            arrays[spec.name] = padding.fit(spec.name, arrays[spec.name], shape)
        return Row(arrays, own)

    def _of_arrays(self, given: Any) -> tuple[Answers, bool]:
        specs = self._layout.signature.inputs
        given = list(given) if isinstance(given, Iterator) else given
        if isinstance(given, list | tuple) and not given:
            return self._calls.of_rows([]), False
        named = dotted(given, list(self.names)) if isinstance(given, Mapping) else {}
        if not isinstance(given, Mapping) and len(specs) == 1:
            named = {specs[0].name: given}
        try:
            arrays = {name: as_array(value) for name, value in named.items() if name in self.names}
        except SampleError as error:
            raise error.at("The samples") from None
        if not isinstance(given, Mapping) and (not arrays or arrays[specs[0].name].dtype.kind in "USO"):
            inputs = shown_inputs(self._layout.signature)
            raise ModelError(
                f"{self._manifest.variant} has no preprocessing, and takes {inputs}",
                "Give a dict of arrays. For raw data, add `preprocess:` to the model and run again.",
            )
        batched = [spec for spec in specs if self._layout.batch_axis(spec) == 0]
        is_one = bool(batched) and all(
            s.name in arrays and arrays[s.name].ndim == len(s.shape) - 1 for s in batched
        )
        if is_one:
            arrays |= {spec.name: arrays[spec.name][None] for spec in batched}
        return {**self._calls.of_arrays(arrays)}, is_one


def _first(answers: Answers) -> Answers:
    """An output that has no row for the sample is whole."""
    return {name: each[0] if np.shape(each)[:1] == (1,) else each for name, each in answers.items()}
