"""vLLM's passes that fuse an RMSNorm, or SiLU-and-mul, with the FP8 quantiser after it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

import quantcheck
from quantcheck import Case, Quantized
from quantcheck.suites.subjects.vllm_modules import configured, fp8_quantizer, module
from quantcheck.suites.subjects.vllm_operators import GROUP_FLOOR, define_operators

_INDUCTOR = (("enable_auto_functionalized_v2", False),)  # as vLLM sets it


def norm_quant(case: Case) -> quantcheck.Hooked:
    operators, eps, weight = module("ir").ops, case.options["eps"], case.params["weight"]
    finish = _quantizer(case)

    def call(x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return finish(operators.rms_norm(x, weight, eps))
        return finish(*operators.fused_add_rms_norm(x, residual, weight, eps))

    return _with_pass(call, "rms_quant_fusion", "RMSNormQuantFusionPass", case.dtype)


def activation_quant(case: Case) -> quantcheck.Hooked:
    finish = _quantizer(case)

    def call(x: Tensor) -> Any:
        y = x.new_empty(x.shape[0], x.shape[1] // 2)
        torch.ops._C.silu_and_mul(y, x)
        return finish(y)

    return _with_pass(call, "act_quant_fusion", "ActivationQuantFusionPass", case.dtype)


def _with_pass(
    call: Callable[..., Any], file: str, name: str, dtype: torch.dtype
) -> quantcheck.Hooked:
    def run(graph: fx.Graph) -> int:
        fusion = _pass(f"fusion.{file}", name, dtype)
        fusion(graph)
        # As in vLLM, since a replacement may leave the nodes out of order.
        _pass("utility.post_cleanup", "PostCleanupPass", dtype)(graph)
        return int(fusion.matched_count)

    return quantcheck.Hooked(call, rewrite=quantcheck.Rewrite(run, options=dict(_INDUCTOR)))


@functools.cache  # tracing its patterns takes seconds
def _pass(file: str, name: str, dtype: torch.dtype) -> Any:
    with configured(dtype) as config:
        return getattr(module(f"compilation.passes.{file}"), name)(config)


def _quantizer(case: Case) -> Callable[..., Any]:
    """From the unquantised result, and the residual if there is one, to the op's results."""
    cast, gain, scale = case.recipe.input, case.options["gain"], case.scales.get("input")
    ue8m0, limit = cast.rule.power_of_two, cast.max
    layer = fp8_quantizer(static=scale is not None)
    define_operators()

    def by_group(y: Tensor) -> tuple[Tensor, Tensor]:
        """The call that its layer makes on a GPU, and on no other platform."""
        codes = torch.empty(y.shape, dtype=torch.float8_e4m3fn, device=y.device)
        scales = torch.empty(y.shape[0], y.shape[1] // 128, device=y.device)
        torch.ops._C.per_token_group_fp8_quant(
            y, codes, scales, 128, GROUP_FLOOR, -limit, limit, ue8m0, False, False
        )
        return codes, scales

    quantize = by_group if cast.block[1] == 128 else lambda y: layer.forward_cuda(y, scale)

    def finish(y: Tensor, *residual: Tensor) -> Any:
        first = Quantized(*quantize(y if gain is None else y * gain))
        others = (*residual, y) if case.options["unquantised"] else residual
        return (first, *others) if others else first

    return finish
