import argparse
import collections
import fractions
import json
import os
import pathlib
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

from pipeline.core.errors import ModelError
from tests.support.models import Net, assert_same_weights, loaded, signature_of, trained


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


def optimizer_state(module):
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(2, 4)).sum().backward()
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    return optimizer.state_dict()


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, out=pathlib.Path("runs/a")),
    "windows": pathlib.PureWindowsPath("C:/runs"),
    "best": np.float64(0.9),
    "history": np.arange(5),
    "classes": np.array(["cat", "dog"]),
    "version": torch.__version__,
    "curves": collections.defaultdict(list, loss=[0.5]),
    "counts": [collections.defaultdict(kind, a=kind()) for kind in (int, float, dict, set, str)],
    "recent": collections.deque([1, 2], maxlen=5),
    "options": collections.ChainMap(collections.UserDict(a=collections.UserList([1]))),
}

FORMS = {
    "bare": lambda m: m.state_dict(),
    "with notes": lambda m: {**m.state_dict(), "epoch": 3},
    "nested": lambda m: {"epoch": 3, "model": m.state_dict(), "optimizer": optimizer_state(m)},
    "harmless extras": lambda m: {"net": m.state_dict(), "rng": torch.get_rng_state(), **EXTRAS},
    "lightning": lambda m: {
        "state_dict": prefixed("model.", m.state_dict()),
        "optimizer_states": [optimizer_state(m)],
    },
    "in a defaultdict": lambda m: collections.defaultdict(
        dict, model=collections.defaultdict(None, m.state_dict())
    ),
    "in a list": lambda m: [m.state_dict(), 7],
    "data parallel": lambda m: nn.DataParallel(m).state_dict(),
    "compiled": lambda m: prefixed("module._orig_mod.", m.state_dict()),
    "part compiled": lambda m: {k.replace("body.", "body._orig_mod."): v for k, v in m.state_dict().items()},
    "averaged": lambda m: torch.optim.swa_utils.AveragedModel(m).state_dict(),
    "saved twice": lambda m: {"model": m.state_dict(), "copy": m.state_dict()},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_clean_weights(tmp_path, form):
    module = trained()
    torch.save(FORMS[form](module), tmp_path / "model.pt")
    network = loaded(tmp_path)
    assert_same_weights(network.model, module)
    assert not any(layer.training for layer in network.modules())


@pytest.mark.parametrize("name", ["model.safetensors", "no-suffix", "legacy.pth.tar", "script.pt"])
def test_the_format_is_told_by_content(tmp_path, name):
    module = trained()
    if name == "legacy.pth.tar":
        torch.save(module.state_dict(), tmp_path / name, _use_new_zipfile_serialization=False)
    elif name == "script.pt":
        torch.jit.script(module).save(tmp_path / name)
    else:
        save_file(module.state_dict(), tmp_path / name)
    assert_same_weights(loaded(tmp_path).model, module)


def test_a_checkpoint_saved_on_cuda_loads_on_the_cpu(tmp_path, monkeypatch):
    module = trained()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save(module.state_dict(), tmp_path / "model.pt")
    assert b"cuda:1" in (tmp_path / "model.pt").read_bytes()
    assert_same_weights(loaded(tmp_path).model, module)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_weights_are_widened(tmp_path, dtype):
    module = trained().to(dtype)
    torch.save(module.state_dict(), tmp_path / "model.pt")
    assert_same_weights(loaded(tmp_path).model, module.float())


def test_a_factory_in_fp16_does_not_round_the_weights(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "model.pt")
    assert_same_weights(loaded(tmp_path, lambda: nn.DataParallel(Net().half())).model, trained())


def write_shards(folder, state, save, suffix):
    names = {name: f"part-{position % 2}{suffix}" for position, name in enumerate(state)}
    for file in set(names.values()):
        save({name: state[name] for name in state if names[name] == file}, folder / file)
    (folder / f"model{suffix}.index.json").write_text(json.dumps({"weight_map": names}))


@pytest.mark.parametrize(("save", "suffix"), [(save_file, ".safetensors"), (torch.save, ".bin")])
def test_shards_are_joined(tmp_path, save, suffix):
    write_shards(tmp_path, trained().state_dict(), save, suffix)
    assert_same_weights(loaded(tmp_path).model, trained())
    (tmp_path / f"part-1{suffix}").unlink()
    with pytest.raises(ModelError, match=f"part-1{suffix} is missing"):
        loaded(tmp_path)


def test_the_index_decides_which_shards_are_the_model(tmp_path):
    write_shards(tmp_path, trained().state_dict(), save_file, ".safetensors")
    save_file(trained(seed=1).state_dict(), tmp_path / "part-12.safetensors")
    assert_same_weights(loaded(tmp_path).model, trained())
    save_file(trained(seed=1).state_dict(), tmp_path / "best.safetensors")
    with pytest.raises(ModelError, match="several checkpoints"):
        loaded(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    (tmp_path / "model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "../other.bin"}}))
    with pytest.raises(ModelError, match="outside its folder"):
        loaded(tmp_path)


class Tied(nn.Module):
    def __init__(self, tie=True):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        if tie:
            self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x))


def test_a_tied_weight_may_be_saved_once(tmp_path):
    save_model(trained(Tied), tmp_path / "model.safetensors")
    module = loaded(tmp_path, Tied).model
    assert_same_weights(module, trained(Tied))
    assert module.first.weight is module.second.weight


def test_untied_weights_do_not_load_into_a_tied_model(tmp_path):
    torch.save(Tied(tie=False).state_dict(), tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"ties first\.weight to second\.weight"):
        loaded(tmp_path, Tied)


def test_two_sets_of_weights_need_a_key(tmp_path):
    live, average = trained(seed=1), trained(seed=2)
    torch.save({"model": live.state_dict(), "ema": {"shadow": average.state_dict()}}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"several sets of weights.*model, ema\.shadow"):
        loaded(tmp_path)
    assert_same_weights(loaded(tmp_path, key="ema").model, average)
    assert_same_weights(loaded(tmp_path, key="model").model, live)
    with pytest.raises(ModelError, match="no `emma`, only model, ema"):
        loaded(tmp_path, key="emma")


def test_a_key_reaches_into_prefixes(tmp_path):
    student, teacher = trained(seed=1), trained(seed=2)
    state = prefixed("student.", student.state_dict()) | prefixed("teacher.", teacher.state_dict())
    torch.save({"state_dict": state}, tmp_path / "last.ckpt")
    with pytest.raises(ModelError, match=r"several sets.*state_dict\.student, state_dict\.teacher"):
        loaded(tmp_path)
    assert_same_weights(loaded(tmp_path, key="state_dict.teacher").model, teacher)


def test_weights_among_other_tensors_are_seen_and_their_key_is_given(tmp_path):
    average = {"step": torch.tensor(9)} | prefixed("ema_model.", trained(seed=2).state_dict())
    torch.save({"model": trained(seed=1).state_dict(), "ema": average}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"several sets.*`key: ema\.ema_model`"):
        loaded(tmp_path)
    assert_same_weights(loaded(tmp_path, key="ema.ema_model").model, trained(seed=2))
    torch.save({"ema": average}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"other tensors too.*`key: ema\.ema_model`"):
        loaded(tmp_path)


def test_a_folder_of_several_checkpoints_needs_a_choice(tmp_path):
    torch.save(trained(seed=1).state_dict(), tmp_path / "best.pt")
    torch.save({}, tmp_path / "optimizer.pt")
    assert_same_weights(loaded(tmp_path).model, trained(seed=1))
    torch.save({"a": trained(seed=2).state_dict(), "b": trained(seed=3).state_dict()}, tmp_path / "last.pt")
    with pytest.raises(ModelError, match=r"several checkpoints: best\.pt, last\.pt"):
        loaded(tmp_path)
    assert_same_weights(loaded(tmp_path, key="last.pt/b").model, trained(seed=3))


def test_a_layer_that_is_really_named_module_keeps_its_name(tmp_path):
    class Holder(nn.Module):
        def __init__(self):
            super().__init__()
            self.module, self.weight = nn.Linear(4, 4), nn.Parameter(torch.ones(4, 4))

        def forward(self, x):
            return self.module(x) @ self.weight

    torch.save(trained(Holder).state_dict(), tmp_path / "model.pt")
    assert_same_weights(loaded(tmp_path, Holder).model, trained(Holder))


WEIGHTS = [name for name in Net().state_dict() if "num_batches" not in name]


@settings(max_examples=25)
@given(
    lost=st.sets(st.sampled_from(WEIGHTS), min_size=1, max_size=4),
    prefix=st.sampled_from(["", "module.", "a.b."]),
)
def test_no_weight_is_ever_left_at_its_random_start(tmp_path_factory, lost, prefix):
    folder = tmp_path_factory.mktemp("lost")
    torch.save(
        {prefix + k: v for k, v in trained().state_dict().items() if k not in lost}, folder / "model.pt"
    )
    with pytest.raises(ModelError, match="missing from it") as error:
        loaded(folder)
    assert all(name in str(error.value) for name in lost)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra.weight": torch.ones(2, 5)}, r"not in the model: extra\.weight \[2, 5\]"),
        (
            {"head.weight": torch.ones(9, 6)},
            r"head\.weight is \[9, 6\] in the checkpoint and \[3, 6\] in the model",
        ),
        ({"body.1.running_var": torch.ones(9)}, r"running_var.*\[9\]"),
        ({"head.weight": torch.ones(3, 6, dtype=torch.int8)}, r"head\.weight is torch\.int8"),
        ({"head.weight": torch.ones(3, 6, device="meta")}, "saved without its values"),
        ({"body.1.running_var": torch.full((6,), torch.nan)}, r"NaN in body\.1\.running_var"),
        ({"head.weight": torch.full((3, 6), torch.nan)}, r"NaN in head\.weight"),
    ],
)
def test_a_mismatch_is_named(tmp_path, change, message):
    torch.save(trained().state_dict() | change, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=message):
        loaded(tmp_path)


