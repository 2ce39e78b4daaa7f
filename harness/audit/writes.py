"""Kernels that write into their arguments, as functions that a tape can record and call again.

They are Triton's launches, and custom operators that return nothing.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.grids import lies_on_a_grid
from quantcheck.harness.audit.layers import bits_of
from quantcheck.harness.audit.origins import Origins
from quantcheck.harness.audit.tape import Kind, Step, Tape
from quantcheck.harness.compat import pytree

Again = Callable[[Sequence[Tensor]], object]  # runs a kernel with others in its tensors' places

NO_ROLE = "kernel_"  # the name of a step that neither casts nor measures
_ALLOCATION = re.compile("(new_)?(empty|zeros)(_like|_strided)?")
_VIEWS = (Kind.SHAPE, Kind.LAYOUT, Kind.TRANSPOSE, Kind.INDEX)
_OTHER_VIEWS = ("permute", "narrow", "as_strided")
_COMPARED_BYTES = 2**26  # of a tensor that the model holds. A larger one is a cache
_REDUCED = 8  # values at least, for each scale


class Layout(NamedTuple):
    """A kernel is given its tensors' strides as plain numbers, so those must stay."""

    size: int  # of its storage, in bytes
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        place = tensor.untyped_storage().nbytes(), int(tensor.storage_offset())
        return cls(*place, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def over(self, other: Tensor) -> Tensor:
        view = other.new_empty(0, dtype=self.dtype)
        return view.set_(other.untyped_storage(), self.offset, self.shape, self.strides)

    def holding(self, values: Tensor | None) -> Tensor:
        tensor = self.over(torch.zeros(self.size, dtype=torch.uint8, device=self.device))
        return tensor if values is None else tensor.copy_(values.detach())


@dataclass(frozen=True)
class Writer:
    """It takes the tensors that its kernel reads, and returns new ones for those that it writes."""

    again: Again
    places: Sequence[int]  # of each argument among the distinct tensors
    layouts: Sequence[Layout]
    read: Sequence[int]
    written: Sequence[int]

    def __call__(self, *read: Tensor) -> list[Tensor]:
        given, tensors = dict(zip(self.read, read, strict=True)), list[Tensor]()
        for place, layout in enumerate(self.layouts):
            each = None if place in self.written else given[place]
            is_usable = each is not None and each.stride() == layout.strides
            tensors.append(given[place] if is_usable else layout.holding(given.get(place)))
        self.again([tensors[place] for place in self.places])
        return [tensors[place] for place in self.written]


class Write(NamedTuple):
    """As a call of a function."""

    function: Callable[..., object]
    name: str
    args: Sequence[Tensor]
    result: Tensor | Sequence[Tensor]


class Writes:
    """Of one kernel. It is made before that runs."""

    def __init__(
        self,
        tape: Tape,
        origins: Origins,
        arguments: Sequence[Tensor],
        declared: Sequence[Tensor] | None = None,
    ) -> None:
        """Where nothing has `declared` what it writes, that shows in the values."""
        places = {id(each): each for each in arguments}
        self._tensors, self._origins = list(places.values()), origins
        self._places = [list(places).index(id(each)) for each in arguments]
        self._steps = [list(_viewed(tape.step_of(each))) for each in self._tensors]
        self._written: set[int] = set()
        self._before: dict[int, Tensor] = {}
        for place, (tensor, steps) in enumerate(zip(self._tensors, self._steps, strict=True)):
            is_compared = steps[0].reach or tensor.nbytes < _COMPARED_BYTES
            if declared is not None:
                self._written |= {place for each in declared if each is tensor}
            elif _is_new(steps) and "empty" in steps[-1].name:  # it may hold an earlier result
                self._written.add(place)
            elif _is_new(steps) or (is_compared and not origins.behind(tensor)):
                self._before[place] = bits_of(tensor).clone()

    def calls(self, again: Again) -> Iterator[Write]:
        """The kernel's, and a view for each tensor that it has filled through another."""
        tensors, before = self._tensors, self._before
        changed = {p for p, bits in before.items() if not torch.equal(bits_of(tensors[p]), bits)}
        if not (written := sorted(self._written | changed or self._rewritten(again))):
            return
        others = [place for place in range(len(tensors)) if place not in written]
        read = sorted([*others, *(place for place in written if self._is_updated(place, others))])
        writer = Writer(again, self._places, list(map(Layout.of, tensors)), read, written)
        given, results = [tensors[p] for p in read], [tensors[p] for p in written]
        has_an_input = any(self._steps[place][0].reach for place in read)
        is_a_layers = has_an_input and any(self._is_a_weight(each) for each in given)
        name = NO_ROLE if is_a_layers or not given else _role(given, results)
        bases = [(tensors[p], step.alive()) for p in written for step in self._steps[p][1:]]
        yield Write(writer, name, given, results[0] if len(results) == 1 else results)
        for view, base in bases:
            if base is not None and _memory_of(base) == _memory_of(view):
                yield Write(functools.partial(Layout.over, Layout.of(base)), "view", [view], base)

    def _is_a_weight(self, tensor: Tensor) -> bool:
        return tensor.squeeze().dim() > 1 and bool(self._origins.behind(tensor))

    def _is_updated(self, place: int, others: Sequence[int]) -> bool:
        """In place. Otherwise what it held before is of no account."""
        size, rest = self._tensors[place].numel(), [self._tensors[each] for each in others]
        has_a_source = any(2 * each.numel() >= size or self._is_a_weight(each) for each in rest)
        return not (has_a_source or _is_new(self._steps[place]))

    def _rewritten(self, again: Again) -> set[int]:
        """Buffers of the model's that held its result already, from an earlier call."""
        held = (place for place in self._before if not self._steps[place][0].reach)
        ones = {
            place: Layout.of(tensor).holding(torch.ones_like(tensor))
            for place in held
            if (tensor := self._tensors[place]).is_floating_point() and all(tensor.stride())
        }
        if ones:
            again([ones.get(place, self._tensors[place]) for place in self._places])
        return {place for place, tensor in ones.items() if (tensor.float() != 1).any()}


def repeater(operator: Callable[..., object], args: Any, kwargs: Any) -> Again:
    blank = pytree.map_tensors(lambda _: torch.empty(0), (args, kwargs))

    def again(tensors: Sequence[Tensor]) -> object:
        left = iter(tensors)
        args, kwargs = pytree.map_tensors(lambda _: next(left), blank)
        return operator(*args, **kwargs)

    return again


def encodes(args: Any, result: Any) -> bool:
    """Of an operator that returns its results, and whose name does not say so."""
    given, results = pytree.tensors_in(args), pytree.tensors_in(result)
    is_narrow = bool(given and results) and max(results, key=Tensor.numel).itemsize == 1
    return is_narrow and _role(given, results) == "quantise_"


def _viewed(step: Step) -> Iterator[Step]:
    """With the steps of which it may be a view."""
    yield step
    if step.parents and (step.kind in _VIEWS or step.name in _OTHER_VIEWS):
        yield from _viewed(step.parents[0])


def _memory_of(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


def _is_new(steps: Sequence[Step]) -> bool:
    return bool(steps[-1].function and _ALLOCATION.fullmatch(steps[-1].name))


def _role(given: Sequence[Tensor], results: Sequence[Tensor]) -> str:
    """The name of a function that does the same in place. A kernel's own may be anything."""
    before, after = (max(each, key=Tensor.numel) for each in (given, results))
    is_wide, stays_wide = (t.is_floating_point() and t.itemsize > 1 for t in (before, after))
    if not is_wide:
        return "dequantise_" if stays_wide and after.numel() >= before.numel() else NO_ROLE
    if _REDUCED * after.numel() <= before.numel():
        return "amax_" if stays_wide else NO_ROLE
    if not stays_wide:
        return "quantise_"
    width = max(before.shape, after.shape, (1,), key=len)[-1]
    if before.numel() != after.numel() or not lies_on_a_grid(after.reshape(-1, width)):
        return NO_ROLE
    only_moves = before is not after and lies_on_a_grid(before.reshape(-1, width))
    return NO_ROLE if only_moves else "quantise_"
