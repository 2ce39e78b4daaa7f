"""`build`, and the count of Triton builds, on an outside subject and on faults planted in it."""

import functools
import inspect
import signal

import pytest
import torch
from torch._inductor.codegen.triton_utils import signature_of

import quantcheck
from quantcheck.harness.execution.targets import generated
from quantcheck.harness.judge.checks import build
from quantcheck.harness.judge.checks.base import Finding
from quantcheck.harness.results.expectations import load_expectations
from quantcheck.harness.results.store import load_run
from quantcheck.suites.subjects import torchao
from suites.unit.helpers import (
    ON_CPU,
    ROOT,
    built,
    check,
    command,
    failed_checks,
    judge,
    only,
    write,
)

triton = pytest.importorskip("triton")
tl = triton.language

from examples import triton_subject as example  # noqa: E402

KERNEL = "matmul_kernel"


def with_settings(**settings):
    return lambda case: (
        lambda a, b, bias: example.launch(a.data, b.data, a.scales * b.scales, bias, **settings)
    )


@pytest.mark.slow
def test_an_outside_subject_gets_a_verdict_from_the_command_line(tmp_path, monkeypatch):
    source = (ROOT / "examples/triton_subject.py").read_text()
    switch = 'import os\nos.environ["TRITON_INTERPRET"] = "1"\nimport torch\n'
    subject = write(tmp_path / "mine.py", source.replace("import torch\n", switch))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cell = ["--op", "gemm", "--recipe", "fp8_current", "--variant", "base", "--shapes", "dynamic"]
    targets = ["--target", "H100", "--target", "sm100", "--target", "sm80"]
    status, output = command(
        "run", "--subject", subject, *cell, "--mode", "reduce-overhead", *targets, "--out", "out",
        cwd=tmp_path,
    )  # fmt: skip
    assert status == 0, output
    (row,) = load_run(tmp_path / "out").rows
    assert (row.outcome, row.evidence, row.timing) == ("passed", "offline", None)
    assert {found.evidence for found in row.checks} == {"offline"}
    for target, instruction in (("sm90", "wgmma"), ("sm100", "tcgen05")):
        found = check(row, "build", KERNEL, target)
        assert found.binary.instructions[0].startswith(instruction)
        assert 0 < found.binary.registers <= 255
        assert (found.value, found.limit) == (found.binary.shared_bytes, 232_448)
    assert check(row, "build", target="sm80").detail == "sm80 has no per-tensor FP8 GEMM"
    assert check(row, "recompiles", KERNEL).value == 1
    assert "Built without running, for sm90, sm100" in output


@pytest.mark.parametrize(
    ("settings", "target", "problem"),
    [
        ({"BLOCK_M": 16, "num_warps": 4}, "sm90", "on the tensor cores for it, saw mma.sync"),
        ({"num_stages": 9}, "sm90", "at most 232448 bytes of shared memory, saw 294912"),
        ({"num_stages": 5}, "sm89", "at most 101376 bytes of shared memory"),
        ({"BLOCK_K": 16}, "sm90", "K >= 32"),
        ({"BLOCK_M": 16, "num_warps": 4}, "sm89", None),
    ],
)
def test_what_the_interpreter_accepts_and_a_gpu_would_not(settings, target, problem):
    found = built(with_settings(**settings), "gemm", target=target)[KERNEL]
    assert problem in found.problems[0] if problem else not found.problems


def test_one_target_does_not_change_the_build_for_the_next():
    def call(x):
        widen[(1,)](x.view(torch.float8_e4m3fn), result := torch.empty_like(x))
        return result

    for target in ("sm90", "sm89"):
        assert not built(lambda case: call, "quantize", target=target)["widen"].problems


@triton.jit
def widen(codes, values):
    tl.store(values + tl.arange(0, 512), tl.load(codes + tl.arange(0, 512)).to(tl.bfloat16))


def test_on_a_gpu_that_spoilt_build_is_a_skip():
    spoilt = Finding(problems=["error   : Feature 'cvt with .bf16.f16' requires .target sm_90"])
    assert build._unless_spoilt(spoilt).skipped
    assert build._unless_spoilt(Finding(problems=["K >= 32"])).problems


@triton.jit
def copy_by_descriptor(values):
    descriptor = tl.make_tensor_descriptor(values, [64, 64], [64, 1], [64, 64])
    descriptor.store([0, 0], descriptor.load([0, 0]))


