"""Our releases for ONNX Runtime beside what its own tools make, in speed, error and size: make bench-latency.

The int8 peer is ONNX Runtime's quantizer, per channel, run on our fp32 release. The fp32 peer is
`onnxruntime.transformers.optimizer`, run on PyTorch's export. All graphs take turns on one thread, and are
timed in CPU time. Exits 1 if ours is behind in any column, or misses the default tolerance.
"""

import argparse
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from benchmarks.int8 import code_digest, in_child  # noqa: E402
from benchmarks.int8_models import MODELS, prepare_model, zoo_model  # noqa: E402
from benchmarks.int8_tools import ours  # noqa: E402
from benchmarks.latency_peers import optimize, quantize  # noqa: E402
from pipeline.conversion.validate.measure import measure  # noqa: E402
from pipeline.core.batches import Arrays, read_batches  # noqa: E402
from pipeline.runtime.judging.verdict import headline, judge  # noqa: E402
from pipeline.runtime.runners.onnxruntime import Session  # noqa: E402

NAMES = ("resnet18", "resnet50", "minilm", "distilbert", "vit-base")
BATCHES = (1, 8)
_MOST_SIZE = 1.05
_TIE = 0.99  # timings in turns repeat to about a percent
_LEAST_TURNS = 5


def make_graphs(name: str, folder: Path) -> dict[str, Path]:
    """Each is made once, and again when the code that it comes from has changed."""
    samples, digest = folder / "samples/calibration", code_digest()[:12]
    graphs = {kind: folder / f"latency-{digest}" / kind for kind in ("fp32", "int8", "peer")}
    makers: dict[str, Callable[[Path], object]] = {
        kind: partial(ours, folder, samples, threads=1, backend="onnxruntime", precision=kind)
        for kind in ("fp32", "int8")
    }
    makers["peer"] = partial(quantize, graphs["fp32"], samples, is_convolutional=name.startswith("resnet"))
    if not name.startswith("resnet"):
        graphs["optimizer"] = folder / "latency-optimizer"
        makers["optimizer"] = partial(optimize, MODELS[name][0], next(read_batches(samples)).arrays)
    for kind, out in graphs.items():
        if not out.exists():
            shutil.rmtree(draft := folder / "latency-draft", ignore_errors=True)
            draft.mkdir()
            print(name, kind, in_child(makers[kind], draft))
            out.parent.mkdir(exist_ok=True)
            draft.rename(out)
    return graphs


def in_turns(sessions: Mapping[str, Session], inputs: Arrays, seconds: float) -> dict[str, np.ndarray]:
    """The milliseconds of each call. The first turn warms up, and the order is reversed each time."""
    times: dict[str, list[float]] = {kind: [] for kind in sessions}
    order, end = list(sessions), time.process_time() + seconds
    while time.process_time() < end or len(times[order[0]]) <= _LEAST_TURNS:
        for kind in order:
            start = time.process_time()
            sessions[kind](inputs)
            times[kind].append(1000 * (time.process_time() - start))
        order.reverse()
    return {kind: np.array(calls[1:]) for kind, calls in times.items()}


def rows(name: str, folder: Path, seconds: float) -> Iterator[tuple[str, str, bool]]:
    """The table that each row belongs to, its cells, and whether ours is ahead."""
    with redirect_stdout(sys.stderr):
        graphs = make_graphs(name, folder)
    sessions = {kind: Session(graph) for kind, graph in graphs.items()}
    logits, limits = json.loads((folder / "logits.json").read_text()), zoo_model(name, 64).tolerance["int8"]
    errors, sizes, passes = [], [], []
    for kind in ("int8", "peer"):
        metrics = measure(sessions[kind], folder / "samples", folder / "reference", logits)
        errors.append(headline(metrics).relative_error)
        sizes.append(sum(file.stat().st_size for file in graphs[kind].iterdir()) / 1e6)
        passes.append("no" if judge(metrics, limits.limits) else "yes")
    cells = f"{errors[0]:.3f} | {errors[1]:.3f} | {' | '.join(passes)} | {sizes[0]:.1f} | {sizes[1]:.1f}"
    is_ahead = errors[0] < errors[1] and sizes[0] <= _MOST_SIZE * sizes[1] and passes[0] == "yes"
    yield "error", f"{name} | {cells}", is_ahead

    first = next(read_batches(folder / "samples/validation")).arrays
    for batch in BATCHES:
        times = in_turns(sessions, {key: array[:batch] for key, array in first.items()}, seconds)
        pairs = [("fp32", "int8"), ("fp32", "peer"), ("peer", "int8"), ("optimizer", "fp32")]
        ratios = [float(np.median(times[slow] / times[fast])) for slow, fast in pairs if slow in times]
        shown = [f"{ratio:.2f}×" for ratio in ratios] + [""] * (len(pairs) - len(ratios))
        cells = f"{np.median(times['fp32']):.1f} | {' | '.join(shown)}"
        yield "speed", f"{name} | {batch} | {cells}", min(ratios[2:]) >= _TIE


_HEADERS = {
    "speed": "Model | Batch | Our fp32, ms | Our int8 over it | The peer over it | Ours over the peer "
    "| Our fp32 over the optimizer's",
    "error": "Model | Our error | The peer's | Ours passes | The peer passes | Our MB | The peer's",
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", choices=NAMES, default=NAMES)
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "bench-int8", help="keeps the graphs")
    parser.add_argument("--seconds", type=float, default=10, help="of CPU time for each row")
    options = parser.parse_args()
    found = []
    for name in options.models:
        folder = options.work.resolve() / name
        if not (folder / "logits.json").exists():
            in_child(prepare_model, name, folder, 1)
        found += rows(name, folder, options.seconds)
    for table, header in _HEADERS.items():
        print(f"\n| {header} |\n|{'---|' * (header.count('|') + 1)}")
        print(*(f"| {cells} |" for kind, cells, _ in found if kind == table), sep="\n")
    return 0 if all(is_ahead for *_, is_ahead in found) else 1


if __name__ == "__main__":
    sys.exit(main())
