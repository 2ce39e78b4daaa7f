"""The rules that keep a program's meaning: other orders of a sum, other tiles, other roundings."""

import ast
import math
from collections.abc import Iterator, Mapping
from types import MappingProxyType

from quantcheck.suites.mutants.generated.forms import ORDERS
from quantcheck.suites.mutants.generated.rules import Rule, changed

FORMS = "__forms__"  # the name by which rewritten source finds that module

_OF_TWO: Mapping[type, tuple[str, str]] = {
    ast.Div: ("a / b", "a * (1 / b)"),
    ast.Mult: ("a * b", "a / (1 / b)"),
}
_OF_ONE = {
    "rsqrt": "1 / a.sqrt()",
    "sqrt": "1 / a.rsqrt()",
    "sigmoid": "a.exp() / (a.exp() + 1)",
    "silu": "a / (1 + (-a).exp())",
}
_IN_TRITON = {
    "tl.rsqrt": "1 / tl.sqrt({})",
    "tl.sigmoid": f"1 / (1 + tl.exp2({{}} * -{1 / math.log(2)}))",
    "tl.exp2": f"tl.exp({{}} * {math.log(2)})",
    "tl.exp": f"tl.exp2({{}} * {1 / math.log(2)})",
}


def _written(template: str, *parts: ast.AST) -> ast.expr:
    text = template.format(*(f"({ast.unparse(part)})" for part in parts))
    return ast.parse(text, mode="eval").body


def _is_a_kernel(function: ast.AST) -> bool:
    return any("jit" in ast.unparse(each) for each in getattr(function, "decorator_list", ()))


def _reordered_sum(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    match node:
        case ast.Call(args=[a, b, total], keywords=[]) if ast.unparse(node.func) == "tl.dot":
            yield _written("{2} + tl.dot({0}, {1})", a, b, total)
        case _ if _is_a_kernel(function):
            return
        case ast.BinOp(left=a, op=ast.MatMult(), right=b):
            yield from (_written(f"{FORMS}.product({{}}, {{}}, {o!r})", a, b) for o in ORDERS)
        case ast.Call(func=ast.Attribute(value=x, attr="sum" | "mean" as name), args=[]):
            for order in ORDERS * any(each.arg == "dim" for each in node.keywords):
                call = _written(f"{FORMS}.total({{}}, {order!r}, {name == 'mean'})", x)
                yield changed(call, keywords=node.keywords)


def _tiling(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    """Without a GPU, the first of an autotuner's choices is the one that runs."""
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "triton.autotune":
        for first in (1, 2, -1):
            choices = _written(f"{{0}}[{first}:] + {{0}}[:{first}]", node.args[0])
            yield changed(node, args=[choices, *node.args[1:]])


def _legal_rounding(node: ast.AST, function: ast.AST) -> Iterator[ast.AST]:
    name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
    match node:
        case ast.Call(args=[x]) if name in _IN_TRITON:
            yield _written(_IN_TRITON[name], x)
        case _ if _is_a_kernel(function):
            return
        case ast.BinOp(left=a, op=operator, right=b) if type(operator) in _OF_TWO:
            usual, other = (f"lambda a, b: {each}" for each in _OF_TWO[type(operator)])
            yield _written(f"{FORMS}.near({usual}, {other}, {{}}, {{}})", a, b)
        case ast.Call(args=[bias, a, b], keywords=[]) if name == "torch.addmm":
            yield _written("{1} @ {2} + {0}", bias, a, b)
        case ast.Call() if name in ("F.layer_norm", "F.rms_norm"):
            for is_early in (False, True):
                call = _written(f"{FORMS}.norm(rounds_early={is_early})")
                yield changed(call, args=node.args)
        case ast.Call(func=ast.Attribute(value=x, attr=method), keywords=[]) if method in _OF_ONE:
            usual = f"lambda a: {name}(a)" if node.args else f"lambda a: a.{method}()"
            other = f"lambda a: {_OF_ONE[method]}"
            yield _written(f"{FORMS}.near({usual}, {other}, {{}})", *node.args or [x])


REWRITES: Mapping[str, Rule] = MappingProxyType(
    {rule.__name__.lstrip("_"): rule for rule in (_reordered_sum, _tiling, _legal_rounding)}
)
