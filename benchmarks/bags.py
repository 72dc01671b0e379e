"""Latency of nn.EmbeddingBag on ONNX Runtime, against eager PyTorch. Both run on one thread, in CPU time."""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from pipeline.conversion.checkpoint.module.network import Network
from pipeline.conversion.graph.export.tracing import trace
from pipeline.conversion.graph.passes.cleanup import clean_up
from tests.support.models import session_of, signature_of

ROWS, WIDTH, IDS_IN_A_BAG = 100_000, 64, 20
BAGS = (1, 32, 512)
# Whether it takes offsets, and the layer's options.
FORMS = {
    "2-D, mean": (False, {}),
    "2-D, mean, padding_idx": (False, {"padding_idx": 0}),
    "2-D, max": (False, {"mode": "max"}),
    "offsets, mean": (True, {}),
    "offsets, max": (True, {"mode": "max"}),
}


def microseconds(*calls: Callable[[], object]) -> list[float]:
    """The median of each, timed in turns."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(9):
        for call, own in zip(calls, times, strict=True):
            start = time.thread_time()
            for _ in range(10):
                call()
            own.append((time.thread_time() - start) * 1e5)
    return [statistics.median(own) for own in times]


def measure(has_offsets: bool, options: dict, folder: Path) -> list[str]:
    layer, random = nn.EmbeddingBag(ROWS, WIDTH, **options).eval(), np.random.default_rng(0)
    if has_offsets:
        signature = signature_of(input=("int64", "ids"), offsets=("int64", "bags"))
    else:
        signature = signature_of(input=("int64", "bags", IDS_IN_A_BAG))
    model = trace(Network(layer, [spec.name for spec in signature.inputs]), signature, folder)
    clean_up(model)
    session, cells = session_of(model, folder), []
    for bags in BAGS:
        inputs = {"input": random.integers(ROWS, size=(bags, IDS_IN_A_BAG))}
        if has_offsets:
            offsets = np.sort(np.append(0, random.integers(bags * IDS_IN_A_BAG, size=bags - 1)))
            inputs = {"input": inputs["input"].ravel(), "offsets": offsets}
        eager = partial(layer, *map(torch.from_numpy, inputs.values()))
        np.testing.assert_allclose(session(inputs)["output"], eager(), atol=1e-5)
        cells.append("{:.0f} / {:.0f}".format(*microseconds(partial(session, inputs), eager)))
    return cells


def main() -> None:
    torch.set_num_threads(1)
    print("Microseconds for a call, as graph / eager\n")
    print("| Bags | " + " | ".join(map(str, BAGS)) + " |\n" + "|---" * (len(BAGS) + 1) + "|")
    for name, form in FORMS.items():
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            print(f"| {name} | " + " | ".join(measure(*form, Path(folder))) + " |", flush=True)


if __name__ == "__main__":
    main()
