"""Small ONNX models, taken through the real recipes without the cost of an export."""

import itertools

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.conversion.attempt import Order
from pipeline.conversion.engine import builders
from pipeline.conversion.engine.request import BuildRequest
from pipeline.conversion.graph.names import MODULE_KEY
from pipeline.conversion.precision.steps import lower
from pipeline.conversion.validate.check_stage import Check
from pipeline.conversion.validate.steps import diagnose, gather_evidence
from pipeline.core.signature import Signature
from pipeline.core.variants import Variant
from pipeline.runtime.graph.storage import GRAPH_FILE, load_graph
from pipeline.runtime.judging.verdict import judge
from pipeline.zoo.schema import DEFAULT_TOLERANCES, Model, Target

_numbers = itertools.count()


def normal(*shape, seed=0, scale=1.0):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(np.float32)


def weights(*shape, seed=0):
    return normal(*shape, seed=seed, scale=np.prod(shape[1:] or 100) ** -0.5)


def parse(text, opset=20, **constants):
    """A graph in ONNX's text form. Each node's module path is the name of its output."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> model {text}')
    for name, array in constants.items():
        array = np.float32(array) if isinstance(array, float) else array
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    for node in proto.graph.node:
        node.name = node.output[0]
        node.metadata_props.add(key=MODULE_KEY, value=node.output[0])
    return onnx.shape_inference.infer_shapes(proto, strict_mode=True)


def mlp(width=32, depth=3, **changed):
    layers = [f"fc{i} = Gemm<transB=1>(h{i}, w{i}, b{i})\n h{i + 1} = Relu(fc{i})" for i in range(depth)]
    constants = {f"w{i}": weights(width, width, seed=i) for i in range(depth)}
    constants |= {f"b{i}": weights(width, seed=i) for i in range(depth)}
    body = "\n".join(layers)
    return parse(
        f"(float[batch,{width}] h0) => (float[batch,{width}] h{depth}) {{ {body} }}", **constants | changed
    )


def residual_net(loudness=1):
    """`loudness` scales the channels of the residual stream, and changes nothing else."""
    gain = np.ones(16, np.float32) * loudness
    written, read = gain[:, None, None, None], 1 / gain[:, None, None]
    return parse(
        """(float[batch,16,8,8] x) => (float[batch,16,8,8] y) {
            stem = Conv<pads=[1,1,1,1]>(x, w0, b0)
            a = Relu(stem)
            conv1 = Conv<pads=[1,1,1,1]>(a, w1, b1)
            b = Relu(conv1)
            conv2 = Conv<pads=[1,1,1,1]>(b, w2)
            join = Add(conv2, a)
            c = Relu(join)
            y = Conv(c, w3)
        }""",
        w0=weights(16, 16, 3, 3) * written,
        w1=weights(16, 16, 3, 3, seed=1) * read,
        w2=weights(16, 16, 3, 3, seed=2) * written,
        w3=weights(16, 16, 1, 1) * read,
        b0=weights(16) * gain,
        b1=weights(16, seed=1),
    )


def attention(fill):
    """A transformer block. Like PyTorch's, it gives zeros for a row whose scores are all -inf."""
    return parse(
        """(float[batch,6,16] x, bool[batch,1,6] keep) => (float[batch,6,16] y) {
            q = MatMul(x, wq)
            k = MatMul(x, wk)
            v = MatMul(x, wv)
            kt = Transpose<perm=[0,2,1]>(k)
            scores = MatMul(q, kt)
            mask = Where(keep, zero, fill)
            masked = Add(scores, mask)
            soft = Softmax<axis=-1>(masked)
            empty = IsNaN(soft)
            safe = Where(empty, zero, soft)
            mixed = MatMul(safe, v)
            out = MatMul(mixed, wo)
            join = Add(out, x)
            y = LayerNormalization(join, gamma)
        }""",
        **{f"w{name}": weights(16, 16, seed=i) * 0.6 for i, name in enumerate("qkvo")},
        zero=0.0,
        fill=float(fill),
        gamma=np.ones(16, np.float32),
    )


def padded_rows(count, seed=0):
    """Inputs for `attention`, of every length from none to all."""
    keep = np.arange(6) < np.arange(count)[:, None, None] % 7
    return {"x": normal(count, 6, 16, seed=seed), "keep": keep}


class Subject:
    """A model and its data, as a zoo would give them."""

    def __init__(self, stages, proto, calibration, validation=None, tolerance=None, **options):
        self.stages = stages
        self.folder = stages.root / f"subject{next(_numbers)}"
        self.folder.mkdir()
        onnx.save(proto, self.folder / "model.onnx")
        data = options.pop("data", {})
        for name, arrays in {"calibration": calibration, "validation": validation}.items():
            if arrays is not None:
                data[name] = str(self.folder / f"{name}.npz")
                np.savez(data[name], **arrays)
        options.setdefault("dims", ({"batch": {"min": 1, "opt": 8, "max": 16}},))
        self.model = Model(
            name="subject",
            source=str(self.folder / "model.onnx"),
            targets=("any",),
            data=data,
            tolerance={name: limits | (tolerance or {}) for name, limits in DEFAULT_TOLERANCES.items()},
            calibration=options.pop("settings", {}),
            **options,
        )
        self.prepared = stages.prepare(self.model)

    def lower(self, precision, dialect="tensorrt"):
        return self.stages.recipe(lower, self.model, self.prepared, dialect, precision)

    def graph(self, lowered):
        return load_graph(self.stages.folder(lowered)).graph

    def order(self, precision):
        return Order(Variant(self.model.name, "any", precision), self.model, Target(backend="tensorrt"))

    def evidence(self):
        return self.stages.recipe(gather_evidence, self.order("fp32"), self.prepared)

    def metrics(self, lowered):
        return self.stages.call(Check(lowered.artifact, self.evidence())).info.metrics

    def missed(self, lowered, precision):
        return judge(self.metrics(lowered), self.model.tolerance[precision].limits)

    def diagnose(self, lowered, precision):
        return self.stages.recipe(diagnose, self.order(precision), self.prepared, lowered.artifact)

    def build(self, lowered):
        """The size of the engine that the real builder makes of the graph."""
        out = self.folder / f"engine{next(_numbers)}"
        out.mkdir()
        signature = Signature.load(self.stages.folder(self.prepared.signature))
        request = BuildRequest(
            self.stages.folder(lowered) / GRAPH_FILE, signature, out, compute_capability=89
        )
        builders.build("tensorrt-rtx", request)
        return (out / "model.plan").stat().st_size


def node(graph, op, path):
    return next(n for n in graph if n.op_type == op and n.metadata_props.get(MODULE_KEY) == path)


def rows(lowered):
    return {row.layer: vars(row) for row in lowered.info.layers}


def is_dequantized(value: ir.Value):
    return value.producer() is not None and value.producer().op_type == "DequantizeLinear"
