"""A training step whose GEMMs run where no dispatch mode sees them, as behind pybind or ctypes."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck import Case
from quantcheck.harness.compat import dispatch
from quantcheck.suites.mutants.plain.linears import Builder
from quantcheck.suites.mutants.plain.schemes import ROLES, Scheme, scheme_of
from quantcheck.suites.subjects.reference_passes import llama, train_step

LAYER = "layers.0.mlp.down"  # the one that gets the faults
# Gives `a @ b.T` from a, its quantiser, b and its quantiser.
Gemm = Callable[[Tensor, Scheme, Tensor, Scheme], Tensor]


def launch(out: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """As a library does, which is given the tensors' addresses."""
    with dispatch.unwatched():
        return out.copy_(compute())


def casting_inside(a: Tensor, cast_a: Scheme, b: Tensor, cast_b: Scheme) -> Tensor:
    return launch(a.new_zeros(len(a), len(b)), lambda: cast_a(a) @ cast_b(b).t())


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, multiply: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.multiply = multiply
        return multiply(x, "x", weight, "weight")

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        dx = ctx.multiply(dy, "dy", weight.t(), "weight_t")
        return dx, ctx.multiply(dy.t(), "dy_t", x.t(), "x_t"), None


class _Layer(nn.Module):
    def __init__(self, case: Case, name: str, gemm: Gemm, unquantised: tuple[str, ...]) -> None:
        super().__init__()
        self.weight = case.params[f"{name}.weight"]
        self._case, self._gemm, self._unquantised = case, gemm, unquantised

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        if ends is None:
            return self._linear(x.flatten(0, -2), self.weight).view(*x.shape[:-1], -1)
        groups = zip(x.tensor_split(ends.tolist()[:-1]), self.weight, strict=True)
        return torch.cat([self._linear(rows, weight) for rows, weight in groups if len(rows)])

    def _linear(self, x: Tensor, weight: Tensor) -> Tensor:
        output: Tensor = _Linear.apply(x, weight, self._multiply)
        return output

    def _multiply(self, a: Tensor, a_name: str, b: Tensor, b_name: str) -> Tensor:
        return self._gemm(a, self.scheme(a_name), b, self.scheme(b_name))

    def scheme(self, name: str) -> Scheme:
        role = ROLES[name.removesuffix("_t")]
        scheme = scheme_of(self._case, role, columnwise=name.endswith("_t"))
        return replace(scheme, quantizes=name not in self._unquantised)


def model(case: Case, *unquantised: str, gemm: Gemm = casting_inside) -> Any:
    """`LAYER` leaves these operands unquantised."""
    built = llama(case)
    for name in (key.removesuffix(".weight") for key in case.params):
        if name.endswith(("qkv", "out", "gate_up", "down")):
            built.set_submodule(name, _Layer(case, name, gemm, unquantised * (name == LAYER)))
    return built


def step(*unquantised: str, gemm: Gemm = casting_inside) -> Builder:
    return lambda case: train_step(case, model(case, *unquantised, gemm=gemm)).call
