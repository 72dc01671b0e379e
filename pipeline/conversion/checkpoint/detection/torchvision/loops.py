"""The two steps of a detector that repeat. The exporter would unroll them, so they are written in ONNX."""

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass
from torch import Tensor

OUT = -1.0  # the score of a candidate that cannot be picked

_DOMAIN = "convert_fleet.detection"
# It suppresses by a cap on the scores, since a scatter inside a loop crashes TensorRT-RTX's builder.
_PICKS = """
Picks (rounds, scores, by_group, by_candidate, groups, firsts, threshold, out) => (picks, tops) {
    rest = Constant<value_ints = [-1]>()
    by_image = Constant<value_ints = [0, -1]>()
    upright = Constant<value_ints = [-1, 1, 1]>()
    above_all = Constant<value_float = 2.0>()
    width = Shape<start = 2>(scores)
    go = Constant<value = bool {1}>()
    left, picks, tops = Loop(rounds, go, scores) <
        body = pick_and_suppress (int64 turn, bool going, float[?, ?, ?] live)
        => (bool still, float[?, ?, ?] next, int64[?] pick, float[?] top) {
            still = Identity(going)
            of_image = Reshape(live, by_image)
            best = ArgMax<axis = 1, keepdims = 0>(of_image)
            pick = Add(best, firsts)
            flat = Reshape(live, rest)
            top = Gather(flat, pick)
            group = Div(pick, width)
            box = Gather(by_candidate, pick)
            rivals = Gather(by_group, group)
            x1, y1, x2, y2, area, label, place = Split<axis = 1, num_outputs = 7>(box)
            x1s, y1s, x2s, y2s, areas, labels, places = Split<axis = 1, num_outputs = 7>(rivals)
            x_from = Max(x1s, x1)
            y_from = Max(y1s, y1)
            x_to = Min(x2s, x2)
            y_to = Min(y2s, y2)
            x_span = Sub(x_to, x_from)
            y_span = Sub(y_to, y_from)
            across = Relu(x_span)
            down = Relu(y_span)
            shared = Mul(across, down)
            both = Add(areas, area)
            union = Sub(both, shared)
            overlap = Div(shared, union)
            is_near = Greater(overlap, threshold)
            is_alike = Equal(labels, label)
            is_itself = Equal(places, place)
            is_beaten = And(is_near, is_alike)
            is_done = Or(is_beaten, is_itself)
            own = Reshape(group, upright)
            is_own = Equal(groups, own)
            group_cap = Where(is_own, out, above_all)
            rival_cap = Where(is_done, out, above_all)
            cap = Max(group_cap, rival_cap)
            next = Min(live, cap)
        }
    >
}
"""
_ROW_PEAKS = """
RowPeaks (rounds, rows, maps, columns) => (peaks) {
    last = Constant<value_ints = [3]>()
    go = Constant<value = bool {1}>()
    peaks = Loop(rounds, go) <
        body = enlarge_one (int64 turn, bool going) => (bool still, float[?, ?, ?] peak) {
            still = Identity(going)
            own_rows = Gather<axis = 1>(rows, turn)
            own_maps = Gather<axis = 1>(maps, turn)
            own_columns = Gather<axis = 1>(columns, turn)
            tall = MatMul(own_rows, own_maps)
            whole = MatMul(tall, own_columns)
            peak = ReduceMax<keepdims = 0>(whole, last)
        }
    >
}
"""


def greedy_nms(
    boxes: Tensor, scores: Tensor, threshold: float, count: int, labels: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The first `count` boxes that NMS keeps in each image: their places in `scores.flatten()`, and scores.

    `scores` is [batch, group, candidate]. A box suppresses only those of its own group and label. Each round
    picks the best that is left, so the result is exact for any number of candidates.
    """
    batch, groups, width = scores.shape
    x1, y1, x2, y2 = boxes.unbind(-1)
    zeros = torch.zeros_like(scores)
    places = zeros + torch.arange(width, dtype=torch.float32)
    columns = [x1, y1, x2, y2, (x2 - x1) * (y2 - y1), zeros if labels is None else labels.float(), places]
    table = torch.stack(columns, -1)
    inputs = [
        torch.tensor(count),
        scores,
        table.flatten(0, 1).transpose(1, 2),
        table.reshape(-1, len(columns), 1),
        torch.arange(batch * groups).reshape(batch, groups, 1),
        torch.arange(batch) * (groups * width),
        torch.tensor(float(threshold)),
        torch.tensor(OUT),
    ]
    picks, tops = torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::Picks",
        inputs,
        dtypes=[torch.int64, torch.float32],
        shapes=[[count, batch]] * 2,
        version=1,
    )
    return picks.T, tops.T


def row_peaks(rows: Tensor, maps: Tensor, columns: Tensor) -> Tensor:
    """`(rows @ maps @ columns).amax(-1)`, with only one index of the second axis in memory at a time."""
    batch, count, channels = maps.shape[:3]
    return torch.onnx.ops.symbolic(
        f"{_DOMAIN}::RowPeaks",
        [torch.tensor(count), rows, maps, columns],
        dtype=torch.float32,
        shape=[count, batch, channels, rows.shape[-2]],
        version=1,
    ).transpose(0, 1)


def write_loops(model: ir.Model) -> None:
    """Put the loops in place of the nodes that were traced for them."""
    if _DOMAIN not in model.opset_imports:
        return
    opsets = f'opset_import: ["": {model.opset_imports[""]}]'
    used = {node.op_type for node in model.graph if node.domain == _DOMAIN}
    texts = {"Picks": _PICKS, "RowPeaks": _ROW_PEAKS}
    functions = "".join(f'<domain: "{_DOMAIN}", {opsets}>{texts[name]}' for name in sorted(used))
    model.functions.update(
        ir.from_onnx_text(f"<ir_version: 10, {opsets}> g () => () {{}} {functions}").functions
    )
    InlinePass()(model)
    del model.opset_imports[_DOMAIN]
