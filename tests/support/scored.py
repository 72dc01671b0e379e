"""Classifiers of scikit-learn's digits (E. Alpaydin and C. Kaynak, UCI), with the labels in a zoo."""

from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn.datasets import load_digits

DIMS = {"batch": {"min": 1, "opt": 32, "max": 64}}


@cache
def digits():
    """Pixels and classes: 800 to train and calibrate on, and then 997 to hold out."""
    pixels, classes = load_digits(return_X_y=True)
    pixels = (pixels / 16).astype(np.float32)
    return (pixels[:800], classes[:800]), (pixels[800:], classes[800:])


def fitted(samples=800, targets=None):
    """The weights of a linear model. From fewer samples it is a worse one."""
    pixels, classes = digits()[0]
    x, y = pixels[:samples], (np.eye(10)[classes] if targets is None else targets)[:samples]
    return np.linalg.solve(x.T @ x + np.eye(64), x.T @ y).astype(np.float32)


def accuracy(weights, pixels, classes):
    return np.mean((pixels @ weights).argmax(1) == classes)


def save_linear(file, weights):
    def rows(name, width):
        return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])]

    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="layer")
    inputs, outputs = rows("x", len(weights)), rows("y", weights.shape[1])
    graph = helper.make_graph([node], "net", inputs, outputs, [numpy_helper.from_array(weights, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10), file)


def hold_out(fleet, pixels, labels):
    np.savez(fleet.folder / "holdout.npz", x=pixels, label=labels)


def add_digits(fleet, weights=None, **keys):
    (train, _), holdout = digits()
    np.savez(fleet.folder / "train.npz", x=train[:128])
    hold_out(fleet, *holdout)
    retrain(fleet, fitted() if weights is None else weights)
    data = {"calibration": "train.npz", "validation": "holdout.npz", "labels": "label"}
    fleet.models["digits"] = {"name": "digits", "source": "digits.onnx", "dims": DIMS, "data": data, **keys}
    return fleet.models["digits"]


def retrain(fleet, weights):
    save_linear(fleet.folder / "digits.onnx", weights)
