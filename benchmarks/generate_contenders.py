"""The three ways of generating that the benchmark compares, each greedy and on one thread."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from pipeline.core.tasks import Decoding
from pipeline.runtime.generation.search import steps
from pipeline.runtime.generation.sequences import Generator
from pipeline.runtime.runners.registry import get_backend

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before onnxruntime-genai loads, here or in its builder


def megabytes(folder: Path) -> float:
    return sum(file.stat().st_size for file in folder.glob("model.onnx*")) / 1e6


class Ours:
    def __init__(self, folder: Path) -> None:
        self.megabytes = megabytes(folder)
        self._release = pipeline.load(folder, threads=1)
        signature = self._release.manifest.graphs["model"].signature
        # The loop below `generate`, which can be timed token by token and gives logits.
        self.generator = Generator({"model": signature}, {"model": get_backend("onnxruntime").open(folder)})

    def count(self, prompt: str, most: int) -> int:
        return len(self._release.generate_ids(prompt, max_new_tokens=most))

    def generate(self, prompt: str, most: int) -> str:
        return self._release.generate(prompt, max_new_tokens=most)

    def steps(self, tokens: list[int], count: int) -> Iterator[object]:
        return steps(self.generator, Decoding(), [tokens], count)

    def logits(self, tokens: list[int]) -> np.ndarray:
        with self.generator.start() as sequences:
            return sequences.feed(np.array([tokens]))[0]


class Genai:
    """What its own builder makes with default settings, which is kept in `folder`."""

    def __init__(self, checkpoint: Path, precision: str, folder: Path) -> None:
        import onnxruntime_genai

        if not (folder / "tokenizer.json").exists():
            command = [
                sys.executable,
                "-m",
                "onnxruntime_genai.models.builder",
                "-i",
                checkpoint,
                "-o",
                folder,
            ]
            options = [
                "-p",
                precision,
                "-e",
                "cpu",
                "-c",
                folder / "cache",
                "--extra_options",
                "hf_token=false",
            ]
            built = subprocess.run([*command, *options], capture_output=True, text=True, check=False)
            if built.returncode:
                sys.exit(f"The builder of onnxruntime-genai failed:\n{built.stderr[-4000:]}")
        self.megabytes, self._library = megabytes(folder), onnxruntime_genai
        config = self._library.Config(str(folder))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
        self._model = self._library.Model(config)
        self._tokenizer = self._library.Tokenizer(self._model)

    def count(self, prompt: str, most: int) -> int:
        return len(self._new_tokens(prompt, most))

    def generate(self, prompt: str, most: int) -> str:
        return self._tokenizer.decode(self._new_tokens(prompt, most))

    def steps(self, tokens: list[int], count: int) -> Iterator[object]:
        generator = self._started(tokens, count, min_length=len(tokens) + count)
        return (generator.generate_next_token() for _ in range(count))

    def logits(self, tokens: list[int]) -> np.ndarray:
        return self._started(tokens, 1).get_output("logits")[0].copy()

    def _new_tokens(self, prompt: str, most: int) -> np.ndarray:
        tokens = self._tokenizer.encode(prompt).tolist()
        generator = self._started(tokens, most)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[len(tokens) :].copy()

    def _started(self, tokens: list[int], most: int, **options: int) -> Any:
        settings = self._library.GeneratorParams(self._model)
        settings.set_search_options(max_length=len(tokens) + most, do_sample=False, **options)
        generator = self._library.Generator(self._model, settings)
        generator.append_tokens(tokens)
        return generator


class Transformers:
    def __init__(self, checkpoint: Path) -> None:
        import torch
        import transformers

        torch.set_num_threads(1)
        self._torch = torch
        self._model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
        self.megabytes = 4 * self._model.num_parameters() / 1e6

    def count(self, prompt: str, most: int) -> int:
        return len(self._new_tokens(prompt, most))

    def generate(self, prompt: str, most: int) -> str:
        return self.tokenizer.decode(self._new_tokens(prompt, most))

    def logits(self, tokens: list[int]) -> np.ndarray:
        with self._torch.no_grad():
            return self._model(self._torch.tensor([tokens])).logits[0].numpy()

    def _new_tokens(self, prompt: str, most: int) -> list[int]:
        inputs = self.tokenizer(prompt, return_tensors="pt")
        [tokens] = self._model.generate(**inputs, max_new_tokens=most, do_sample=False).tolist()
        return tokens[inputs["input_ids"].shape[1] :]
