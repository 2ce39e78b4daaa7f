"""Holding each custom op that a call reaches to its schema and its fake."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, objects, pytree
from quantcheck.harness.execution.dispatch_modes import Watcher
from quantcheck.harness.execution.instance import raw_bytes
from quantcheck.harness.spec.errors import describe


class CustomOpAudit(Watcher):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.problems: list[str] = []
        self.audited: set[str] = set()
        self._inside = False

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        # The compiler sees only the outermost op, and has forms of its own for collectives.
        if self._inside or objects.is_collective(operator):
            return run()
        arguments = [
            (name, tensor, None if mutable else raw_bytes(tensor))
            for name, value, mutable in dispatch.declared_arguments(operator, args, kwargs)
            for tensor in pytree.tensors_in(value)
        ]
        self._inside = True
        try:
            result = run()
        finally:
            self._inside = False
        found = [
            f"{_change(before, tensor)} its argument {name!r}, which its schema declares read-only"
            for name, tensor, before in arguments
            if before is not None and not torch.equal(before, raw_bytes(tensor))
        ]
        if not dispatch.declares_aliasing(operator):
            found += [
                f"returned memory of its argument {name!r}, which its schema does not declare"
                for name, tensor, _ in arguments
                if any(shares_memory(tensor, output) for output in pytree.tensors_in(result))
            ]
        if dispatch.has_fake(operator):
            found += _fake_mismatches(operator, args, kwargs, result)
        self.audited.add(operator.name())
        self.problems += [f"custom op {operator.name()} {problem}" for problem in found]
        return result


def _change(before: Tensor, tensor: Tensor) -> str:
    """To assign to `.data` writes no byte, and still takes the values from the caller."""
    if tensor.nbytes == before.nbytes:
        return "wrote to"
    return "resized" if tensor.numel() else "emptied"


def shares_memory(first: Tensor, second: Tensor) -> bool:
    if not first.numel() or not second.numel() or first.device != second.device:
        return False
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _fake_mismatches(
    operator: dispatch.Operator, args: Any, kwargs: Any, result: Any
) -> Iterator[str]:
    try:
        fakes = pytree.tensors_in(dispatch.run_fake(operator, args, kwargs))
    except Exception as error:
        yield f"has a fake that raises {describe(error)}"
        return
    reals = pytree.tensors_in(result)
    if len(fakes) != len(reals):
        yield f"returns {len(reals)} tensors, but its fake promises {len(fakes)}"
        return
    for index, (fake, real) in enumerate(zip(fakes, reals, strict=True)):
        for aspect, promised, actual in _aspects(fake, real):
            if promised != actual:
                yield f"returns {aspect} {actual} as output {index}, but its fake says {promised}"
                break


def _aspects(fake: Tensor, real: Tensor) -> Iterator[tuple[str, object, object]]:
    yield "dtype", fake.dtype, real.dtype
    yield "device", fake.device.type, real.device.type
    yield "rank", fake.dim(), real.dim()
    # A size that depends on the data is symbolic, and promises nothing.
    if all(isinstance(size, int) for size in fake.shape):
        yield "shape", tuple(fake.shape), tuple(real.shape)
        if real.numel():
            yield "strides", _strides(fake), _strides(real)


def _strides(tensor: Tensor) -> tuple[int, ...]:
    """The stride of a dimension of size 1 means nothing."""
    return tuple(s for s, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1)
