"""Watching the modules of TransformerEngine's interface that are more than one linear layer."""

import contextlib
import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import state
from quantcheck.harness.audit.layers import ROOT, Visit, Weight, joined, rows_of
from quantcheck.harness.compat import pytree


class Experts:
    """Watches a module that is called as TransformerEngine's `GroupedLinear` is."""

    def __init__(self, name: str, module: nn.Module, watcher: Any) -> None:
        self._name, self._module, self._watcher = name, module, watcher
        self._before: Any = None

    def hook(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self._module.register_forward_pre_hook(self._begin, prepend=True))
        stack.enter_context(self._module.register_forward_hook(self._end, always_call=True))

    def _begin(self, module: nn.Module, args: Any) -> None:
        if not self._watcher.is_busy and len(args) == 2:
            self._watcher.is_busy, self._before = True, state.saved(module)

    def _end(self, module: nn.Module, args: Any, output: Any) -> Any:
        before, self._before = self._before, None
        if before is None:
            return None
        after = state.saved(module)
        try:
            return (
                self._visited(before, args[0], args[1], output)
                if isinstance(output, Tensor)
                else None
            )
        finally:
            after.restore()
            self._watcher.is_busy = False

    def _visited(self, before: Any, x: Tensor, splits: Any, output: Tensor) -> Tensor:
        counts, outputs = [int(each) for each in splits], rows_of(output)

        def call(expert: int, rows: Tensor) -> Tensor:
            before.restore()
            own = [len(rows) * (each == expert) for each in range(len(counts))]
            return rows_of(
                self._module(rows, splits.new_tensor(own) if isinstance(splits, Tensor) else own)
            )

        ends = itertools.pairwise([0, *itertools.accumulate(counts)])
        for expert, (start, end) in enumerate(ends):
            name = joined(self._name, f"weight{expert}")
            weight = Weight(name, getattr(self._module, f"weight{expert}"))
            bias = getattr(self._module, f"bias{expert}", None)
            seen = (
                rows_of(x)[start:end].detach(),
                outputs[start:end],
                functools.partial(call, expert),
            )
            bias = bias if bias is not None and bias.numel() else None
            changed = self._watcher.visitor(Visit(name, *seen, weight, bias, self._module))
            if changed is not None:
                outputs = torch.cat([outputs[:start], changed, outputs[end:]])
        return outputs.reshape(output.shape)


class Normed:
    """Watches a norm that is fused with its layers, unless their own products can be seen."""

    def __init__(self, name: str, module: nn.Module, watcher: Any) -> None:
        self._name, self._module, self._watcher = name, module, watcher
        self._pending: tuple[Tensor, Any, int] | None = None

    def hook(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self._module.register_forward_pre_hook(self._begin, prepend=True))
        stack.enter_context(self._module.register_forward_hook(self._end))

    def _begin(self, module: nn.Module, args: Any) -> None:
        if not self._watcher.is_busy and args and args[0].numel():
            x = rows_of(args[0]).detach().clone()
            self._pending = x, state.saved(module), self._watcher.products

    def _end(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self._watcher.is_busy or self._pending is None:
            return None
        (x, before, products), self._pending = self._pending, None
        if products != self._watcher.products:
            return None

        def call(rows: Tensor) -> Tensor:
            is_real = len(rows) == len(x)  # it may choose its kernel by any axis
            result = module(rows.reshape(args[0].shape) if is_real else rows)
            return rows_of(pytree.tensors_in(result)[0])

        y, after = pytree.tensors_in(output)[0], state.saved(module)
        held = next(each for each in module.parameters() if each.dim() == 2)
        seen = self._name or ROOT, x, rows_of(y), call, Weight(self._name, held), None, module
        self._watcher.is_busy = True
        try:
            before.restore()
            adds_bias = not getattr(module, "return_bias", False)
            changed = self._watcher.visitor(Visit(*seen, adds_bias=adds_bias, is_fused=True))
        finally:
            after.restore()
            self._watcher.is_busy = False
        if changed is None:
            return None
        changed = changed.reshape(y.shape)
        return changed if output is y else (changed, *output[1:])
