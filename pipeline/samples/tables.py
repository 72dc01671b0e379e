"""Reading Parquet and Arrow files: a row is a sample, and a column is an input or its raw data."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.samples.conforming import as_array, by_input
from pipeline.samples.reading import Reading, blamed_on
from pipeline.samples.records import DataFile, Record, SampleError
from pipeline.tensors.signature import TensorSpec

_ROWS_AT_ONCE = 16

_Row = Mapping[str, pa.Scalar]


def read_table(file: DataFile, reading: Reading) -> Iterator[Record]:
    with blamed_on(file, pa.ArrowException, OSError), pa.memory_map(str(file.path)) as stream:
        schema, read_columns = _open(file, stream)
        columns, to_value = _plan(schema, reading)
        rows = (
            {name: batch.column(name)[row] for name in columns}
            for batch in read_columns(columns)
            for row in range(batch.num_rows)
        )
        for number, row in enumerate(rows):
            where = f"{file.shown}, row {number}"
            try:
                value = to_value(row)
            except SampleError as error:
                raise error.at(where) from None
            if value is not None:
                yield Record(where, value)


def _open(file: DataFile, stream: pa.NativeFile) -> tuple[pa.Schema, Callable[[list[str]], Iterator]]:
    if file.path.suffix.lower() in (".parquet", ".pq"):
        parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        return parquet.schema_arrow, lambda columns: parquet.iter_batches(
            _ROWS_AT_ONCE, columns=columns, use_threads=False
        )
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if is_file:
        batches = pa.ipc.open_file(stream)
        return batches.schema, lambda _: map(batches.get_batch, range(batches.num_record_batches))
    reader = pa.ipc.open_stream(stream)  # As Hugging Face's datasets writes it.
    return reader.schema, lambda _: iter(reader)


def _plan(schema: pa.Schema, reading: Reading) -> tuple[list[str], Callable[[_Row], Any]]:
    """The columns to read, and how a row of them becomes a record's value."""
    if len(set(schema.names)) < len(schema.names):
        raise SampleError("two of its columns have the same name", "Rename one.")
    specs = reading.layout.signature.inputs
    named = reading.chosen(schema.names) or schema.names
    texts = [name for name in named if _is_text(schema.field(name).type)]
    media = [name for name in named if _is_media(schema.field(name).type)]
    if reading.raw == "text" and texts and not reading.has_inputs(schema.names):
        columns = reading.text_columns(texts)
        return columns, lambda row: reading.text_value([row[name].as_py() for name in columns])
    if reading.raw and len(media) == 1 and not reading.has_inputs(schema.names):
        return media, lambda row: _content(row[media[0]])
    if len(specs) == 1 and len(reading.columns) > 1:
        return named, lambda row: np.hstack([_cell(row, name) for name in named])
    names = {name: name for name in schema.names}
    sources = (
        reading.renamed(names)
        if reading.columns
        else by_input(names, reading.layout.signature, reading.warnings)
    )
    return list(sources.values()), lambda row: {
        spec.name: _unflattened(_cell(row, sources[spec.name]), spec) for spec in specs
    }


def _is_text(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def _is_media(kind: pa.DataType) -> bool:
    """Encoded images or audio: bytes, or the {bytes, path} of Hugging Face's datasets."""
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _content(cell: pa.Scalar) -> bytes:
    value = cell.as_py()
    content = value["bytes"] if isinstance(value, dict) else value
    if content is None:
        raise SampleError("it has no bytes", "Embed each file in the table, or give the folder of files.")
    return content


def _cell(row: _Row, name: str) -> np.ndarray:
    cell = row[name]
    if not cell.is_valid:
        raise SampleError(f"{name} is null", "Remove or repair that row.")
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    if isinstance(cell, pa.ListScalar) and pa.types.is_primitive(cell.type.value_type):
        return cell.values.to_numpy(zero_copy_only=False)
    return as_array(cell.as_py())


def _unflattened(array: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Tables often hold a tensor as one flat list."""
    sizes = [dim for dim in spec.shape[1:] if isinstance(dim, int)]
    is_flat = array.ndim == 1 and len(sizes) == len(spec.shape) - 1 and array.size == math.prod(sizes)
    return array.reshape(sizes) if is_flat else array
