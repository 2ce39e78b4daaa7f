"""One quantiser for any recipe without state, in steps that can each be replaced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants.plain.linears import (
    E4M3,
    Builder,
    Coded,
    covering_power_of_two,
    fused,
    to_fp8,
)

_SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)
ROLES = {"x": "input", "weight": "weight", "dy": "grad_output"}
OPERANDS = ("x", "weight", "dy", "weight_t", "dy_t", "x_t")


def amax(blocks: Tensor) -> Tensor:
    return blocks.abs().amax(dim=(1, 3), keepdim=True)


def fitting(amax: Tensor, top: float) -> Tensor:
    return torch.where(amax == 0, 1.0, amax / top)


def floor_rule(amax: Tensor, top: float) -> Tensor:
    binade = (amax.view(torch.int32) & 0x7F800000).view(torch.float32)
    return (binade / (1 << int(top).bit_length() - 1)).clamp(min=2.0**-126)


def two_level(amax: Tensor, top: float) -> Tensor:
    whole = fitting(amax.max(), top * 448)
    return to_fp8(amax / top / whole, E4M3).float() * whole


def e2m1_gap(values: Tensor) -> Tensor:
    return torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))


def to_nearest(scaled: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None:
        return to_fp8(scaled, dtype).float()
    return ((scaled / e2m1_gap(scaled)).round() * e2m1_gap(scaled)).clamp(-6, 6)


def stochastically(scaled: Tensor, dtype: torch.dtype | None) -> Tensor:
    scaled = scaled.clamp(-6, 6)
    return (scaled / e2m1_gap(scaled) + torch.rand_like(scaled)).floor() * e2m1_gap(scaled)


def hadamard(matrix: Tensor) -> Tensor:
    pair = matrix.new_tensor([[1.0, 1.0], [1.0, -1.0]])
    four = torch.kron(pair, pair)
    rotation = matrix.new_tensor(_SIGNS)[:, None] * torch.kron(four, four) / 4
    return (matrix.reshape(-1, 16) @ rotation).bfloat16().float().view(matrix.shape)


_RULES = {
    "amax": fitting,
    "power_of_two": covering_power_of_two,
    "mx_ceil": covering_power_of_two,
    "mx_floor": floor_rule,
    "nvfp4": two_level,
}


@dataclass(frozen=True)
class Scheme:
    dtype: torch.dtype | None  # None is E2M1
    block: tuple[int, int]  # 0 is a whole axis
    decode: Callable[[Tensor, float], Tensor]
    amax: Callable[[Tensor], Tensor] = amax
    cast: Callable[[Tensor, torch.dtype | None], Tensor] = to_nearest
    rotates: bool = False
    quantizes: bool = True

    def __call__(self, matrix: Tensor) -> Tensor:
        """The dequantised values."""
        values = hadamard(matrix.float()) if self.rotates else matrix.float()
        if not self.quantizes:
            return values
        height, width = self.block[0] or values.shape[0], self.block[1] or values.shape[1]
        blocks = values.reshape(-1, height, values.shape[1] // width, width)
        top = torch.finfo(self.dtype).max if self.dtype else 6.0
        decode = self.decode(self.amax(blocks), top)
        scaled = blocks / torch.where(decode == 0, torch.inf, decode)
        return (self.cast(scaled, self.dtype) * decode).view(matrix.shape)


def scheme_of(case: Case, role: str, *, columnwise: bool) -> Scheme:
    cast = case.recipe.casts[role]
    rule = cast.rule.value
    return Scheme(
        getattr(torch, cast.format.torch_name) if cast.format.bits == 8 else None,
        cast.block,
        _RULES.get(rule, lambda amax, top: case.scales[role]),
        cast=stochastically if cast.stochastic else to_nearest,
        rotates=cast.hadamard and columnwise,
        quantizes=rule != "none",
    )


def quantizer(**changes: Any) -> Builder:
    """For `quantize`, with these of the scheme's steps replaced."""

    def build(case: Case) -> Callable[[Tensor], Tensor]:
        columnwise = case.options["columnwise"]
        scheme = replace(scheme_of(case, case.options["role"], columnwise=columnwise), **changes)
        return (lambda x: scheme(x.t()).t()) if columnwise else scheme

    return build


def both_copies(second_from: Callable[[Tensor, Tensor], Tensor] = lambda x, rowwise: x) -> Builder:
    def build(case: Case) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        by_rows, by_columns = (scheme_of(case, "input", columnwise=each) for each in (False, True))
        return lambda x: (first := by_rows(x), by_columns(second_from(x, first).t()).t())

    return build


def linear(*operands: str, **changes: Any) -> Builder:
    """With these steps replaced in those operands."""

    def build(case: Case) -> Any:
        schemes = {
            name: replace(
                scheme_of(case, role, columnwise=name.endswith("_t")),
                **(changes if name in operands else {}),
            )
            for name in OPERANDS
            if (role := ROLES[name.removesuffix("_t")]) in case.recipe.casts
        }

        def quantize(matrix: Tensor, name: str) -> Coded:
            return schemes[name](matrix), matrix.new_ones((), dtype=torch.float32)

        return fused(quantize)(case)

    return build
