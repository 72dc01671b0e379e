"""Factories of small models that torch.ao has quantized in each of its ways."""

import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.stem = nn.Sequential(nn.Conv1d(4, 16, 3, padding=1), nn.BatchNorm1d(16), nn.ReLU())
        self.branch = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1, bias=False), nn.BatchNorm1d(16))
        self.branch[1].weight.data[0] = -1
        self.skip, self.join = nn.Identity(), FloatFunctional()
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(128, 32), nn.ReLU(), nn.Linear(32, 20))

    def forward(self, x):
        x = self.stem(self.quant(x))
        return self.dequant(self.head(self.join.add_relu(self.branch(x), self.skip(x))))


class Branching(Net):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


ACTIVATIONS = ao.MinMaxObserver.with_args(reduce_range=True)
FUSIONS = [["stem.0", "stem.1", "stem.2"], ["branch.0", "branch.1"], ["head.1", "head.2"]]


def samples(count=256):
    return torch.randn(count, 4, 8, generator=torch.Generator().manual_seed(0))


def eager(kind=Net):
    module = ao.fuse_modules(kind().eval(), FUSIONS)
    module.qconfig = ao.QConfig(ACTIVATIONS, ao.default_per_channel_weight_observer)
    module = ao.prepare(module)
    module(samples())
    return ao.convert(module)


def branching():
    return eager(Branching)


def fx():
    qconfig = ao.QConfig(ACTIVATIONS, ao.default_weight_observer)
    module = quantize_fx.prepare_fx(Net().eval(), ao.QConfigMapping().set_global(qconfig), (samples(),))
    module(samples())
    return quantize_fx.convert_fx(module)


def qat():
    """As a training run leaves it, with its observers still on."""
    module = ao.fuse_modules_qat(Net(), FUSIONS)
    module.qconfig = ao.get_default_qat_qconfig("x86")
    module = ao.prepare_qat(module)
    module(samples())
    return module


class Assorted(nn.Module):
    """Operators that the TorchScript exporter has no quantized form of."""

    def __init__(self):
        super().__init__()
        conv = nn.Conv2d(1, 16, 3, padding=1, padding_mode="reflect")
        conv.weight.data.abs_()  # so that every channel's mean follows the input's level
        self.quant, self.dequant = ao.QuantStub(), ao.DeQuantStub()
        self.body = nn.Sequential(conv, nn.ReLU6(), nn.BatchNorm2d(16), nn.AdaptiveAvgPool2d(1))

    def forward(self, x):
        return self.dequant(self.body(self.quant(x).permute(0, 2, 1).unsqueeze(1)).squeeze(3))


def assorted():
    module = Assorted().eval()
    module.qconfig = ao.QConfig(ACTIVATIONS, ao.default_weight_observer)
    module = ao.prepare(module)
    module(samples())
    return ao.convert(module)


class Functional(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def forward(self, x):
        return torch.dequantize(torch.quantize_per_tensor(x, 0.02, 20, self.dtype))


def functional():
    return nn.Sequential(Functional(torch.qint8), nn.Identity(), Functional(torch.quint8))


def wide():
    return nn.Sequential(
        nn.Identity(),
        torch.ao.nn.quantized.Quantize(0.1, 0, torch.qint32),
        torch.ao.nn.quantized.DeQuantize(),
    )


def dynamic():
    return ao.quantize_dynamic(Net().eval(), {nn.Linear})
