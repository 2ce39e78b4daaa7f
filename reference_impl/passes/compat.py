"""The private torch API that the passes use, for torch 2.11 to 2.16."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch._higher_order_ops.auto_functionalize import auto_functionalized as auto_functionalized
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._inductor import config as inductor_config
from torch._inductor import pattern_matcher
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import symbolic_shapes
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import stateless
from torch.utils import _python_dispatch

from quantcheck.reference_impl.compat import written_arguments

without_any_autocast = torch._C._DisableAutocast
DispatchMode = _python_dispatch.TorchDispatchMode
PatternMatcherPass: Any = pattern_matcher.PatternMatcherPass
register_graph_pattern: Any = pattern_matcher.register_graph_pattern
CallFunction: Any = pattern_matcher.CallFunction
KeywordArg, MULTIPLE = pattern_matcher.KeywordArg, pattern_matcher.MULTIPLE

# Nodes


def operator_of(custom_op: Any) -> Any:
    return custom_op._opoverload


def value_of(node: Any) -> Any:
    return node.meta["val"]


def is_erased(node: fx.Node) -> bool:
    return node._erased


def call_with_values(graph: fx.Graph, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A new node, with the fake result that later passes read."""
    node = graph.call_function(target, args, kwargs)
    known = [source.meta.get("val") for source in graph.find_nodes(op="placeholder")]
    fake_args, fake_kwargs = fx.map_arg((args, kwargs), value_of)
    with detect_fake_mode(known) or contextlib.nullcontext():
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def size_node(node: Any, dim: int) -> int | fx.Node:
    size = value_of(node).shape[dim]
    if isinstance(size, int):
        return size
    return call_with_values(node.graph, torch.ops.aten.sym_size.int, node, dim)


def always_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For every value of their symbols. It adds no guard."""
    pairs = zip(first, second, strict=False)
    known = symbolic_shapes.statically_known_true
    return len(first) == len(second) and all(known(a == b) for a, b in pairs)


def name_of(node: fx.Node) -> str:
    """Of its operator, without the namespace and the overload. Empty for any other node."""
    target = node.target
    return str(target.overloadpacket.__name__) if isinstance(target, torch._ops.OpOverload) else ""


def is_view(node: fx.Node) -> bool:
    source = node.args[0] if node.target is operator.getitem else node
    return bool(getattr(getattr(source, "target", None), "is_view", False))


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def is_written(placeholder: fx.Node, module: fx.GraphModule) -> bool:
    """Directly, or through a view."""

    def storage(node: object) -> StorageWeakRef | None:
        value = node.meta.get("val") if isinstance(node, fx.Node) else None
        return StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) else None

    return storage(placeholder) is not None and any(
        storage(written) == storage(placeholder)
        for node in filter(mutates, module.graph.nodes)
        for written in written_arguments(node.target, node.args, dict(node.kwargs))
        if storage(written) is not None
    )


def is_repeatable(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    return node.op == "call_function" and torch.Tag.nondeterministic_seeded not in tags


def argument(node: Any, name: str) -> object:
    """By the operator's name for it. None if it was left out."""
    names = (each.name for each in node.target._schema.arguments)
    return (dict(zip(names, node.args, strict=False)) | node.kwargs).get(name)


def signature(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype}{value.device}{value.shape}{value.stride()}{value.storage_offset()}"
    return str(value)


# A custom op that writes to its arguments. Inductor has two wrappers for one.


def wrapped_operator(node: fx.Node) -> object:
    return node.args[0] if node.target in (auto_functionalized, auto_functionalized_v2) else None


def declared_arguments(node: fx.Node) -> dict[str, Any]:
    """By the operator's names. One that it writes to may be None."""
    schema = node.args[0]._schema  # type: ignore[union-attr]
    return {argument.name: node.kwargs.get(argument.name) for argument in schema.arguments}


def writes_all_of_its_buffer(node: fx.Node, argument: str, like: Tensor) -> bool:
    """The second wrapper returns the base of a view. Its values must be the view's, in order."""
    if node.target is auto_functionalized:
        return True
    given: Any = fx.map_arg(node.kwargs, value_of)
    base = given["_all_bases"][given[f"_{argument}_base_index"]]
    if not always_equal([base.numel()], [like.numel()]):
        return False
    if f"_{argument}_stride" not in given:
        return True
    in_order = (like.shape[1] * like.shape[2], like.shape[2], 1)
    return bool(base.is_contiguous()) and always_equal(given[f"_{argument}_stride"], in_order)


# Tracing and compiling


def reparametrized(module: torch.nn.Module, state: dict[str, Tensor]) -> Any:
    return stateless._reparametrize_module(module, state, tie_weights=True)


def inductor(
    graph: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, object] | None = None
) -> Any:
    return torch._inductor.compile(graph, list(inputs), dict(options or {}))


def keeping_roundings() -> Any:
    """Inductor otherwise skips those inside each kernel, so a value depends on what is fused."""
    return inductor_config.patch(emulate_precision_casts=True)


class Shapes:
    """The fake tensors of one trace, and what it assumes of its one free size, `rows`."""

    rows: Any

    def __init__(self) -> None:
        self._env = symbolic_shapes.ShapeEnv()
        self.mode = FakeTensorMode(shape_env=self._env, allow_non_fake_inputs=True)
        self._count = 0

    def fake(self, tensor: Tensor, *, dynamic: bool = False) -> Tensor:
        kinds = [symbolic_shapes.DimDynamic.STATIC] * tensor.dim()
        if dynamic:
            kinds[0] = symbolic_shapes.DimDynamic.DUCK  # equal sizes share their symbol
        self._count += 1
        # A tensor of its own: the fake of a view would bring its base's sizes along.
        like = tensor.new_empty_strided(tensor.shape, tensor.stride())
        return self.mode.from_tensor(
            like.requires_grad_(tensor.requires_grad),
            source=LocalSource(f"input{self._count}"),
            symbolic_context=symbolic_shapes.StatelessSymbolicContext(dynamic_sizes=kinds),
        )

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # In torch 2.11, the C++ matmul of a 3-D input fixes its sizes.
        with self.mode, enable_python_dispatcher():
            yield

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        with tracing(TracingContext(self.mode)), torch.no_grad(), without_any_autocast():
            yield

    def guard(self) -> Callable[[int], bool]:
        """Whether all that tracing and compiling have assumed holds for a number of rows."""
        rows, env = self.rows, self._env
        if isinstance(rows, int):
            return lambda given: given == rows
        code = env.produce_guards_expression([rows], ignore_static=False)
        return lambda given: (
            given > 1 and (not code or env.evaluate_guards_expression(code, [given]))
        )


# A module's attributes that hold its tensors and its submodules.
MODULE_STATE = frozenset({"_parameters", "_buffers", "_modules"})


def global_hooks() -> list[object]:
    """Those that run around every module."""
    hooks: Any = torch.nn.modules.module
    kinds = "forward_pre", "forward", "backward_pre", "backward"
    return [getattr(hooks, f"_global_{kind}_hooks") for kind in kinds]
