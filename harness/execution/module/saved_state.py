"""The state of objects that cannot be copied, kept so that it can be put back in place."""

import contextlib
import functools
import types
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from quantcheck.harness.compat import objects, pytree
from quantcheck.harness.execution.instance import same_bits
from quantcheck.harness.execution.module import contents
from quantcheck.harness.execution.module.contents import Item, Kind

_UNSET = object()
Place = tuple[int, object]  # an object's id, and which part of it


class Variable(NamedTuple):
    """A global, or an attribute of a class or of a function."""

    owner: Any  # a class, or else a dictionary
    name: str

    @property
    def place(self) -> Place:
        return id(self.owner), self.name

    def read(self) -> object:
        return members(self.owner).get(self.name, _UNSET)

    def write(self, value: object) -> None:
        if self.read() is value:
            return
        if isinstance(self.owner, dict):
            self.owner[self.name] = value
            if value is _UNSET:
                del self.owner[self.name]
        elif value is _UNSET:
            type.__delattr__(self.owner, self.name)
        else:
            type.__setattr__(self.owner, self.name, value)


def members(owner: Any) -> Mapping[str, object]:
    return owner if isinstance(owner, dict) else vars(owner)


class _Kept(NamedTuple):
    restore: Callable[[Any], object]
    content: Any
    writes: int = 0

    def equals(self, other: "_Kept") -> bool:
        ours, theirs = self.content, other.content
        if isinstance(ours, np.ndarray):
            return bool(ours.tobytes() == theirs.tobytes())
        if isinstance(ours, Tensor):
            alike = (self.writes, ours.shape) == (other.writes, theirs.shape)
            return alike and same_bits(ours, theirs)
        return list(map(id, ours)) == list(map(id, theirs))


class Saved:
    """What each holder among `items` holds now, each tensor's values, and each variable's."""

    def __init__(
        self,
        items: Iterable[Item] = (),
        namespace: object = None,
        variables: Iterable[Variable] = (),
    ) -> None:
        self.places: dict[Place, _Kept] = {}
        for item in {id(item.value): item for item in items}.values():
            if item.kind is Kind.HOLDER:
                self._holder(item.value, namespace)
            elif item.kind is Kind.TENSOR:
                self._tensor(item.value)
        for variable in variables:
            self.bind(variable, {variable.name: variable.read()})

    def restore(self) -> None:
        for kept in self.places.values():
            kept.restore(kept.content)

    def bind(self, variable: Variable, values: Mapping[str, object]) -> None:
        """As it was when its owner had those."""
        value = values.get(variable.name, _UNSET)
        self.places[variable.place] = _Kept(lambda held: variable.write(*held), [value])

    def only(self, places: Iterable[Place]) -> "Saved":
        part = Saved()
        part.places = {place: self.places[place] for place in self.places.keys() & places}
        return part

    def __or__(self, other: "Saved") -> "Saved":
        both = Saved()
        both.places = self.places | other.places
        return both

    def changed_in(self, later: "Saved") -> set[Place]:
        shared = self.places.keys() & later.places.keys()
        return {place for place in shared if not self.places[place].equals(later.places[place])}

    def _keep(self, restore: Callable[..., object], owner: object, content: object) -> None:
        writes = objects.writes_to(owner) if isinstance(owner, Tensor) else 0
        self.places[id(owner), None] = _Kept(functools.partial(restore, owner), content, writes)

    def _tensor(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            if value.flags.writeable:
                self._keep(np.copyto, value, value.copy())
            return
        for tensor in pytree.inner_tensors(value).values():
            if (
                tensor.layout == torch.strided
                and not tensor.is_meta
                and not objects.is_fake(tensor)
            ):
                self._keep(_restore_values, tensor, tensor.detach().clone())

    def _holder(self, value: Any, namespace: object) -> None:
        if isinstance(value, types.FunctionType):
            for cell in value.__closure__ or ():
                self._slot(types.CellType.cell_contents, cell)
            if (known := value.__globals__) is namespace:
                for name in known.keys() & contents.names_in(value.__code__):
                    self.bind(Variable(known, name), known)
            return
        if isinstance(value, torch.Generator):
            self._keep(torch.Generator.set_state, value, value.get_state())
        containers = [value, vars(value) if type(value).__dictoffset__ else None]
        if isinstance(value, nn.Module):
            containers += [vars(value)[name] for name in objects.MODULE_MEMBERS]
        for container in containers:
            if isinstance(container, dict | list | set | deque):
                self._keep(_restore_items, container, _flat(container))
        for slot in contents.slots(type(value)):
            self._slot(slot, value)

    def _slot(self, descriptor: Any, owner: object) -> None:
        self.places[id(owner), descriptor] = _Kept(
            lambda held: _restore_slot(descriptor, owner, *held), [_read(descriptor, owner)]
        )


def _read(descriptor: Any, owner: object) -> object:
    with contextlib.suppress(AttributeError, ValueError):
        return descriptor.__get__(owner)
    return _UNSET


def _restore_slot(descriptor: Any, owner: object, value: object) -> None:
    if _read(descriptor, owner) is value:
        return
    if value is _UNSET:
        descriptor.__delete__(owner)
    else:
        descriptor.__set__(owner, value)


def _flat(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in contents.pairs(container) for part in pair]
    return list(container)


def _restore_items(container: Any, flat: list[Any]) -> None:
    if list(map(id, _flat(container))) == list(map(id, flat)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(flat[::2], flat[1::2], strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(flat)


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
        tensor.data = values.clone()
    elif not same_bits(tensor, values):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(values)
