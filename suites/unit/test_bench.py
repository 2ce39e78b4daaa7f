"""One candidate: what is timed, what is not, and the figures. No test depends on a speed."""

import fcntl
from dataclasses import replace

import pytest
import torch

from quantcheck.harness.judge.timing import WARM_UP_CALLS
from quantcheck.harness.results.cache import locks_folder
from quantcheck.harness.runner.bench.candidate import Candidate
from quantcheck.harness.runner.bench.clock import Clock, Roof, Turn, median_and_interval
from quantcheck.harness.runner.bench.tensors import Tensors
from quantcheck.harness.runner.locks import holding_devices
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.models import MODELS
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.harness.spec.workloads import parse, sweep
from quantcheck.reference_impl.modules.serving_linear import SCHEMES
from quantcheck.suites.mutants.plain import linears
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from quantcheck.suites.subjects.reference import module, serving_linear
from suites.unit.benchmarks import measured
from suites.unit.helpers import DEVICE, ON_GPU, config_of, failures, slow


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(Clock, "measured_roof", Roof(1e-9, 1.0, is_a_bound=False))
    return lambda *args, **options: measured(*args, **options, cache=tmp_path)


@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "nvfp4_torchao"])
def test_the_reference_passes_on_sampled_blocks_in_every_recipe(recipe, bench):
    trains = RECIPES[recipe].trainable
    builder, fixed = (serving_linear, True) if recipe in SCHEMES else (module, False)
    shape = "1024x256x384." + ("train" if trains else "infer")
    row = bench(builder, recipe, shape, fixed_weights=fixed)
    assert (row.outcome, row.reason, len(row.checks)) == ("passed", "", 4 if trains else 1)
    assert 0.001 < row.bench.relative_error < 0.2


def test_the_figures_follow_from_the_inputs(bench):
    figures = bench(module, "mxfp8", "256x64x96.train", "grouped_linear").bench
    assert figures.flops == 6 * 256 * 64 * 96
    assert figures.bytes_moved == 2 * 2 * (256 * 64 + 4 * (96 * 64 + 96) + 256 * 96)
    assert figures.tflops == pytest.approx(figures.flops / figures.median_us / 1e6, rel=1e-3)
    assert figures.tokens_per_second == pytest.approx(256e6 / figures.median_us, rel=1e-3)
    assert (figures.host_us is not None, figures.cold_compile_seconds) == (ON_GPU, None)


def plain(case):
    return lambda x: torch.nn.functional.linear(x, case.params["weight"], case.params["bias"])


def test_memory(bench):
    figures = bench(plain, "bf16", "64x32x96.train").bench
    assert figures.saved_bytes == 64 * 32 * 2
    assert figures.peak_bytes >= 2 * (64 * 96 + 64 * 32 + 96 * 32)


def only_when_large(fault):
    def builder(case):
        hooks, memory = module(case), []
        return replace(
            hooks,
            call=lambda x: fault(hooks.call, case, x, memory) if len(x) > 400 else hooks.call(x),
        )

    return builder


def lose_a_tile(call, case, x, memory):
    y = call(x).clone()
    y[1312:1344, 1200:1232] = 0
    return y


def keep_the_weight(call, case, x, memory):
    memory.append(weight := case.params["weight"].clone())
    case.params["weight"].data.copy_(memory[0])
    y = call(x)
    case.params["weight"].data.copy_(weight)
    return y


def remember(call, case, x, memory):
    memory.append(call(x))
    return memory[0]


def remember_from_the_timing_on(call, case, x, memory):
    memory.append(call(x))
    return memory[min(len(memory) - 1, WARM_UP_CALLS + 3)]


_FAR = "from the nearest legal result"


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda call, case, x, memory: plain(case)(x), "closer to the unquantised result"),
        (lose_a_tile, "saw 2 that are not, such as the one at [1312, 1184]"),
        (remember, _FAR),
        (remember_from_the_timing_on, _FAR),
        (keep_the_weight, _FAR),
        (lambda call, case, x, memory: call(x)[:-1], "expected shape (2112, 1536)"),
    ],
)
def test_a_result_that_is_wrong_at_this_shape_has_no_timing(fault, words, bench):
    row = bench(only_when_large(fault), shape="2112x64x1536.infer")
    assert (row.outcome, row.bench) == ("failed", None)
    assert words in row.reason


