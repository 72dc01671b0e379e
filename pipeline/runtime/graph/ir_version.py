"""The lowest IR version that can hold a graph. A runtime refuses any that is newer than itself."""

from collections.abc import Iterator

import onnx
from google.protobuf.message import Message

_OLDEST = 4  # before it, every initializer had to be an input too
# By the last element type that each version added.
_BY_LAST_TYPE = {
    "BFLOAT16": 4,
    "FLOAT8E5M2FNUZ": 9,
    "INT4": 10,
    "FLOAT4E2M1": 11,
    "FLOAT8E8M0": 12,
    "INT2": 13,
}
_BY_TYPE = {
    code: version
    for last, version in reversed(_BY_LAST_TYPE.items())
    if last in onnx.TensorProto.DataType.keys()  # noqa: SIM118
    for code in range(onnx.TensorProto.DataType.Value(last) + 1)
}
_BY_FIELD = {
    "quantization_annotation": 5,
    "sparse_initializer": 6,
    "sparse_tensor": 6,
    "sparse_tensors": 6,
    "training_info": 7,
    "functions": 8,
    "optional_type": 8,
    "sparse_tensor_type": 8,
    "attribute_proto": 9,
    "overload": 10,
    "metadata_props": 10,
    "configuration": 11,
    "device_configurations": 11,
}
# Attributes that name an element type, which no tensor of the graph may declare.
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def lowest_ir_version(model: onnx.ModelProto, more_types: set[int]) -> int:
    """`more_types` are those of weights that have been taken out of the model."""
    return max(_OLDEST, *map(_of_type, more_types), *_needs(model))


def _of_type(code: int) -> int:
    return _BY_TYPE.get(code, onnx.IR_VERSION)


def _needs(message: Message) -> Iterator[int]:
    if isinstance(message, onnx.OperatorSetIdProto):
        is_too_new = message.domain in ("", "ai.onnx") and message.version > onnx.defs.onnx_opset_version()
        yield onnx.IR_VERSION if is_too_new else onnx.helper.find_min_ir_version_for([message], True)
    elif isinstance(message, onnx.NodeProto) and not message.domain:
        yield from (_of_type(each.i) for each in message.attribute if each.name in TYPE_ATTRIBUTES)
    elif isinstance(message, onnx.FunctionProto) and message.value_info:
        yield 10
    for field, value in message.ListFields():
        if field.name in ("data_type", "elem_type") and isinstance(value, int):
            yield _of_type(value)
        elif isinstance(message, onnx.ModelProto) and field.name == "metadata_props":
            continue  # a model has always had these
        elif value and field.name in _BY_FIELD:
            yield _BY_FIELD[field.name]
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                yield from _needs(child)
