"""What the functions of a package assign of their own accord, by its source."""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from quantcheck.harness.runner.hosting.pickling import attributes

_CONVERSIONS = ("bool", "int", "float", "str", "lower", "upper")
_NOT_A_CALLS_DOING = ("__init__", "__post_init__", "test", "setup")


class _Assignment(NamedTuple):
    receiver: str  # its last name, the class for `self`, or the module for a global
    key: str | None  # None for any item
    is_item: bool = False
    is_named: bool = True  # or else its receiver may be any object
    counts: bool = False  # it adds to what was there


class _Function(NamedTuple):
    name: str
    assigns: set[_Assignment]
    calls: set[str]
    only_stores: bool  # it computes nothing that it keeps or returns


class Package:
    def __init__(self, name: str) -> None:
        loaded = list(sys.modules.items())
        self._modules = [module for each, module in loaded if each.partition(".")[0] == name]
        files = ((m.__name__, getattr(m, "__file__", None)) for m in self._modules if m)
        found = [_read(module, file) for module, file in files if file]
        functions = [function for each, _ in found for function in each]
        called = {name for each in functions if not each.only_stores for name in each.calls}
        working = (each for each in functions if not each.only_stores or each.name in called)
        self._assignments = {assignment for each in working for assignment in each.assigns}
        self.literals = {value for _, values in found for value in values}

    def assigns(self, target: object, key: str, *, is_item: bool) -> bool:
        """A store through an argument is taken to reach only a counter or a private name."""
        held = (each for module in self._modules for each in attributes(module))
        names = {name for name, value in held if value is target}
        is_private = key.startswith("_") or any(name.startswith("_") for name in names)
        if isinstance(target, ModuleType):
            names |= {target.__name__, target.__name__.rpartition(".")[2]}
        kind = target if isinstance(target, type) else type(target)
        names.update(each.__name__ for each in kind.__mro__)
        return any(
            (each.receiver in names and each.key in (key, None))
            or (not each.is_named and each.key == key and (is_private or each.counts))
            for each in self._assignments
            if each.is_item == is_item
        )


@functools.cache
def _read(module: str, file: str) -> tuple[list[_Function], set[str]]:
    nodes: list[ast.AST] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # such as an extension module
        nodes += ast.walk(ast.parse(Path(file).read_bytes()))
    classes = (node for node in nodes if isinstance(node, ast.ClassDef))
    owners = {inner: each.name for each in classes for inner in ast.walk(each)}
    functions = [
        _function(node, module, owners.get(node))
        for node in nodes
        if isinstance(node, ast.Lambda)
        or (isinstance(node, ast.FunctionDef) and not node.name.startswith(_NOT_A_CALLS_DOING))
    ]
    return functions, {repr(node.value) for node in nodes if isinstance(node, ast.Constant)}


def _function(function: ast.AST, module: str, owner: str | None) -> _Function:
    nodes = list(ast.walk(function))
    kept = [n.value for n in nodes if isinstance(n, ast.Assign | ast.Return) and n.value]
    parts = [part for value in kept for part in ast.walk(value)]
    computes = any(isinstance(node, ast.AugAssign | ast.Lambda) for node in nodes) or any(
        isinstance(part, ast.BinOp) or _callee(part) not in (None, *_CONVERSIONS) for part in parts
    )
    calls = {callee for node in nodes if (callee := _callee(node))}
    aliases = dict.fromkeys(("self", "cls", "type(self)", "__class__"), owner) if owner else {}
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name)], ast.Name() | ast.Attribute() as value):
                aliases[name] = _last_name(value)
    counters = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    assigns = {
        each._replace(is_named=each.is_named or each.receiver == owner, counts=node in counters)
        for node in nodes
        for each in _assigns(node, module, aliases)
    }
    return _Function(getattr(function, "name", ""), assigns, calls, not computes)


def _last_name(node: ast.AST) -> str:
    return ast.unparse(node).rpartition(".")[2]


def _callee(node: ast.AST) -> str | None:
    return _last_name(node.func) if isinstance(node, ast.Call) else None


def _assigns(node: ast.AST, module: str, aliases: Mapping[str, str]) -> Iterator[_Assignment]:
    def through(receiver: ast.AST, key: object, *, is_item: bool) -> _Assignment:
        name, known = _last_name(receiver), key if isinstance(key, str) else None
        return _Assignment(aliases.get(name, name), known, is_item, is_named=False)

    match node:
        case ast.Global(names):
            yield from (_Assignment(module, name) for name in names)
        case ast.Attribute(receiver, name, ast.Store()):
            yield through(receiver, name, is_item=False)
        case ast.Subscript(receiver, index, ast.Store()):
            key = index.value if isinstance(index, ast.Constant) else None
            yield through(receiver, key, is_item=True)
        case ast.Attribute(receiver, "update"):
            yield through(receiver, None, is_item=True)
