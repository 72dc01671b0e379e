import pytest
import torch

from pipeline.scheduler.usercode import importing

PATCHES = [
    "torch.nn.functional.relu = torch.tanh",
    "torch.nn.functional.relu = functools.wraps(torch.nn.functional.relu)(lambda x: x)",
    "torch.nn.Linear.forward = lambda self, x: x",
    "torch.nn.Linear = type('Linear', (torch.nn.Linear,), {'__module__': __name__})",
    "torch.set_default_dtype(torch.float64)",
]


@pytest.mark.parametrize("statement", [*PATCHES, "import torchvision, timm; torch.nn.Linear(2, 2)"])
def test_a_patch_is_noticed_and_an_import_is_none(tmp_path, monkeypatch, request, statement):
    for owner, name in [(torch.nn.functional, "relu"), (torch.nn.Linear, "forward"), (torch.nn, "Linear")]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that it is put back
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    monkeypatch.setattr(importing, "patchers", [])
    (tmp_path / "nets.py").write_text(f"import functools, torch\n{statement}\nmake = dict")
    with importing.imported(tmp_path, "nets:make"):
        pass
    assert importing.patchers == (["nets:make"] if statement in PATCHES else [])
