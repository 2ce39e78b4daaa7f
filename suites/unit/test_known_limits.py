"""On a target's path, only a known limit of the stand-ins for a GPU is a skip."""

import re
from unittest import mock

import pytest
import torch
from torch.utils import cpp_extension

from quantcheck.harness.spec.generations import GENERATIONS
from suites.unit.helpers import ON_CPU, built, config_of, failed_checks, judge, only, simulation

KEPT = torch.ones(2, 1, 1)  # as a workspace that the run on the CPU left


def misspelt(x):
    return fast_pth(x) if x.is_cuda else x.float()  # noqa: F821


def refusing_the_shape(x):
    if x.is_cuda:
        assert len(x) == 1, "one row"


def asking_the_device(x):
    if x.device.type != "cuda":
        raise ValueError("needs a GPU")


def asking_for_a_gpu(x):
    hopper = torch.cuda.is_available() and x.is_cpu
    assert hopper


def autocasting(x):
    with torch.autocast("cpu", torch.bfloat16):
        return torch.lerp(x, x.float(), 0.5)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (misspelt, "NameError"),
        (refusing_the_shape, "AssertionError: one row"),
        (lambda x: x.view(7, -1, 13), "RuntimeError: shape"),
        (lambda x: x * torch.ones(2, 1, 1), "device"),
        (lambda x: x * torch.tensor([[[1.0]], [[2.0]]]), "device"),
    ],
)
def test_the_subjects_own_error_fails_the_build(call, error):
    (problem,) = built(lambda case: call, "quantize", **ON_CPU)[None].problems
    assert error in problem
    assert "test_known_limits.py" in problem


@pytest.mark.parametrize(
    "call",
    [
        asking_the_device,
        asking_for_a_gpu,
        autocasting,
        lambda x: x * KEPT,
        lambda x: x.tolist(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: torch.cuda.get_device_properties(0).clock_rate,
        lambda x: torch.cuda.current_stream(x.device),
    ],
)
def test_a_limit_of_meta_tensors_is_a_skip(call):
    found = built(lambda case: call, "quantize", **ON_CPU)[None]
    assert found.skipped, found.problems


def on_sm90(call):
    def builder(case):
        return call if case.generation == "sm90" else torch.Tensor.float

    with only("numerics", "build"):
        return judge(builder, "quantize", "bf16", shapes="static", targets=["sm90"], **ON_CPU)


def wanting_the_host(x):
    assert x.cpu().is_cpu


def wanting_an_extension(x):
    kernels_available = False
    assert kernels_available, "build them"


def wanting_the_toolkit(x):
    with mock.patch.object(cpp_extension, "CUDA_HOME", None):
        cpp_extension.include_paths("cuda")


def building_for_the_card(x):
    with (
        mock.patch.dict("os.environ", TORCH_CUDA_ARCH_LIST=""),
        mock.patch.object(torch.cuda, "device_count", return_value=0),
    ):
        cpp_extension._get_cuda_arch_flags()


@pytest.mark.parametrize(
    "call",
    [
        wanting_the_host,
        wanting_an_extension,
        wanting_the_toolkit,
        building_for_the_card,
        lambda x: __import__("absent_cuda_kernels"),
        lambda x: torch.ops.absent_extension.quantize(x),
        lambda x: torch.cuda.get_device_properties(0).clock_rate,
    ],
)
def test_a_limit_of_the_simulation_is_a_skip(call):
    config = config_of(lambda case: call, "quantize", "bf16", **ON_CPU)
    ((_, found),) = simulation(config, GENERATIONS["sm90"]).findings
    assert found.skipped, found.problems


def refusing_a_shape_off_the_host(x):
    if x.device.type != "cpu":
        assert len(x) == 1


@pytest.mark.parametrize(
    "call",
    [
        refusing_a_shape_off_the_host,
        lambda x: x.to(torch.float8_e4m3fn) + 2,
        lambda x: __import__("quantcheck.kernles"),
    ],
)
def test_the_subjects_own_error_fails_the_simulation(call):
    config = config_of(lambda case: call, "quantize", "bf16", **ON_CPU)
    ((_, found),) = simulation(config, GENERATIONS["sm90"]).findings
    assert "test_known_limits.py" in found.problems[0]


def refusing_any_gpu(x):
    if torch.cuda.is_available() and x.device.type == "cuda":
        raise RuntimeError("not on a CUDA device")


@pytest.mark.parametrize(
    ("call", "failed"), [(refusing_any_gpu, "numerics"), (lambda x: x.flaot(), "build")]
)
def test_an_error_on_a_gpus_path_is_one_failure(call, failed):
    assert failed_checks(on_sm90(lambda x: call(x) or x.float())) == {failed}


@pytest.mark.parametrize("moved", ["text", "function"])
def test_a_change_in_inductor_fails_the_build(moved, monkeypatch):
    pytest.importorskip("triton")
    from quantcheck.harness.compat.triton import inductor

    if moved == "text":
        monkeypatch.setattr(inductor, "_KERNEL", re.compile("(no) (longer)"))
    else:
        monkeypatch.delattr(inductor.GraphLowering, "compile_to_module")
    found = built(lambda case: lambda x: x.float() * 2, "quantize", mode="default", **ON_CPU)
    words = "cannot find the kernels" if moved == "text" else "compile_to_module"
    assert words in found["inductor"].problems[0]


def test_a_graph_without_kernels_is_no_passed_build():
    pytest.importorskip("triton")
    found = built(lambda case: lambda x: x @ x.t(), "quantize", mode="default", **ON_CPU)
    assert list(found) == [None]


def test_a_constant_that_is_made_on_the_inputs_device_fails_no_build():
    pytest.importorskip("triton")

    def call(x):
        return x.float().minimum(torch.tensor(448.0, device=x.device))

    found = built(lambda case: call, "quantize", mode="default", **ON_CPU)
    assert found["inductor"].skipped, found["inductor"].problems
