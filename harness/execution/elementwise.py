"""Listing the elementwise operators that a call runs, and which results each of them reads."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.oracle.chain.programs import CAST, Instruction, Ref, Scalar

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.bool)
_UNTAGGED = ("softplus_backward", "hardtanh_backward")
_COPIES = ("_to_copy", "clone")


class ElementwiseWatcher(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.instructions: list[Instruction] = []
        self._positions: dict[Hashable, int] = {}

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        if not isinstance(result, Tensor) or result.numel() < 2 or operator.is_view:
            return result
        tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
        is_plain = all(
            each.dtype in _DTYPES and each.numel() in (1, result.numel())
            for each in (result, *tensors)
        )
        if is_plain and name in _COPIES:
            self._add(result, Instruction(result.dtype, CAST, (self._operand(args[0]),)))
        elif is_plain and _is_elementwise(operator) and "out" not in kwargs:
            operands = tuple(map(self._operand, args))
            instruction = Instruction(result.dtype, operator.__name__, operands, (*kwargs.items(),))
            self._add(result, instruction)
        return result

    def _operand(self, arg: Any) -> Any:
        if not isinstance(arg, Tensor):
            return arg
        if arg.numel() == 1:
            return Scalar(arg.item(), arg.dtype, min(arg.dim(), 1))
        if _place(arg) not in self._positions:
            self._add(arg, Instruction(arg.dtype))
        return Ref(self._positions[_place(arg)])

    def _add(self, result: Tensor, instruction: Instruction) -> None:
        self._positions[_place(result)] = len(self.instructions)
        self.instructions.append(instruction)


def _is_elementwise(operator: dispatch.Operator) -> bool:
    is_tagged = operator.namespace == "aten" and torch.Tag.pointwise in operator.tags
    return is_tagged or operator.overloadpacket.__name__ in _UNTAGGED


def _place(tensor: Tensor) -> Hashable:
    """The same for every view of the same values."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.numel(), tensor.dtype
