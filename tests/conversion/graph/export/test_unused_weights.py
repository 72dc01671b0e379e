import pytest
import torch
from torch import nn

from pipeline.conversion.graph.export.unused_weights import unused_weights
from pipeline.core.errors import ModelError
from tests.support.models import NET_SIGNATURE, loaded, traced, write_code, zoo_model

CODE = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.spare = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.tied.weight, self.tied.bias = self.first.weight, self.first.bias
        self.norm, self.spare_norm = nn.BatchNorm1d(4), nn.LayerNorm(4)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))

    def forward(self, x):
        return self.normed(self.norm(self.tied(x)))
"""
SPARE = "spare.weight, spare.bias, spare_norm.weight, spare_norm.bias"


@pytest.mark.parametrize("scripted", [False, True])
def test_only_the_weights_that_nothing_reads_are_reported(stages, tmp_path, scripted):
    code, scope = write_code(tmp_path / "net.py", CODE), {}
    exec(code.read_text(), scope)
    module, keys = scope["Net"]().eval(), {"inputs": {"x": {"shape": ["batch", 4]}}}
    if scripted:
        torch.jit.trace(module, torch.ones(2, 4)).save(tmp_path / "m.pt")
    else:
        torch.save(module.state_dict(), tmp_path / "m.pt")
        keys["architecture"] = {"factory": f"{code}:Net"}
    prepared = stages.prepare(zoo_model(tmp_path / "m.pt", **keys))
    assert prepared.exported.info.warnings == [
        f"The graph does not use 4 of the model's weights (18 values): {SPARE}."
    ]


def unused_in(factory, folder, outputs=()):
    torch.save(factory().state_dict(), folder / "m.pt")
    network = loaded(folder, factory, outputs=outputs)
    return list(unused_weights(traced(network, NET_SIGNATURE, folder), network, NET_SIGNATURE))


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.down, self.up = nn.Parameter(torch.rand(1, 4)), nn.Parameter(torch.rand(4, 1))

    def train(self, mode=True):
        self.weight.data += self.up @ self.down
        return super().train(mode)


def test_an_adapter_that_eval_merges_is_in_use(tmp_path):
    assert unused_in(Adapted, tmp_path) == []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.cross_attn = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)

    def forward(self, x, memory=None):
        return self.own(x) if memory is None else self.own(x) + self.cross_attn(memory)


class TwoHeads(Block):
    def forward(self, x):
        return self.own(x), self.cross_attn(x)


def test_cross_attention_may_be_left_out_with_its_output_but_not_skipped(tmp_path):
    assert unused_in(TwoHeads, tmp_path, outputs=[0]) == ["cross_attn.weight"]
    with pytest.raises(ModelError, match=r"without its cross-attention.* nothing reaches cross_attn"):
        unused_in(Block, tmp_path, outputs=[0])
