"""Which converted module each node of a traced step came from.

Regions and chains are found from these stamps, since what an FP8 layer decomposes into changes
from one release to the next.
"""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.autograd.graph import Node as AutogradNode
from torch.fx import traceback


class Gemm(StrEnum):
    FORWARD = "forward"
    INPUT_GRADIENT = "input gradient"
    WEIGHT_GRADIENT = "weight gradient"


@dataclass(frozen=True)
class Quantization:
    """What a converted module promises. One of your own says so in an attribute `quantization`."""

    kind: str
    emulated: bool
    gemms: tuple[Gemm, ...] = tuple(Gemm)  # those that its recipe quantises
    bits: int = 8  # of their operands, or 4


class Provenance(NamedTuple):
    module: str
    kind: str
    emulated: bool
    call: int  # a module may run more than once
    backward: bool


@dataclass
class Converted:
    """A converted module, and for each of its calls the GEMMs that were asked of it."""

    name: str
    quantization: Quantization
    weights: list[str]  # by the model's names, which differ where they are shared
    calls: list[list[Gemm]] = field(default_factory=list)


def provenance(node: fx.Node) -> Provenance | None:
    stamp = node.meta.get("custom", {}).get("quantization")
    return stamp and Provenance(*stamp)


def quantization_of(module: nn.Module) -> Quantization | None:
    from torchao.float8.float8_linear import Float8Linear
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear

    if isinstance(declared := getattr(module, "quantization", None), Quantization):
        return declared
    if isinstance(module, MXFP8Linear):
        gemms = tuple(Gemm)[: 2 if module.wgrad_with_hp else 3]
        return Quantization("mxfp8_linear", module.kernel_preference.name == "EMULATED", gemms)
    if isinstance(module, Float8Linear):
        config = module.config
        # torchao has a GEMM's two operands either both cast or both not.
        casts = (
            config.cast_config_input,
            config.cast_config_grad_output,
            config.cast_config_grad_output_for_grad_weight,
        )
        gemms = tuple(
            gemm
            for gemm, cast in zip(Gemm, casts, strict=True)
            if cast.scaling_type.name != "DISABLED"
        )
        return Quantization("float8_linear", config.emulate, gemms)
    return None


@contextlib.contextmanager
def stamping(model: nn.Module) -> Iterator[list[Converted]]:
    """While tracing, stamp the forward and backward nodes of each converted module's calls."""
    found, names = [], {id(param): name for name, param in model.named_parameters()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(traceback.preserve_node_meta())
        for name, module in model.named_modules():
            if quantization := quantization_of(module):
                weights = [names[id(weight)] for weight in _weights(module)]
                found.append(Converted(name, quantization, weights))
                stamper = _Stamper(found[-1])
                stack.enter_context(stamper.active)
                # Innermost, so that the work of other hooks is not taken for the module's.
                stack.callback(module.register_forward_pre_hook(stamper.enter).remove)
                stack.callback(module.register_forward_hook(stamper.leave, prepend=True).remove)
        yield found


class _Stamper:
    def __init__(self, converted: Converted) -> None:
        self._converted, self.active = converted, contextlib.ExitStack()

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not args:
            raise TypeError(f"{self._converted.name} must be given its input by position")
        self._converted.calls.append([Gemm.FORWARD])
        self._begin(len(self._converted.calls) - 1, backward=False)

    def leave(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> None:
        self.active.close()
        call, trained = (
            len(self._converted.calls) - 1,
            any(w.requires_grad for w in _weights(module)),
        )
        owed = list(itertools.compress(Gemm, (True, args[0].requires_grad, trained)))

        def begin_backward(*unused: object) -> None:
            self._converted.calls[call] = owed  # only now is it known that the loss needs them
            self._begin(call, backward=True)

        # A gathered weight is one more input, so that its reduction stays out of the regions.
        for step in _autograd_nodes(output, (*args, *vars(module).values())):
            step.register_prehook(begin_backward)
            step.register_hook(lambda *_: self.active.close())

    def _begin(self, call: int, *, backward: bool) -> None:
        name, quantization = self._converted.name, self._converted.quantization
        stamp = name, quantization.kind, quantization.emulated, call, backward
        self.active.enter_context(traceback.annotate({"quantization": stamp}))


def _weights(module: nn.Module) -> list[Tensor]:
    return [param for name, param in module.named_parameters() if not name.endswith("bias")]


def _autograd_nodes(output: Tensor, inputs: tuple[Any, ...]) -> set[AutogradNode]:
    """Those that one call added: from its output back to its inputs and parameters."""
    earlier = {None, *(x.grad_fn for x in inputs if isinstance(x, Tensor))}
    found, waiting = set[AutogradNode](), [output.grad_fn]
    while waiting:
        step = waiting.pop()
        if step is not None and step not in earlier | found and step.next_functions:
            found.add(step)
            waiting.extend(following for following, _ in step.next_functions)
    return found
