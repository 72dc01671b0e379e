import pytest
import torch
from torch import nn

from pipeline.conversion.checkpoint.loading import load_network
from pipeline.conversion.checkpoint.source import Source
from pipeline.conversion.graph.export.templates import NoTemplateError, bind, write_template
from pipeline.core.errors import ModelError
from tests.support.models import (
    NET_SIGNATURE,
    assert_graph_matches,
    assert_prepared_graph_matches,
    loaded,
    trained,
    write_code,
    zoo_model,
)
from tests.support.usercode import imported


class Tuned(nn.Module):
    def __init__(self, tie=True, power=2, offset=1.0, table=1.0):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        if tie:
            self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.zeros(()))  # hides the branch below until there are weights
        self.power = power
        self.register_buffer("offset", torch.full((4,), offset), persistent=False)
        self.table = torch.full((4,), table)

    def forward(self, x):
        y = self.second(self.first(x)) ** self.power + self.offset * self.table * float(self.first.bias[0])
        return y + self.gain if x.shape[0] % 3 == 0 else y


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    write_template(
        load_network(Source(folder, Tuned), NET_SIGNATURE, with_weights=False), NET_SIGNATURE, folder
    )
    return folder


def bound(template, folder, gain=0.0, **options):
    module = trained(lambda: Tuned(**options), seed=5)
    module.gain.data.fill_(gain)
    torch.save(module.state_dict(), folder / "model.pt")
    network = loaded(folder, lambda: Tuned(**options))
    return bind(template, network, NET_SIGNATURE, folder), network


@pytest.mark.parametrize("options", [{}, {"offset": 7.0}])
def test_weights_buffers_and_values_read_from_them_are_the_checkpoints(template, tmp_path, options):
    model, network = bound(template, tmp_path, **options)
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert_graph_matches(model, network, NET_SIGNATURE, tmp_path)


@pytest.mark.parametrize("options", [{"tie": False}, {"power": 3}, {"table": 2.0}])
def test_a_module_that_would_trace_differently_misses_the_template(template, tmp_path, options):
    with pytest.raises(NoTemplateError):
        bound(template, tmp_path, **options)


def test_a_branch_on_a_size_is_tried_with_the_real_weights(template, tmp_path):
    with pytest.raises(ModelError, match="wrong at batch = 3"):
        bound(template, tmp_path, gain=1.0)


class Folding(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        nn.init.ones_(self.bias)

    def train(self, mode=True):
        gain = self.bias[0].item()
        self.scaled = lambda x: x * gain
        return super().train(mode)

    def forward(self, x):
        return self.scaled(super().forward(x))


def test_a_closure_over_a_value_read_from_a_weight_misses_the_template(tmp_path):
    write_template(
        load_network(Source(tmp_path, Folding), NET_SIGNATURE, with_weights=False), NET_SIGNATURE, tmp_path
    )
    torch.save(trained(Folding).state_dict(), tmp_path / "model.pt")
    with pytest.raises(NoTemplateError):
        bind(tmp_path, loaded(tmp_path, Folding), NET_SIGNATURE, tmp_path)


@pytest.mark.parametrize("place", ["SCALES['k']", "type(self).k", "self.helper.k"])
def test_a_value_kept_outside_the_module_misses_the_template(tmp_path, place):
    code = f"""
        SCALES = {{}}

        class Helper:
            __slots__ = ("k",)

        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.register_buffer("gain", torch.ones(()))
                self.helper = Helper()

            def train(self, mode=True):
                {place} = float(self.gain)
                return super().train(mode)

            def forward(self, x):
                return super().forward(x) * {place}
    """
    (tmp_path / "code").mkdir()
    write_code(tmp_path / "code/nets.py", code)
    with imported(tmp_path / "code", "nets:Net") as factory:
        write_template(
            load_network(Source(tmp_path, factory), NET_SIGNATURE, with_weights=False),
            NET_SIGNATURE,
            tmp_path,
        )
        state = factory().state_dict()
        torch.save(state, tmp_path / "model.pt")
        assert bind(tmp_path, loaded(tmp_path, factory), NET_SIGNATURE, tmp_path)
        torch.save({**state, "gain": torch.tensor(1.005)}, tmp_path / "model.pt")
        with pytest.raises(NoTemplateError):
            bind(tmp_path, loaded(tmp_path, factory), NET_SIGNATURE, tmp_path)


def test_a_module_that_reads_its_checkpoint_gets_an_export_of_its_own(stages, tmp_path):
    code = """
        class Scaled(nn.Module):
            def _load_from_state_dict(self, state, *rest):
                type(self).scale = float(state["scale"])

            def forward(self, x):
                return x * self.scale
    """
    architecture = {"factory": f"{write_code(tmp_path / 'nets.py', code)}:Scaled"}
    for scale in (2.0, 3.0):
        torch.save({"scale": torch.tensor(scale)}, tmp_path / f"{scale}.pt")
        model = zoo_model(
            tmp_path / f"{scale}.pt", architecture=architecture, inputs={"x": {"shape": ["batch", 2]}}
        )
        assert_prepared_graph_matches(stages, stages.prepare(model))
    kinds = [type(stage).__name__ for stage in stages.ran if stage.name in ("export", "bind")]
    assert kinds == ["ExportTemplate", "Export", "Export"]
