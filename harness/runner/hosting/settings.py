"""Settings that a caller has assigned in a library, such as `mylib.config.fast = True`.

They differ from what a new import gives. So does what the library remembers of earlier calls,
which must stay behind, and which is told apart by the library's own code assigning it. A setter's
assignment is the caller's, since it only stores what it is told.
"""

import ast
import contextlib
import enum
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from quantcheck.harness.runner.hosting.patches import Patch
from quantcheck.harness.runner.hosting.pickling import attributes

# By module, the global that holds it or else "", and key. Each is a `repr`.
Defaults = Mapping[tuple[str, str, str], str]

_PLAIN = (type(None), int, float, str, enum.Enum)
_CONVERSIONS = ("bool", "int", "float", "str", "lower", "upper")
_NOT_A_CALLS_DOING = ("__init__", "__post_init__", "test", "setup")


def defaults_of(modules: Iterable[str]) -> Defaults:
    return {place: repr(patch.values[0]) for place, patch in _plain_values(modules)}


def changed_from(defaults: Defaults) -> Iterator[Patch]:
    for place, patch in _plain_values({module for module, _, _ in defaults}):
        (module, holder, key), (value,) = place, patch.values
        if (default := defaults.get(place)) not in (None, repr(value)):
            assigned, literals = _code_of(module.partition(".")[0])
            # A default that was computed may be a handle, which holds only in its own process.
            is_portable = default in literals or isinstance(value, bool | enum.Enum)
            if is_portable and (holder if patch.is_item else key) not in assigned:
                yield patch


def _plain_values(modules: Iterable[str]) -> Iterator[tuple[tuple[str, str, str], Patch]]:
    for name in modules:
        module = sys.modules.get(name)
        owned = [(n, v) for n, v in attributes(module) if not issubclass(type(v), type(sys))]
        for holder, target in [("", module), *owned]:
            is_item = type(target) is dict
            items: Any = list(target.items()) if type(target) is dict else attributes(target)
            for key, value in items:
                if type(key) is str and issubclass(type(value), _PLAIN):
                    yield (name, holder, key), Patch(target, key, is_item, (value,))


def _code_of(package: str) -> tuple[set[str], set[str]]:
    """The names that its functions assign of their own accord, and its literals."""
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == package]
    found = [_read(file) for module in modules if (file := getattr(module, "__file__", None))]
    functions = [function for each, _ in found for function in each]
    called = {name for each in functions if not each.only_stores for name in each.calls}
    working = (each for each in functions if not each.only_stores or each.name in called)
    return {n for each in working for n in each.assigns}, {v for _, values in found for v in values}


class _Function(NamedTuple):
    name: str
    assigns: set[str]
    calls: set[str]
    only_stores: bool  # it computes nothing that it keeps or returns


@functools.cache
def _read(file: str) -> tuple[list[_Function], set[str]]:
    nodes: list[ast.AST] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # such as an extension module
        nodes += ast.walk(ast.parse(Path(file).read_bytes()))
    functions = [
        _function(getattr(node, "name", ""), list(ast.walk(node)))
        for node in nodes
        if isinstance(node, ast.Lambda)
        or (isinstance(node, ast.FunctionDef) and not node.name.startswith(_NOT_A_CALLS_DOING))
    ]
    return functions, {repr(node.value) for node in nodes if isinstance(node, ast.Constant)}


def _function(name: str, nodes: Sequence[ast.AST]) -> _Function:
    kept = [n.value for n in nodes if isinstance(n, ast.Assign | ast.Return) and n.value]
    parts = [part for value in kept for part in ast.walk(value)]
    computes = any(isinstance(node, ast.AugAssign | ast.Lambda) for node in nodes) or any(
        isinstance(part, ast.BinOp) or _callee(part) not in (None, *_CONVERSIONS) for part in parts
    )
    calls = {callee for node in nodes if (callee := _callee(node))}
    return _Function(name, {each for node in nodes for each in _assigns(node)}, calls, not computes)


def _callee(node: ast.AST) -> str | None:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else None


def _assigns(node: ast.AST) -> list[str]:
    match node:
        case ast.Global(names):
            return names
        case ast.Attribute(attr=name, ctx=ast.Store()):
            return [name]
        case ast.Subscript(holder, ctx=ast.Store()) | ast.Attribute(holder, "update"):
            return [ast.unparse(holder).rpartition(".")[2]]
    return []
