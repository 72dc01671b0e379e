import numpy as np
import pytest

from pipeline.runtime.runners.onnxruntime import Session
from tests.support.precision import Subject, normal, parse, rows, weights

ROWS, WIDTH = 4000, 256
BACKENDS = pytest.mark.parametrize("backend", ["tensorrt", "onnxruntime"])


def ids(count, seed=0):
    return {"ids": np.random.default_rng(seed).integers(0, ROWS, (count, 4))}


def recommender(table, head="y = MatMul(embedded, w)", **constants):
    text = f"(int64[batch,4] ids) => (float[batch,4,?] y) {{ embedded = Gather(table, ids)\n {head} }}"
    return parse(
        text,
        table=table,
        w=weights(WIDTH, WIDTH),
        flat=np.array([-1, WIDTH]),
        back=np.array([-1, 4, ROWS]),
        **constants,
    )


def deployed_bytes(stages, subject, lowered, backend):
    return (
        subject.build(lowered)
        if backend == "tensorrt"
        else (stages.folder(lowered) / "model.onnx").stat().st_size
    )


@BACKENDS
@pytest.mark.parametrize("head", ["y = MatMul(embedded, w)", "y = Tanh(embedded)"])
def test_a_table_takes_a_byte_for_each_value_and_rows_of_any_size_keep_their_digits(stages, backend, head):
    table = normal(ROWS, WIDTH) * np.logspace(-2, 0, ROWS, dtype=np.float32)[:, None]
    subject = Subject(stages, recommender(table, head), ids(80))
    lowered = subject.lower("int8", backend)
    assert (rows(lowered)["embedded"]["op"], rows(lowered)["embedded"]["dtype"]) == ("Gather", "int8")
    assert not lowered.info.rejection and not lowered.info.warnings and not subject.missed(lowered, "int8")
    assert deployed_bytes(stages, subject, lowered, backend) < 1.6 * table.size


def test_only_the_rows_that_are_asked_for_are_widened_on_a_cpu(stages):
    table = normal(ROWS, WIDTH) * np.logspace(-3, 3, ROWS, dtype=np.float32)[:, None]
    subject = Subject(stages, recommender(table, "y = Neg(embedded)"), ids(80))
    lowered = subject.lower("int8", "onnxruntime")
    assert "DequantizeLinear" not in {node.op_type for node in subject.graph(lowered)}
    every_row = np.arange(-ROWS, 0).reshape(-1, 4)
    found = -Session(stages.folder(lowered))({"ids": every_row})["y"].reshape(table.shape)
    assert (np.abs(found - table).max(1) <= np.abs(table).max(1) / 250).all()


@pytest.mark.parametrize(
    ("backend", "precision", "size"),
    [
        *(
            (backend, *each)
            for backend in ("tensorrt", "onnxruntime")
            for each in [("fp32", 4), ("fp16", 2), ("int8", 1)]
        ),
        ("tensorrt", "fp8", 1),
    ],
)
@pytest.mark.parametrize(
    "head",
    [
        "flipped = Transpose(table)\n y = MatMul(h, flipped)",
        "rows = Reshape(h, flat)\n scores = Gemm<transB=1>(rows, table)\n y = Reshape(scores, back)",
    ],
)
def test_a_tied_weight_is_stored_once(stages, backend, precision, size, head):
    table = normal(ROWS, WIDTH) * np.where(np.arange(WIDTH) == 3, 8, 1).astype(np.float32)
    gamma = np.where(np.arange(WIDTH) == 9, 20, 1).astype(np.float32)  # so that the head is smoothed
    proto = recommender(table, f"h = LayerNormalization(embedded, gamma)\n {head}", gamma=gamma)
    subject = Subject(stages, proto, ids(40))
    lowered = subject.lower(precision, backend)
    assert {row["dtype"] for row in rows(lowered).values()} == {precision}
    assert not subject.missed(lowered, precision)
    assert all(obstacle.compute_capability == 75 for obstacle in lowered.info.lint)
    assert deployed_bytes(stages, subject, lowered, backend) < (size + 0.8) * table.size


@pytest.mark.parametrize(("precision", "size"), [("fp32", 4), ("fp16", 2), ("int8", 1), ("fp8", 1)])
@pytest.mark.parametrize(
    ("shape", "head"),
    [
        ("batch,4", "flipped = Transpose(table)\n y = MatMul(h, flipped)"),
        ("batch", "y = Gemm<transB=1>(h, table, bias)"),
    ],
)
def test_an_engine_holds_a_tied_table_of_an_odd_length_once(stages, precision, size, shape, head):
    table = normal(ROWS + 1, WIDTH)
    body = f"embedded = Gather(table, ids)\n h = Tanh(embedded)\n {head}"
    text = f"(int64[{shape}] ids) => (float[{shape},{ROWS + 1}] y) {{ {body} }}"
    either_end = ids(40)["ids"][:, slice(None) if "4" in shape else 0] - ROWS // 2
    subject = Subject(stages, parse(text, table=table, bias=normal(ROWS + 1)), {"ids": either_end})
    lowered = subject.lower(precision)
    assert {row["dtype"] for row in rows(lowered).values()} == {precision}
    assert not subject.missed(lowered, precision)
    assert subject.build(lowered) < (size + 0.8) * table.size


@BACKENDS
def test_a_table_that_needs_its_digits_or_that_the_user_names_stays_in_float(stages, backend):
    table = normal(ROWS, WIDTH)
    table[:, 0] = 1000  # sets each row's scale, and is then ignored
    proto = recommender(
        table, "kept = Mul(embedded, mask)\n y = MatMul(kept, w)", mask=np.float32(table[0] < 99)
    )
    lowered = (subject := Subject(stages, proto, ids(80))).lower("int8", backend)
    assert [row["dtype"] == "int8" for row in rows(lowered).values()] == [False, True]
    assert "too much error" in rows(lowered)["embedded"]["reason"]
    assert not lowered.info.rejection and not subject.missed(lowered, "int8")

    named = Subject(stages, recommender(normal(ROWS, WIDTH)), ids(80), keep_float=("embedded",))
    assert deployed_bytes(stages, named, named.lower("int8", backend), backend) > 4 * table.size


def test_an_fp8_graph_holds_no_int8(stages):
    subject = Subject(stages, recommender(normal(ROWS, WIDTH)), ids(40))
    lowered = subject.lower("fp8")
    assert {row["dtype"] for row in rows(lowered).values()} == {"fp8"} and not subject.missed(lowered, "fp8")
    assert "INT8" not in {value.dtype.name for value in subject.graph(lowered).initializers.values()}
    assert subject.build(lowered) < 1.6 * ROWS * WIDTH


@BACKENDS
def test_a_table_that_follows_the_only_layer_into_float_leaves_nothing_to_publish(stages, backend):
    proto = recommender(normal(ROWS, WIDTH), "flipped = Transpose(table)\n y = MatMul(embedded, flipped)")
    rejection = Subject(stages, proto, ids(16), keep_float=("y",)).lower("int8", backend).info.rejection
    assert "No layer can be int8" in rejection and "keep_float names it" in rejection


@BACKENDS
def test_a_small_table_is_quantized_if_it_is_all_that_the_model_has(stages, backend):
    text = "(int64[batch,4] ids) => (float[batch,4,16] y) { y = Gather(table, ids) }"
    subject = Subject(stages, parse(text, table=normal(50, 16)), {"ids": ids(40)["ids"] % 50})
    lowered = subject.lower("int8", backend)
    assert rows(lowered)["y"]["dtype"] == "int8" and not subject.missed(lowered, "int8")
