"""Taking records from what a data factory returns: a list, a dataset, a DataLoader or any stream."""

import math
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from pipeline.conversion.data.readers.reading import Reading
from pipeline.conversion.data.readers.spread import Part, records_across, spread
from pipeline.conversion.data.records import FactorySource, Record, SampleError
from pipeline.core.errors import FleetError, ModelError
from pipeline.runtime.preprocess.conforming import as_array


def factory_records(source: FactorySource, reading: Reading) -> tuple[Iterator[Record], bool]:
    """The records, and whether they are known to end."""
    with _blamed_on(source):
        samples = source.factory()
        is_sequence = isinstance(samples, Iterable) or hasattr(samples, "__getitem__")
        if not is_sequence or isinstance(samples, str | Mapping):
            raise ModelError(
                f"{source} returned a {type(samples).__name__}, not samples",
                "Make it yield one sample at a time, or return a list or a dataset.",
            )
        if _is_loader(samples):
            return _from_loader(source, samples, reading)
        if _has_length(samples) and _takes_positions(samples):
            part = Part(len(samples), lambda at: _checked(source, ((n, samples[n]) for n in at), reading))
            reading.labels.held = part.size
            return records_across([part], reading.limit, reading.labels.lacks_label), True
        return _checked(source, enumerate(_up_to_length(samples)), reading), _has_length(samples)


def _checked(source: FactorySource, samples: Iterable[tuple[int, Any]], reading: Reading) -> Iterator[Record]:
    for record in _picked(source, samples, reading):
        if isinstance(record.value, list) and len(record.value) == 2 and _are_texts(record.value):
            raise SampleError(
                "it is a list of two texts, which may be a pair or a batch",
                "Give a pair as a tuple. For batches, return the DataLoader itself, or yield each text.",
            ).at(record.where)
        yield record


def _picked(source: FactorySource, samples: Iterable[tuple[int, Any]], reading: Reading) -> Iterator[Record]:
    records = _records(source, samples)
    return reading.picked(reading.labels.out_of_samples(records, reading.layout.signature, reading.raw))


def _records(source: FactorySource, samples: Iterable[tuple[int, Any]]) -> Iterator[Record]:
    with _blamed_on(source):
        for number, sample in samples:
            yield Record(f"{source}, sample {number}", sample)


def _has_length(samples: Any) -> bool:
    try:
        return len(samples) >= 0
    except TypeError:  # A DataLoader has `__len__` whether or not its dataset does.
        return False


def _up_to_length(samples: Any) -> Iterator[Any]:
    """Some streams give the length of an epoch, and go on for ever."""
    yield from islice(samples, len(samples) if _has_length(samples) else None)


def _takes_positions(samples: Any) -> bool:
    """Lists, arrays and datasets do. The brackets of other things, such as a pandas column, take labels."""
    is_dataset = not isinstance(samples, Iterable) or hasattr(samples, "__getitems__")
    return is_dataset or isinstance(samples, Sequence) or hasattr(samples, "__dlpack__")


def _is_loader(samples: Any) -> bool:
    data = sys.modules.get("torch.utils.data")  # Importing it would take seconds.
    return data is not None and isinstance(samples, data.DataLoader)


def _from_loader(source: FactorySource, loader: Any, reading: Reading) -> tuple[Iterator[Record], bool]:
    from torch.utils.data import default_collate

    batches_text = reading.raw == "text" and loader.batch_sampler is not None
    if _has_length(loader.dataset) and _has_length(loader.sampler):
        reading.labels.held = len(loader.sampler)
    loader = _thinned(loader, reading.limit)
    samples = batches = _up_to_length(loader)
    if batches_text and loader.collate_fn is default_collate:
        loader.collate_fn = list  # Collated, two pairs look like two other pairs.
        samples = (sample for batch in batches for sample in batch)
    elif batches_text:
        samples = (sample for batch in batches for sample in _texts_of(batch))
    elif loader.collate_fn is default_collate and reading.labels.are_wanted:
        samples = (_with_labels_by_sample(batch, reading) for batch in batches)
    return _picked(source, enumerate(samples), reading), _has_length(loader)


def _with_labels_by_sample(batch: Any, reading: Reading) -> Any:
    """Collating makes a list of each sample's k numbers into k tensors with a number of each sample."""

    def restored(label: Any) -> Any:
        is_collated = isinstance(label, list) and label and all(hasattr(each, "detach") for each in label)
        return np.stack([as_array(each) for each in label], axis=1) if is_collated else label

    if isinstance(batch, Mapping):
        return {**batch, **{name: restored(batch[name]) for name in reading.labels.columns_among(batch)}}
    return [*batch[:-1], restored(batch[-1])] if isinstance(batch, list) and len(batch) == 2 else batch


def _thinned(loader: Any, count: int) -> Any:
    """A loader that makes the same kind of batch, of `count` items or more from all over the dataset."""
    import torch
    from torch.utils import data

    has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
    sampler = loader.batch_sampler if has_own_batches else loader.sampler
    if type(loader).__iter__ is not data.DataLoader.__iter__ or not _has_length(sampler):
        return loader
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        takes_all = type(sampler) in (data.SequentialSampler, data.RandomSampler)
        keys = range(len(sampler.data_source)) if takes_all else list(_up_to_length(sampler))
    size = loader.batch_size or 1
    chosen = [keys[position] for position in spread(len(keys), math.ceil(count / size) * size)]
    same = ["collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context"]
    settings = {name: getattr(loader, name) for name in same}
    if has_own_batches:
        return data.DataLoader(loader.dataset, batch_sampler=chosen, **settings)
    return data.DataLoader(
        loader.dataset, loader.batch_size, sampler=chosen, drop_last=loader.drop_last, **settings
    )


def _texts_of(batch: Any) -> Iterable[Any]:
    """The samples of a batch that the user's own function collated. One of arrays stays whole."""
    if isinstance(batch, Mapping) and any(map(_are_texts, batch.values())):
        columns = {key: column for key, column in batch.items() if isinstance(column, Sized)}
        return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    if isinstance(batch, tuple) and batch and _are_texts(batch[0]) and hasattr(batch[-1], "shape"):
        return zip(*batch, strict=True)  # texts, and their labels
    return batch if _are_texts(batch) else [batch]


def _are_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


@contextmanager
def _blamed_on(source: FactorySource) -> Iterator[None]:
    try:
        yield
    except (FleetError, MemoryError):
        raise
    except Exception as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        at = f" at {own[0].filename}:{own[0].lineno}" if own else ""
        raise ModelError(
            f"The data factory {source} raised {type(error).__name__}{at}: {error}",
            "Correct it, or its args in the zoo.",
        ) from error
