"""convert-fleet beside a careful user's script (fleet_script.py), on the same cores and the same files.

Both convert each model to fp16 and int8, check both against PyTorch, and build TensorRT-RTX engines for two
GPUs. The script publishes whatever it gets, so our int8 gate is wide open here, with the search off: neither
side skips a build. Linux only. Run it on an idle machine.
"""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
from fleet_models import (
    ARCHITECTURES,
    COMPUTE_CAPABILITIES,
    DIMS,
    SPLITS,
    data_path,
    write_data,
    write_fine_tune,
)

import pipeline

PARTS = ("cold", "changed", "architectures", "cores")
# The stages that run the exporter, a model or the builder. All other CPU time is our overhead.
ESSENTIAL_STAGES = ("export", "reference", "calibrate", "check", "validate", "build")

_POLL_S = 0.2
_PR_SET_CHILD_SUBREAPER = 36
_OPEN_GATE = {
    "search": False,
    "min_cosine": 0.0,
    "max_relative_error": 100.0,
    "min_decisive_agreement": 0.0,
    "min_quantized_share": 0.0,
}


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float


def measure(command: list[str | Path], cores: list[int], log: Path) -> Cost:
    """The CPU time of every descendant, by polling: Ray reaps its workers without accounting for them."""
    seconds: dict[psutil.Process, float] = {}
    start = time.perf_counter()
    with log.open("w") as stream:
        process = subprocess.Popen(
            command, stdout=stream, stderr=stream, preexec_fn=lambda: os.sched_setaffinity(0, cores)
        )
        while process.returncode is None:
            for descendant in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    seconds[descendant] = sum(descendant.cpu_times()[:2])
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
    cost = Cost(time.perf_counter() - start, sum(seconds.values()))
    for orphan in psutil.Process().children():
        orphan.kill()
        orphan.wait()
    if process.returncode:
        sys.exit(f"{command} failed:\n{log.read_text()[-4000:]}")
    print(f"{log.parent.name}, {log.stem}: {cost.wall_s:.1f} s wall, {cost.cpu_s:.1f} s CPU", file=sys.stderr)
    return cost


class Fleet:
    """A folder of fine-tunes, and a zoo of them."""

    def __init__(self, folder: Path, architectures: list[str], each: int, data: Path, samples: int) -> None:
        self.folder, self.data = folder, data
        models = []
        for name in architectures:
            for seed in range(each):
                write_fine_tune(folder / "models" / f"{name}-{seed}", name, seed)
            splits = {split: str(data_path(data, ARCHITECTURES[name][1], split)) for split in SPLITS}
            models.append({"name": f"{name}-{{match}}", "source": f"models/{name}-*", "data": splits})
        zoo = {
            "output": "out",
            "targets": {
                f"sm{cc}": {"backend": "tensorrt-rtx", "gpu": f"sm{cc}"} for cc in COMPUTE_CAPABILITIES
            },
            "defaults": {
                "precisions": ["fp16", "int8"],
                "dims": DIMS,
                "calibration": {"method": "max", "samples": samples},
                "validation": {"samples": samples},
                "tolerance": {"int8": _OPEN_GATE},
            },
            "models": models,
        }
        (folder / "zoo.yaml").write_text(json.dumps(zoo))

    def ours(self, cores: list[int], label: str, output: str = "out") -> Cost:
        program = Path(sys.executable).with_name("convert-fleet")
        command = [program, "run", self.folder / "zoo.yaml", "--output", self.folder / output]
        return measure(command, cores, self.folder / f"ours-{label}.log")

    def script(self, cores: list[int]) -> Cost:
        program = Path(__file__).with_name("fleet_script.py")
        command = [sys.executable, program, self.folder / "models", self.data, self.folder / "script"]
        return measure(command, cores, self.folder / "script.log")

    def cpu_by_stage(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for row in pipeline.read_report(self.folder / "out", table="stages").to_pylist():
            seconds[row["stage"]] += row["cpu_s"]
        return seconds


def row(work: str, ours: float, other: float, target: float) -> str:
    verdict = "met" if other / ours >= target else "missed"
    return f"| {work} | {ours:.1f} s | {other:.1f} s | {other / ours:.2f}× | {target:g}×, {verdict} |"


def fine_tunes(fleet: Fleet, parts: list[str], cores: list[int], first: str) -> list[str]:
    ours, script = fleet.ours(cores, "cold"), fleet.script(cores)
    stages = fleet.cpu_by_stage()
    overhead = 1 - sum(stages[name] for name in ESSENTIAL_STAGES) / ours.cpu_s
    stages["outside any stage"] = ours.cpu_s - stages.total()
    print("CPU seconds of our cold run:", json.dumps({k: round(v, 1) for k, v in stages.most_common()}))
    rows = [
        row("Fine-tunes, cold: CPU", ours.cpu_s, script.cpu_s, 2),
        row("Fine-tunes, cold: wall", ours.wall_s, script.wall_s, 2),
        f"| Our overhead, of CPU | | | {overhead:.0%} | under 20%, {'met' if overhead < 0.2 else 'missed'} |",
    ]
    if "cores" in parts:
        alone = fleet.ours(cores[:1], "one-core", output="out-one-core")
        rows.append(row(f"{len(cores)} cores, against ours on one: wall", ours.wall_s, alone.wall_s, 1.7))
    if "changed" in parts:
        write_fine_tune(fleet.folder / "models" / f"{first}-0", first, seed=2**31)
        # The script keeps nothing, so it takes as long as it did when cold.
        rows.append(
            row("One checkpoint changed: wall", fleet.ours(cores, "changed").wall_s, script.wall_s, 20)
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--parts", nargs="+", default=PARTS, choices=PARTS, help="changed and cores include cold")
    add("--fine-tunes", type=int, default=12, help="of each architecture in --tuned")
    add("--tuned", nargs="+", default=["minilm", "resnet18"], choices=ARCHITECTURES, help="for cold")
    add(
        "--different", nargs="+", default=list(ARCHITECTURES), choices=ARCHITECTURES, help="for architectures"
    )
    add("--samples", type=int, default=64, help="for calibration, and as many for validation")
    add("--cores", type=int, default=2, help="for both sides")
    add("--keep", type=Path, help="a new folder to work in, which is then kept with its logs")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # so that orphans stay our descendants
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        work = (options.keep or Path(scratch)).resolve()
        data = work / "data"
        write_data(data, options.samples)
        if set(options.parts) - {"architectures"}:
            fleet = Fleet(work / "fine-tunes", options.tuned, options.fine_tunes, data, options.samples)
            rows += fine_tunes(fleet, options.parts, cores, options.tuned[0])
        if "architectures" in options.parts:
            fleet = Fleet(work / "architectures", options.different, 1, data, options.samples)
            ours, script = fleet.ours(cores, "cold"), fleet.script(cores)
            label = f"{len(options.different)} architectures, cold: wall"
            rows.append(row(label, ours.wall_s, script.wall_s, 1))
    print("| Work | Ours | The script | Ratio | Target |\n|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
