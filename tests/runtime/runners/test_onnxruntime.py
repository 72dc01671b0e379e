import numpy as np
import onnx
import pytest

from pipeline.core.errors import ModelError
from pipeline.runtime.runners.registry import get_backend
from tests.support.backend_graphs import dense, dense_reference, normal


@pytest.fixture
def session(tmp_path):
    onnx.save(dense(), tmp_path / "model.onnx", save_as_external_data=True, location="model.onnx.data")
    return get_backend("onnxruntime").open(tmp_path)


def test_it_runs_a_folder_with_external_weights_and_ignores_spare_inputs(session):
    x = normal(3, 32)
    outputs = session({"x": x, "pruned": x})
    np.testing.assert_allclose(outputs["y"], dense_reference(x), atol=1e-5)


def test_a_wrong_input_is_an_error_with_its_shape(session):
    with pytest.raises(ModelError, match=r"x \[3, 31\]"):
        session({"x": normal(3, 31)})


def test_a_broken_file_is_an_error(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"not a graph")
    with pytest.raises(ModelError, match="cannot load the graph"):
        get_backend("onnxruntime").open(tmp_path)
