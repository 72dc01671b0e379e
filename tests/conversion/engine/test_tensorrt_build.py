"""The real TensorRT-RTX parser and builder, which need no GPU."""

import sys

import onnx
import pytest

from pipeline.conversion.engine import builders
from pipeline.conversion.engine.request import BuilderOptions
from pipeline.conversion.engine.tensorrt.failures import builder_failure
from pipeline.conversion.engine.tensorrt.timing_cache import TimingCache
from pipeline.core import hardware
from pipeline.core.errors import FleetError, ModelError, StoreError, UnschedulableError
from tests.support.backend_graphs import TWO_PROFILES, SharedInMemory, dense, graph, request_for
from tests.support.gpu import stand_in


@pytest.fixture
def build(tmp_path):
    def build(model, compute_capability=89, **fields):
        builders.build(
            "tensorrt-rtx", request_for(model, tmp_path, compute_capability=compute_capability, **fields)
        )
        return (tmp_path / "model.plan").read_bytes()

    return build


def test_a_plan_is_reproducible_and_follows_the_gpu_and_the_profiles(build):
    plan = build(dense())
    assert plan[1:4] == b"trt"
    assert build(dense()) == plan
    assert build(dense(), compute_capability=80) != plan
    assert len(build(dense(), profiles=TWO_PROFILES)) > len(plan)


def test_a_static_graph_needs_no_profile(build):
    assert build(graph("g (float[2, 3] x) => (float[2, 3] y) { y = Abs(x) }"), profiles=({},))


def test_weights_in_a_second_file_give_the_same_plan(build, tmp_path):
    request = request_for(dense(), tmp_path / "large", compute_capability=89)
    onnx.save(dense(), request.graph, save_as_external_data=True, location="model.onnx.data")
    builders.build("tensorrt-rtx", request)
    assert (request.out / "model.plan").read_bytes() == build(dense())


def test_a_parser_error_names_the_node_and_its_module(build):
    model = graph('g (float[batch, 3, 3] x) => (float[batch] y) { ["head.volume/Det"] y = Det(x) }')
    with pytest.raises(ModelError, match=r"Det node 'head.volume/Det' in module 'head.volume'"):
        build(model)


def test_a_builder_error_names_the_node_and_its_module_and_no_earlier_error(build):
    with pytest.raises(ModelError, match="workspace memory greater than 0"):
        build(dense(), options=BuilderOptions(workspace=0))
    with pytest.raises(ModelError, match=r"node 'fc/Gemm' in module 'fc'.*FP32 GEMM") as error:
        build(dense(), compute_capability=75)
    assert "greater than 0" not in str(error.value)


def test_a_builder_error_does_not_blame_a_node_whose_name_is_part_of_another():
    paths = {"layer.1.fc/Gemm": "layer.1.fc", "fc/Gemm": "fc", "Gemm": "", "layer.1.fc/Gemm_1": "other"}
    message = builder_failure("No tactic for {ForeignNode[Cast...layer.1.fc/Gemm]}.", paths).cause
    assert message.count("node '") == 1
    assert "module 'layer.1.fc'" in message


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("g (double[batch] x) => (float[batch] y) { y = Cast<to=1>(x) }", "'x' is float64"),
        ("g (float[batch] x) => (double[batch] y) { y = Cast<to=11>(x) }", "'y' is float64"),
        ("g (float[batch] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }", "'s' decide a shape"),
    ],
)
def test_an_interface_that_an_engine_cannot_keep_is_refused(build, text, says):
    with pytest.raises(ModelError, match=says):
        build(graph(text))


@pytest.mark.parametrize("dtype", ["float16", "int64", "int32", "int8", "bool"])
def test_other_dtypes_are_kept(build, dtype):
    assert build(graph(f"g ({dtype}[batch] x) => ({dtype}[batch] y) {{ y = Identity(x) }}"))


def test_a_gpu_that_rtx_lacks_is_refused_with_those_that_it_has(build):
    with pytest.raises(FleetError, match=r"sm89.*not sm90.*backend: tensorrt"):
        build(dense(), compute_capability=90)


@pytest.mark.parametrize("option", [{"version_compatible": True}, {"hardware_compatible": "ampere_plus"}])
def test_rtx_refuses_the_compatibility_that_it_would_not_give(build, option):
    with pytest.raises(FleetError, match="Remove the option"):
        build(dense(), options=BuilderOptions(**option))