def with_hook(tensor_of, change):
    """The reference, whose gradient of one tensor is changed in a large call."""

    def builder(case):
        hooks = module(case)

        def around(call, x, *rest):
            y = hooks.around(call, x, *rest)
            if len(x) > 400:
                tensor_of(y, x, case).register_hook(change)
            return y

        return replace(hooks, around=around)

    return builder


def test_a_path_that_only_the_timed_routing_takes_has_no_timing(bench):
    def builder(case):
        hooks = module(case)

        def around(call, x, splits):
            return hooks.around(call, x, splits) * (splits.tolist() != [224, 128, 96, 64])

        return replace(hooks, around=around)

    row = bench(builder, shape="512x64x64.infer", op="grouped_linear")
    assert (row.outcome, row.bench, "every tile" in row.reason) == ("failed", None, True)


@pytest.mark.parametrize(
    ("tensor", "change", "shape"),
    [
        ("input", lambda g: torch.cat([g[:1088], g[1088:2000] * 1.1, g[2000:]]), "2112x64x256"),
        ("weight", lambda g: torch.cat([g[:1088], g[1088:2000] * 1.1, g[2000:]]), "416x64x2112"),
        ("bias", lambda g: g * 0.98, "2112x64x64"),
    ],
)
def test_a_gradient_is_judged_where_the_oracles_calls_have_zeros(tensor, change, shape, bench):
    def tensor_of(y, x, case):
        return case.params.get(tensor, x)

    row = bench(with_hook(tensor_of, lambda g: change(g) if g.all() else g), shape=f"{shape}.train")
    assert (list(failures(row)), row.bench) == ([f"numerics (grad_{tensor})"], None)


def test_a_stretch_of_the_sum_that_is_left_out_has_no_timing(bench):
    def skip_a_stretch(call, case, x, memory):
        return call(x.index_fill(1, torch.arange(128, 256, device=x.device), 0))

    row = bench(only_when_large(skip_a_stretch), shape="416x2048x32.infer")
    assert (row.outcome, row.bench, _FAR in row.reason) == ("failed", None, True)


