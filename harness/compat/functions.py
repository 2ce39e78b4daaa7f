"""Intercepting the calls of every `autograd.Function`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd import Function

from quantcheck.harness.compat import pytree

_Run = Callable[[Callable[..., Any], Any, Any], Any]


@contextlib.contextmanager
def around_autograd_functions(run: _Run) -> Iterator[None]:
    """`run(apply, args, kwargs)` then makes each call, also of an `apply` that was bound before."""
    base: Any = torch.autograd.function._SingleLevelFunction
    is_in_python = isinstance(vars(Function)["apply"], classmethod)
    entering: list[type] = []  # whose `forward` is next
    wrappers: set[object] = set()

    def called(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        entering[:] = [kind] * (kind.forward in wrappers)
        try:
            return super(base, kind).apply(*args, **kwargs)
        finally:
            entering.clear()

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(functools.partial(called, kind), args, kwargs)

    def watched(kind: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        """Where `apply` is compiled code, only `forward` shows a call of one that was bound."""
        start = int(kind.setup_context is base.setup_context)  # after the context, if it takes one

        @functools.wraps(forward)
        def watching(*given: Any, **kwargs: Any) -> Any:
            if entering:
                entering.clear()
                return forward(*given, **kwargs)
            first = [functools.partial(torch.no_grad()(forward), *given[:start])]

            def once(*args: Any, **kwargs: Any) -> Any:
                return (first.pop() if first else functools.partial(called, kind))(*args, **kwargs)

            with torch.set_grad_enabled(any(t.requires_grad for t in pytree.tensors_in(given))):
                return run(once, given[start:], kwargs)

        wrappers.add(watching)
        return watching

    with contextlib.ExitStack() as stack:
        owner = base if is_in_python else Function
        stack.enter_context(mock.patch.object(owner, "apply", classmethod(apply)))
        for kind in () if is_in_python else set(_subclasses(Function)):
            if "forward" in vars(kind):
                forward = staticmethod(watched(kind, kind.forward))
                stack.enter_context(mock.patch.object(kind, "forward", forward))
        yield


def _subclasses(kind: Any) -> Iterator[Any]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)
