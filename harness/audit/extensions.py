"""Results that no call of torch's has made, as where an extension has its own copy of a weight."""

import contextlib
import functools
import re
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantcheck.harness.audit import passes
from quantcheck.harness.audit.layers import bits_of
from quantcheck.harness.audit.products import unwatched
from quantcheck.harness.audit.writes import Layout
from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import tensors_in

if TYPE_CHECKING:
    from quantcheck.harness.compat.triton.kernels import Launch

_ROWS = 64
_SLIGHT, _FEW = 2.0**-14, 1 / 8  # another order of a sum changes few values by more
_FILLS = re.compile("(copy|fill|zero|index_copy|index_put|scatter|normal|uniform)_|__setitem__")
_EMPTY = re.compile("(new_)?empty(_like|_strided)?")


class _Result(NamedTuple):
    prefix: str  # of the module that ran
    calls: int  # of torch's that had made values before it
    rows: Tensor  # its first


class _StopError(BaseException):
    """No model catches it."""


def stood_in_for(
    model: nn.Module,
    calls: Sequence[Call],
    device: torch.device,
    unused: Mapping[str, Tensor],
    done: Collection[str],
) -> Iterator[str]:
    """The unused layers in a module that has got such a result, as wide as a side of their weight.

    An expert is none of them if another has run, since the extension may only have moved tokens.
    """
    left = dict(unused)
    for place, (prefix, _, rows) in enumerate(
        found := _results(model, calls, device) if left else ()
    ):
        alike = {_without_numbers(name, prefix) for name in done if name.startswith(prefix)}
        suspects = [
            name
            for name, weight in left.items()
            if name.startswith(prefix) and _without_numbers(name, prefix) not in alike
            if rows.shape[1] in weight.shape[-2:]
        ]
        if suspects and _may_be_a_product(model, calls, device, found[: place + 1]):
            yield from suspects
            left = {name: weight for name, weight in left.items() if name not in suspects}


def _may_be_a_product(
    model: nn.Module, calls: Sequence[Call], device: torch.device, results: Sequence[_Result]
) -> bool:
    """Of the last one. Two features change places in all that its extension could have read.

    That changes every feature of a product, and few of a norm, an activation or attention.
    """
    usual, again = results[-1], _results(model, calls, device, (results[-1].calls, len(results)))
    if len(again) != len(results) or again[-1].rows.shape != usual.rows.shape:
        return True
    moves = (again[-1].rows - usual.rows).abs() > _SLIGHT * usual.rows.abs().nanmean(1, True)
    return not 0 < moves[moves.any(dim=1)].float().mean() < _FEW


def _without_numbers(layer: str, prefix: str) -> str:
    return re.sub(r"\b\d+\b", "", layer.removeprefix(prefix))


def _results(
    model: nn.Module,
    calls: Sequence[Call],
    device: torch.device,
    trial: tuple[int, int] | None = None,
) -> list[_Result]:
    with passes.only_forward(model, device), contextlib.ExitStack() as stack:
        watcher = _Watcher(model, stack, trial)
        for name, module in model.named_modules():
            with contextlib.suppress(RuntimeError):  # a scripted one takes no hook
                enter = functools.partial(watcher.enter, name and f"{name}.")
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        stack.enter_context(running_kernels(device, around=watcher.launch))
        stack.enter_context(contextlib.suppress(_StopError, *[Exception] * bool(trial)))
        for call in map(passes.staged, calls):
            watcher.made(list(tensors_in(call)))
            with watcher:
                model(*call.args, **call.kwargs)
    return watcher.results


class _Watcher(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, stack: contextlib.ExitStack, trial: tuple[int, int] | None
    ) -> None:
        """A `trial` swaps features after so many calls, and stops at so many results."""
        super().__init__()
        self.results: list[_Result] = []
        self._stack, (self._swapped, self._last), self._calls = stack, trial or (0, 0), 0
        self._own = {storage for each in tensors_in(model) for storage in _storages(each)}
        self._running, self._known = [""], weakref.WeakSet(self._own)
        self._activations = weakref.WeakKeyDictionary[torch.UntypedStorage, Layout]()

    def know(self, tensors: Iterable[Tensor]) -> None:
        self._known.update(storage for each in tensors for storage in _storages(each))

    def made(self, tensors: Sequence[Tensor]) -> None:
        self.know(tensors)
        self._calls += 1
        with unwatched():
            for each in tensors if self._calls <= self._swapped else ():
                is_one = type(each) is Tensor and (each.is_floating_point() or each.itemsize == 1)
                if is_one and each.dim() > 1 and each.shape[-1] > 2:
                    for storage in set(_storages(each)) - self._own:
                        self._activations.setdefault(storage, Layout.of(each))
            for storage, layout in (
                self._activations.items() if self._calls == self._swapped else ()
            ):
                _swap(storage, layout)
                self._stack.callback(_swap, storage, layout)  # the model may keep it

    @contextlib.contextmanager
    def launch(self, launch: "Launch") -> Iterator[None]:
        self.know(tensors := [each for _, each in launch.tensors])
        yield
        if not launch.is_timed:
            self.made(tensors)

    def enter(self, prefix: str, module: nn.Module, args: Any) -> None:
        self._read(pytree.tensors_in(args))
        self._running.append(prefix)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._read(pytree.tensors_in(output))
        self._running.pop()

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        given, made = pytree.tensors_in((args, kwargs)), pytree.tensors_in(result)
        held = {storage for each in given for storage in _storages(each)}
        new = [each for each in made if held.isdisjoint(_storages(each))]
        if _FILLS.fullmatch(name):
            self.know(given[:1])
            self._read(given[1:])
            self.made(given[:1])
        elif dispatch.custom_operator(func) or "out" in (kwargs or {}):
            self.made([*given, *made])
        elif new and not _EMPTY.fullmatch(name):
            self._read([] if name.endswith("_like") or name.startswith("new_") else given)
            self.made(new)
        return result

    def _read(self, tensors: Sequence[Tensor]) -> None:
        for each in tensors:
            is_new = any(storage not in self._known for storage in _storages(each))
            if is_new and type(each) is Tensor and each.is_floating_point() and each.dim() > 1:
                self.know([each])
                with unwatched():
                    rows = each.flatten(0, -2)[:_ROWS].to("cpu", torch.float32, copy=True)
                self.results.append(_Result(self._running[-1], self._calls, rows))
                if len(self.results) == self._last:
                    raise _StopError
        self.know(tensors)


def _swap(storage: torch.UntypedStorage, layout: Layout) -> None:
    with unwatched():
        bits = bits_of(
            layout.over(torch.empty(0, dtype=torch.uint8, device=layout.device).set_(storage))
        )
        bits[..., :2] = bits[..., :2].flip(-1)


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    with dispatch.without_function_modes():
        has_one = tensor.layout == torch.strided and not tensor.is_nested
        return pytree.storages_of(tensor) if has_one else []
