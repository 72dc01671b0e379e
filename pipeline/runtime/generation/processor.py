"""A release's image processor or feature extractor, in a process that cannot import PyTorch.

transformers imports PyTorch wherever it is installed, and then computes with it. Hiding it in the caller's
process would break the caller's own use of transformers.
"""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.core.batches import Arrays
from pipeline.core.errors import FleetError, SampleError, import_extra

_START = f"import sys; sys.path[:] = sys.argv[3:]; import {__name__} as m; m.serve(*sys.argv[1:3])"


class Processor:
    """It starts at the first call. Calls from several threads take turns."""

    def __init__(self, folder: Path, auto_class: str) -> None:
        self._command = [sys.executable, "-c", _START, str(folder), auto_class, *sys.path]
        self._lock = threading.RLock()
        self._process: Any = None

    def __call__(self, raw: Any, **options: Any) -> Arrays:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    self._command, stdin=pipe, stdout=pipe, start_new_session=True
                )
            try:
                pickle.dump((raw, options), self._process.stdin)
                self._process.stdin.flush()
                answer = pickle.load(self._process.stdout)
            except BaseException as error:
                self.close()  # or the next caller would get this one's answer
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise FleetError("The process that prepares the model's inputs has ended") from error
                raise
        if isinstance(answer, FleetError):
            raise answer
        return answer

    def close(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                with suppress(BrokenPipeError), process:
                    process.kill()


def serve(folder: str, auto_class: str) -> None:
    """Answers requests until its caller goes."""
    sys.modules.update(dict.fromkeys(["torch", "torchaudio", "torchvision"]))  # type: ignore[arg-type]
    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no answer
    processor = None
    answer: Arrays | FleetError
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        raw, options = pickle.load(sys.stdin.buffer)
        try:
            if processor is None:
                library = import_extra("transformers", "hub", "Preparing recordings or images")
                processor = getattr(library, auto_class).from_pretrained(folder, trust_remote_code=False)
            answer = dict(processor(raw, return_tensors="np", **options))
        except FleetError as error:
            answer = error
        except Exception as error:
            answer = SampleError(f"the model's processor failed: {error}")
        pickle.dump(answer, answers)
        answers.flush()
