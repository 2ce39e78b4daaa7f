"""Activation checkpointing that works both eagerly and in a traced step.

A trace of torch's checkpoint would draw its random numbers twice, and would take its layers for
new calls. So a trace only marks a checkpoint's nodes, and a pass then copies them.
"""

import contextlib
import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch.utils.checkpoint
from torch import fx, nn
from torch.fx import traceback

from quantcheck.reference_impl.kernels.quantize_op import quantize_op
from quantcheck.reference_impl.passes import compat
from quantcheck.reference_impl.passes.graphs import ancestors, results, tensors_of
from quantcheck.reference_impl.passes.training.provenance import provenance
from quantcheck.reference_impl.values import from_key

_CHECKPOINT = "checkpoint"
_numbers: ContextVar[Iterator[int] | None] = ContextVar("checkpoints", default=None)


def checkpoint_each(*modules: nn.Module) -> None:
    """In place: each keeps only its arguments, and runs again in the backward pass."""
    for module in modules:
        module.forward = functools.partial(_checkpointed, module.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (numbers := _numbers.get()) is None:
        call = functools.partial(forward, **kwargs)
        return torch.utils.checkpoint.checkpoint(call, *args, use_reentrant=False)
    with traceback.annotate({_CHECKPOINT: next(numbers)}):
        return forward(*args, **kwargs)


@contextlib.contextmanager
def marking_checkpoints() -> Iterator[None]:
    """While tracing."""
    token = _numbers.set(itertools.count())
    try:
        yield
    finally:
        _numbers.reset(token)


def recompute(module: fx.GraphModule) -> bool:
    """In place: the backward pass reads copies of each checkpoint's nodes. False if it has none."""
    checkpoints: dict[int, list[fx.Node]] = defaultdict(list)
    for node in module.graph.nodes:
        if (number := node.meta.get("custom", {}).get(_CHECKPOINT)) is not None:
            checkpoints[number].append(node)
    if not checkpoints:
        return False
    forward = ancestors(results(module)[:1]).union(*checkpoints.values())
    for nodes in checkpoints.values():
        _copy_for_backward(module.graph, nodes, forward)
    module.graph.lint()
    module.recompile()
    return True


def _copy_for_backward(graph: fx.Graph, nodes: list[fx.Node], forward: set[fx.Node]) -> None:
    inside = set(nodes)
    # What leaves the checkpoint is held by whatever follows it.
    dropped = {
        node
        for node in nodes
        if _can_be_repeated(node) and inside.issuperset(forward.intersection(node.users))
    }
    readers = [
        node
        for node in graph.nodes
        if node not in forward
        and node.op != "output"
        and dropped.intersection(node.all_input_nodes)
    ]
    if not readers:
        return
    read = {source for reader in readers for source in reader.all_input_nodes} & dropped
    needed = ancestors(read, dropped.__contains__) & dropped
    copies: dict[fx.Node, fx.Node] = {}
    with graph.inserting_before(_start_of_its_run(readers[0])):
        for node in filter(needed.__contains__, nodes):
            copies[node] = graph.node_copy(node, lambda source: copies.get(source, source))
    for reader in readers:
        for source in copies.keys() & reader.all_input_nodes:
            reader.replace_input_with(source, copies[source])
    for node in reversed(nodes):
        if not node.users:
            graph.erase_node(node)


def _can_be_repeated(node: fx.Node) -> bool:
    """A random draw is kept, and so is a size, which costs nothing."""
    if node.target is compat.operator_of(quantize_op):  # tagged as random, whatever it rounds
        return not getattr(from_key(str(node.args[1])), "stochastic", False)
    if node.target is operator.getitem:
        return _can_be_repeated(node.all_input_nodes[0])
    if compat.name_of(node).startswith("_scaled_dot_product"):  # and this, whatever its dropout
        return not compat.argument(node, "dropout_p")
    return compat.is_repeatable(node) and bool(tensors_of(node))


def _start_of_its_run(node: fx.Node) -> fx.Node:
    """So that the copies do not cut a layer's region in two."""
    while provenance(node) and provenance(node.prev) == provenance(node):
        node = node.prev
    return node
