"""A training step that is traced, validated and compiled on its first call."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx, nn

from reference_impl.compat import autocast_dtype
from reference_impl.passes import compat
from reference_impl.passes.graphs import placeholders
from reference_impl.passes.training.regions import compile_regions, compile_whole
from reference_impl.passes.training.tracing import Joint, Loss, state_of, trace
from reference_impl.passes.training.validation import validate

Backend = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]
Mode = Literal["regional", "full"]
_COMPILERS: dict[str, Callable[..., Any]] = {"regional": compile_regions, "full": compile_whole}


class Program(NamedTuple):
    joint: Joint
    graphs: Sequence[Callable[..., Sequence[Any]]]
    accepts: Callable[[int], bool]  # a number of rows


class Traced:
    """What a whole step and a pipeline stage share: one program for each kind of call."""

    def __init__(
        self,
        module: nn.Module,
        loss: Loss | None = None,
        *,
        mode: Mode = "regional",
        dynamic: bool | None = None,
        backend: Backend = compat.inductor,
    ) -> None:
        """`dynamic` is as for `torch.compile`, and concerns the inputs' first dimension.

        `backend(graph, example_inputs)` compiles one region, or one whole graph.
        """
        if mode not in _COMPILERS:
            raise ValueError(f"mode must be 'regional' or 'full', not {mode!r}")
        self.module, self.loss = module, loss
        self._mode, self._dynamic, self._backend = mode, dynamic, backend
        self._programs: dict[object, list[Program]] = {}

    def _cut(self, joint: Joint) -> Sequence[fx.GraphModule]:
        return [joint.graph]

    def _prepare(self, *given: Tensor) -> tuple[Program, list[Any]]:
        """The program for these arguments, and the inputs of its first graph."""
        args, state = [arg.contiguous() for arg in given], state_of(self.module)
        if len({len(arg) for arg in args}) > 1:
            raise ValueError(f"the input has {len(args[0])} rows, and the targets {len(args[1])}")
        key = (
            *((name, t.shape, t.stride(), *_kind(t)) for name, t in state.items()),
            *((arg.shape[1:], *_kind(arg)) for arg in args),
            *((type(module), module.training) for module in self.module.modules()),
            autocast_dtype(args[0].device),
        )
        known, rows = self._programs.setdefault(key, []), len(args[0])
        program = next((program for program in known if program.accepts(rows)), None)
        if program is None:
            dynamic = bool(known) if self._dynamic is None else self._dynamic
            known.append(program := self._compile(args, dynamic))
        return program, [rows, *(tensor.detach() for tensor in (*state.values(), *args))]

    def _compile(self, args: Sequence[Tensor], dynamic: bool) -> Program:
        joint = trace(self.module, self.loss, args, dynamic=dynamic)
        validate(joint)
        compiled: dict[object, Callable[..., Any]] = {}

        def compile_once(graph: fx.GraphModule) -> Callable[..., Any]:
            """The same region comes back in every layer."""
            examples = [node.meta["val"] for node in placeholders(graph)]
            key = graph.code, *map(compat.signature, examples)
            if key not in compiled or graph.graph.find_nodes(op="get_attr"):
                compiled[key] = self._backend(graph, examples)
            return compiled[key]

        with joint.shapes.compiling():
            graphs = [_COMPILERS[self._mode](part, compile_once) for part in self._cut(joint)]
        return Program(joint, graphs, joint.shapes.guard())

    def _accumulate(self, program: Program, gradients: Sequence[Tensor]) -> None:
        for name, gradient in zip(program.joint.trained, gradients, strict=False):
            held = self.module.get_parameter(name)
            # A copy, as autograd's is: two gradients may be one tensor, or have other strides.
            first = held.grad is None
            held.grad = torch.empty_like(held) if held.grad is None else held.grad
            (held.grad.copy_ if first else held.grad.add_)(gradient)


class TrainStep(Traced):
    """`step(x, targets)` returns the loss, and adds to each parameter's `.grad`."""

    @torch.no_grad()
    def __call__(self, x: Tensor, targets: Tensor) -> Tensor:
        if self.loss is None:
            raise TypeError("a TrainStep needs a loss: TrainStep(model, loss)")
        program, inputs = self._prepare(x.detach(), targets)
        loss, *gradients = run(program.graphs[0], inputs)
        self._accumulate(program, gradients)
        assert isinstance(loss, Tensor)
        return loss


def run(graph: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
    with torch.no_grad(), compat.without_any_autocast():  # its casts are in the graph already
        return graph(*inputs)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.requires_grad
