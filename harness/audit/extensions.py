"""Results that no call of torch's has made, as where an extension has its own copy of a weight."""

import contextlib
import functools
import re
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantcheck.harness.audit import passes
from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import tensors_in

_FILLS = re.compile("(copy|fill|zero|index_copy|index_put|scatter|normal|uniform)_|__setitem__")
_EMPTY = re.compile("(new_)?empty(_like|_strided)?")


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
    for prefix, widths in _widths(model, calls, device).items() if unused else ():
        alike = {_without_numbers(name, prefix) for name in done if name.startswith(prefix)}
        for name, weight in unused.items():
            is_apart = name.startswith(prefix) and _without_numbers(name, prefix) not in alike
            if is_apart and widths.intersection(weight.shape[-2:]):
                yield name


def _without_numbers(layer: str, prefix: str) -> str:
    return re.sub(r"\b\d+\b", "", layer.removeprefix(prefix))


def _widths(model: nn.Module, calls: Sequence[Call], device: torch.device) -> dict[str, set[int]]:
    watcher = _Watcher()
    with passes.only_forward(model, device), contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            with contextlib.suppress(RuntimeError):  # a scripted one takes no hook
                enter = functools.partial(watcher.enter, name and f"{name}.")
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(watcher.leave, always_call=True))
        stack.enter_context(
            running_kernels(device, lambda launch, _: watcher.know(t for _, t in launch.tensors))
        )
        for call in map(passes.staged, calls):
            watcher.know(tensors_in((model, call)))
            with watcher:
                model(*call.args, **call.kwargs)
    return watcher.widths


class _Watcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.widths = defaultdict[str, set[int]](set)  # by the prefix of the module that ran
        self._running, self._known = [""], weakref.WeakSet[torch.UntypedStorage]()

    def know(self, tensors: Iterable[Tensor]) -> None:
        self._known.update(storage for each in tensors for storage in _storages(each))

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
        elif dispatch.custom_operator(func) or "out" in (kwargs or {}):
            self.know([*given, *made])
        elif new and not _EMPTY.fullmatch(name):
            self._read([] if name.endswith("_like") or name.startswith("new_") else given)
            self.know(new)
        return result

    def _read(self, tensors: Sequence[Tensor]) -> None:
        for each in tensors:
            is_new = any(storage not in self._known for storage in _storages(each))
            if is_new and type(each) is Tensor and each.is_floating_point() and each.dim() > 1:
                self.widths[self._running[-1]].add(each.shape[-1])
        self.know(tensors)


def _storages(tensor: Tensor) -> list[torch.UntypedStorage]:
    with dispatch.without_function_modes():
        has_one = tensor.layout == torch.strided and not tensor.is_nested
        return pytree.storages_of(tensor) if has_one else []
