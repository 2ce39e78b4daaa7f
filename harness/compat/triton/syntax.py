"""A kernel's Python syntax, with the meaning that Triton's compiler gives it.

The interpreter leaves it to Python, for which every block is true. So `a and b` would be `b`, and
`min(a, b)` would be `b`.
"""

import ast
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

from quantcheck.harness.compat.triton import libdevice

_BINARY = "add sub mul truediv floordiv mod and or xor lshift rshift lt le gt ge eq ne"


def callable_form(function: Any) -> Any:
    """The rewriter drops the function's closure."""
    rewritten = _rewritten(function)
    cells = (cell.cell_contents for cell in function.__closure__ or ())
    closure = dict(zip(function.__code__.co_freevars, cells, strict=True))
    names = {**_BUILT_IN, **rewritten.__globals__, **closure}
    names = {name: libdevice.interpretable(value) for name, value in names.items()}
    form = types.FunctionType(rewritten.__code__, names, argdefs=rewritten.__defaults__)
    form.__kwdefaults__ = rewritten.__kwdefaults__
    return form


def loop_range(*bounds: Any, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop's variable is a tensor, as wide as its widest bound."""
    bounds = tuple(bound for bound in (*bounds, step) if bound is not None)
    wide = any(isinstance(b, tl.tensor) and b.dtype.primitive_bitwidth == 64 for b in bounds)
    for value in range(*bounds):
        yield tl.full((), value, tl.int64 if wide else tl.int32)


def constant_operators() -> Iterator[tuple[type, str, Callable[..., Any]]]:
    """A constant on the left of a block gives a block, and not a constant that holds one."""

    def patched(name: str) -> Callable[..., Any]:
        usual, plain = getattr(tl.constexpr, name), getattr(operator, name)
        return lambda a, b: plain(a.value, b) if isinstance(b, tl.tensor) else usual(a, b)

    for name in (f"__{each}__" for each in _BINARY.split()):
        yield tl.constexpr, name, patched(name)


@functools.cache
def _rewritten(function: Any) -> Any:
    rewriter = interpreter.FunctionRewriter(function)
    rewriter.ast_transformer = _Transformer()
    return rewriter.rewrite_ast()


class _Transformer(ast.NodeTransformer):
    def visit_Module(self, node: ast.Module) -> Any:
        return interpreter.ASTTransformer().visit(self.generic_visit(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        none = ast.arguments(posonlyargs=[], args=[], kwonlyargs=[], kw_defaults=[], defaults=[])
        operands = [ast.Lambda(none, value) for value in node.values]
        return _call(node, _quantcheck_logical, ast.Constant(type(node.op) is ast.Or), *operands)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _call(node, _quantcheck_not, node.operand) if type(node.op) is ast.Not else node


def _call(replaced: ast.expr, function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(function.__name__, ast.Load()), list(arguments), [])
    return ast.copy_location(call, replaced)


def _quantcheck_logical(is_or: bool, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts it short."""
    tensors = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            tensors.append(value)
        elif bool(value) == is_or:
            return value
    if not tensors:
        return value
    return functools.reduce(
        lambda a, b: a.to(tl.int1) | b.to(tl.int1) if is_or else a.to(tl.int1) & b.to(tl.int1),
        tensors,
    )


def _quantcheck_not(value: Any) -> Any:
    return ~value.to(tl.int1) if isinstance(value, tl.tensor) else not value


def _extreme(of_constants: Callable[..., Any], name: str, *values: Any, **options: Any) -> Any:
    if not any(isinstance(value, tl.tensor) for value in values):
        return of_constants(*values)
    return functools.reduce(functools.partial(getattr(tl, name), **options), values)


_BUILT_IN = {
    "range": loop_range,
    "min": functools.partial(_extreme, min, "minimum"),
    "max": functools.partial(_extreme, max, "maximum"),
    **{each.__name__: each for each in (_quantcheck_logical, _quantcheck_not)},
}
