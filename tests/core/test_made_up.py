import numpy as np

from pipeline.core.made_up import made_up_inputs
from pipeline.core.signature import Signature, TensorSpec

SPECS = (
    TensorSpec("x", "float16", ("batch", 3)),
    TensorSpec("ids", "int64", ("batch", 50), (5, 7)),
    TensorSpec("mask", "bool", ("batch", 50), (1, 1)),
    TensorSpec("scale", "float32", (), (2.0, 3.0)),
)


def test_made_up_inputs_have_their_shapes_dtypes_and_ranges():
    arrays = made_up_inputs(Signature(SPECS), {"batch": 4}, 0)
    assert [(a.dtype.name, a.shape) for a in arrays.values()] == [
        (s.dtype, s.shape_with({"batch": 4})) for s in SPECS
    ]
    assert set(arrays["ids"].flat) == {5, 6, 7}
    assert arrays["mask"].all()
    assert 2 <= arrays["scale"] <= 3


def test_values_depend_on_the_seed_and_not_on_the_other_inputs():
    def x(specs, seed):
        return made_up_inputs(Signature(specs), {"batch": 4}, seed)["x"]

    np.testing.assert_array_equal(x(SPECS, 1), x(SPECS[::-1], 1))
    assert not np.array_equal(x(SPECS, 1), x(SPECS, 2))
