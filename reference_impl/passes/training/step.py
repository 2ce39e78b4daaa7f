"""A training step that is traced, validated and compiled on its first call."""

import contextlib
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdRef

from quantcheck.reference_impl.compat import autocast_dtype
from quantcheck.reference_impl.passes import compat
from quantcheck.reference_impl.passes.graphs import placeholders
from quantcheck.reference_impl.passes.training.regions import compile_regions, compile_whole
from quantcheck.reference_impl.passes.training.tracing import Joint, Loss, state_of, trace
from quantcheck.reference_impl.passes.training.validation import validate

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
        with torch.enable_grad():  # a copy keeps `requires_grad`
            args, state = [arg.contiguous() for arg in given], state_of(self.module)
        if len({len(arg) for arg in args}) > 1:
            raise ValueError(f"the input has {len(args[0])} rows, and the targets {len(args[1])}")
        known, rows = self._programs.get(self._kind_of_call(args), []), len(args[0])
        program = next((program for program in known if program.accepts(rows)), None)
        if program is None:
            program = self._compile(args, bool(known) if self._dynamic is None else self._dynamic)
            # Tracing runs the model's Python, which may have changed its attributes.
            self._programs.setdefault(self._kind_of_call(args), []).append(program)
        return program, [rows, *(tensor.detach() for tensor in (*state.values(), *args))]

    def _kind_of_call(self, args: Sequence[Tensor]) -> tuple[object, ...]:
        return (
            *((name, t.shape, t.stride(), *_kind(t)) for name, t in state_of(self.module).items()),
            *((arg.shape[1:], *_kind(arg)) for arg in args),
            *map(_settings, self.module.modules()),
            _frozen([self.loss, compat.global_hooks()], set()),
            autocast_dtype(args[0].device),
        )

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

        # One other bit in a recomputed amax would round a whole tensor in another way.
        exact = compat.keeping_roundings() if joint.recomputes else contextlib.nullcontext()
        with joint.shapes.compiling(), exact:
            graphs = [_COMPILERS[self._mode](part, compile_once) for part in self._cut(joint)]
        return Program(joint, graphs, joint.shapes.guard())

    def _accumulate(self, program: Program, gradients: Sequence[Tensor], *inputs: Tensor) -> None:
        """Through autograd, which runs the parameters' hooks."""
        trained = [self.module.get_parameter(name) for name in program.joint.trained]
        if gradients:
            torch.autograd.backward([*trained, *inputs], gradients)


class TrainStep(Traced):
    """`step(x, targets)` returns the loss, and does what its `backward()` would."""

    def __call__(self, x: Tensor, targets: Tensor) -> Tensor:
        if self.loss is None:
            raise TypeError("a TrainStep needs a loss: TrainStep(model, loss)")
        program, inputs = self._prepare(x, targets.detach())
        loss, *gradients = run(program.graphs[0], inputs)
        self._accumulate(program, gradients, *[x] * program.joint.has_input_gradient)
        assert isinstance(loss, Tensor)
        return loss


def run(graph: Callable[..., Sequence[Any]], inputs: Sequence[Any]) -> Sequence[Any]:
    with torch.no_grad(), compat.without_any_autocast():  # its casts are in the graph already
        return graph(*inputs)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.dtype, tensor.device, tensor.requires_grad


def _settings(module: nn.Module) -> object:
    """What a trace may have baked in."""
    own = {name: value for name, value in vars(module).items() if name not in compat.MODULE_STATE}
    return type(module), _frozen(own, set())


def _frozen(value: Any, open_now: set[int]) -> object:
    """A key that changes when `value` does. Tensors, modules and functions count by identity."""
    if value is None or isinstance(value, int | float | str | Enum):
        return value
    if isinstance(value, Tensor):
        return WeakIdRef(value)
    if id(value) in open_now:
        return None
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple | set | deque):
        parts = list(value)
    elif _is_a_configuration(value):
        names = getattr(value, "__dataclass_fields__", None) or vars(value)
        parts = [(name, getattr(value, name, None)) for name in names]
    else:
        return value if isinstance(value, Hashable) else id(value)
    open_now.add(id(value))
    frozen = type(value), *(_frozen(part, open_now) for part in parts)
    open_now.remove(id(value))
    return frozen


def _is_a_configuration(value: object) -> bool:
    if callable(value):
        return False
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        return True
    package = type(value).__module__.partition(".")[0]
    # A logger or a process group changes by itself.
    return (
        hasattr(value, "__dict__") and package != "torch" and package not in sys.stdlib_module_names
    )
