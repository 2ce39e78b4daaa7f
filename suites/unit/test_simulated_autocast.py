"""A simulation casts as CUDA's own autocast does, which fake CUDA tensors can run anywhere."""

import concurrent.futures
import re
from pathlib import Path

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional

import quantcheck
from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.simulation import autocast


def result_dtypes(a, b):
    row = b.select(0, 0)  # indexing needs a build with CUDA
    results = [a.sum(), a.sum(0, dtype=torch.half), a.long().sum(), a.double().exp(), a.exp()]
    results += [a**2, 2**a, a.rsqrt(), a.softmax(-1), a.cumsum(0), a.norm(), a.sigmoid(), a * a]
    results += [functional.layer_norm(a, (4,), row), functional.rms_norm(a, (4,))]
    results += [
        a @ b,
        a.mv(row),
        torch.einsum("ij,ij->ij", a, b),
        a.addcmul(a, b),
        a.select(0, 0).dot(row),
    ]
    return [each.dtype for each in results]


def on_cuda(first, second):
    with FakeTensorMode():
        a, b = (torch.ones(4, 4, device="cuda", dtype=dtype) for dtype in (first, second))
        before = torch.get_autocast_dtype("cuda")
        torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would look for a GPU
        torch.set_autocast_dtype("cuda", torch.bfloat16)
        try:
            return result_dtypes(a, b)
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", before)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("first", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("second", [torch.bfloat16, torch.float32])
def test_results_have_cudas_dtypes(first, second, compiled):
    a, b = torch.ones(4, 4, dtype=first), torch.ones(4, 4, dtype=second)
    expected = on_cuda(first, second)
    call = torch.compile(result_dtypes, backend="eager") if compiled else result_dtypes
    with quantcheck.simulate("sm90"), torch.autocast("cuda", torch.bfloat16):
        assert call(a, b) == expected


@pytest.mark.parametrize(
    ("policy", "declared"),
    [("LOWER_PRECISION_FP", autocast._TO_AUTOCAST_DTYPE), ("PROMOTE", autocast._TO_WIDEST_INPUT)],
)
def test_the_lists_are_those_of_torchs_header(policy, declared):
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    macro = re.search(rf"#define AT_FORALL_{policy}\(_\)(.*\\\n)+.*", header)[0]
    ours = {each.overloadpacket.__name__ for each in dispatch.autocast_only_on_cuda()}
    ours = {name for name in ours if not name.startswith("cudnn_")}  # listed in its source
    assert ours & set(declared.split()) == ours & set(re.findall(r" _\((\w+)", macro)) != set()


def test_a_cpus_autocast_is_unchanged_in_other_threads_and_afterwards():
    def summed():
        with torch.autocast("cpu", torch.bfloat16):
            return torch.ones(2, dtype=torch.bfloat16).sum().dtype

    with quantcheck.simulate("sm90"), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert (summed(), pool.submit(summed).result()) == (torch.float32, torch.bfloat16)
    assert summed() == torch.bfloat16
