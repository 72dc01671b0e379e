"""Which families of timm, transformers and torchvision convert, beside plain export and the builder.

Each model is small and has random weights. It is saved as its library saves it, and goes through a whole
run with a dynamic batch. Results are kept in `--work`, so a sweep goes on where it stopped.
Exits 1 if, in any precision, under 95% of the models became an engine.
"""

import argparse
import fnmatch
import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import resource
import shutil
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import torch
from families import from_timm, from_torchvision, from_transformers
from families.trying import PEER, TARGETS, Outcome, convert, export_and_build

import pipeline.conversion

LIBRARIES = {"transformers": from_transformers, "timm": from_timm, "torchvision": from_torchvision}
MODELS = [f"{library}/{name}" for library, module in LIBRARIES.items() for name in module.FAMILIES]
PRECISIONS = ["fp32", "fp16", "int8"]
GOAL = 0.95


class Results:
    """The outcomes of one model, by `target/precision`, in a file."""

    def __init__(self, work: Path, model: str) -> None:
        self.file = work / f"{model}.json"
        self.file.parent.mkdir(parents=True, exist_ok=True)

    def read(self) -> dict[str, Outcome]:
        stored = json.loads(self.file.read_text()) if self.file.exists() else {}
        return {column: Outcome(**outcome) for column, outcome in stored.items()}

    def add(self, outcomes: dict[str, Outcome]) -> None:
        self.write(self.read() | outcomes)

    def write(self, outcomes: dict[str, Outcome]) -> None:
        self.file.write_text(json.dumps({key: asdict(each) for key, each in outcomes.items()}, indent=1))


def columns_of(model: str, options: argparse.Namespace) -> list[str]:
    """A model that is quantized already has no precision but int8."""
    precisions = [each for each in options.precisions if each == "int8" or "/quantized_" not in model]
    ours = [f"{target}/{precision}" for target in options.targets for precision in precisions]
    return ours if options.no_peer else [*ours, PEER]


def try_model(model: str, columns: list[str], results: Results, folder: Path) -> None:
    with results.file.with_suffix(".log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    gc.set_threshold(100_000)  # tracing makes objects by the million, and the process is short-lived
    library, name = model.split("/")
    torch.manual_seed(0)
    saved = LIBRARIES[library].save(name, folder / "source")
    if variants := [column.split("/") for column in columns if column != PEER]:
        targets, precisions = (sorted(set(each)) for each in zip(*variants, strict=True))
        results.add(dict(convert(saved, folder, targets, precisions)))
    if PEER in columns:
        results.add({PEER: export_and_build(saved, folder)})


def try_in_a_child(model: str, columns: list[str], results: Results, timeout: float) -> None:
    """A crash or a hang is then one model's failure."""
    results.write({column: each for column, each in results.read().items() if column not in columns})
    folder = results.file.with_suffix("").resolve()
    for part in ("source", "node", "out/models"):  # out/cache stays, so another precision shares the export
        shutil.rmtree(folder / part, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    child = multiprocessing.get_context("fork").Process(
        target=try_model, args=(model, columns, results, folder)
    )
    child.start()
    child.join(timeout)
    child.kill()
    child.join()
    unfinished = Outcome("failed", f"It crashed or timed out: see {results.file.with_suffix('.log')}")
    results.write(dict.fromkeys(columns, unfinished) | results.read())


def warm_up() -> None:
    """Pays for the imports and the exporter's tables once, and not in each child."""
    torch.set_num_threads(1)
    for module in pkgutil.walk_packages(pipeline.conversion.__path__, "pipeline.conversion."):
        if "vulkan" not in module.name:
            importlib.import_module(module.name)
    for name in ("tensorrt_rtx", "transformers.modeling_utils", "transformers.models.auto.processing_auto"):
        importlib.import_module(name)
    layer, sizes = torch.nn.Linear(2, 2).eval(), ({0: torch.export.Dim.DYNAMIC},)
    torch.onnx.export(layer, (torch.ones(2, 2),), dynamic_shapes=sizes, verbose=False)
    gc.freeze()


def print_table(outcomes: dict[str, dict[str, Outcome]], columns: list[str]) -> bool:
    """Whether the goal is met."""
    print(f"\n| | {' | '.join(LIBRARIES)} | All | Rejected | Failed |\n{'|---' * (len(LIBRARIES) + 4)}|")
    is_met = True
    for column in columns:
        tried = {model: each[column].status for model, each in outcomes.items() if column in each}
        groups = [[tried[model] for model in tried if model.startswith(start)] for start in (*LIBRARIES, "")]
        passed = " | ".join(f"{group.count('passed')} of {len(group)}" for group in groups)
        counts = Counter(tried.values())
        print(f"| {column} | {passed} | {counts['rejected']} | {counts['failed']} |")
        is_met &= not column.startswith("engine") or counts["passed"] >= GOAL * len(tried)
    print()
    for model, each in outcomes.items():
        for column in columns:
            if column != PEER and column in each and each[column].cause:
                print(f"{model} {column} {each[column].status} at {each[column].cause.splitlines()[0][:300]}")
    return is_met


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="such as 'timm/*'")
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--no-peer", action="store_true", help="leave out the plain export")
    parser.add_argument("--failed", action="store_true", help="try again what did not pass")
    parser.add_argument("--table", action="store_true", help="only print the results so far")
    parser.add_argument("--timeout", type=float, default=1800, help="seconds for each model")
    parser.add_argument("--work", type=Path, default=Path("build/bench-coverage"), help="keeps the results")
    options = parser.parse_args()

    models = list(dict.fromkeys(model for glob in options.only for model in fnmatch.filter(MODELS, glob)))
    if not models:
        parser.error(f"--only matches none of {', '.join(MODELS)}")
    if not options.table:
        warm_up()
    for model in [] if options.table else models:
        results, before = Results(options.work, model), cpu_seconds()
        done = {key for key, each in results.read().items() if not (options.failed and each.cause)}
        if columns := [column for column in columns_of(model, options) if column not in done]:
            try_in_a_child(model, columns, results, options.timeout)
            told = ", ".join(f"{column} {results.read()[column].status}" for column in columns)
            print(f"{model}: {told} ({cpu_seconds() - before:.0f} CPU s)", file=sys.stderr, flush=True)
    outcomes = {model: Results(options.work, model).read() for model in models}
    return 0 if print_table(outcomes, columns_of("", options)) else 1


if __name__ == "__main__":
    sys.exit(main())