def test_a_pickle_that_needs_more_is_refused_by_type_unless_trusted(tmp_path):
    torch.save({"model": trained().state_dict(), "ratio": fractions.Fraction(1, 3)}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"fractions\.Fraction.*trust_pickle: true"):
        loaded(tmp_path)
    assert_same_weights(loaded(tmp_path, trust_pickle=True).model, trained())


def test_code_in_a_pickle_does_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": trained().state_dict(), "hook": MakesFolder()}, tmp_path / "model.pt")
    with pytest.raises(ModelError, match="mkdir"):
        loaded(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_function_that_a_defaultdict_names_is_refused(tmp_path):
    torch.save(
        {"model": trained().state_dict(), "more": collections.defaultdict(os.getcwd)}, tmp_path / "m.pt"
    )
    with pytest.raises(ModelError, match="getcwd"):
        loaded(tmp_path)


def test_a_whole_pickled_module_needs_trust(tmp_path):
    torch.save(trained(), tmp_path / "model.pt")
    with pytest.raises(ModelError, match=r"models\.Net"):
        loaded(tmp_path)
    assert_same_weights(loaded(tmp_path, trust_pickle=True).model, trained())
    assert_same_weights(loaded(tmp_path, None, trust_pickle=True).model, trained())


def test_weights_alone_need_an_architecture(tmp_path):
    save_file(trained().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="Set `architecture:`"):
        loaded(tmp_path, None)


SAVERS = {
    "zip": torch.save,
    "legacy": lambda state, file: torch.save(state, file, _use_new_zipfile_serialization=False),
    "safetensors": save_file,
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("kept", [0.002, 0.1, 0.5, 0.99])
def test_a_cut_off_file_is_called_that(tmp_path, saver, kept):
    file = tmp_path / "model.pt"
    SAVERS[saver](trained().state_dict(), file)
    os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(ModelError, match=r"model\.pt is cut off"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<html>Access denied</html>", "not a checkpoint: it starts with b'<html>"),
    ],
)
def test_a_placeholder_is_called_that(tmp_path, content, message):
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        loaded(tmp_path)


def test_a_zip_cannot_expand_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.conversion.checkpoint.locating.ALWAYS_ALLOWED_BYTES", 1000)
    with zipfile.ZipFile(tmp_path / "model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data.pkl", bytes(1 << 20))
    with pytest.raises(ModelError, match="expands to over"):
        loaded(tmp_path)


def test_a_submodule_is_taken_after_the_whole_is_loaded(tmp_path):
    torch.save(trained().state_dict(), tmp_path / "model.pt")
    network = loaded(tmp_path, signature=signature_of(x=("batch", 6)), submodule="head")
    assert_same_weights(network.model, trained().head)
    with pytest.raises(ModelError, match="no submodule tail, only body, head"):
        loaded(tmp_path, submodule="tail")


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: Net(depth=2), r"factory failed: TypeError.*depth.*test_checkpoints\.py:\d+"),
        (dict, "returned a dict"),
        (lambda: Net().to("meta"), "meta device"),
    ],
)
def test_a_factory_that_gives_no_usable_module_is_named(tmp_path, factory, message):
    with pytest.raises(ModelError, match=message):
        loaded(tmp_path, factory)
