"""From a source's records to checked samples, through the model's preprocessing."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

from pipeline.conversion.data.batches.reservoir import Reservoir
from pipeline.conversion.data.batches.spool import Parked
from pipeline.conversion.data.readers.factories import factory_records
from pipeline.conversion.data.readers.labelling import Labelling, one_for_each
from pipeline.conversion.data.readers.pairs import TowerReading
from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.readers.selection import file_records
from pipeline.conversion.data.records import DataSource, FactorySource, Noted, Record, SampleError, folded
from pipeline.conversion.data.stand_ins import StandIns
from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError
from pipeline.core.signature import Signature
from pipeline.runtime.preprocess.conforming import Warnings, as_array, by_input, cast, in_order, samples_in
from pipeline.runtime.preprocess.layout import Layout, Sample, shown_inputs
from pipeline.runtime.preprocess.preprocessing import Preprocessor, load_preprocessor
from pipeline.runtime.preprocess.raw import is_media
from pipeline.runtime.preprocess.settings import TextSettings, load_settings
from pipeline.runtime.preprocess.stacking import Padding

_MASK_NAMES = ("attention_mask", "input_mask", "mask")

# How far a stream that may be endless is read, and how many times further if it seems sorted.
_STREAM_SAMPLES = 100_000
_STREAM_BYTES = 2**32
_SORTED_STREAM_TIMES = 16


class Encoder:
    def __init__(
        self,
        signature: Signature,
        preprocess: Path | None,
        columns: tuple[str, ...],
        is_tower: bool,
        takes_chats: bool = False,
    ) -> None:
        """A tower takes its own part of data that it shares with another."""
        self.layout = Layout(signature)
        self.warnings: Warnings = {}
        settings = load_settings(preprocess) if preprocess else None
        self.preprocessor = (
            load_preprocessor(settings, preprocess, self.layout) if settings and preprocess else None
        )
        text = settings if isinstance(settings, TextSettings) else TextSettings()
        self.stand_ins = StandIns(self.layout, self.preprocessor, text.end_token_id, text.counts_end_tokens)
        self._reading = TowerReading if is_tower else Reading
        self._columns, self._takes_chats = columns, takes_chats
        self._preprocessed = False

    @cached_property
    def padding(self) -> Padding:
        """To be asked after reading: data that came as arrays needs no tokenizer loaded."""
        if self.preprocessor and self._preprocessed:
            return self.preprocessor.padding()
        masks = (spec for spec in self.layout.signature.inputs if spec.name in _MASK_NAMES)
        return Padding(
            {spec.name: 0 for spec in masks if self.layout.batch_axis(spec) == 0 and len(spec.shape) == 2}
        )

    @property
    def padding_of_stand_ins(self) -> Padding:
        described = self.stand_ins.described
        own = self.preprocessor.padding().values if self.preprocessor and described else {}
        return Padding({**self.padding.values, **{name: own[name] for name in described if name in own}})

    def reading(self, limit: int, labels: Labelling) -> Reading:
        inputs = {folded(name) for name in self._columns or (s.name for s in self.layout.signature.inputs)}
        if both := [name for name in labels.place.columns if folded(name) in inputs]:
            raise ModelError(
                f"`data.labels` names '{both[0]}', which the model takes as an input",
                "Name the column that holds the right answers, and leave it out of `data.columns`.",
            )
        raw = self.preprocessor.takes if self.preprocessor else None
        return self._reading(
            self.layout,
            raw,
            self._columns,
            limit,
            self.warnings,
            takes_chats=self._takes_chats,
            labels=labels,
        )

    def read(self, source: DataSource, limit: int, spool: IO[bytes], labels: Labelling) -> list[Parked]:
        """At most `limit` samples from all over the source, and at least one unless none has a label."""
        reading = self.reading(limit, labels)
        if isinstance(source, FactorySource):
            records, ends = factory_records(source, reading)
        else:
            records, ends = file_records(source, reading), True
        reservoir, count, times = Reservoir(limit, spool), 1, 1
        for record in records:
            enough = max(min(_STREAM_SAMPLES, _STREAM_BYTES // reservoir.sample_bytes), 4 * limit)
            if labels.lacks_label(record):
                labels.unlabelled += 1
                if not ends and labels.unlabelled >= enough:
                    break
                continue
            label = labels.take(record)
            if not ends and reservoir.seen >= enough * times:
                if self._stops(source, reservoir, is_last_chance=times >= _SORTED_STREAM_TIMES):
                    break
                times *= 2
            # A record that is passed over is taken to hold as many samples as the last.
            if not reservoir.passes_over(count):
                count = self._offer(record, label, reservoir)
        else:
            read = reservoir.seen + labels.unlabelled  # readers count records, and one may be a batch
            is_all = 0 < reservoir.seen < limit or (isinstance(source, FactorySource) and labels.held is None)
            labels.held = read if is_all else labels.held and max(labels.held, read)
        if labels.unlabelled:
            return reservoir.samples()
        if not reservoir.seen and isinstance(reading, TowerReading):
            raise reading.nothing_of_its_own().at(str(source))
        if not reservoir.seen:
            raise ModelError(f"{source} holds no samples", "Fill it, or remove it from the model's data.")
        return reservoir.samples()

    def _stops(self, source: DataSource, reservoir: Reservoir, is_last_chance: bool) -> bool:
        """Whether the start of a stream can stand for the rest."""
        remedy = "Return a list, a dataset or a DataLoader, or end the stream with itertools.islice."
        if not reservoir.drifts():
            taken = f"{source} may be endless, so only its first {reservoir.seen:,} samples were looked at."
            self.warnings[f"{taken} {remedy}"] = None
            return True
        if is_last_chance:
            raise ModelError(
                f"{source} seems sorted, and has not ended after {reservoir.seen:,} samples", remedy
            )
        return False

    def _offer(self, record: Record, label: Any, reservoir: Reservoir) -> int:
        """Returns the number of samples in the record, or 1 if it has none."""
        before = reservoir.seen
        try:
            samples = list(self._encode(record.value))
            for (make, raw), own in zip(samples, one_for_each(label, len(samples)), strict=True):
                reservoir.offer(make, None if own is None else Noted(record.where, own, self._kept(raw, own)))
        except SampleError as error:
            raise error.at(record.where) from None
        return max(reservoir.seen - before, 1)

    def _kept(self, raw: Any, label: Any) -> Any:
        """A class says nothing of an image's pixels, and no label speaks of a recording's."""
        takes = self.preprocessor and self.preprocessor.takes
        is_needed = takes == "text" or (takes == "images" and not isinstance(label, int | float))
        return None if not is_needed else as_array(raw) if hasattr(raw, "detach") else raw

    def _encode(self, value: Any) -> Iterator[tuple[Callable[[], Sample], Any]]:
        """Each sample with its raw form. Preprocessing is put off until a sample is known to be wanted."""
        signature = self.layout.signature
        if isinstance(value, Mapping):
            value = by_input(value, signature, self.warnings)
            value = next(iter(value.values())) if len(value) == 1 else tuple(value.values())
        elif isinstance(value, list | tuple) and len(value) == 1 and _is_whole_input(value[0]):
            value = value[0]
        if self.preprocessor and self.preprocessor.is_raw(value):
            self._preprocessed = True
            is_batch_of_images = getattr(value, "ndim", 0) == 4
            for raw in value if is_batch_of_images else [value]:
                yield partial(self._from_raw, self.preprocessor, raw), raw
        elif isinstance(value, str) or is_media(value):
            takes = f"{self.preprocessor.takes} or " if self.preprocessor else ""
            raise SampleError(
                f"it is {'text' if isinstance(value, str) else 'an image or a file'}, "
                f"and the model takes {takes}{shown_inputs(signature)}",
                "Give arrays, or add preprocess: with image_size, tokenizer or sample_rate to the model.",
            )
        else:
            for sample in samples_in(self._cast(in_order(self._values(value), signature)), self.layout):
                yield partial(Sample, *sample), None

    def _from_raw(self, preprocessor: Preprocessor, raw: Any) -> Sample:
        """Its lengths are brought within a profile when it is batched."""
        return Sample(self._cast(preprocessor.encode(raw)))

    def _values(self, value: Any) -> list[Any]:
        """A list is one value for each input, unless it is the numbers of the only one."""
        if not isinstance(value, list | tuple):
            return [value]
        holds_arrays = any(map(_is_whole_input, value))
        return list(value) if holds_arrays or len(self.layout.signature.inputs) > 1 else [value]

    def _cast(self, values: Mapping[str, Any]) -> Arrays:
        specs = self.layout.signature.inputs
        return {spec.name: cast(as_array(values[spec.name]), spec, self.warnings) for spec in specs}


def _is_whole_input(item: Any) -> bool:
    return bool(getattr(item, "ndim", 0)) or is_media(item)
