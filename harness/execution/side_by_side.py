"""Any function, compiled with a graph pass and without it."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness import compat
from harness.execution import rewriting
from harness.execution.compiled import Compiled
from harness.spec.axes import MODES, SHAPES
from harness.subject import Rewrite


def rewrite_problems(
    rewrite: Rewrite,
    function: Callable[..., Any],
    calls: Sequence[Sequence[Any]],
    **tolerances: Any,
) -> list[str]:
    assert rewrite.matches is not None
    on, off, found = _Side(function, rewrite), _Side(function, None), []
    for index, args in enumerate(calls):
        got, expected = on.observe(args), off.observe(args)
        for what in got:
            try:
                torch.testing.assert_close(got[what], expected[what], equal_nan=True, **tolerances)
            except AssertionError as error:
                found.append(
                    f"expected equal {what} with the pass on and off, in call {index}: {error}"
                )
    for runs in on.compiled.pass_runs() or [[]]:
        found = [*rewriting.problems(rewrite, runs, rewrite.matches), *found]
    return list(dict.fromkeys(found))


class _Side:
    """It has its own copy of each module and tensor, since a call may write to them."""

    def __init__(self, function: Callable[..., Any], rewrite: Rewrite | None) -> None:
        self._modules: dict[nn.Module, nn.Module] = {}
        mode, shapes = MODES["default"], SHAPES["auto"]
        self.compiled = Compiled(
            self._own(function), mode, shapes, fullgraph=False, rewrite=rewrite
        )

    def observe(self, given: Sequence[Any]) -> dict[str, list[Any]]:
        args = compat.map_leaves(self._own, tuple(given))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            results = self.compiled(*args)
            outputs = [tensor for tensor in compat.tensors_in(results) if tensor.requires_grad]
            seeds = [torch.randn(output.shape).to(output) for output in outputs]
            modules = self._modules.values()
            held = [*compat.tensors_in(args), *(p for m in modules for p in m.parameters())]
            leaves = [tensor for tensor in held if tensor.requires_grad]
            gradients: Sequence[Tensor | None] = ()
            if outputs and leaves:
                gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        state = [*held, *(buffer for module in modules for buffer in module.buffers())]
        seen = {"results": results, "gradients": gradients, "state": state}
        return {what: _comparable(values) for what, values in seen.items()}

    def _own(self, value: Any) -> Any:
        if isinstance(getattr(value, "__self__", None), nn.Module):
            return getattr(self._own(value.__self__), value.__name__)
        if isinstance(value, nn.Module):
            if value not in self._modules:
                self._modules[value] = copy.deepcopy(value)
            return self._modules[value]
        if not isinstance(value, Tensor) or not all(value.stride()):  # an expanded one is read-only
            return value
        own = value.new_empty_strided(value.shape, value.stride()).copy_(value.detach())
        vars(own).update(vars(value))  # which has the dimensions that were marked dynamic
        return own.requires_grad_(value.requires_grad)


def _comparable(values: object) -> list[Any]:
    """torch compares FP8 only bit for bit, and packed FP4 not at all."""

    def widened(tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.float4_e2m1fn_x2:
            return tensor.view(torch.uint8)
        return tensor.float() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor

    leaves = compat.leaves(compat.map_tensors(widened, values))
    return [leaf for leaf in leaves if leaf is None or isinstance(leaf, Tensor | int | float)]
