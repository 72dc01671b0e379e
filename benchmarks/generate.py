"""A decoder's CPU releases beside onnxruntime-genai and transformers: make bench-generate ARGS="--text FILE".

The text is prose, with a document on each line. Its last tenth is held out: no conversion sees it. All
contenders take turns on one thread, and are timed in CPU time. Exits 1 if a goal is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

import pipeline  # noqa: E402
from benchmarks.generate_contenders import Genai, Ours, Transformers  # noqa: E402
from pipeline.runtime.judging.comparison import kl_divergences, log_probabilities  # noqa: E402

PRECISIONS = ("fp32", "int4")
_PROMPT, _PASSAGE, _PASSAGES = 32, 128, 8  # in tokens, but for the last
_STEPS, _STEPS_IN_A_TURN = 48, 8
_TIE = 0.99  # timings in turns repeat to about a percent
_LIBRARIES = """
import psutil, onnxruntime, onnxscript, ray, torch.onnx, torch._dynamo, transformers.modeling_utils
print(psutil.Process().memory_info().rss)
"""


def checkpoint_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model).resolve()
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja", "model*.safetensors"]))


def convert(checkpoint: Path, lines: list[str], work: Path) -> tuple[dict[str, Path], dict[str, int]]:
    """Each precision's release, and each stage's peak memory when it last ran."""
    text = "\n".join(lines)
    if not (file := work / "texts.txt").exists() or file.read_text() != text:
        file.write_text(text)
    model = {"name": "m", "source": str(checkpoint), "task": "generate", "data": file.name}
    zoo = {
        "output": "out",
        "targets": {"cpu": {"backend": "onnxruntime"}},
        "models": [model | {"precisions": PRECISIONS}],
    }
    (work / "zoo.yaml").write_text(json.dumps(zoo))
    report = pipeline.run(pipeline.load_zoo(work / "zoo.yaml"))
    record = work / "peaks.json"
    peaks = json.loads(record.read_text()) if record.exists() else {}
    ran = [row for row in report.stages if row.outcome == "ran" and row.peak_rss_bytes]
    for row in sorted(ran, key=lambda row: row.peak_rss_bytes):
        peaks[f"{row.stage} {row.precision or ''}".strip()] = row.peak_rss_bytes
    record.write_text(json.dumps(peaks))
    if not report.ok:
        sys.exit("\n".join(f"{row.precision} is {row.status}. {row.error or ''}" for row in report.variants))
    return {row.precision: work / "out" / row.release for row in report.variants}, peaks


def in_turns(calls: Mapping[str, Callable[[], object]], turns: int, each: int = 1) -> dict[str, np.ndarray]:
    """The CPU seconds of every call. The order is reversed after each turn."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name in list(calls)[:: -1 if turn % 2 else 1]:
            for _ in range(each):
                start = time.thread_time()
                calls[name]()
                seconds[name].append(time.thread_time() - start)
    return {name: np.array(times) for name, times in seconds.items()}


def tokens_a_second(contenders: Mapping, prompt: str, most: int, turns: int) -> dict[str, np.ndarray]:
    counts = {name: each.count(prompt, most) for name, each in contenders.items()}  # which also warms up
    if short := {name: count for name, count in counts.items() if count < most}:
        print(f"These ended their text early, so the prompt weighs more in their rate: {short}")
    calls = {name: partial(each.generate, prompt, most) for name, each in contenders.items()}
    return {name: counts[name] / seconds for name, seconds in in_turns(calls, turns).items()}


