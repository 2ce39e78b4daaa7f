"""Making the calls on a tape again, from one of their tensors on, with other rows in that."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.audit.tape import Kind, Step, opened
from quantcheck.harness.audit.writes import Writer
from quantcheck.harness.compat import pytree

_Value = Callable[[Step], Tensor]


class Replay:
    def __init__(
        self, start: Step, product: Step, end: Step, tokens: Collection[int], is_transposed: bool
    ) -> None:
        """`tokens` are the real numbers of rows. They are the columns of a start that is so."""
        self._is_transposed = is_transposed
        self._start, self._product, self._end, self._tokens = start, product, end, tokens
        self._constants: dict[Step, Tensor] = {}
        self._varying = {start}
        for step in end.behind(start):
            if self._varying.intersection(step.sources):
                self._varying.add(step)

    @property
    def is_whole(self) -> bool:
        """A scale that Python has read from the input would stay as it was."""
        scales = any(each.kind is Kind.SCALE for each in self._varying)
        return self.measures or not (self._start.was_read and scales)

    @property
    def is_rigid(self) -> bool:
        """A kernel has been told its sizes."""
        return any(isinstance(each.function, Writer) for each in self._varying)

    def varies(self, step: Step) -> bool:
        return step in self._varying

    @functools.cached_property
    def measures(self) -> bool:
        return any(each.measures for each in opened(self._varying))

    @functools.cached_property
    def numbers(self) -> list[float]:
        """Those that may be static scales."""
        found = []
        for step in self._end.behind(self._start):
            if step.size == 1 and step.dtype.is_floating_point and step not in self._varying:
                with contextlib.suppress(LookupError):
                    found.append(float(self.value(step).detach()))
        return [each for each in found if 0 < each < math.inf]

    def value(self, step: Step) -> Tensor:
        """As it really was."""
        if step not in self._constants:
            found = step.alive()
            if found is None and not step.function:
                raise LookupError("a tensor that it needs is gone")
            self._constants[step] = self._made(step, self.value) if found is None else found
        return self._constants[step]

    def __call__(self, rows: Tensor, index: int | None = None, stack: int = 0) -> Tensor:
        """All the rows go to the matrix with that index, in a stack of so many."""
        width, real = rows.shape[1], self._start.shape
        is_real = rows.numel() == self._start.size and index is None  # for a kernel's choice
        real = torch.Size([*real[:-2], real[-1], real[-2]]) if self._is_transposed else real
        axes = _axes(real, [real.numel() // width]) if len(real) > 1 else rows.shape
        x = rows.reshape(real if is_real else axes)

        def of_the_expert(step: Step) -> Tensor:
            is_stacked = step not in self._varying and len(step.shape) > 2
            if index is None or not is_stacked or step.shape[0] != stack:
                return value(step)
            return value(step)[index : index + 1]

        def varied(step: Step) -> Tensor:
            if step.index is not None:
                return value(step.parents[0])
            if step.kind is Kind.SHAPE and not is_real and step.dtype == step.parents[0].dtype:
                return value(step.parents[0]).reshape(_axes(step.shape, self._tokens))
            if step.name == "expand" and len(step.shape) == len(step.parents[0].shape):
                sizes = zip(step.shape, step.parents[0].shape, strict=True)
                return value(step.parents[0]).expand(*(-1 if n == m else n for n, m in sizes))
            if step is self._product and (offs := step.arguments[1].get("offs")) is not None:
                ends = torch.arange(offs.size, dtype=offs.dtype, device=rows.device)
                return self._made(step, value, offs=(ends >= (index or 0)).to(ends) * len(rows))
            return self._made(step, of_the_expert)

        value = self._values({self._start: x.mT if self._is_transposed else x}, varied)
        return value(self._end)

    def exactly(
        self, rows: Tensor, others: Mapping[Step, Tensor], end: Step | None = None
    ) -> Tensor:
        """With all the real shapes and indices, and with other values for some constants."""
        real = self._start.shape
        x = rows.reshape(*real[:-2], real[-1], -1).mT if self._is_transposed else rows.reshape(real)
        given = {**others, self._start: x}
        value: _Value = self._values(given, lambda step: self._made(step, value))
        return value(end or self._end)

    def _values(self, values: dict[Step, Tensor], varied: _Value) -> _Value:
        def value(step: Step) -> Tensor:
            if step not in values:
                if step in self._varying:
                    values[step] = varied(step)
                elif step.function and step.requires_grad:
                    values[step] = self._made(step, value)  # for a graph that keeps its tensors
                else:
                    values[step] = self.value(step)
            return values[step]

        return value

    def _made(self, step: Step, value: Any, **others: Tensor) -> Tensor:
        args, kwargs = step.arguments
        args, kwargs = pytree.map_leaves(
            lambda each: value(each) if isinstance(each, Step) else each,
            (args, {name: each for name, each in kwargs.items() if name not in others}),
        )
        if step.is_in_place and not isinstance(step.function, Writer):
            args = args[0].clone(), *args[1:]
        # Where each token had a matrix of its own, all now have the same.
        function: Any = torch.matmul if step.name == "bmm" and not kwargs else step.function
        with torch.set_grad_enabled(step.has_grad and torch.is_grad_enabled()):
            return pytree.tensors_in(function(*args, **kwargs, **others))[step.place]


def _axes(shape: torch.Size, tokens: Collection[int]) -> tuple[int, ...]:
    """That shape, for any number of tokens."""
    counts = itertools.accumulate(shape, lambda a, b: a * b)
    last = next((axis for axis, count in enumerate(counts) if count in tokens), 0)
    return (1,) * last + (-1,) * bool(shape) + tuple(shape[last + 1 :])
