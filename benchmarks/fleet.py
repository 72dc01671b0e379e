"""convert-fleet beside a careful user's script (fleet_script.py), on the same cores and the same files.

Both convert each model to fp16 and int8, check both against PyTorch, and build TensorRT-RTX engines for two
GPUs. The script publishes whatever it gets, so our int8 gate is wide open here, with the search off: neither
side skips a build. Linux only. Run it on an idle machine.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from fleet_chart import write_chart
from fleet_models import (
    ARCHITECTURES,
    COMPUTE_CAPABILITIES,
    DIMS,
    SPLITS,
    data_path,
    write_data,
    write_fine_tune,
)
from turns import Contender, race

import pipeline

PARTS = ("cold", "changed", "architectures", "cores")

_CPU_GOAL = 1.4  # times less than the script, with an empty cache
_TURN_S = 2.0  # a Ray that is stopped for much longer takes its own node for dead
_LONG_TURN_S = 100.0
_OPEN_GATE = {
    "search": False,
    "min_cosine": 0.0,
    "max_relative_error": 100.0,
    "max_signal_error": 0.999,
    "min_decisive_agreement": 0.0,
    "min_quantized_share": 0.0,
}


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
                "tolerance": {"fp16": {"search": False}, "int8": _OPEN_GATE},
            },
            "models": models,
        }
        (folder / "zoo.yaml").write_text(json.dumps(zoo))

    def ours(self, cores: list[int], turn_s: float, output: str = "out") -> Contender:
        program = Path(sys.executable).with_name("convert-fleet")
        command = [program, "run", self.folder / "zoo.yaml", "--output", self.folder / output]
        path = [str(Path(__file__).resolve().with_name("stopwatch")), os.environ.get("PYTHONPATH")]
        settings = {
            "PYTHONPATH": os.pathsep.join(filter(None, path)),
            "STOPWATCH_LOG": str(self.folder / f"{output}.times"),
        }
        return Contender(command, cores, self.folder / f"{output}.log", turn_s, settings)

    def script(self, cores: list[int], turn_s: float) -> Contender:
        program = Path(__file__).with_name("fleet_script.py")
        command = [sys.executable, program, self.folder / "models", self.data, self.folder / "script"]
        return Contender(command, cores, self.folder / "script.log", turn_s)

    def cpu_by_stage(self) -> Counter[str]:
        seconds: Counter[str] = Counter()
        for row in pipeline.read_report(self.folder / "out", table="stages").to_pylist():
            seconds[row["stage"]] += row["cpu_s"]
        return seconds

    def essential_by_stage(self) -> Counter[str]:
        """CPU seconds in the exporter, a model or the builder. All the rest is our overhead."""
        seconds: Counter[str] = Counter()
        for stage, spent in map(str.split, (self.folder / "out.times").read_text().splitlines()):
            seconds[stage] += float(spent)
        return seconds


def row(work: str, ours: float, other: float, goal: float | None = None) -> str:
    verdict = f"{goal:g}×, {'met' if other / ours >= goal else 'missed'}" if goal else ""
    return f"| {work} | {ours:.1f} s | {other:.1f} s | {other / ours:.2f}× | {verdict} |"


def fine_tunes(fleet: Fleet, options: argparse.Namespace, cores: list[int]) -> Iterator[str]:
    """Turns are in proportion to the time that each is expected to take, so that all end together."""
    ours, script = fleet.ours(cores, _TURN_S), fleet.script(cores, 2 * _TURN_S)
    alone = fleet.ours(cores[:1], 2 * _TURN_S, output="out-one-core")
    race([ours, script, alone] if "cores" in options.parts else [ours, script])
    stages, essential = fleet.cpu_by_stage(), fleet.essential_by_stage()
    overhead = 1 - essential.total() / ours.cpu_s
    stages["Ray, driver, imports"] = ours.cpu_s - stages.total()
    for name, spent in stages.most_common():
        print(f"{name}: {spent:.1f} CPU s, {essential[name]:.1f} of them essential", file=sys.stderr)
    if options.chart:
        write_chart(options.chart, stages, essential)
    yield row("Fine-tunes, cold: CPU", ours.cpu_s, script.cpu_s, _CPU_GOAL)
    yield row("Fine-tunes, cold: wall", ours.wall_s, script.wall_s)
    yield f"| Our overhead, of CPU | | | {overhead:.1%} | |"
    if "cores" in options.parts:
        yield row(f"{len(cores)} cores, against ours on one: wall", ours.wall_s, alone.wall_s)
        shutil.rmtree(fleet.folder / "out-one-core")


def changed(fleet: Fleet, names: list[str], cores: list[int]) -> Iterator[str]:
    """The script keeps nothing and does it all again. Between its turns come whole runs of ours."""
    script, seeds = fleet.script(cores, _LONG_TURN_S), itertools.count(2**31)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    try:
        is_running = True
        while is_running:
            is_running = script.take_turn()
            for name in names:
                write_fine_tune(fleet.folder / "models" / f"{name}-0", name, next(seeds))
                race([ours := fleet.ours(cores, math.inf)])
                seconds[name].append(ours.wall_s)
    finally:
        script.kill()
    for name, runs in seconds.items():
        yield row(f"One {name} checkpoint changed: wall, mean of {len(runs)}", mean(runs), script.wall_s)


def architectures(fleet: Fleet, count: int, cores: list[int]) -> str:
    ours, script = fleet.ours(cores, _TURN_S), fleet.script(cores, _TURN_S)
    race([ours, script])
    return row(f"{count} architectures, cold: wall", ours.wall_s, script.wall_s)


def measure(work: Path, options: argparse.Namespace, cores: list[int]) -> Iterator[str]:
    data = work / "data"
    write_data(data, options.samples)
    if set(options.parts) - {"architectures"}:
        fleet = Fleet(work / "fine-tunes", options.tuned, options.fine_tunes, data, options.samples)
        yield from fine_tunes(fleet, options, cores)
        if "changed" in options.parts:
            yield from changed(fleet, options.tuned, cores)
        if not options.keep:
            shutil.rmtree(fleet.folder)
    if "architectures" in options.parts:
        fleet = Fleet(work / "architectures", options.different, 1, data, options.samples)
        yield architectures(fleet, len(options.different), cores)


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
    add("--chart", type=Path, help="an SVG file to draw the cold run's CPU time in")
    add("--keep", type=Path, help="a new folder to work in, which is then kept with its logs")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[: options.cores]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    print("| Work | Ours | The script | Ratio | Goal |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for line in measure((options.keep or Path(scratch)).resolve(), options, cores):
            print(line, flush=True)  # a later part that fails loses nothing


if __name__ == "__main__":
    main()