@pytest.mark.parametrize("allocator", [False, True])
def test_a_descriptor_made_in_the_kernel_needs_an_allocator(allocator):
    def call(x):
        if allocator:
            triton.set_allocator(lambda size, *_: x.new_empty(size, dtype=torch.int8))
        copy_by_descriptor[(1,)](x)

    found = built(lambda case: call, "quantize", **ON_CPU)["copy_by_descriptor"]
    assert ("set_allocator" in "".join(found.problems)) != allocator


@triton.jit
def three_accumulators(a, out, steps):
    x = tl.load(a + tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)[None, :])
    columns = tl.arange(0, 16)[:, None] * 256 + tl.arange(0, 256)[None, :]
    first = tl.zeros((128, 256), tl.float32)
    second, third = first + 1, first + 2
    for step in range(steps):
        first = tl.dot(x, tl.load(a + columns + step * 16), first)
        second = tl.dot(x, tl.load(a + columns + step * 32), second)
        third = tl.dot(x, tl.load(a + columns + step * 48), third)
    tile = tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256)[None, :]
    tl.store(out + tile, first * second * third)


def test_too_much_tensor_memory_and_an_argument_left_on_the_host():
    def call(x):
        three_accumulators[(1,)](x, torch.empty(128, 256), 4, num_warps=8)

    found = built(lambda case: call, "quantize", "sm100")
    assert "out must be on the GPU" in found[None].problems[0]
    assert "512 columns of tensor memory, saw 768" in found["three_accumulators"].problems[0]


def autotuned(*stages_and_steps):
    configs = [
        triton.Config({"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": k}, 8, stages)
        for stages, k in stages_and_steps
    ]
    kernel = triton.autotune(configs, ["m"])(example.matmul_kernel)

    def call(a, b, bias):
        out = bias.new_empty(len(a.data), len(b.data))
        kernel[(1, 1)](a.data, b.data, a.scales, bias, out, *out.shape, a.data.shape[1])

    return lambda case: call


def test_an_autotuned_launch_needs_one_configuration_that_fits_and_none_that_raises():
    found = built(autotuned((9, 128), (3, 128)), "gemm")[KERNEL]
    assert not found.problems
    assert "unusable: [BLOCK_M=128" in found.note
    assert built(autotuned((9, 128)), "gemm")[KERNEL].problems
    assert built(autotuned((3, 128), (3, 16)), "gemm")[KERNEL].problems


def test_a_subject_that_only_a_gpu_can_run_is_still_built_along_the_targets_path(tmp_path):
    def builder(case):
        if case.device.type == "cpu":
            raise quantcheck.Unsupported("needs a GPU")

        def call(a, b, bias):
            assert a.data.is_cuda
            hopper = torch.cuda.get_device_capability() == (9, 0)
            assert not torch.cuda.get_device_properties().is_integrated
            assert torch.get_device_module(a.data.device) is torch.cuda
            with torch.get_device_module().device(a.data.device), torch.cuda.device(a.data.device):
                return with_settings(num_stages=9 if hopper else 3)(case)(a, b, bias)

        return call

    def run(*targets, entries=()):
        return judge(builder, "gemm", shapes="static", targets=targets, entries=entries, **ON_CPU)

    sound = run("sm100")
    assert (sound.outcome, sound.evidence) == ("passed", "offline")
    assert check(sound, "numerics").detail == "needs a GPU"
    assert check(sound, "build", KERNEL, "sm100").outcome == "passed"
    assert run("sm90", "sm100").reason.startswith("build (sm90, matmul_kernel)")
    assert not torch.empty(1, device="meta").is_cuda

    def entries(target):
        text = f'[[xfail]]\ncheck = "build"\ntarget = "{target}"\nreason = "known"'
        return load_expectations(write(tmp_path / "known.toml", text), {})

    assert run("sm90", "sm100", entries=entries("H100")).outcome == "xfailed"
    assert run("sm100", entries=entries("sm90")).outcome == "passed"
    assert run("sm100", entries=entries("sm100")).outcome == "xpassed"


def test_a_call_that_needs_values_is_skipped_with_the_reason():
    found = built(lambda case: lambda x: x * x.max().item(), "quantize")[None]
    assert found.skipped
    assert "cannot run on meta tensors" in found.note


