"""A private copy of any function or module, whose calls can be compared with another copy's."""

import contextlib
import copy
import inspect
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.compat import compiler, dispatch, objects, pytree
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import (
    Item,
    Kind,
    attributes,
    is_transparent,
    named_tensors,
    tensors_in,
    walk,
)
from quantcheck.harness.execution.module.outside import Outside
from quantcheck.harness.execution.module.saved_state import Saved
from quantcheck.harness.execution.module.snapshots import Seen, comparable, snapshot


@contextlib.contextmanager
def afresh(function: object, calls: Sequence[Call]) -> Iterator[torch.device]:
    """With no graphs left from earlier tests, and the caller's random state kept."""
    devices = [tensor.device for tensor in tensors_in((calls, function))]
    device = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    compiler.reset_compiler()
    place = torch.cuda.device(device) if device.type == "cuda" else running_kernels(device)
    uncached = compiler.without_cached_graphs()
    with torch.random.fork_rng(), uncached, compiler.without_captured_traces(), place:
        yield device


class ModuleInstance:
    """It has its own copy of each module and argument, since a call may write to them.

    What a function finds through its closure or its globals cannot be replaced by a copy. The
    instance has its own state of that and of what is `outside`, which is in place in its `turn`.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        compile: Callable[..., Any] | None = None,
        outside: Outside | None = None,
    ) -> None:
        self._outside = outside or Outside()
        self._copies: dict[int, Any] = {}  # the modules and all that they hold, by the original
        self._modules: list[nn.Module] = []
        self._callbacks: dict[int, object] = {}  # the functions among the arguments
        self._output_gradients: dict[object, Tensor] = {}
        self._shared: Saved | None = None
        self._function = self._own(function) if _module_of(function) is not None else function
        self._entry = _entry(self._function)
        self._namespace = getattr(self._entry, "__globals__", None)
        self.call: Any = compile(self._function) if compile else self._function

    def stage(self, given: Call) -> Call:
        for item in walk(given.named()):
            if isinstance(item.value, nn.Module) and not item.enclosed:
                self._own(item.value)
            elif inspect.isfunction(item.value):
                self._callbacks[id(item.value)] = item.value
        copies = dict(self._copies)
        # Code may know a configuration by its identity. `step` undoes what it does to one.
        for leaf in pytree.leaves((given.args, given.kwargs)):
            if all(map(_can_be_shared, walk({"": leaf}))):
                copies.setdefault(id(leaf), leaf)
        staged: Call = copied(given, copies)
        return staged

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        callers = self.save()
        if self._shared is not None:
            self._shared.restore()
        try:
            yield
        finally:
            self._shared = self.save()
            callers.restore()

    def observe(self, given: Call, inside: Any = None) -> Seen:
        """`inside` is a context for the step alone."""
        args = self.stage(given)
        with self.turn():
            torch.manual_seed(0)
            with inside or contextlib.nullcontext():
                seen = self.step(args)
            return snapshot(seen)

    def step(self, args: Call) -> Seen:
        """Forward, and backward from random gradients. No `.grad` is touched."""
        comparable(state := self._state(args))  # refuses it before anything is compiled
        before = named_tensors(state)
        given = (item for item in self._unowned(walk(args.named())) if item.kind is Kind.HOLDER)
        arguments = Saved(given)
        try:
            results = _results(self.call(*args.args, **args.kwargs))
            gradients = self._gradients(
                named_tensors(results), before, named_tensors(self._state(args))
            )
            objects.finish([*named_tensors(results).values(), *gradients.values()])
            state = self._state(args)  # which the backward pass may have changed too
            return {
                "results": comparable(results),
                "gradients": {**gradients},
                "state": comparable(state),
                "caches": comparable(self._outside.caches()),
            }
        finally:
            arguments.restore()

    def held(self, shared: bool = True) -> dict[str, Tensor]:
        """The tensors that outlive a call. The `shared` ones are its own only in its turn."""
        own = set(map(id, self._copies.values()))
        items = [*self._state(Call()), *self._outside.caches()]
        return named_tensors(item for item in items if shared or id(item.value) in own)

    def save(self) -> Saved:
        """All that it shares with its caller."""
        roots = self._roots() | {"callbacks": list(self._callbacks.values())}
        items = [*walk(roots, self._namespace), *self._outside.items()]
        return Saved(self._unowned(items), self._namespace, self._outside.variables)

    def _roots(self) -> dict[str, object]:
        modules = {f"module {index}": module for index, module in enumerate(self._modules)}
        return {"": self._function} | modules | {"forward": self._entry}

    def _state(self, args: Call) -> list[Item]:
        """Of a closure and of globals, only the tensors: the rest may be anything at all."""
        items = walk(args.named() | self._roots(), self._namespace)
        near = [item for item in items if not item.enclosed or item.kind is Kind.TENSOR]
        return [*near, *self._outside.state()]

    def _unowned(self, items: Iterable[Item]) -> Iterator[Item]:
        own = set(map(id, self._copies.values()))
        return (item for item in items if id(item.value) not in own)

    def _gradients(
        self, results: dict[str, Tensor], before: dict[str, Tensor], after: dict[str, Tensor]
    ) -> dict[str, Tensor | None]:
        """What the call has stored, as in a cache, is differentiated like what it has returned."""
        known = set(map(id, before.values()))
        stored = {name: t for name, t in after.items() if t.grad_fn and id(t) not in known}
        outputs = {name: t for name, t in (results | stored).items() if t.requires_grad}
        leaves = {name: tensor for name, tensor in before.items() if tensor.requires_grad}
        for tensor in (leaf for leaf in _leaves_behind(outputs.values()) if id(leaf) not in known):
            leaves[f"the {list(tensor.shape)} tensor at {id(tensor):#x}"] = tensor
        if not outputs or not leaves:
            return dict.fromkeys(leaves)
        seeds = [self._gradient_for(name, output) for name, output in outputs.items()]
        found = torch.autograd.grad(
            [*outputs.values()], [*leaves.values()], seeds, allow_unused=True
        )
        return dict(zip(leaves, found, strict=True))

    def _gradient_for(self, name: str, output: Tensor) -> Tensor:
        key = name, output.shape, output.dtype, output.device
        if key not in self._output_gradients:
            with dispatch.unwatched():
                rng = torch.Generator().manual_seed(zlib.crc32(name.encode()))
                drawn = torch.randn(output.shape, generator=rng).to(output.device, output.dtype)
                self._output_gradients[key] = objects.spread_like(output, drawn)
        return self._output_gradients[key]

    def _own(self, value: Any) -> Any:
        module = _module_of(value)
        if id(module) not in self._copies:
            self._modules.append(copied(module, self._copies))
        own = self._copies[id(module)]
        return own if value is module else getattr(own, value.__name__)


def _module_of(function: object) -> nn.Module | None:
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, nn.Module) else None


def _entry(function: Any) -> object:
    """The Python function that a call starts in."""
    function = getattr(function, "func", function)  # of a `functools.partial`
    if not inspect.isroutine(function):
        function = function.forward if isinstance(function, nn.Module) else type(function).__call__
    return inspect.unwrap(getattr(function, "__func__", function))


def _results(returned: Any) -> list[Item]:
    each = returned if type(returned) in (tuple, list) else [returned]
    items = list(walk({f"result {index}": value for index, value in enumerate(each)}))
    if returned is not None and not any(
        item.kind in (Kind.TENSOR, Kind.OPAQUE) or isinstance(item.value, int | float)
        for item in items
    ):
        raise TypeError(f"the call must return tensors, not a {type(returned).__name__}")
    comparable(items)  # refuses them before any backward pass
    return items


def _can_be_shared(item: Item) -> bool:
    if item.enclosed or item.kind in (Kind.PLAIN, Kind.HANDLE):
        return True
    return item.kind is Kind.HOLDER and is_transparent(type(item.value))


def copied(value: Any, copies: dict[int, Any]) -> Any:
    """`deepcopy`, but for tensors: it refuses one with a history, and strips a parameter."""
    items = [item for item in walk({"": value}) if not item.enclosed]
    for item in reversed(items):  # a tensor's attributes come before it
        if id(item.value) in copies:
            continue
        if isinstance(item.value, Tensor):
            copies[id(item.value)] = _copied_tensor(item.value, copies)
        elif item.kind in (Kind.HANDLE, Kind.OPAQUE) or type(item.value) is object:
            copies[id(item.value)] = item.value
    copies.setdefault(id(copies), []).append(items)  # so that no other object gets their ids
    return copy.deepcopy(value, copies)


def _copied_tensor(tensor: Tensor, copies: dict[int, Any]) -> Tensor:
    values = objects.arrived(tensor)
    if type(values) not in (Tensor, nn.Parameter) or values.layout != torch.strided:
        # The compiler tells a device mesh from its copy.
        held = walk(attributes(values))
        copies.update({id(item.value): item.value for item in held if item.kind is Kind.HANDLE})
        own = copy.deepcopy(values if values.is_leaf else values.detach(), copies)
        return own.requires_grad_(tensor.requires_grad)
    if not all(values.stride()):  # an expanded one is read-only
        return tensor
    own = values.new_empty_strided(values.shape, values.stride()).copy_(values.detach())
    if isinstance(tensor, nn.Parameter):
        own = nn.Parameter(own, tensor.requires_grad)
    # These also say which dimensions were marked dynamic.
    vars(own).update({name: copies.get(id(held), held) for name, held in vars(values).items()})
    return own.requires_grad_(tensor.requires_grad)


def _leaves_behind(outputs: Iterable[Tensor]) -> Iterator[Tensor]:
    """These include the parameters that only some other function's globals hold."""
    pending, visited = [output.grad_fn for output in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in visited:
            visited.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                yield leaf