def step_ms(contenders: Mapping, tokens: list[int]) -> dict[str, float]:
    """The time for one token after these."""
    running = {
        name: each.steps(tokens, _STEPS + 1) for name, each in contenders.items() if hasattr(each, "steps")
    }
    calls = {name: partial(next, steps) for name, steps in running.items()}
    in_turns(calls, 1)  # the prompt
    times = in_turns(calls, _STEPS // _STEPS_IN_A_TURN, _STEPS_IN_A_TURN)
    return {name: 1000 * float(np.median(seconds)) for name, seconds in times.items()}


def mean_kl(contenders: Mapping, truth: Transformers, tokens: list[int]) -> dict[str, float]:
    found: dict[str, list[np.ndarray]] = {name: [] for name in contenders if contenders[name] is not truth}
    for start in range(0, _PASSAGES * _PASSAGE, _PASSAGE):
        passage = tokens[start : start + _PASSAGE]
        expected = log_probabilities(truth.logits(passage))
        for name, divergences in found.items():
            divergences.append(kl_divergences(log_probabilities(contenders[name].logits(passage)), expected))
    return {name: float(np.mean(divergences)) for name, divergences in found.items()}


def compare(
    releases: Mapping[str, Path], checkpoint: Path, held_out: str, options: argparse.Namespace
) -> tuple[dict[str, tuple[float, float, float]], float]:
    """Prints the table. Returns each goal's figure with its bounds, and the bytes of the fp32 weights."""
    contenders: dict = {"transformers fp32": (truth := Transformers(checkpoint))}
    for precision in PRECISIONS:
        contenders[f"genai {precision}"] = Genai(checkpoint, precision, options.work / f"genai-{precision}")
        contenders[f"ours {precision}"] = Ours(releases[precision])
    tokens = truth.tokenizer.encode(held_out)
    if len(tokens) < _PASSAGES * _PASSAGE:
        sys.exit(
            f"The last tenth of {options.text} has under {_PASSAGES * _PASSAGE} tokens. Give a longer text."
        )
    late = contenders["ours fp32"].generator.context - _STEPS - 1
    prompt = truth.tokenizer.decode(tokens[:_PROMPT], skip_special_tokens=True)
    rates = tokens_a_second(contenders, prompt, options.tokens, options.turns)
    early_ms, late_ms = (step_ms(contenders, tokens[:length]) for length in (_PROMPT, late))
    divergences = mean_kl(contenders, truth, tokens)

    print(f"\n| | Tokens a second | ms for a token after {_PROMPT} | After {late} | Mean KL | MB |")
    print("|---|---|---|---|---|---|")
    for name, each in contenders.items():
        times = [f"{ms[name]:.1f}" if name in ms else "" for ms in (early_ms, late_ms)]
        kl = f"{divergences[name]:.4f}" if name in divergences else ""
        print(
            f"| {name} | {np.median(rates[name]):.1f} | {' | '.join(times)} | {kl} | {each.megabytes:.1f} |"
        )

    def ratio(ours: str, other: str) -> float:
        return float(np.median(rates[f"ours {ours}"] / rates[other]))

    return {
        "fp32 speed over genai's": (ratio("fp32", "genai fp32"), _TIE, np.inf),
        "int4 speed over genai's": (ratio("int4", "genai int4"), _TIE, np.inf),
        "int4 speed over transformers'": (ratio("int4", "transformers fp32"), 2, np.inf),
        "int4 KL": (divergences["ours int4"], 0, 0.1),
        "int4 MB": (contenders["ours int4"].megabytes, 0, 110),
    }, truth.megabytes * 1e6


def memory_over_weights(peaks: Mapping[str, int], weights: float) -> float:
    libraries = int(subprocess.check_output([sys.executable, "-c", _LIBRARIES]))
    print(f"\nThe fp32 weights take {weights / 1e6:.0f} MB, and the libraries {libraries / 1e6:.0f} MB.\n")
    print("| Stage | Peak MB | Beside the libraries, over the weights |\n|---|---|---|")
    for stage, peak in sorted(peaks.items(), key=lambda item: -item[1])[:5]:
        print(f"| {stage} | {peak / 1e6:.0f} | {(peak - libraries) / weights:.2f} |")
    return (max(peaks.values()) - libraries) / weights


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on the hub, or a folder"
    )
    parser.add_argument("--work", type=Path, default=ROOT / "out" / "bench-generate", help="keeps the models")
    parser.add_argument("--tokens", type=int, default=64, help="to generate in each turn")
    parser.add_argument("--turns", type=int, default=7)
    options = parser.parse_args()
    options.work = options.work.resolve() / Path(options.model).name
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("CONVERT_FLEET_NODE_CACHE", str(options.work / "node"))
    lines = [line for line in options.text.read_text().splitlines() if line.strip()]
    checkpoint, seen = checkpoint_of(options.model), len(lines) * 9 // 10

    releases, peaks = convert(checkpoint, lines[:seen], options.work)
    goals, weights = compare(releases, checkpoint, "\n".join(lines[seen:]), options)
    goals["peak memory over the weights"] = (memory_over_weights(peaks, weights), 0, 3)
    print()
    for name, (figure, least, most) in goals.items():
        print(f"{name}: {figure:.3f}, {'met' if least <= figure <= most else 'MISSED'}")
    return 0 if all(least <= figure <= most for figure, least, most in goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
