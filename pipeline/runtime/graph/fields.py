"""Finding fields in a protobuf message without copying it. It needs neither protobuf nor onnx."""

import mmap
from collections.abc import Iterator
from pathlib import Path

_VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_GRAPH, _OUTPUT, _NAME = 7, 12, 1  # of ONNX's ModelProto, GraphProto and ValueInfoProto


def output_names(model_file: Path) -> list[str]:
    with model_file.open("rb") as stream:
        messages = [memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))]
    for number in (_GRAPH, _OUTPUT, _NAME):
        messages = [
            message[content:end]
            for message in messages
            for tag, _, content, end in _fields(message)
            if tag == number << 3 | LENGTH_DELIMITED
        ]
    return [str(name, "utf-8") for name in messages]


def split(message: memoryview, number: int) -> tuple[bytes, list[memoryview]]:
    """The message without field `number`, and the contents of each occurrence of that field."""
    rest, found = bytearray(), []
    for tag, start, content, end in _fields(message):
        if tag == number << 3 | LENGTH_DELIMITED:
            found.append(message[content:end])
        else:
            rest += message[start:end]
    return bytes(rest), found


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, and the offsets of its start, its content and its end."""
    start = 0
    while start < len(message):
        tag, content = _read_varint(message, start)
        kind = tag & 7
        if tag >> 3 == 0 or kind not in (_VARINT, LENGTH_DELIMITED, *_FIXED_WIDTHS):
            raise ValueError("it is not a protobuf message")
        if kind == _VARINT:
            _, end = _read_varint(message, content)
        elif kind == LENGTH_DELIMITED:
            length, content = _read_varint(message, content)
            end = content + length
        else:
            end = content + _FIXED_WIDTHS[kind]
        if end > len(message):
            raise ValueError("it is cut off")
        yield tag, start, content, end
        start = end


def _read_varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it is cut off")
