"""ONNX Runtime's cache for a graph that updates it in place: one buffer is both a past and its present."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.core.errors import ModelError
from pipeline.runtime.runners.protocol import LOGITS, PAST, Arrays, past_of

if TYPE_CHECKING:
    import onnxruntime

# In the metadata of a graph that takes the past's length from its mask, and not from the past's shape.
SHARES_BUFFER = "past_present_share_buffer"


class SharedCache:
    """The buffers are bound once, so a step costs the same however many layers and tokens they hold."""

    def __init__(self, session: "onnxruntime.InferenceSession", capacity: int) -> None:
        self._session, self._capacity = session, capacity
        self._binding = session.io_binding()
        self._buffers: list[np.ndarray] = []

    def extend(self, runner: Any, inputs: Arrays, *, last_only: bool) -> np.ndarray:
        if (length := inputs["attention_mask"].shape[1]) > self._capacity:
            raise ModelError(f"{length} tokens do not fit in a cache of {self._capacity}")
        self._binding.bind_output(LOGITS)  # anew, since the last call's are the caller's
        if not self._buffers:
            self._allocate(inputs)
        try:
            for name, array in inputs.items():
                if not name.startswith(PAST):
                    self._binding.bind_cpu_input(name, array)
            self._session.run_with_iobinding(self._binding)
        except Exception as error:  # its exceptions have no base class of their own
            raise ModelError(f"ONNX Runtime cannot run the graph on {length} tokens: {error}") from error
        logits: np.ndarray = self._binding.get_outputs_as_ortvaluevector()[0].numpy()
        return logits[:, -1:].copy() if last_only else logits

    def close(self) -> None:
        self._binding = self._session = None
        self._buffers = []

    def _allocate(self, inputs: Arrays) -> None:
        for output in self._session.get_outputs():
            if past := past_of(output.name):
                batch, heads, _, width = inputs[past].shape
                buffer = np.zeros((batch, heads, self._capacity, width), inputs[past].dtype)
                place = ("cpu", 0, buffer.dtype.type, buffer.shape, buffer.ctypes.data)
                self._binding.bind_input(past, *place)
                self._binding.bind_output(output.name, *place)
                self._buffers.append(buffer)
