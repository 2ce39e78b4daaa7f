"""Linear layers on several ranks, with torch.distributed's plain collectives."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from quantcheck import Case, Hooked, declare_recipe, reference
from quantcheck.reference_impl.collectives import gather_rows
from quantcheck.suites.mutants.plain import linears
from quantcheck.suites.mutants.plain.linears import Builder, Coded, dtype_of, product, to_fp8
from quantcheck.suites.subjects.sharded import fully_sharded, whole_shape

_OWN = {"format": "e4m3", "scale": "amax", "amax_over": "rank"}
OWN_AMAXES = declare_recipe(
    "fp8_own_amaxes", input=_OWN, weight=_OWN, grad_output=_OWN | {"format": "e5m2"}
)


def summed(values: Tensor, group: Any) -> Tensor:
    dist.all_reduce(values := values.clone(), group=group)
    return values


def gathered(part: Tensor, group: Any) -> Tensor:
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous(), group)
    return torch.cat(parts)


def summed_in_float32(values: Tensor, group: Any) -> Tensor:
    return gathered(values[None].float(), group).flip(0).sum(dim=0)


@dataclass(frozen=True)
class Steps:
    """Of `row_parallel` and `sequence_parallel`."""

    group: Any
    own_amaxes: tuple[str, ...] = ()
    reduce: Callable[[Tensor, Any], Tensor] = summed
    adds_bias: Callable[[int], bool] = lambda rank: rank == 0  # before a row's reduction
    gathers_codes: bool = True

    def quantize(self, matrix: Tensor, operand: str) -> Coded:
        amax = matrix.abs().max().float().clamp(min=1e-12)
        if operand not in self.own_amaxes:
            dist.all_reduce(amax, dist.ReduceOp.MAX, self.group)
        scale = torch.finfo(dtype_of(operand)).max / amax
        return to_fp8(matrix.float() * scale, dtype_of(operand)), 1 / scale

    def all_tokens(self, x: Tensor) -> Coded:
        if not self.gathers_codes:
            return self.quantize(gathered(x, self.group), "x")
        codes, decode = self.quantize(x, "x")
        return gathered(codes, self.group), decode


def tensor_parallel(**changes: Any) -> Builder:
    def build(case: Case) -> Hooked:
        steps = Steps(**{"group": case.mesh.get_group(), **changes})
        is_row, rank = case.variant == "row_parallel", case.mesh.get_local_rank()

        class Function(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
                ctx.x = steps.quantize(x, "x") if is_row else steps.all_tokens(x)
                ctx.weight = steps.quantize(weight, "weight")
                y = product(ctx.x, ctx.weight) + bias * (not is_row or steps.adds_bias(rank))
                return (steps.reduce(y.to(x.dtype), steps.group) if is_row else y).to(x.dtype)

            @staticmethod
            def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
                codes, decode = steps.quantize(dy, "dy")
                dx = product((codes, decode), (ctx.weight[0].t(), ctx.weight[1])).to(dy.dtype)
                if not is_row:
                    dx = steps.reduce(dx, steps.group).chunk(case.mesh.size())[rank].clone()
                return dx, product((codes.t(), decode), (ctx.x[0].t(), ctx.x[1])), dy.sum(dim=0)

        params = case.params["weight"], case.params["bias"]
        return Hooked(lambda x: Function.apply(x, *params), quantized_gathers=True)

    return build


def delayed(*, shares_amaxes: bool = True, saves_histories: bool = True) -> Builder:
    """The reference under FSDP2."""

    def build(case: Case) -> Hooked:
        sizes, recipe = (
            whole_shape(case, "weight")[::-1],
            reference.DelayedScaling(amax_history_len=16),
        )
        layer = reference.Linear(*sizes, params_dtype=case.dtype, device=case.device)
        group = case.mesh.get_group() if shares_amaxes else None

        def call(x: Tensor) -> Any:
            with reference.autocast(recipe=recipe, amax_reduction_group=group):
                return layer(x)

        def forget(module: object, state: dict[str, Any], *rest: object) -> None:
            for key in [key for key in state if "scaling_state" in key and not saves_histories]:
                del state[key]

        layer.register_state_dict_post_hook(forget)
        return fully_sharded(case, layer, call, amax_histories=layer.amax_histories)

    return build


@dataclass
class MasterWeights:
    """Sharded by hand. It keeps the weight's MXFP8 copies until the weight changes."""

    case: Case
    resumes_from: str = "weight"
    divides: bool = True  # the sum of the ranks' gradients

    def __post_init__(self) -> None:
        self._copies: dict[str, Coded] = {}
        self._made_for = torch.full_like(self.case.params["weight"], torch.nan)

    def __call__(self, x: Tensor) -> Any:
        def quantize(matrix: Tensor, operand: str) -> Coded:
            return self._copies.get(operand) or linears.microscaled(matrix, operand)

        changed = (self._made_for != self.case.params["weight"]).sum()
        if summed(changed, self.case.mesh.get_group()):
            self._quantize(self.case.params["weight"])
        whole: Any = {name: self._whole(share) for name, share in self.case.params.items()}
        return linears.fused(quantize)(replace(self.case, params=whole))(x)

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.tensor import DTensor, Shard

        shares = {name: share.detach() for name, share in self.case.params.items()}
        shares["model"] = linears.microscaled(shares["weight"], "weight")[0].to(self.case.dtype)
        return {n: DTensor.from_local(s, self.case.mesh, [Shard(0)]) for n, s in shares.items()}

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, share in self.case.params.items():
            share.copy_(state[name].to_local())
        self._quantize(state[self.resumes_from].to_local())

    @torch.no_grad()
    def _quantize(self, share: Tensor) -> None:
        whole = self._whole(share)
        matrices = {"weight": whole, "weight_t": whole.t()}
        self._copies = {name: linears.microscaled(each, name) for name, each in matrices.items()}
        self._made_for = self.case.params["weight"].clone()

    def _whole(self, share: Tensor) -> Tensor:
        whole: Tensor = gather_rows(share, self.case.mesh.get_group().group_name)
        if whole.requires_grad and self.divides:
            whole.register_hook(lambda gradient: gradient / self.case.mesh.size())
        return whole


def master_weights(**changes: Any) -> Builder:
    return lambda case: MasterWeights(case, **changes)
