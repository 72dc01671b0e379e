"""Python hears nothing of what native code opens, so that is inferred from the names that it is given."""

import re
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

# Formats that native code reads: usually, and only through certain libraries.
_BINARY = (
    *(".arrow", ".avro", ".feather", ".h5", ".hdf5", ".ipc", ".nc", ".orc", ".parquet", ".pq"),
    *(".model", ".onnx", ".safetensors", ".flac", ".mp3", ".mp4", ".ogg", ".wav"),
    *(".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"),
)
_TEXT, _TEXT_READERS = (".csv", ".json", ".jsonl", ".tsv"), ("polars", "pyarrow", "tokenizers")
SUFFIXES = _BINARY + _TEXT
# For each package, the functions that hand a path to native code, as `module:attribute`.
OPENERS = {
    "cv2": ("cv2:imread",),
    "h5py": ("h5py:File.__init__",),
    "onnxruntime": ("onnxruntime:InferenceSession.__init__",),
    "safetensors": ("safetensors:safe_open", "safetensors.numpy:load_file", "safetensors.torch:load_file"),
    "soundfile": ("soundfile:SoundFile.__init__",),
    "torchvision": ("torchvision.io:read_file", "torchvision.io.image:read_file"),
}
# These expand `~` in every file, folder or pattern that they are about to open.
TABLE_READERS = ("pandas", "polars", "pyarrow")
DATABASE_CLIENTS = frozenset(
    {
        *("MySQLdb", "_mysql_connector", "adbc_driver_manager", "apsw", "confluent_kafka", "connectorx"),
        *("cx_Oracle", "duckdb", "grpc", "lmdb", "mariadb", "oracledb", "psycopg", "psycopg2", "pycurl"),
        *("pymssql", "pyodbc", "pysqlite3", "zmq"),
    }
)
URL_READERS = frozenset({"av", "cv2", "deltalake", "lance", "pandas", "polars", "pyarrow", "tensorflow"})
_URL = re.compile(r"[a-z][a-z0-9+]*://\S*")
_LONGEST_PATH = 1024


def is_url(text: str) -> bool:
    return bool(_URL.fullmatch(text)) and not text.startswith("file://")


def may_be_path(text: str) -> bool:
    """Not a separator such as `/` or `*`, which would name far too much."""
    return len(text) <= _LONGEST_PATH and text.isprintable() and bool(text.strip("/*"))


def texts_in(value: Any) -> Iterator[str]:
    """The strings in a function's `args`, or in a module's source."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from texts_in(value.co_consts)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from texts_in(item)


def files_named_in(code: CodeType) -> list[str]:
    """Those of a module's strings that it may hand straight to native code."""
    suffixes = SUFFIXES if any(name.startswith(_TEXT_READERS) for name in names_in(code)) else _BINARY
    return [text for text in texts_in(code) if text.endswith(suffixes) and may_be_path(text)]


def names_in(code: CodeType) -> set[str]:
    inner = (names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
