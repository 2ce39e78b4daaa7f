"""Expressions to which Python or NumPy would give another meaning than Triton's compiler does."""

import math
import runpy

import pytest
import torch

from quantcheck.harness.execution.launches import running_kernels

pytest.importorskip("triton")

KERNEL = """
import triton
import triton.language as tl

@triton.jit
def kernel(source, target, four, absent: tl.constexpr):
    i = tl.arange(0, 4)
    x = tl.load(source + i)
    tl.store(target + i, ({}).to(tl.int64))
"""
HALVES = "source.to(tl.pointer_type(tl.bfloat16))"
PADDED = f"tl.make_tensor_descriptor({HALVES}, [5], [1], [8], padding_option='nan').load([0])"
SOURCE = [-200.5, 200.5, math.nan, 1e30]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("(i < 3) and (i > 0)", [0, 1, 1, 0]),
        ("(i < 1) or (i > 2)", [1, 0, 0, 1]),
        ("four > 1 and i < 3 and not i < 2", [0, 0, 1, 0]),
        ("absent is None and i < 1", [1, 0, 0, 0]),
        ("i * 0 + (absent is not None and tl.load(absent))", [0, 0, 0, 0]),
        ("min(i, 3 - i)", [0, 1, 1, 0]),
        ("max(i, 2 - i, four - 2)", [2, 2, 2, 3]),
        ("tl.arange(0, min(4, 8))", [0, 1, 2, 3]),
        ("(i < 1) + (i < 3)", [0, 1, 1, 0]),
        ("tl.constexpr(7) - tl.constexpr(2) * i", [7, 5, 3, 1]),
        ("(tl.constexpr(1) << i) + (tl.constexpr(1) < i)", [1, 2, 5, 9]),
        ("tl.constexpr(2) == i", [0, 0, 1, 0]),
        ("x.to(tl.int8)", [56, -56, 0, -1]),
        ("x.to(tl.uint32)", [0, 200, 0, 2**32 - 1]),
        ("x.to(tl.bfloat16).to(tl.int32)", [-200, 200, 0, 2**31 - 1]),
        ("tl.argmax((i - 2).to(tl.bfloat16), 0) + i * 0", [3, 3, 3, 3]),
        ("tl.cumsum((i - 2).to(tl.bfloat16), 0, dtype=tl.bfloat16)", [-2, -3, -3, -2]),
        ("tl.sum((i - 2).to(tl.bfloat16), 0, dtype=tl.bfloat16) + i * 0", [-2, -2, -2, -2]),
        ("tl.softmax(i * 0.0) * 4", [1, 1, 1, 1]),
        (f"tl.where({PADDED} != {PADDED}, 1, 0).reshape(4, 2).sum(1)", [0, 0, 1, 2]),
        ("x", [-200, 200, 0, 2**63 - 1]),
    ],
)
def test_an_expression_means_what_it_does_on_a_gpu(expression, expected, tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL.format(expression))
    kernel = runpy.run_path(str(tmp_path / "kernel.py"))["kernel"]
    target = torch.zeros(4, dtype=torch.int64)
    with running_kernels(torch.device("cpu")):
        kernel[(1,)](torch.tensor(SOURCE), target, 4, None)
    assert target.tolist() == expected
