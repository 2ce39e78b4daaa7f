"""Everything that an object holds, by the path that leads to it."""

import contextlib
import copyreg
import enum
import re
import struct
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from quantcheck.harness.compat import objects, pytree

# Each is known by its text.
_PLAIN = (
    *(types.NoneType, types.EllipsisType, int, float, complex, str, bytes, range, type),
    *(enum.Enum, re.Pattern, PurePath, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
)
_HANDLES = (
    *(types.ModuleType, types.BuiltinFunctionType, types.MethodDescriptorType, types.CodeType),
    *(weakref.ref, torch.Stream, torch.Event),
)
_HANDLE_PACKAGES = frozenset(
    {"_io", "_pytest", "_thread", "concurrent", "logging", "threading", "triton", "typing"}
)
# These hold nothing but their items and attributes.
_OPEN = (object, dict, OrderedDict, defaultdict, list, tuple, deque, set, frozenset)
_LEAST_ADDRESS = 2**24
_POINTER = struct.calcsize("P")


class Kind(enum.Enum):
    TENSOR = enum.auto()  # or an array
    PLAIN = enum.auto()
    HANDLE = enum.auto()  # on something that holds no data of a call's: a lock, a process group
    HOLDER = enum.auto()
    OPAQUE = enum.auto()


class Item(NamedTuple):
    path: str
    value: Any
    kind: Kind
    enclosed: bool  # reached through a function's closure, defaults or globals


def walk(roots: Mapping[str, object], namespace: object = None) -> Iterator[Item]:
    """Each holder is opened once. A function of `namespace` also holds the globals it names."""
    pending = [(path, value, False) for path, value in reversed(list(roots.items()))]
    postponed: list[tuple[str, object, bool]] = []  # so that a direct path comes first
    visited: dict[int, object] = {}
    while pending or postponed:
        path, value, enclosed = (pending or postponed).pop()
        kind, children = _open(value, namespace)
        yield Item(path, value, kind, enclosed)
        if id(value) in visited:
            continue
        # Whether two equal tuples are one object is up to the compiler.
        if children and not isinstance(value, tuple | frozenset):
            visited[id(value)] = value
        encloses = isinstance(value, types.FunctionType)
        (postponed if encloses else pending).extend(
            ((path + step).removeprefix("."), child, enclosed or encloses)
            for step, child in reversed(children)
        )


def tensors_in(value: object) -> list[Tensor]:
    """Those that a copy of `value` would have its own of."""
    items = walk({"": value})
    return [item.value for item in items if isinstance(item.value, Tensor) and not item.enclosed]


def named_tensors(items: Iterable[Item]) -> dict[str, Tensor]:
    return {item.path: item.value for item in items if isinstance(item.value, Tensor)}


def attributes(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {})) if type(value).__dictoffset__ else {}
    for slot in slots(type(value)):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


def slots(kind: type) -> list[Any]:
    return [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    ]


def is_transparent(kind: type) -> bool:
    """Whether its items and attributes are all that it holds, with no fields in compiled code."""
    if issubclass(kind, tuple | types.SimpleNamespace):
        return True
    base = next(each for each in kind.__mro__ if each in _OPEN)

    def size(each: type) -> int:
        pointers = len(slots(each)) + (each.__dictoffset__ > 0) + (each.__weakrefoffset__ > 0)
        return each.__basicsize__ + each.__itemsize__ - _POINTER * pointers

    return size(kind) <= size(base)


def names_in(outermost: types.CodeType) -> list[str]:
    """Of globals and of attributes."""
    codes, names = [outermost], set[str]()
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return sorted(names)


def pairs(mapping: Any) -> list[tuple[Any, Any]]:
    """As they are stored: a lazy registry's own `items` may import all that it could hold."""
    base: Any = next(k for k in (OrderedDict, dict, type(mapping)) if issubclass(type(mapping), k))
    return list(base.items(mapping))


def _open(value: Any, namespace: object) -> tuple[Kind, list[tuple[str, Any]]]:
    kind = type(value)
    if isinstance(value, Tensor):
        # Libraries hang a scale or a `main_grad` on a tensor.
        wrapped = objects.opened(value)[0] if pytree.is_wrapper_subclass(kind) else {}
        held = {n: v for n, v in vars(value).items() if isinstance(v, Tensor) and n not in wrapped}
        return Kind.TENSOR, _named(held)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biufc":
            return Kind.TENSOR, []
        return Kind.HOLDER, [(".tolist()", value.tolist())]
    if isinstance(value, _PLAIN):
        return Kind.PLAIN, []
    if isinstance(value, nn.Module):
        own = attributes(value)
        members = [each for name in objects.MODULE_MEMBERS for each in own[name].items()]
        others = {n: v for n, v in own.items() if n not in objects.module_bookkeeping()}
        return Kind.HOLDER, _named(dict(members) | others)
    package = kind.__module__.partition(".")[0]
    if isinstance(value, _HANDLES) or package in _HANDLE_PACKAGES or objects.is_machinery(kind):
        return Kind.HANDLE, []
    if isinstance(value, types.FunctionType):
        return Kind.HOLDER, _named(_enclosed(value, namespace))
    if isinstance(value, types.MethodType):
        return Kind.HOLDER, [("", value.__self__), ("", value.__func__)]
    if is_transparent(kind) or isinstance(value, types.MappingProxyType):
        return Kind.HOLDER, [*_items(value), *_named(attributes(value))]
    try:
        reduce = copyreg.dispatch_table.get(kind, lambda each: each.__reduce_ex__(4))
        parts = reduce(value)
    except Exception:
        return Kind.OPAQUE, []
    if isinstance(parts, str):  # pickled by name, as a cached function or a ufunc is
        return Kind.HANDLE, []
    state = [list(part) if isinstance(part, Iterator) else part for part in parts[1:]]
    return Kind.HOLDER, [(".__reduce__()", state)]


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict | types.MappingProxyType):
        found = []
        for index, (key, item) in enumerate(pairs(value)):
            if all(map(_is_a_name, pytree.leaves(key))):
                found.append((f"[{key!r}]", item))
            else:  # its text may hold its address
                found += [(f".keys()[{index}]", key), (f".values()[{index}]", item)]
        return found
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    return []


def _is_a_name(key: object) -> bool:
    """An `id` or a `data_ptr` is not: each copy of a module has its own."""
    return isinstance(key, _PLAIN) and not (type(key) is int and key >= _LEAST_ADDRESS)


def _enclosed(function: types.FunctionType, namespace: object) -> dict[str, Any]:
    if function.__globals__.get("__name__", "").startswith("torch."):  # one of its decorators
        return {"__wrapped__": getattr(function, "__wrapped__", None)}
    found: dict[str, Any] = {}
    if (known := function.__globals__) is namespace:
        found = {name: known[name] for name in names_in(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not bound yet
            found[name] = cell.cell_contents
    return found | {"__defaults__": function.__defaults__} | (function.__kwdefaults__ or {})


def _named(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Sorted, since compiled code may set attributes in another order."""
    return [(f".{name}", values[name]) for name in sorted(values, key=str)]
