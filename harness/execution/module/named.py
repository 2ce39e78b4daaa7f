"""The variables that running code names, each saved before that code can change it."""

import contextlib
import sys
import types
from collections.abc import Iterable, Iterator, Set
from typing import Any

import torch

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.module.contents import Kind, names_in, walk
from quantcheck.harness.execution.module.saved_state import Place, Saved, Variable, members

# Beside Python's own: the compilers, what they run on, and whatever runs the test.
_OTHERS = (
    *("torch.", "triton.", "functorch.", "torchgen.", "numpy.", "sympy.", "mpmath.", "networkx."),
    *("typing_extensions.", "quantcheck.harness.", "_pytest.", "pytest.", "pluggy.", "coverage."),
)
_ALLOCATES = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
_SUBCLASS_HOOKS = ("__torch_dispatch__", "__torch_function__", "__tensor_unflatten__")


class Named:
    """Code does not say whose attribute a name is, so each name is looked up in each owner."""

    def __init__(self, left_out: Set[Place]) -> None:
        self._left_out = left_out
        self.roots: dict[str, Variable] = {}
        self.at_first = Saved()
        self.beside_an_allocation: set[str] = set()  # names in code that calls `torch.empty`
        self.in_subclasses: set[str] = set()  # names in code that only a trace runs, if compiled
        self._names: set[str] = set()
        self._owners: dict[int, tuple[str, Any, dict[str, object]]] = {}  # with its first members
        self._seen: dict[tuple[int, int], object] = {}
        self._pending: list[tuple[int, str]] = []
        self._importing = False
        self._enter_uncompiled = torch.compiler.disable(self._enter)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        # Tracing is by thread, and a GPU's backward pass would have its own.
        with torch.autograd.set_multithreading_enabled(False):
            sys.settrace(self._called)
            try:
                yield
            finally:
                sys.settrace(before)

    def _called(self, frame: types.FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if self._importing or not _is_a_users(frame.f_globals.get("__name__")):
            return None
        if code.co_name == "<module>":  # an import happens once, and is not put back
            self._importing, frame.f_trace_lines = True, False
            return self._imported
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        kind = first if issubclass(type(first), type) else type(first)
        if (id(code), id(kind)) not in self._seen:
            self._seen[id(code), id(kind)] = code, kind
            self._enter_uncompiled(frame, kind)
        return None

    def _imported(self, frame: types.FrameType, event: str, argument: object) -> Any:
        if event == "return":
            self._importing = False
            self._enter_uncompiled(None, None)
        return self._imported

    def _enter(self, frame: types.FrameType | None, kind: object) -> None:
        if frame is not None:
            code = frame.f_code
            # A string may be for `getattr`, and the function's own name leads to its closure.
            strings = (each for each in code.co_consts if isinstance(each, str))
            self._add_names(names := {*names_in(code), *filter(str.isidentifier, strings)}, frame)
            self._add_names({code.co_name} - names, None)
            self._add_owner(frame.f_globals["__name__"], frame.f_globals)
            for value in (kind, *frame.f_locals.values()):
                self._add_owners_of(value)
            if isinstance(self_ := frame.f_locals.get("self"), torch.nn.Module):
                for value in vars(self_).values():
                    self._add_owners_of(value)
        for name in self._names & sys.modules.keys():  # of an import inside a function
            self._add_owners_of(sys.modules[name])
        with dispatch.unwatched():
            while self._pending:
                self._add_variable(*self._pending.pop())

    def _add_names(self, names: set[str], frame: types.FrameType | None) -> None:
        if names & _ALLOCATES:
            self.beside_an_allocation |= names
        if any(each.f_code.co_name in _SUBCLASS_HOOKS for each in _stack(frame)):
            self.in_subclasses |= names
        new = names - self._names
        self._names |= new
        for key, (_, _, first) in self._owners.items():
            self._pending += [(key, name) for name in sorted(new & first.keys())]

    def _add_owners_of(self, value: Any) -> None:
        kind = type(value)  # `isinstance` would wake a lazy object
        if issubclass(kind, types.ModuleType):
            known = object.__getattribute__(value, "__dict__")
            self._add_owner(known.get("__name__"), known)
        elif kind is types.FunctionType:
            self._add_owner(f"{value.__module__}.{value.__qualname__}", vars(value))
        else:
            for base in (value if issubclass(kind, type) else kind).__mro__:
                self._add_owner(f"{base.__module__}.{base.__qualname__}", base)

    def _add_owner(self, title: object, owner: Any) -> None:
        if id(owner) not in self._owners and _is_a_users(title):
            first = dict(members(owner))
            self._owners[id(owner)] = str(title), owner, first
            self._pending += [(id(owner), name) for name in sorted(self._names & first.keys())]

    def _add_variable(self, key: int, name: str) -> None:
        title, owner, first = self._owners[key]
        variable, path = Variable(owner, name), f"{title}.{name}"
        if name.startswith("__") and name.endswith("__") and not callable(first.get(name)):
            return
        while path in self.roots:
            path += "'"
        # A library's object that cannot be opened must not fail the library's call.
        with contextlib.suppress(Exception):
            items = list(walk({path: first[name]})) if name in first else []
            saved = Saved(item for item in items if self._is_new((id(item.value), None)))
            saved.bind(variable, first)
            self.at_first.places |= saved.only(filter(self._is_new, saved.places)).places
            self.roots[path] = variable
            for item in items:
                if item.kind is not Kind.OPAQUE:
                    self._add_owners_of(item.value)

    def _is_new(self, place: Place) -> bool:
        return place not in self._left_out and place not in self.at_first.places

    def add_new_variables(self) -> None:
        """Those that the calls have made."""
        known = {variable.place for variable in self.roots.values()}
        for key, (_, owner, first) in list(self._owners.items()):
            for name in sorted((self._names & members(owner).keys()) - first.keys()):
                if (key, name) not in known:
                    self._add_variable(key, name)


def _is_a_users(module: object) -> bool:
    return (
        isinstance(module, str)
        and module.partition(".")[0] not in sys.stdlib_module_names
        and not f"{module}.".startswith(_OTHERS)
    )


def _stack(frame: types.FrameType | None) -> Iterable[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