@pytest.mark.parametrize(
    ("op", "recipe", "shape", "axis", "tensor"),
    [
        ("linear", "fp8_current", "416x32x2048.train", 1, "grad_input"),
        ("linear", "fp8_current", "2048x32x32.train", 0, "grad_weight"),
        slow("linear", "nvfp4", "2048x32x32.train", 0, "grad_weight"),
        ("grouped_linear", "mxfp8", "4096x32x32.train", 0, "grad_weight1"),
    ],
)
def test_nor_has_a_backward_pass_that_leaves_one_out(
    op, recipe, shape, axis, tensor, bench, monkeypatch
):
    monkeypatch.setattr(Candidate, "judge_the_timed_call", lambda candidate: None)

    def drop(gradient):
        """Only in a dense call, since the stretch may hold a block that the others judge."""
        length = gradient.shape[axis]
        stretch = torch.arange(length // 8, length * 5 // 32, device=gradient.device)
        return gradient.index_fill(axis, stretch, 0) if gradient.all() else gradient

    row = bench(with_hook(lambda y, x, case: y, drop), recipe, shape, op)
    assert (row.outcome, row.bench) == ("failed", None)
    assert f"numerics ({tensor})" in failures(row)


@pytest.mark.parametrize(
    ("op", "recipe", "shape"),
    [
        slow("linear", "nvfp4", "2064x32x2064.train"),
        ("grouped_linear", "mxfp8", "4096x32x1024.train"),
        ("linear", "fp8_rowwise", "32x2064x32.train"),
        ("linear", "nvfp4", "32x2064x32.infer"),
        ("grouped_linear", "fp8_delayed", "128x720x32.train"),
        ("layernorm_mlp", "fp8_delayed", "64x64x896.train"),
        slow("grouped_linear", "fp8_delayed", "768x720x784.train"),
    ],
)
def test_the_reference_passes_with_long_sums(op, recipe, shape, bench):
    row = bench(module, recipe, shape, op)
    assert (row.outcome, row.reason) == ("passed", "")


def test_a_truncating_tensor_core_passes_with_long_sums(bench):
    builder = linears.fused(matmul=truncating_matmul)
    row = bench(builder, shape="32x14336x32.infer", generation="sm90")
    assert (row.outcome, row.reason) == ("passed", "")


def test_the_timed_call_has_the_workload_s_sizes_no_zeros_and_uneven_experts():
    config = config_of(None, "grouped_linear")
    sample = Tensors(config, parse("1024x720x784.train", "grouped_linear")[0]).sample
    x, splits = sample.args
    matrices = x, sample.params["weight3"], sample.grads["output"]
    assert [tuple(each.shape) for each in matrices] == [(1024, 720), (784, 720), (1024, 784)]
    assert all(each.all() for each in matrices)
    assert splits.tolist() == [448, 256, 192, 128]


def test_a_compile_in_the_timed_region_has_no_timing(bench):
    def builder(case):
        call, state = plain(case), {"calls": 0}

        def around(compiled, x):
            state["calls"] += 1
            return compiled(x, state["calls"] > WARM_UP_CALLS + 3)

        return replace(
            module(case), call=lambda x, late: call(x) if late else call(x) + 0, around=around
        )

    row = bench(builder, "bf16", "32x32x32.infer", mode="aot_eager")
    assert (row.bench, row.reason) == (
        None,
        "recompiles: expected timed calls to run a compiled graph, but one compiled",
    )


def test_a_rate_above_the_peak_is_an_error(bench, monkeypatch):
    monkeypatch.setattr(Clock, "roof", lambda *args, **kwargs: Roof(1e-9, 1e9, is_a_bound=True))
    row = bench(plain, "bf16", "32x32x32.infer")
    assert (row.bench, "expected at most the peak" in row.reason) == (None, True)


def test_a_roof_is_of_the_very_card():
    def roof(card, native):
        return Clock(DEVICE).roof(GENERATIONS["sm90"], card, RECIPES["fp8_current"], native=native)

    assert roof("NVIDIA H100 80GB HBM3", True)[:2] == (1979, 3350)
    assert roof("NVIDIA H200", False)[:2] == (989, 4800)
    assert roof("NVIDIA H100 PCIe", True) is None


@pytest.mark.skipif(ON_GPU, reason="a GPU runs the kernel")
def test_the_interpreter_is_never_timed(bench):
    pytest.importorskip("triton")
    row = bench(lambda case: module(replace(case, generation="sm90")), "mxfp8")
    assert (row.outcome, "interpreter" in row.reason) == ("skipped", True)


def test_on_a_gpu_each_call_follows_a_flush_and_lies_between_two_events(monkeypatch):
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            log.append("event")

        def elapsed_time(self, end):
            return 0.25

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: log.append("wait"))
    timer = Clock(torch.device("cpu"))
    timer._on_gpu, timer._flushed = True, type("", (), {"zero_": lambda _: log.append("flush")})()
    turn = timer.turn(lambda: log.append("call"), 2)
    assert log == 2 * ["wait", "flush", "event", "call", "event"] + ["wait"]
    assert (turn.calls, len(turn.on_host)) == ([250, 250], 2)


@pytest.mark.parametrize(
    ("rounds", "interval"), [(1, (1, 1)), (6, (1, 6)), (15, (4, 12)), (30, (10, 21))]
)
def test_the_interval_is_the_tabulated_one(rounds, interval):
    assert median_and_interval([Turn([n], []) for n in range(1, rounds + 1)])[1:] == interval


def test_the_sweep_has_real_sizes_and_labels_the_scaled_ones():
    def names(on_gpu):
        swept = sweep(
            MODELS["llama3_70b"], "linear", ["infer", "train"], on_gpu=on_gpu, quick=False
        )
        return [shape.name for shape in swept]

    assert {
        "llama3_70b.gate_up@32x8192x57344.infer",
        "llama3_70b.qkv@16384x8192x10240.train",
    } <= set(names(True))
    assert all(parse(name)[0].is_scaled_down for name in names(False))


def test_a_benchmark_holds_its_device_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTCHECK_CACHE_DIR", str(tmp_path))
    for alone, refused in ((True, fcntl.LOCK_SH), (False, fcntl.LOCK_EX)):
        with (
            holding_devices(detect(), alone=alone),
            min(locks_folder().iterdir()).open() as file,
            pytest.raises(BlockingIOError),
        ):
            fcntl.flock(file, refused | fcntl.LOCK_NB)
