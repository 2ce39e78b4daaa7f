"""Watching the calls of one module that may be a layer."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import state
from quantcheck.harness.audit.activations import Activated
from quantcheck.harness.audit.layers import (
    PACKINGS,
    ROOT,
    Visit,
    Weight,
    has_a_norm,
    has_sizes,
    is_coded,
    is_master,
    joined,
    matrices_of,
    rows_of,
    says_it_is_linear,
    wrapped_by,
)
from quantcheck.harness.audit.outputs import before_its_cast, cast_between
from quantcheck.harness.audit.tape import Tape
from quantcheck.harness.compat import pytree
from quantcheck.harness.spec.recipes import Cast

_ALIKE = 0.87  # the cosine of a product that is off by half of its norm
# Not in a closure, since the whole model would then count among what the module holds.
_watched = weakref.WeakKeyDictionary[nn.Module, "ModuleLayer"]()


class ModuleLayer:
    """Watches one module's calls. Other hooks count as part of the layer."""

    def __init__(self, name: str, module: nn.Module, watcher: Any) -> None:
        self._name, self._module, self._watcher = name, module, watcher
        self._path, self._holder = wrapped_by(module) or ("", module)
        is_sure = says_it_is_linear(module) and not self._path
        self._is_linear: bool | None = True if is_sure else None
        self._pending: tuple[Any, ...] | None = None
        self._before_hooks: Any = None
        self._inner_calls = 0
        self._forward = module.forward
        self._output_cast: Cast | None = None
        self._casts_in_forward = False

    def hook(self, stack: contextlib.ExitStack) -> None:
        module = self._module
        if self._path:
            stack.enter_context(self._holder.register_forward_pre_hook(self._count))
        stack.enter_context(
            module.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        )
        stack.enter_context(module.register_forward_hook(self._note, prepend=True))
        stack.enter_context(module.register_forward_hook(self._after, always_call=True))
        own = vars(module)
        stack.callback(own.update, {"forward": own["forward"]} if "forward" in own else {})
        stack.callback(own.pop, "forward", None)
        stack.callback(_watched.pop, module, None)
        own["forward"], _watched[module] = types.MethodType(_forward, module), self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """A model may call this and not the module, so that no hook runs."""
        if self._watcher.is_busy or self._is_linear is False:
            return self._forward(*args, **kwargs)
        self._begin(self._forward, args, kwargs)
        output = None
        try:
            output = self._before_hooks = self._forward(*args, **kwargs)
        finally:
            changed = self._after(self._module, args, output)
        return output if changed is None else changed

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._watcher.is_busy:
            self._begin(module, args, kwargs)

    def _begin(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        module = self._module
        given = pytree.tensors_in((args, kwargs))
        if has_sizes(module) and given and given[0].numel():
            self._watcher.seen.called.add(self._name)
        if len(given) != 1 or not given[0].is_floating_point() or not given[0].numel():
            return
        if given[0].itemsize == 1:  # codes, whose product is watched
            return
        self._watcher.is_busy = True
        x, before = given[0], state.saved(module)
        call = functools.partial(self._call, function, before, x.shape, args, kwargs)
        if self._is_linear is None:
            with torch.no_grad(), state.random_state_kept(x.device):
                self._is_linear = self._behaves_linearly(call, rows_of(x))
            before.restore()
        if self._is_linear:
            self._pending = rows_of(x).detach().clone(), call, is_coded(x), state.numbers_in(module)
            self._watcher.layer_tape = Tape(module)
        else:
            self._watcher.is_busy = False

    def _count(self, module: nn.Module, args: Any) -> None:
        self._inner_calls += 1

    def _note(self, module: nn.Module, args: Any, output: Any) -> None:
        self._before_hooks = output

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        pending, self._pending = self._pending, None
        if pending is None:
            return None
        try:
            x, call, came_quantised, scales = pending
            self._find_output_cast(output)
            y, activation = self._product_in(output), self._activation_of(output)
            if y is None or y.numel() // y.shape[-1] != len(x):
                return None
            after = state.saved(module)
            adds_bias = len(pytree.tensors_in(output)) == 1  # or it returns that too
            weight, bias = self._weight(x.shape[1], y.shape[-1]), self._bias(y.shape[-1])
            seen = self._name, x, rows_of(y), call, weight, bias if adds_bias else None, module
            is_whole = not (self._output_cast or activation)
            visit = Visit(*seen, adds_bias, came_quantised, scales, is_whole, self._output_cast)
            try:
                changed = self._watcher.visitor(visit)
            finally:
                after.restore()
            if changed is None or not isinstance(output, Tensor):
                return None
            changed = changed.reshape(y.shape)
            return activation.again(changed) if activation else changed
        finally:
            self._watcher.is_busy, self._watcher.layer_tape, self._before_hooks = False, None, None

    def _call(
        self,
        function: Callable[..., Any],
        before: Any,
        shape: torch.Size,
        args: Any,
        kwargs: Any,
        rows: Tensor,
    ) -> Tensor:
        before.restore()
        is_real = rows.numel() == shape.numel()  # a layer may choose its kernel by any axis
        x = rows.reshape(shape if is_real else (1,) * (len(shape) - 2) + rows.shape)
        args, kwargs = pytree.map_tensors(lambda _: x, (args, kwargs))
        self._watcher.layer_tape = Tape(self._module) if self._casts_in_forward else None
        output = function(*args, **kwargs)
        if self._casts_in_forward:
            self._before_hooks = self._uncast(output)
        y = self._product_in(output)
        if y is None:
            raise TypeError(f"{self._name} returned no tensor")
        return rows_of(y)

    def _find_output_cast(self, output: Any) -> None:
        """A hook's, or else one with which `forward` ends."""
        taped, self._output_cast, self._casts_in_forward = self._uncast(output), None, False
        for before in (self._before_hooks, taped):
            if type(before) is type(output) is Tensor and before is not output and before.numel():
                numbers = state.numbers_in(self._module)
                if cast := cast_between(rows_of(before), rows_of(output), numbers):
                    self._casts_in_forward = before is not self._before_hooks
                    self._output_cast, self._before_hooks = cast, before
                    return

    def _uncast(self, output: Any) -> Tensor | None:
        tape, self._watcher.layer_tape = self._watcher.layer_tape, None
        with contextlib.closing(tape):
            return before_its_cast(tape, output) if type(output) is Tensor else None

    def _product_in(self, output: Any) -> Tensor | None:
        """A cast of the output is for the next layer."""
        if isinstance(output, tuple | list) and output and has_sizes(self._module):
            output = output[0]  # beside the bias, as Megatron's and vLLM's layers return it
        if isinstance(output, Tensor) and (is_coded(output) or self._output_cast):
            output = self._before_hooks
        if activation := self._activation_of(output):
            output = activation.input
        return output if isinstance(output, Tensor) and output.is_floating_point() else None

    def _activation_of(self, output: Any) -> Activated | None:
        """Any other module that has one does more than a layer, and its products are watched."""
        return self._watcher.activations.that_gave(output) if has_sizes(self._module) else None

    def _bias(self, outer: int) -> Tensor | None:
        held = {**vars(self._holder), **dict(self._holder.named_buffers(recurse=False))}
        held |= dict(self._holder.named_parameters(recurse=False))
        named = (each for name, each in held.items() if "bias" in name)
        bias = getattr(self._holder, "bias", None)
        bias = bias() if isinstance(bias, types.MethodType) else bias  # as in `torch.ao.nn`
        tensors = (each for each in (bias, *named) if isinstance(each, Tensor))
        return next((t for t in tensors if t.shape == (outer,) and t.is_floating_point()), None)

    def _weight(self, inner: int, outer: int) -> Weight:
        matrices = matrices_of(self._holder)
        name = "weight" if "weight" in matrices or len(matrices) != 1 else next(iter(matrices))
        held, transposed = (
            matrices.get(name),
            False if hasattr(self._holder, "in_features") else None,
        )
        if held is not None and sorted(held.shape) != sorted((inner, outer)):
            held = None
        elif held is not None and inner != outer:
            transposed = held.shape[0] == inner
        elif hasattr(self._holder, "nf"):
            transposed = True
        own = self._name * (self._name != ROOT)
        # An original has it as the module does, or as the layer that the module has replaced.
        parameter = joined(joined(own, self._path) if self._path else own, name)
        return Weight(parameter, held, None, transposed, alias=joined(own, "weight"))

    def _behaves_linearly(self, call: Callable[[Tensor], Tensor], x: Tensor) -> bool:
        """It holds codes of the right number, or roughly gives the product with what it holds.

        A module that calls the layer which it holds is none itself.
        """
        self._inner_calls = 0
        try:
            up, down = (call(gain * x).float() for gain in (4, -4))  # which a norm would undo
            y, even = (up - down) / 8, (up + down) / 8
            is_normed = has_a_norm(self._module) and _ignores_size(call, x, y)
        except Exception:  # it takes no such input
            return False
        if len(y) != len(x) or self._inner_calls or is_normed:
            return False
        matrices = matrices_of(self._holder).values()
        if len(matrices) > 1 and (even - even.mean(dim=0)).norm() > y.norm() / 4:
            return False  # as of an MLP that holds its layers' codes itself
        for matrix in matrices:
            if not is_master(matrix):
                if x.shape[1] * y.shape[1] / matrix.numel() in PACKINGS:
                    return True
            elif matrix.dim() == 2:
                forms = (w for w in (matrix, matrix.t()) if w.shape == (y.shape[1], x.shape[1]))
                products = (x.float() @ w.float().t() for w in forms)
                if any(
                    torch.cosine_similarity(y.flatten(), p.flatten(), dim=0) > _ALIKE
                    and 1 / 2 < y.norm() / p.norm() < 2
                    for p in products
                ):
                    return True
        return False


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if module in _watched:
        return _watched[module].forward(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)  # a copy, or it was kept for later


def _ignores_size(call: Callable[[Tensor], Tensor], x: Tensor, slope: Tensor) -> bool:
    """`slope` is what an input four times as large gave, for each unit of it."""
    return bool((call(x).float() - call(-x).float()).norm() / 2 > 3 * slope.norm())
