"""The rules by which a fault is made from one node of a function's syntax tree."""

import ast
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

_N = TypeVar("_N", bound=ast.AST)
# It gets a node and the function that holds it, and gives what may take the node's place.
Rule = Callable[[ast.AST, ast.AST], Iterator[ast.AST]]

_OPERATORS: Mapping[type, tuple[type, ...]] = {
    ast.Add: (ast.Sub,),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.FloorDiv: (ast.Mod,),
    ast.Mod: (ast.FloorDiv,),
    ast.Pow: (ast.Mult,),
    ast.BitAnd: (ast.BitOr,),
    ast.BitOr: (ast.BitAnd,),
    ast.LShift: (ast.RShift,),
    ast.RShift: (ast.LShift,),
    ast.And: (ast.Or,),
    ast.Or: (ast.And,),
}
_COMPARISONS: Mapping[type, tuple[type, ...]] = {
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
}
_DTYPES = {
    "float": ("bfloat16", "half"),
    "double": ("bfloat16",),
    "float32": ("bfloat16", "float16"),
    "bfloat16": ("float16",),
    "int32": ("int16",),
    "int64": ("int16",),
    "long": ("short",),
    "uint8": ("int8",),
    "float8_e4m3fn": ("float8_e5m2",),
    "float8_e5m2": ("float8_e4m3fn",),
    "float8e4nv": ("float8e5",),
}
_ROUNDINGS = {
    "round": ("floor", "trunc", "ceil"),
    "rint": ("floor", "ceil"),
    "floor": ("ceil", "round"),
    "ceil": ("floor", "round"),
    "trunc": ("round",),
}
_REDUCTIONS = {
    "amax": ("amin", "mean"),
    "max": ("min",),
    "maximum": ("minimum",),
    "sum": ("mean",),
    "mean": ("sum",),
    "any": ("all",),
    "all": ("any",),
    "atomic_max": ("atomic_min", "atomic_xchg"),
    "atomic_add": ("atomic_xchg",),
}
_CLAMPS = ("clamp", "clamp_min", "clamp_max", "clip", "minimum", "maximum", "nan_to_num", "relu")
_CASTS = ("to", "float", "double", "bfloat16", "half", "int", "long", "type_as", "contiguous")
_AXES = {0: (1,), 1: (0,), 2: (1,), -1: (0, -2), -2: (-1,)}
_MODULES = ("torch", "F", "tl", "math", "np", "libdevice", "triton")


def changed(node: _N, **fields: Any) -> _N:
    vars(other := copy.copy(node)).update(fields)
    return other


def _name(node: ast.AST) -> str:
    """Of the method or the module's function that it calls."""
    is_call = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    return node.func.attr if is_call else ""  # type: ignore[attr-defined]


def _arguments(call: ast.Call) -> list[ast.expr]:
    """With a method's own object first."""
    assert isinstance(call.func, ast.Attribute)
    return call.args if ast.unparse(call.func.value) in _MODULES else [call.func.value, *call.args]


def _integer(node: ast.AST | None) -> int | None:
    match node:
        case ast.Constant(value=int() as value) if not isinstance(value, bool):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() as value)):
            return -value
    return None


def _renamed(node: ast.AST, names: Mapping[str, tuple[str, ...]]) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call):
        for name in names.get(_name(node), ()):
            yield changed(node, func=changed(node.func, attr=name))


def _without_the_call(node: ast.AST, names: tuple[str, ...]) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call) and _name(node) in names:
        yield from _arguments(node)[:1]


def _without_a_keyword(node: ast.AST, names: tuple[str, ...]) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call) and any(each.arg == names[0] for each in node.keywords):
        yield changed(node, keywords=[each for each in node.keywords if each.arg not in names])


def _operator(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp | ast.AugAssign | ast.BoolOp):
        yield from (changed(node, op=other()) for other in _OPERATORS.get(type(node.op), ()))
    elif isinstance(node, ast.UnaryOp):
        yield node.operand


def _dropped_term(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub | ast.Mult | ast.Div):
        yield from (node.left, node.right)[: 1 + isinstance(node.op, ast.Add | ast.Mult)]


def _comparison(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Compare):
        for other in _COMPARISONS.get(type(node.ops[0]), ()):
            yield changed(node, ops=[other(), *node.ops[1:]])


def _branch(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.IfExp):
        yield from (node.body, node.orelse)
    elif isinstance(node, ast.If):
        yield from (changed(node, test=ast.Constant(always)) for always in (True, False))


