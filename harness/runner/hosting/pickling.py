"""Pickling a caller's objects, without the state that its modules have gathered.

cloudpickle would copy the globals that a lambda names, with a workspace that some test has grown.
Here whatever a module holds goes by its name, and is found in a new import of that module.
"""

import functools
import importlib
import io
import marshal
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from quantcheck.harness.compat import portable
from quantcheck.harness.runner.hosting.patches import Patch
from quantcheck.harness.spec.subject import Subject

# A test may have added builders to a subject. Equal constants are often one object.
_BY_VALUE = (Subject, type(None), int, float, complex, str, bytes, tuple, frozenset)
_SHARED_BY_ALL = sys.stdlib_module_names | {"_pytest", "pytest", "pluggy", "xdist", "execnet"}


def importable_modules() -> dict[str, ModuleType]:
    """In the order in which their imports ended, so a value's own module comes first."""
    return {
        name: module
        for name, module in list(sys.modules.items())
        if issubclass(type(module), ModuleType)
        # Not `vars`, which would make a lazy module load.
        and (spec := object.__getattribute__(module, "__dict__").get("__spec__"))
        and getattr(spec, "name", None) == name
    }


def files_of(modules: Mapping[str, ModuleType]) -> dict[str, str]:
    specs = {name: object.__getattribute__(module, "__spec__") for name, module in modules.items()}
    return {name: spec.origin for name, spec in specs.items() if spec.has_location}


class Names:
    """Where the modules of this process hold each object, except by a patch."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self.modules = importable_modules()
        self.patched = {id(value) for patch in patches for value in patch.values}
        hidden = {(id(patch.target), patch.key) for patch in patches if not patch.is_item}
        holders: list[tuple[tuple[str, ...], Any]] = [((n,), m) for n, m in self.modules.items()]
        self._paths = {id(module): path for path, module in holders}
        for path, holder in holders:  # it grows, by objects such as a library's `config`
            for name, value in attributes(holder):
                is_new = id(value) not in self._paths and (id(holder), name) not in hidden
                if is_new and not issubclass(type(value), (*_BY_VALUE, ModuleType)):
                    self._paths[id(value)] = (*path, name)
                    if len(path) == 1 and not callable(value):
                        holders.append(((*path, name), value))

    def path_of(self, value: object) -> tuple[str, ...] | None:
        """None also for what Python or pytest holds, which is no part of a subject."""
        path = self._paths.get(id(value))
        return path if path and path[0].partition(".")[0] not in _SHARED_BY_ALL else None


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, names: Names) -> None:
        self._file, self._names = io.BytesIO(), names
        self.met_a_script = False
        self._words: set[str] = set()
        self._operators: set[str] = set()
        super().__init__(self._file)

    def pickled(self, value: object) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    @property
    def operators(self) -> set[str]:
        """Those that the pickled code needs."""
        return self._operators | portable.named_among(self._words)

    def persistent_id(self, value: object) -> tuple[str, ...] | None:
        if type(value) is FunctionType:
            self._words.update(_words_in(value.__code__))
        path = self._names.path_of(value)
        return path and (type(value).__name__, *path)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CellType:  # closures that share a variable must go on sharing it
            return CellType, (), _contents(value), None, None, _fill
        if type(value) is CodeType:  # with its file, which Triton and our messages read
            return marshal.loads, (marshal.dumps(value),)
        if kernel := portable.reduced_kernel(value):
            return kernel
        if operator := portable.reduced_operator(value):
            self._operators.add(operator[0])
            return operator[1]
        reduced = super().reducer_override(value)
        if type(value) is not FunctionType:
            return reduced
        if reduced is NotImplemented and id(value) not in self._names.patched:
            return reduced  # by its name, which a patch may only have borrowed
        module = self._names.modules.get(value.__globals__.get("__name__", ""))
        if module is not None and vars(module) is value.__globals__:
            kept = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__"
            state = {name: getattr(value, name) for name in (*kept, "__annotations__", "__dict__")}
            return _function, (value.__code__, module, value.__closure__), (None, state)
        # Of a script or a notebook, whose globals go with it.
        make, (*arguments, _), *rest = self._dynamic_function_reduce(value)
        if value.__globals__ is vars(main := sys.modules["__main__"]):
            self.met_a_script = True
            make, arguments = _function, [value.__code__, main]  # where Dynamo's guards look
        return make, (*arguments, value.__closure__), *rest


def find(name: tuple[str, ...]) -> Any:
    """What a `persistent_id` stands for."""
    kind, module, *path = name
    found = functools.reduce(getattr, path, importlib.import_module(module))
    if type(found).__name__ != kind:
        raise LookupError(f"{'.'.join(name[1:])} was set after its module had been imported")
    return found


def attributes(holder: object) -> Iterator[tuple[str, Any]]:
    try:
        items = list(object.__getattribute__(holder, "__dict__").items())
    except AttributeError:
        return
    yield from ((n, value) for n, value in items if isinstance(n, str) and not n.startswith("__"))


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)


def _contents(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _fill(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        (cell.cell_contents,) = contents


def _function(code: CodeType, module: ModuleType, closure: tuple[CellType, ...] | None) -> Any:
    return FunctionType(code, vars(module), closure=closure)
