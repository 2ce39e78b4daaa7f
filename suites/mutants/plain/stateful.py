"""Linear layers that remember something: delayed scaling, and cached weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from quantcheck import Case, Hooked
from quantcheck.suites.mutants.plain.linears import (
    Builder,
    Coded,
    dtype_of,
    fused,
    per_tensor,
    product,
    to_fp8,
)
from quantcheck.suites.mutants.plain.opaque import operator

# The amax that later steps use, from the one in force, this step's, and the operand's name.
Update = Callable[[Tensor, Tensor, str], Tensor]


def keep_largest(held: Tensor, seen: Tensor, operand: str) -> Tensor:
    return torch.maximum(held, seen)


def _cast(matrix: Tensor, amax: Tensor, operand: str) -> Coded:
    scale = torch.where(amax > 0, torch.finfo(dtype_of(operand)).max / amax, 1.0)
    scale = scale.clamp(max=torch.finfo(torch.float32).max)
    return to_fp8(matrix.float() * scale, dtype_of(operand)), 1 / scale


def _amax(matrix: Tensor) -> Tensor:
    return matrix.detach().float().abs().nan_to_num(0.0).max()


def _copy(x: Tensor) -> Tensor:
    return x.clone()


def delayed(update: Update = keep_largest) -> Builder:
    """Its backward pass writes the gradient's amax to a buffer."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor, *amaxes: Tensor) -> Tensor:
            ctx.save_for_backward(x, w, *amaxes[:2])
            ctx.of_gradient = amaxes[2]
            y = product(_cast(x, amaxes[0], "x"), _cast(w, amaxes[1], "weight"))
            return (y + bias).to(x.dtype)

        @staticmethod
        def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
            x, w, of_x, of_w = ctx.saved_tensors
            codes, decode = _cast(dy, ctx.of_gradient, "dy")
            ctx.of_gradient.copy_(update(ctx.of_gradient, _amax(dy), "dy"))
            return (
                product((codes, decode), _cast(w.t(), of_w, "weight")),
                product((codes.t(), decode), _cast(x.t(), of_x, "x")),
                dy.sum(dim=0),
                *(None,) * 3,
            )

    class Layer(nn.Module):
        def __init__(self, case: Case) -> None:
            super().__init__()
            self.weight, self.bias = case.params["weight"], case.params["bias"]
            # The backward pass redoes a plain clone after the update (docs/evidence/findings.md).
            self.copy = operator("copy", "(Tensor x) -> Tensor", _copy, _copy)
            self.checkpointed = case.options["activation_checkpoint"]
            self.x, self.w, self.dy = (
                nn.Buffer(torch.zeros((), device=case.device)) for _ in range(3)
            )

        def forward(self, x: Tensor) -> Any:
            rows = x.flatten(0, -2)
            args = rows, self.weight, self.bias, *map(self.copy, (self.x, self.w))

            def run(*args: Tensor) -> Any:
                return Function.apply(*args, self.dy)

            y = checkpoint(run, *args, use_reentrant=False) if self.checkpointed else run(*args)
            if torch.is_grad_enabled():
                self.x.copy_(update(self.x, _amax(x), "x"))
                self.w.copy_(update(self.w, _amax(self.weight), "weight"))
            return y.unflatten(0, x.shape[:-1])

    return Layer


def windowed(reduce: Callable[[Tensor, Tensor], Tensor] = lambda _, kept: kept.max()) -> Builder:
    """It shows histories of 12 steps. `reduce` gets the amax in force and a history."""

    def build(case: Case) -> Hooked:
        names = {"x": "input", "weight": "weight", "dy": "grad_output"}
        histories = {name: torch.zeros(12, device=case.device) for name in names.values()}

        def update(held: Tensor, seen: Tensor, operand: str) -> Tensor:
            history = histories[names[operand]]
            return reduce(held, history.copy_(torch.cat([seen[None], history[:-1]])))

        return Hooked(delayed(update)(case), amax_histories=lambda: histories)

    return build


def caching(refreshed: tuple[str, ...] = ("weight", "weight_t")) -> Builder:
    """A step's first microbatch quantises the weight's copies, and the others use those."""

    def build(case: Case) -> Callable[..., Any]:
        cache: dict[str, Coded] = {}
        layer = fused(lambda matrix, name: cache.get(name) or per_tensor(matrix, name))(case)

        def call(x: Tensor, is_first_microbatch: bool) -> Any:
            weight = case.params["weight"].detach()
            for name, matrix in (("weight", weight), ("weight_t", weight.t())):
                if name not in cache or (is_first_microbatch and name in refreshed):
                    cache[name] = per_tensor(matrix, name)
            return layer(x)

        return call

    return build
