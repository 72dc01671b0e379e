import importlib

from tests.support.gpu_stand_in import sitecustomize


def stand_in(monkeypatch, gpu="NVIDIA L4:89"):
    """What gpu_stand_in/ does to a cluster's node, in this process and for one test."""
    monkeypatch.setenv(sitecustomize.VARIABLE, gpu)
    for module, function in sitecustomize.SEAMS.items():
        monkeypatch.setattr(importlib.import_module(module), function.__name__, function)
