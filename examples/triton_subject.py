"""A Triton GEMM as a subject: `quantcheck run --subject examples/triton_subject.py --target sm90`.

Without a GPU it is judged in the interpreter, and built for each target.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

import quantcheck


@triton.jit
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        x = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        w = tl.load(b + columns * k + inner[:, None], (columns < n) & (inner[:, None] < k), 0.0)
        total += tl.dot(x, w)
    total = total * tl.load(scales) + tl.load(bias + columns, columns < n).to(tl.float32)
    tl.store(out + rows * n + columns, total.to(out.dtype.element_ty), (rows < m) & (columns < n))


def launch(a: Tensor, b: Tensor, scales: Tensor, bias: Tensor, **settings: int) -> Tensor:
    (m, k), n = a.shape, len(b)
    settings = {"BLOCK_M": 128, "BLOCK_N": 128, "BLOCK_K": 128, "num_warps": 8} | settings
    grid = triton.cdiv(m, settings["BLOCK_M"]), triton.cdiv(n, settings["BLOCK_N"])
    out = bias.new_empty(m, n)
    matmul_kernel[grid](a.contiguous(), b.contiguous(), scales, bias, out, m, n, k, **settings)
    return out


# Without a GPU, torch.compile takes a launch only inside a custom op.
@torch.library.custom_op("example::matmul", mutates_args=())
def matmul(a: Tensor, b: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    return launch(a, b, scales, bias)


@matmul.register_fake
def _fake(a: Tensor, b: Tensor, scales: Tensor, bias: Tensor) -> Tensor:
    return bias.new_empty(a.shape[0], b.shape[0])


subject = quantcheck.Subject("triton_example", requires=["triton"])


@subject.implements("gemm", recipes=["fp8_current"], variants=["ragged"])
def gemm(case: quantcheck.Case) -> Callable[..., Tensor]:
    return lambda a, b, bias: matmul(a.data, b.data, a.scales * b.scales, bias)