def test_a_crash_on_meta_tensors_or_a_remembered_gpu_does_not_reach_the_worker():
    capability = functools.cache(lambda: torch.cuda.get_device_capability())

    def remembering(x):
        raise quantcheck.Unsupported(f"sm{capability()}")

    for target, seen in (("sm90", "sm(9, 0)"), ("sm100", "sm(10, 0)")):
        assert built(lambda case: remembering, "quantize", target, **ON_CPU)[None].note == seen
    killed = built(lambda case: lambda x: signal.raise_signal(signal.SIGKILL), "quantize", **ON_CPU)
    assert (killed[None].skipped, "aborted" in killed[None].note) == (True, True)


@torch.library.triton_op("test_build::touched", mutates_args=())
def touched(x: torch.Tensor) -> torch.Tensor:
    result = x.float()
    torch.library.wrap_triton(touch)[(1,)](result, 1)
    return result


def launching(constant=lambda x: 1, between=lambda: None):
    def call(x):
        result = x.float()
        between()
        touch[(1,)](result, constant(x))
        return result

    return call


@pytest.mark.parametrize(
    ("call", "failed"),
    [
        (launching(), set()),
        (lambda x: touched(x), set()),
        (launching(between=lambda: print(end="")), {"graph_breaks"}),
        (launching(lambda x: len(range(len(x)))), {"recompiles"}),
    ],
)
@only("graph_breaks", "numerics", "recompiles")
def test_a_launch_that_the_compiler_sees_is_compiled_on_a_cpu_too(call, failed):
    row = judge(lambda case: call, "quantize", "bf16", "default", "dynamic", **ON_CPU)
    assert (failed_checks(row), row.evidence) == (failed, "offline")
    assert check(row, "numerics", "output").outcome == "passed"
    assert failed or "op by op" in check(row, "graph_breaks").detail


@triton.jit
def touch(values, constant: tl.constexpr):
    tl.store(values, tl.load(values))


@pytest.mark.parametrize(
    ("constant", "failed"), [(lambda m: m, {"recompiles"}), (lambda m: m > 256, set())]
)
def test_a_build_for_each_token_count_fails_and_a_second_tile_size_does_not(constant, failed):
    def call(x):
        result = x.float()
        touch[(1,)](result, constant(len(x)))
        return result

    row = judge(lambda case: call, "quantize", "bf16", shapes="dynamic")
    assert failed_checks(row) == failed
    assert check(row, "recompiles", "touch").value == 2 + len(failed)


@only("numerics")
def test_an_overrun_on_a_targets_path_fails_for_that_target():
    def builder(case):
        def call(x):
            if case.generation == "sm100":
                widen[(1,)](x.new_zeros(512, dtype=torch.float8_e4m3fn), x.new_empty(511))
            return x.float()

        return call

    row = judge(builder, "quantize", "bf16", shapes="static", targets=["sm90", "sm100"], **ON_CPU)
    assert row.reason.startswith("numerics (sm100): expected a result, saw OverrunError")


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.slow
def test_both_passes_are_built_whether_or_not_autograd_can_fork(forks, monkeypatch):
    if not forks:
        for module in (build, generated):
            monkeypatch.setattr(module, "autograd_survives_a_fork", lambda: False)
    found = built(lambda case: torchao.linear(case), "linear", mode="default")
    assert "3 call(s) of _scaled_mm" in found[None].note
    assert not found["inductor"].skipped, found["inductor"].note
    assert (found["inductor"].problems, bool(found["inductor"].binary)) == ([], True)


@triton.jit
def accumulate(values, gain, steps, cast: tl.constexpr):
    if cast:
        gain = tl.cast(gain, tl.float32)
    total = tl.zeros((16,), tl.float32)
    for _ in range(steps):
        total += tl.load(values + tl.arange(0, 16)) * gain
    tl.store(values + tl.arange(0, 16), total)


@pytest.mark.parametrize("cast", [True, False])
def test_inductors_code_is_built_and_shows_a_float_argument_that_it_widens(cast):
    def call(x):
        result = x.float() * 3
        accumulate[(1,)](result, 0.5, 2, cast)
        return result

    found = built(lambda case: call, "quantize", mode="default", **ON_CPU)
    assert not found["accumulate"].problems
    assert not found["inductor"].skipped, found["inductor"].note
    # From torch 2.16, a kernel of the subject's own gets its floats as an eager launch does.
    if cast or "use_fp64_for_python_float" in inspect.signature(signature_of).parameters:
        assert not found["inductor"].problems
        assert found["inductor"].note.startswith("2 build(s)")
    else:
        assert "re-assigned to" in found["inductor"].problems[0]