def _constant(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Constant(value=bool() as value):
            yield ast.Constant(not value)
        case ast.Constant(value=int() as value):
            yield from map(ast.Constant, (value + 1, value - 1))
        case ast.Constant(value=float() as value):
            others = (value * 1.02, value * (2 if value > 1e-3 else 1e6)) if value else (1.0,)
            yield from map(ast.Constant, others)


def _index(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, ast.Subscript):
        return
    parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    for place, part in enumerate(parts):
        others: list[ast.expr] = []
        if isinstance(part, ast.Slice):
            others = [changed(part, **{end: None}) for end in ("lower", "upper") if vars(part)[end]]
        elif not isinstance(part, ast.Constant | ast.Starred | ast.JoinedStr):
            others = [ast.Constant(0), ast.BinOp(part, ast.Sub(), ast.Constant(1))]
        for other in others:
            whole = ast.Tuple([*parts[:place], other, *parts[place + 1 :]], ast.Load())
            yield changed(node, slice=whole if len(parts) > 1 else other)


def _swapped_arguments(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Call):
        for place, (first, second) in enumerate(itertools.pairwise(node.args)):
            yield changed(node, args=[*node.args[:place], second, first, *node.args[place + 2 :]])
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub | ast.Div):
        yield changed(node, left=node.right, right=node.left)


def _dropped_statement(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    """One that leaves no name undefined, and is no update."""
    if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
        if any(isinstance(n, ast.Name) and n.id == target.id for n in ast.walk(node.value)):
            yield ast.Pass()
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not _updates(node):
        yield ast.Pass()


def _updates(node: ast.AST) -> bool:
    if isinstance(node, ast.Expr):
        return _name(node.value).endswith(("_", "update", "store"))
    is_held = isinstance(node, ast.Assign) and isinstance(
        node.targets[0], ast.Attribute | ast.Subscript
    )
    return is_held or isinstance(node, ast.AugAssign)


def _missing_update(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if _updates(node):
        yield ast.Pass()
    if isinstance(node, ast.AugAssign):
        yield ast.Assign([node.target], node.value, lineno=0)


def _dtype(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Attribute):
        yield from (changed(node, attr=name) for name in _DTYPES.get(node.attr, ()))


def _axis(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Attribute) and node.attr in ("T", "mT"):
        yield node.value
    yield from _without_the_call(node, ("t", "transpose", "trans"))
    for keyword in node.keywords if isinstance(node, ast.Call) else ():
        if keyword.arg in ("dim", "axis") and (axis := _integer(keyword.value)) is not None:
            rest = [each for each in node.keywords if each is not keyword]  # type: ignore[attr-defined]
            for other in _AXES.get(axis, ()):
                yield changed(node, keywords=[changed(keyword, value=ast.Constant(other)), *rest])


def _mask(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    yield from _without_the_call(node, ("masked_fill", "tril", "triu"))
    yield from _without_a_keyword(node, ("mask", "other"))
    if isinstance(node, ast.Call) and _name(node) == "where" and len(node.args) == 3:
        yield from node.args[1:]
    elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr):
        yield from (node.left, node.right)


def _stride(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    def is_one(each: ast.AST) -> bool:
        is_read = isinstance(each, ast.Name | ast.Subscript) and isinstance(each.ctx, ast.Load)
        return is_read and "stride" in ast.unparse(each).partition("[")[0].lower()

    if is_one(node):
        others = {
            ast.unparse(n): n for n in ast.walk(function) if is_one(n) and type(n) is type(node)
        }
        yield from (ast.Constant(1), *others.values())


def _rounding(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    yield from _renamed(node, _ROUNDINGS)
    if isinstance(node, ast.Call) and _name(node) == "cdiv" and len(node.args) == 2:
        yield ast.BinOp(node.args[0], ast.FloorDiv(), node.args[1])


def _missing_clamp(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    yield from _without_the_call(node, _CLAMPS)
    if isinstance(node, ast.Call) and _name(node) == "clamp" and len(node.args) == 2:
        yield changed(node, args=[node.args[0], ast.Constant(None)])
        yield changed(node, args=[ast.Constant(None), node.args[1]])


def _missing_cast(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    return _without_the_call(node, _CASTS)


def _reduction(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    yield from _renamed(node, _REDUCTIONS)
    yield from _without_the_call(node, ("abs",))


# Where two rules make the same change, it counts for the first.
RULES: Mapping[str, Rule] = MappingProxyType(
    {
        rule.__name__.lstrip("_"): rule
        for rule in (
            *(_dtype, _axis, _mask, _stride, _rounding),
            *(_missing_clamp, _missing_cast, _reduction, _missing_update),
            *(_operator, _comparison, _constant, _index, _swapped_arguments),
            *(_dropped_statement, _dropped_term, _branch),
        )
    }
)
