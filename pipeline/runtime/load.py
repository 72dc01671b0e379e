"""A release as a function of named arrays, whatever its backend."""

import os
import warnings
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from pipeline.core.batches import Arrays
from pipeline.core.errors import ModelError, UnschedulableError, UsageError
from pipeline.core.filenames import MANIFEST_FILE
from pipeline.core.signature import Signature, TensorSpec
from pipeline.runtime.checkout import check_out
from pipeline.runtime.current import CURRENT_FILE, Current
from pipeline.runtime.manifest import Manifest
from pipeline.runtime.runners.protocol import Runner
from pipeline.store import open_store


class LoadedRelease:
    """Call it with a dict of arrays. `close`, or the end of a `with` block, frees the model."""

    def __init__(self, manifest: Manifest, runner: Runner, resources: ExitStack) -> None:
        self.manifest = manifest
        self._signature = Signature.from_json(manifest.signature)
        self.inputs = self._signature.inputs
        self.runs_on = runner.runs_on
        self._runner = runner
        self.close = weakref.finalize(self, resources.close)

    def __call__(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """Arrays that the model does not take are ignored, so a tokenizer's result can be passed as it is."""
        if not self.close.alive:
            raise ModelError(f"{self.manifest.variant} has been closed", "Load it again.")
        names = ", ".join(spec.name for spec in self.inputs)
        if not isinstance(inputs, Mapping):
            raise ModelError(f"{self.manifest.variant} takes a dict of arrays", f"Its keys are {names}.")
        if missing := [spec.name for spec in self.inputs if spec.name not in inputs]:
            raise ModelError(f"No array was given for {', '.join(missing)}", f"The inputs are {names}.")
        arrays = {spec.name: _conformed(inputs[spec.name], spec) for spec in self.inputs}
        _require_a_profile(arrays, self._signature)
        return self._runner(arrays)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def load(
    release: str | os.PathLike[str], *, strict: bool = False, threads: int | None = None
) -> LoadedRelease:
    """Check a release's digests and load it. `release` is its folder, or the one that has `current.json`.

    Where this machine cannot load the artifact, its graph runs on the CPU with a warning, unless `strict`.
    """
    store = open_store(os.fspath(release))
    if store.stat(CURRENT_FILE):
        folder = Current.from_bytes(store.read(CURRENT_FILE), store.uri(CURRENT_FILE)).release
    elif store.stat(MANIFEST_FILE):
        folder = ""
    else:
        raise UsageError(
            f"{store.uri()} has neither {MANIFEST_FILE} nor {CURRENT_FILE}",
            "Give OUTPUT/models/<model>/<target>/<precision>, or a release's folder in it.",
        )
    with ExitStack() as resources:
        checkout = resources.enter_context(check_out(store, folder))
        if refusal := checkout.refusal():
            cause = f"This machine cannot load {checkout.manifest.variant}. {refusal}"
            if strict:
                raise UnschedulableError(cause)
            warnings.warn(f"{cause} Its graph runs on the CPU instead.", RuntimeWarning, stacklevel=2)
        runner = resources.enter_context(checkout.runner(graph=bool(refusal), threads=threads))
        return LoadedRelease(checkout.manifest, runner, resources.pop_all())


def _conformed(value: ArrayLike, spec: TensorSpec) -> np.ndarray:
    given = np.asarray(value)
    if given.ndim != len(spec.shape) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(spec.shape, given.shape, strict=True)
    ):
        raise ModelError(f"{spec.name} has shape {list(given.shape)}, and the model takes {list(spec.shape)}")
    if given.dtype.kind not in "biufV":
        raise ModelError(f"{spec.name} is {given.dtype}, and the model takes {spec.dtype}")
    array = np.asarray(given, spec.dtype, order="C")
    if array.dtype.kind in "biu" and array.dtype != given.dtype and (array != given).any():
        raise ModelError(f"{spec.name} has values that its type, {spec.dtype}, cannot hold")
    return array


def _require_a_profile(arrays: Arrays, signature: Signature) -> None:
    """A graph would run other sizes too, but a model may branch on a size, and only these were validated."""
    sizes: dict[str, int] = {}
    seen_in: dict[str, str] = {}
    for spec in signature.inputs:
        for dim, size in zip(spec.shape, arrays[spec.name].shape, strict=True):
            if isinstance(dim, str):
                first = seen_in.setdefault(dim, spec.name)
                if sizes.setdefault(dim, size) != size:
                    raise ModelError(
                        f"{dim} is {sizes[dim]} in {first} and {size} in {spec.name}", "Make them equal."
                    )
    profiles = signature.profiles
    if not any(
        all(each[dim].min <= size <= each[dim].max for dim, size in sizes.items()) for each in profiles
    ):
        given = ", ".join(f"{dim} {size}" for dim, size in sizes.items())
        taken = "; or ".join(
            ", ".join(f"{dim} {each[dim].min} to {each[dim].max}" for dim in sizes) for each in profiles
        )
        raise ModelError(
            f"The release cannot take {given}. It was validated for {taken}",
            "Split or pad the inputs, or widen `dims` and run again.",
        )
