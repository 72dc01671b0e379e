"""From a source's records to checked samples, through the model's preprocessing."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from pipeline.errors import ModelError
from pipeline.samples.batching import Padding
from pipeline.samples.conforming import Warnings, as_array, by_input, cast, in_order, samples_in
from pipeline.samples.files import file_records
from pipeline.samples.layout import Layout, Sample, shown_inputs
from pipeline.samples.preprocessing import load_preprocessor
from pipeline.samples.reading import Reading
from pipeline.samples.records import FactorySource, SampleError, Source, is_media
from pipeline.tensors.signature import Signature

_MASK_NAMES = ("attention_mask", "input_mask", "mask")


class Encoder:
    def __init__(self, signature: Signature, preprocess: Path | None, columns: tuple[str, ...] = ()) -> None:
        self.layout = Layout(signature)
        self.warnings: Warnings = {}
        self._preprocessor = load_preprocessor(preprocess, self.layout) if preprocess else None
        self._columns = columns
        self._preprocessed = False

    @cached_property
    def padding(self) -> Padding:
        """To be asked after reading: data that came as arrays needs no tokenizer loaded."""
        if self._preprocessor and self._preprocessed:
            return self._preprocessor.padding()
        masks = (spec for spec in self.layout.signature.inputs if spec.name in _MASK_NAMES)
        return Padding(
            {spec.name: 0 for spec in masks if self.layout.batch_axis(spec) == 0 and len(spec.shape) == 2}
        )

    def read(self, source: Source, limit: int) -> Iterator[Sample]:
        """At most `limit` samples, and at least one. Nothing past them is read."""
        sample = None
        for sample in islice(self._samples(source, limit), limit):
            yield sample
        if sample is None:
            raise ModelError(f"{source} holds no samples", "Fill it, or remove it from the model's data.")

    def _samples(self, source: Source, limit: int) -> Iterator[Sample]:
        raw = self._preprocessor.takes if self._preprocessor else None
        reading = Reading(self.layout, raw, self._columns, limit, self.warnings)
        if isinstance(source, FactorySource):
            records = reading.picked(source.records())
        else:
            records = file_records(source, reading)
        for where, value in records:
            try:
                yield from self._encode(value)
            except SampleError as error:
                raise error.at(where) from None

    def _encode(self, value: Any) -> Iterator[Sample]:
        signature = self.layout.signature
        if isinstance(value, Mapping):
            value = by_input(value, signature, self.warnings)
            value = next(iter(value.values())) if len(value) == 1 else tuple(value.values())
        elif isinstance(value, list | tuple) and len(value) == 1 and _is_whole_input(value[0]):
            value = value[0]
        if self._preprocessor and self._preprocessor.is_raw(value):
            self._preprocessed = True
            is_batch_of_images = getattr(value, "ndim", 0) == 4
            for raw in value if is_batch_of_images else [value]:
                # Its lengths are brought within a profile when it is batched.
                yield Sample(self._cast(self._preprocessor.encode(raw)))
        elif isinstance(value, str) or is_media(value):
            takes = f"{self._preprocessor.takes} or " if self._preprocessor else ""
            raise SampleError(
                f"it is {'text' if isinstance(value, str) else 'an image or a file'}, "
                f"and the model takes {takes}{shown_inputs(signature)}",
                "Give arrays, or add preprocess: with image_size, tokenizer or sample_rate to the model.",
            )
        else:
            yield from samples_in(self._cast(in_order(self._values(value), signature)), self.layout)

    def _values(self, value: Any) -> list[Any]:
        """A list is one value for each input, unless it is the numbers of the only one."""
        if not isinstance(value, list | tuple):
            return [value]
        holds_arrays = any(map(_is_whole_input, value))
        return list(value) if holds_arrays or len(self.layout.signature.inputs) > 1 else [value]

    def _cast(self, values: Mapping[str, Any]) -> dict[str, Any]:
        specs = self.layout.signature.inputs
        return {spec.name: cast(as_array(values[spec.name]), spec, self.warnings) for spec in specs}


def _is_whole_input(item: Any) -> bool:
    return bool(getattr(item, "ndim", 0)) or is_media(item)
