import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.core.errors import ModelError
from tests.support import stock_layers
from tests.support.models import assert_graph_matches, session_of, signature_of, traced


def network_of(forward):
    return Network(type("Module", (nn.Module,), {"forward": forward})().eval(), ["x"])


@pytest.mark.parametrize("family", ["Transformers", "Packed", "Pools", "Bags", "Masks", "Functions"])
def test_stock_layers_are_exact_without_loops_or_sizes_that_follow_the_data(tmp_path, family):
    torch.manual_seed(0)
    module = getattr(stock_layers, family)().eval()
    network = Network(module, [spec.name for spec in module.signature.inputs])
    model = traced(network, module.signature, tmp_path)
    assert_graph_matches(model, network, module.signature, tmp_path)
    for node in model.graph:
        assert node.op_type not in ("NonZero", "Loop")
        if node.op_type == "ScatterND":
            assert node.attributes.get_string("reduction", "none") == "none"
        if node.op_type in ("LSTM", "GRU", "RNN"):
            assert node.inputs[4] is None  # TensorRT does not hold a cell at `sequence_lens`


def test_what_has_no_fixed_size_keeps_the_size_that_the_data_gives_it(tmp_path):
    def forward(self, x):
        y, moved = x.clone(), x.clone()
        y[y > 0] = -y[y < 0]  # another mask
        mask = x > 0
        taken = x[mask]
        mask.logical_not_()  # no longer the same mask
        moved[mask] = taken
        packed = pack_padded_sequence(x, (x > 0).sum(1), batch_first=True, enforce_sorted=False)
        return {"y": y, "moved": moved, "data": packed.data, "padded": pad_packed_sequence(packed)[0]}

    network = network_of(forward)
    session = session_of(traced(network, signature_of(x=("batch", 4)), tmp_path), tmp_path)
    inputs = {"x": np.array([[1, -2, -3, -4], [5, 6, -7, 8]], np.float32)}
    np.testing.assert_equal(session(inputs), network.run(inputs))


def test_the_batch_sizes_of_a_packed_sequence_are_refused(tmp_path):
    def forward(self, x):
        return x * pack_padded_sequence(x, (x > 0).sum(0) + 1).batch_sizes.size(0)

    with pytest.raises(ModelError, match="batch_sizes depend on the data"):
        traced(network_of(forward), signature_of(x=(4, "batch")), tmp_path)


def test_rows_are_packed_in_any_order_though_pytorch_wants_them_sorted(tmp_path):
    def forward(self, x):
        packed = pack_padded_sequence(x, (x > 0).sum(1).clamp(min=1), batch_first=True)
        return pad_packed_sequence(packed, batch_first=True, total_length=3)[0]

    network = network_of(forward)
    session = session_of(traced(network, signature_of(x=("batch", 3)), tmp_path), tmp_path)
    inputs = {"x": np.array([[1, -2, -3], [4, 5, 6], [7, 8, -9]], np.float32)}
    for run in (session, network.run):
        assert run(inputs)["output"].tolist() == [[1, 0, 0], [4, 5, 6], [7, 8, 0]]