def test_a_plugin_library_that_does_not_load_is_named(build, tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/libmine.so").write_bytes(b"text")
    with pytest.raises(FleetError, match=r"libmine\.so does not load"):
        build(dense())


L4 = {"gpu": "NVIDIA L4 (stand-in)"}


@pytest.mark.parametrize(
    ("built", "gpu", "says"),
    [
        ({}, "NVIDIA L40S:89", None),
        ({}, "NVIDIA A100:80", "built for sm89"),
        ({"compute_capability": None}, "NVIDIA A100:80", None),
        ({"version": "1.0.0.1"}, "NVIDIA L4:89", "built with tensorrt-rtx 1.0.0.1"),
        ({"version": "1.0.0.1", "version_compatible": True}, "NVIDIA L4:89", None),
        ({"version": "1.99.0.1", "version_compatible": True}, "NVIDIA L4:89", "1.99.0.1"),
        ({"version": "0.9.0.1", "version_compatible": True}, "NVIDIA L4:89", "0.9.0.1"),
        ({"platform": "win32-AMD64"}, "NVIDIA L4:89", "built on win32-AMD64"),
        (L4, "NVIDIA L4:89", None),
        (L4, "NVIDIA L40S:89", "built for NVIDIA L4"),
        ({**L4, "hardware_compatible": "same_compute_capability"}, "NVIDIA L40S:89", None),
        ({**L4, "hardware_compatible": "same_compute_capability"}, "NVIDIA H100:90", "built for sm89"),
        ({**L4, "hardware_compatible": "ampere_plus"}, "NVIDIA H100:90", None),
        ({**L4, "hardware_compatible": "ampere_plus"}, "Tesla T4:75", "sm80 and newer"),
    ],
)
def test_where_an_engine_loads(rtx, monkeypatch, built, gpu, says):
    stand_in(monkeypatch, gpu)
    plain = {"compute_capability": 89, "version_compatible": False, "hardware_compatible": None}
    refusal = rtx.load_refusal({**rtx.probe(), **plain, **built})
    assert says in refusal if says else refusal is None


def test_without_a_gpu_nothing_loads(rtx, monkeypatch, tmp_path):
    def no_gpu():
        raise UnschedulableError("This machine has no CUDA driver")

    monkeypatch.setattr(hardware, "probe_device", no_gpu)
    built_for = builders.build("tensorrt-rtx", request_for(dense(), tmp_path, compute_capability=89))
    assert "no CUDA driver" in rtx.load_refusal(built_for)
    with pytest.raises(UnschedulableError):
        rtx.open(tmp_path)


class Timings(set):
    """TensorRT makes a timing cache only on a GPU. This one is a set of bytes; a zero byte is corrupt."""

    def combine(self, other, ignore_mismatch):
        self |= other

    def serialize(self):
        return bytes(sorted(self))


class Config:
    def create_timing_cache(self, data):
        return None if 0 in data else Timings(data)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.timings = cache
        return ord("!") not in cache  # of another device


def test_overlapping_builds_add_up_their_timings():
    shared, first, second = SharedInMemory(t=b"a"), Config(), Config()
    caches = [TimingCache(config, shared, "t") for config in (first, second)]
    assert first.timings == set(b"a")
    first.timings.add(ord("b"))
    second.timings.add(ord("c"))
    for cache in caches:
        cache.save()
    assert shared["t"] == b"abc"


@pytest.mark.parametrize("stored", [b"a\0", b"a!"])
def test_timings_that_do_not_fit_are_not_used(stored):
    config = Config()
    TimingCache(config, SharedInMemory(t=stored), "t")
    assert config.timings == set()


def test_timings_that_outgrow_the_limit_start_again(monkeypatch):
    monkeypatch.setattr("pipeline.conversion.engine.tensorrt.timing_cache.MAX_BYTES", 2)
    shared, stored = SharedInMemory(), []
    for timing in b"abcd":
        cache = TimingCache(config := Config(), shared, "t")
        config.timings.add(timing)
        cache.save()
        stored.append(shared["t"])
    assert stored == [b"a", b"ab", b"", b"d"]


def test_a_store_that_fails_costs_only_the_timings(capsys):
    class Away:
        def read_shared(self, *arguments):
            raise StoreError("the bucket is away")

        write_shared = read_shared

    TimingCache(Config(), Away(), "t").save()
    assert "not saved: the bucket is away" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_a_tensorrt_engine_and_its_timings_are_tied_to_the_gpu_model(monkeypatch, tmp_path):
    """The `tensorrt` backend over TensorRT-RTX's module, which is the nearest that installs here."""
    import tensorrt_rtx

    monkeypatch.setitem(sys.modules, "tensorrt", tensorrt_rtx)
    asked = []
    monkeypatch.setattr(SharedInMemory, "read_shared", lambda self, name: asked.append(name))
    for gpu in ("NVIDIA L4", "NVIDIA L40S", "NVIDIA L4"):
        stand_in(monkeypatch, f"{gpu}:89")
        request = request_for(dense(), tmp_path, compute_capability=89, shared=SharedInMemory())
        assert builders.build("tensorrt", request)["gpu"] == f"{gpu} (stand-in)"
    assert asked[0] == asked[-1]
    assert len(set(asked)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_a_full_disk_is_not_taken_for_a_fault_of_the_model(build, tmp_path):
    (tmp_path / "model.plan").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space left"):
        build(dense())
