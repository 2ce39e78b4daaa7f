"""Audits of stacked experts under vLLM's and SGLang's own Triton kernels.

It needs the environment of `nox -s libraries`. Without a GPU it simulates an sm90.
"""

import contextlib
import copy
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantcheck
from quantcheck.suites.subjects.vllm_modules import module
from quantcheck.suites.subjects.vllm_operators import define_operators

EXPERTS, WIDTH, HIDDEN, TOKENS, BLOCK = 4, 256, 128, 12, 128
FAULTY = 1  # the expert whose second weight gets a gain


class Server(NamedTuple):
    run: Callable[["Mixture", Tensor, Tensor, Tensor], Tensor]
    recipe: str
    dtype: torch.dtype
    in_blocks: bool
    is_a_rank: bool = False  # another has as many experts
    is_fused: bool = False  # a norm and the activation quantise their results
    first: str = ""  # the first matrices' recipe, if it is another


class Mixture(nn.Module):
    def __init__(self, server: Server) -> None:
        super().__init__()
        self.server, self.router = server, nn.Linear(WIDTH, EXPERTS * (1 + server.is_a_rank), False)
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.w1 = nn.Parameter(torch.randn(EXPERTS, 2 * HIDDEN, WIDTH) / WIDTH**0.5)
        self.w2 = nn.Parameter(torch.randn(EXPERTS, WIDTH, HIDDEN) / HIDDEN**0.5)

    def quantise(self) -> None:
        self.w1, self.w1_scale = _quantised(self.w1, self.server)
        self.w2, self.w2_scale = _quantised(self.w2, self.server)

    def forward(self, x: Tensor) -> Tensor:
        factors, chosen = self.router(x).float().softmax(dim=-1).topk(2)
        return self.server.run(self, x, factors, chosen.int())


def _quantised(stack: Tensor, server: Server) -> tuple[nn.Parameter, Tensor]:
    rows, columns = (BLOCK, BLOCK) if server.in_blocks else (1, stack.shape[2])
    blocks = stack.float().unflatten(2, (-1, columns)).unflatten(1, (-1, rows))
    is_integer = server.dtype == torch.int8
    scales = blocks.abs().amax(dim=(2, 4), keepdim=True) / (127 if is_integer else 448)
    codes = (blocks / scales).view(stack.shape)
    codes = (codes.round() if is_integer else codes).to(server.dtype)
    return nn.Parameter(codes, requires_grad=False), scales.squeeze((2, 4))


def _vllm(own: Mixture, x: Tensor, factors: Tensor, chosen: Tensor) -> Tensor:
    is_integer, in_blocks = own.server.dtype == torch.int8, own.server.in_blocks
    result: Tensor = torch.ops.vllm.fused_experts(
        *(x, own.w1, own.w2, factors, chosen),
        **_half_of_the_experts(x) if own.server.is_a_rank else {},
        use_fp8_w8a8=not is_integer,
        use_int8_w8a8=is_integer,
        per_channel_quant=not in_blocks,
        block_shape=[BLOCK, BLOCK] if in_blocks else None,
        w1_scale=own.w1_scale,
        w2_scale=own.w2_scale,
    )
    return result


def _half_of_the_experts(x: Tensor) -> dict[str, object]:
    places = torch.tensor([-1] * EXPERTS + [*range(EXPERTS)], dtype=torch.int32).to(x.device)
    return {"global_num_experts": 2 * EXPERTS, "expert_map": places}


def _sglang(own: Mixture, x: Tensor, factors: Tensor, chosen: Tensor) -> Tensor:
    from sglang.kernels.ops.activation.silu_mul_fp8_group_quant import silu_mul_fp8_group_quant
    from sglang.kernels.ops.gemm.fp8_kernel import w8a8_block_fp8_matmul_triton as gemm
    from sglang.kernels.ops.layernorm.rmsnorm_fp8_e8m0 import rmsnorm_fp8_e8m0_quant
    from sglang.kernels.ops.quantization.fp8_kernel import _per_token_group_quant_8bit_raw as cast

    def linear(given: tuple[Tensor, Tensor], weight: Tensor, scales: Tensor) -> Tensor:
        result: Tensor = gemm(given[0], weight, given[1], scales, [BLOCK, BLOCK], x.dtype)
        return result

    def first(rows: Tensor) -> Any:
        if not own.server.is_fused:
            return cast(rows, BLOCK)
        (codes, by_columns), _ = rmsnorm_fp8_e8m0_quant(rows, own.gain, 1e-6)
        return codes, by_columns.view(-1, len(rows)).t().float()

    def second(rows: Tensor) -> Any:
        if own.server.is_fused:
            return silu_mul_fp8_group_quant(rows, transpose_scale=False)
        return cast(F.silu(rows[:, :HIDDEN]) * rows[:, HIDDEN:], BLOCK)

    total = torch.zeros_like(x)
    for expert in range(EXPERTS):
        tokens, places = torch.where(chosen == expert)
        hidden = linear(first(x[tokens]), own.w1[expert], own.w1_scale[expert])
        y = linear(second(hidden), own.w2[expert], own.w2_scale[expert])
        total.index_add_(0, tokens, y * factors[tokens, places, None].to(x))
    return total


SERVERS = {
    "vLLM, FP8 blocks": Server(_vllm, "w8a8_fp8_block", torch.float8_e4m3fn, in_blocks=True),
    "vLLM, FP8 rows": Server(_vllm, "w8a8_fp8", torch.float8_e4m3fn, in_blocks=False),
    "vLLM, INT8": Server(_vllm, "w8a8_int8", torch.int8, in_blocks=False),
    "SGLang, FP8 blocks": Server(_sglang, "w8a8_fp8_block", torch.float8_e4m3fn, in_blocks=True),
}
SERVERS["vLLM, one of two ranks"] = SERVERS["vLLM, FP8 rows"]._replace(is_a_rank=True)
# No probe shows the blocks of its power-of-two scales, and a hidden row is one block.
SERVERS["SGLang, fused casts"] = SERVERS["SGLang, FP8 blocks"]._replace(
    is_fused=True, first="e4m3-row-power_of_two+e4m3-128x128", recipe="e4m3-row+e4m3-128x128"
)


@torch.no_grad()
def _is_judged_rightly(name: str, server: Server) -> bool:
    torch.manual_seed(0)
    model = Mixture(server).to("cuda", torch.bfloat16)
    original, x = copy.deepcopy(model.state_dict()), torch.randn(TOKENS, WIDTH).to(model.w1)
    model.quantise()
    sound = quantcheck.audit(model, (x,), original=original).layers
    passed = sound.query("outcome == 'passed' and layer != 'router'").recipe
    named = dict(passed.value_counts().items())
    model.w2_scale[FAULTY] *= 1.02
    faulty = quantcheck.audit(model, (x,), original=original).layers.query("outcome == 'failed'")
    causes = dict(zip(faulty.layer, faulty.cause, strict=True))
    print(f"{name}: of {2 * EXPERTS} matrices, {named} pass. With a 2% gain: {causes}")
    expected = Counter([server.first or server.recipe, server.recipe] * EXPERTS)
    return named == expected and causes == {f"w2[{FAULTY}]": "gain"}


def main() -> int:
    with contextlib.nullcontext() if torch.cuda.is_available() else quantcheck.simulate("sm90"):
        define_operators()
        module("model_executor.layers.fused_moe.fused_moe")  # which defines the operator
        verdicts = [_is_judged_rightly(name, server) for name, server in SERVERS.items()]
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
