"""Forward, loss and backward as one graph."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import traceback
from torch.fx.experimental.proxy_tensor import make_fx

from quantcheck.reference_impl.passes import compat
from quantcheck.reference_impl.passes.graphs import placeholders, results
from quantcheck.reference_impl.passes.training.provenance import Converted, provenance, stamping
from quantcheck.reference_impl.passes.training.recomputation import marking_checkpoints, recompute

Loss = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Joint:
    """`graph(rows, *state, x, last)` gives `(output, *gradients)`.

    With a loss, `last` is the targets and the output is the loss. Without one, as in an inner
    stage of a pipeline, `last` is the output's gradient.
    """

    graph: fx.GraphModule
    converted: Sequence[Converted]
    state: Sequence[str]
    trained: Sequence[str]  # the parameters whose gradients come first
    has_input_gradient: bool  # which then comes last
    has_loss: bool
    shapes: compat.Shapes
    recomputes: bool = False

    @property
    def state_nodes(self) -> dict[str, fx.Node]:
        return dict(zip(self.state, placeholders(self.graph)[1:], strict=False))


def state_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def trace(
    module: nn.Module, loss: Loss | None, args: Sequence[Tensor], *, dynamic: bool = False
) -> Joint:
    """`args` is the input and, with a loss, the targets. `dynamic` frees their first dimension."""
    state, shapes = state_of(module), compat.Shapes()
    fakes = [shapes.fake(tensor) for tensor in state.values()]
    fakes += [shapes.fake(tensor, dynamic=dynamic) for tensor in args]
    trained: list[str] = []

    def step(rows: int, *flat: Tensor) -> tuple[Tensor, ...]:
        named, (x, *targets) = dict(zip(state, flat, strict=False)), flat[len(state) :]
        with compat.reparametrized(module, named):  # a loss may read the parameters too
            output = module(x) if loss is None else loss(module(x), *targets)
        with traceback.annotate({"output_gradient": True}):
            seed = torch.empty_like(output) if loss is None else None
        if not output.requires_grad:
            if loss is None:
                return (output,)  # a frozen stage
            raise ValueError("the loss needs no gradient, so there is no step to trace")
        wanted = {name: t for name, t in {**named, "": x}.items() if t.requires_grad}
        with torch.no_grad(), compat.without_any_autocast(), _NoRecomputation():
            found = torch.autograd.grad(output, list(wanted.values()), seed, allow_unused=True)
        gradients = {name: g for name, g in zip(wanted, found, strict=True) if g is not None}
        trained.extend(filter(None, gradients))
        return output.detach(), *gradients.values()

    rows = shapes.rows = fakes[len(state)].shape[0]
    # On another thread, the backward pass would be traced without its stamps.
    with shapes.tracing(), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        with stamping(module) as converted, marking_checkpoints():
            graph = make_fx(step)(rows, *fakes)
        _refuse_other_parameters(graph)
        _refuse_changes_to_inputs(graph, ["", *state, "the input", "the targets"])
        if any(map(compat.mutates, graph.graph.nodes)):
            graph = _functional(graph, [rows, *(fake.detach() for fake in fakes)])
    placeholders(graph)[0].meta["val"] = rows
    if loss is None:
        _take_the_output_gradient(graph)
    _tidy(graph)
    recomputes = recompute(graph)
    has_input_gradient = len(results(graph)) > 1 + len(trained)
    has_loss = loss is not None
    return Joint(
        graph, converted, list(state), trained, has_input_gradient, has_loss, shapes, recomputes
    )


class _NoRecomputation(compat.DispatchMode):
    """A trace would not repeat its random draws, and would take its layers for new calls."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_grad_enabled():
            raise ValueError(
                "a traced step cannot follow torch's activation checkpointing: use checkpoint_each"
            )
        return func(*args, **(kwargs or {}))


def _refuse_other_parameters(graph: fx.GraphModule) -> None:
    for node in graph.graph.find_nodes(op="get_attr"):
        if getattr(held := operator.attrgetter(node.target)(graph), "requires_grad", False):
            raise ValueError(
                f"the step reads a tensor of shape {tuple(held.shape)} that needs a gradient, and "
                "not as an attribute of the model, so it would get none"
            )


def _refuse_changes_to_inputs(graph: fx.GraphModule, names: Sequence[str]) -> None:
    for node, name in zip(placeholders(graph), names, strict=False):
        if compat.is_written(node, graph):
            raise ValueError(f"the step changes {name} in place, which a traced step cannot do")


def _functional(graph: fx.GraphModule, inputs: Sequence[Any]) -> fx.GraphModule:
    """A write through a view has no user, so no cut of the graph would see it."""
    with traceback.preserve_node_meta(), torch.no_grad():
        return make_fx(torch.func.functionalize(fx.Interpreter(graph).run))(*inputs)


def _take_the_output_gradient(module: fx.GraphModule) -> None:
    graph = module.graph
    seed = next(
        node
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.empty_like.default)
        if node.meta.get("custom", {}).get("output_gradient")
    )
    with graph.inserting_after(placeholders(module)[-1]):
        given = graph.placeholder("output_gradient")
    given.meta["val"] = seed.meta["val"]
    seed.replace_all_uses_with(given)


def _tidy(module: fx.GraphModule) -> None:
    """Drop detaches and dead code, and do each piece of a module's work once.

    A layer with per-tensor scales then casts its output gradient once for both of its GEMMs.
    """
    graph, seen = module.graph, dict[object, fx.Node]()
    for node in graph.nodes:
        if node.target is torch.ops.aten.detach.default:
            node.replace_all_uses_with(node.args[0])
        elif (stamp := provenance(node)) and compat.is_repeatable(node):
            key = stamp.module, stamp.call, node.target, repr((node.args, node.kwargs))
            if seen.setdefault(key, node) is not node:
                node.replace_all_uses_with(seen[key])
    graph.eliminate_dead_code()
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()
