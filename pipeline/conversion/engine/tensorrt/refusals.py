"""The operators, forms and types that TensorRT's builders refuse.

Those of TensorRT-RTX were measured. Those of TensorRT itself follow the table of its ONNX parser.
"""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from pipeline.conversion.engine.obstacles import Obstacle
from pipeline.conversion.graph.dims import dims_of
from pipeline.conversion.graph.queries import constant, input_of, is_op, operand, producer, scalar
from pipeline.runtime.graph.operators import QUANTIZERS

_T = ir.DataType
ELSEWHERE = "use an `onnxruntime` target, or end the graph before that node with `outputs:` or `submodule:`"

# Which builds a rule holds for.
ALL = Obstacle("", remedy=ELSEWHERE)
RTX = Obstacle("", "tensorrt-rtx", remedy=f"use `backend: tensorrt`, which has it, or {ELSEWHERE}")
NO_PLUGINS = Obstacle("", unless_plugins=True, remedy=f"add its plugin to `builder.plugins`, or {ELSEWHERE}")

_INTEGER_OPERATORS = ("QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "DynamicQuantizeLinear")
_IN_NEITHER = (
    "AffineGrid", "Bernoulli", "BitShift", "BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor",
    "CenterCropPad", "Col2Im", "Compress", "ConcatFromSequence", "Det", "ImageDecoder", "MaxRoiPool",
    "MaxUnpool", "MelWeightMatrix", "Multinomial", "NegativeLogLikelihoodLoss", "Optional",
    "OptionalGetElement", "OptionalHasElement", "RegexFullMatch", "SequenceAt", "SequenceConstruct",
    "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength", "SequenceMap",
    "SoftmaxCrossEntropyLoss", "SplitToSequence", "StringConcat", "StringNormalizer", "StringSplit",
    "TfIdfVectorizer", "Unique",
)  # fmt: skip
_NOT_IN_RTX = ("DeformConv", "NonMaxSuppression", "NonZero", "RoiAlign", "TensorScatter")
_UNKNOWN_TYPES = (_T.INT16, _T.UINT16, _T.UINT32, _T.UINT64, _T.STRING, _T.COMPLEX64, _T.COMPLEX128)
_MAPPINGS = ("half_pixel", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric", "align_corners")
_LINEAR_AXES = 3  # a Resize interpolates only so many of the last
_ARITHMETIC = (
    "Add", "Clip", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min", "Mod",
    "Mul", "Sub",
)  # fmt: skip
_MOST_AXES = 8
_LARGEST_K = 3840


def refusals(node: ir.Node) -> Iterator[tuple[Obstacle, str]]:
    if node.domain:
        if node.op_type != "MultiHeadAttention" or input_of(node, 3) is not None:
            yield NO_PLUGINS, f"is an operator of {node.domain}, which takes a plugin"
    elif is_op(node, *_INTEGER_OPERATORS):
        yield ALL, "is an integer operator, and TensorRT takes only QuantizeLinear and DequantizeLinear"
    elif is_op(node, "DFT"):
        yield NO_PLUGINS, "is an operator that takes a plugin"
    elif is_op(node, *_IN_NEITHER):
        yield ALL, "is an operator that TensorRT does not have"
    elif is_op(node, *_NOT_IN_RTX):
        yield RTX, "is an operator that TensorRT-RTX does not have"
    else:
        yield from ((ALL, text) for text in (*_forms(node), *_types(node)))
        if is_op(node, "ScatterElements") and node.attributes.get_string("reduction", "none") != "none":
            yield RTX, "has a reduction, which TensorRT-RTX lacks"
        if is_op(node, "Loop") and _reads_another_loop(node):
            yield replace(RTX, remedy=ELSEWHERE), "reads the result of an earlier Loop in its body"


def _reads_another_loop(loop: ir.Node) -> bool:
    sources = (
        producer(value, "Loop") for node in loop.attributes["body"].as_graph() for value in node.inputs
    )
    return any(source is not None and source.graph is loop.graph for source in sources)


def _forms(node: ir.Node) -> Iterator[str]:
    attributes = node.attributes
    if is_op(node, "AveragePool", "LpPool", "MaxPool") and max(attributes.get_ints("dilations", [1])) > 1:
        yield "is dilated, and TensorRT's pooling cannot be"
    if is_op(node, "LpPool", "LpNormalization") and attributes.get_int("p", 2) not in (1, 2):
        yield "has a `p` other than 1 and 2"
    if is_op(node, "MaxPool", "LayerNormalization", "Attention") and any(v.name for v in node.outputs[1:]):
        yield "has several outputs, and TensorRT gives only the first"
    if is_op(node, "BatchNormalization") and attributes.get_int("training_mode"):
        yield "is in training mode"
    if is_op(node, "Dropout") and scalar(input_of(node, 2)):
        yield "is in training mode"
    if is_op(node, "ScatterND") and attributes.get_string("reduction", "none") != "none":
        yield "has a reduction, which TensorRT lacks"
    if is_op(node, "TopK") and (k := scalar(input_of(node, 1)) or 0) > _LARGEST_K:
        yield f"sorts out {k:,.0f} values, and TensorRT at most {_LARGEST_K:,}"
    if is_op(node, "Einsum") and any(map(str.isupper, attributes.get_string("equation", ""))):
        yield "has capital letters in its equation"
    if is_op(node, "Resize"):
        yield from _resize_forms(node)


def _resize_forms(node: ir.Node) -> Iterator[str]:
    attributes = node.attributes
    if attributes.get_int("antialias", 0):
        yield "is antialiased, and TensorRT's cannot be"
    if (mapping := attributes.get_string("coordinate_transformation_mode", "half_pixel")) not in _MAPPINGS:
        yield f"maps coordinates by {mapping}, which TensorRT lacks"
    if attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield "keeps the aspect ratio, and TensorRT only stretches"
    before, after = dims_of(operand(node)), dims_of(node.outputs[0])
    if before and after and attributes.get_string("mode") == "linear":
        pairs = zip(before[:-_LINEAR_AXES], after[:-_LINEAR_AXES], strict=True)
        if any(isinstance(old, int) and isinstance(new, int) and old != new for old, new in pairs):
            yield f"is linear on more than the last {_LINEAR_AXES} axes"


def _types(node: ir.Node) -> Iterator[str]:
    values = [v for v in (*node.inputs, *node.outputs) if v is not None and isinstance(v.type, ir.TensorType)]
    if any(len(value.shape or ()) > _MOST_AXES for value in values):
        yield f"has a tensor of more than {_MOST_AXES} axes"
    if is_op(node, *QUANTIZERS, "Constant"):
        return
    if unknown := [value.dtype for value in values if value.dtype in _UNKNOWN_TYPES]:
        yield f"computes in {str(unknown[0]).lower()}, which TensorRT does not have"
    first = values[0].dtype if values else None
    if first is None:
        return
    computed = [v for v in values if v.dtype == _T.UINT8 and constant(v) is None]
    if is_op(node, "Cast", "Identity", "Shape"):
        computed = [v for v in computed if v in node.outputs and not v.is_graph_output()]
    if computed:
        yield "computes in uint8, which TensorRT has only for inputs and outputs"
    if (
        (is_op(node, "ReduceMax", "ReduceMin") and first == _T.BOOL)
        or (is_op(node, "MatMul", "Gemm", "Relu") and first in (_T.INT32, _T.INT64))
        or (is_op(node, *_ARITHMETIC) and first == _T.INT8 and any(v.is_initializer() for v in values))
        or (is_op(node, "Celu") and first in (_T.FLOAT16, _T.BFLOAT16))
    ):
        yield f"is in {first.name.lower()}, in which TensorRT does not have it"
