"""The latest calls of torch's functions, as a graph from each tensor back to its arguments."""

import contextlib
import functools
import heapq
import itertools
import re
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from quantcheck.harness.audit.layers import joined
from quantcheck.harness.compat import pytree

_MOST_STEPS, _MOST_BYTES = 512, 2**26  # beyond which a value lasts only while the model holds it
_IN_PLACE = re.compile(r"[^_]_$|^__i(add|sub|mul|truediv|div|and|or|xor|[lr]shift)__$")
_TO_PYTHON = ("item", "tolist", "__float__")


class Kind(Enum):
    """By the function's name, without its underscores."""

    SHAPE = "view|reshape|flatten|unflatten"
    LAYOUT = "(view|reshape)_as|(un)?squeeze|contiguous|clone|detach|data"
    TRANSPOSE = "t|T|mT|transpose"
    CAST = "to|type|type_as|float|half|bfloat16|double|int|long|char|byte"
    CLAMP = "clamp|clip|clamp_m(in|ax)|nan_to_num"
    SCALE = "[ir]?(mul|div|truediv)|multiply|divide|true_divide|ldexp"
    SHIFT = "[ir]?(add|sub)"
    ROUND = "round|floor|ceil|trunc|bucketize|searchsorted|argmin"
    EXTREME = "a?max|a?min|aminmax"
    INDEX = "getitem|index_select"
    GEMM = "(bi)?linear|einsum|tensordot|inner|r?matmul|(add)?(mm|mv)|.*(bmm|_mm|_mm_.*)"
    QUANTISE = ".*quant.*"
    OTHER = ".*"

    @staticmethod
    @functools.cache
    def of(name: str) -> "Kind":
        return next(each for each in Kind if re.fullmatch(each.value, name.strip("_")))


@dataclass(eq=False)
class Step:
    """One tensor, and the call that gave it. A root has no `function`."""

    order: int
    shape: torch.Size
    dtype: torch.dtype
    alive: Callable[[], Tensor | None]
    reach: int  # the largest tensor behind it that is not made of the model's own alone
    name: str = ""  # of its function, or of a root that the model holds
    function: Any = None
    arguments: Any = ((), {})  # with steps in the place of tensors
    parents: tuple["Step", ...] = ()
    place: int = 0  # among the call's results
    has_grad: bool = False  # autograd was on
    requires_grad: bool = False
    inner: Sequence["Step"] = ()  # of an `autograd.Function`
    kept: Tensor | None = field(default=None, repr=False)
    was_read: bool = False  # Python has taken a number from it, or from what follows from it

    @property
    def kind(self) -> Kind:
        return Kind.of(self.name) if self.function else Kind.OTHER

    @property
    def size(self) -> int:
        return self.shape.numel()

    @property
    def measures(self) -> bool:
        """Whether it may take a scale from its values."""
        return self.kind in (Kind.EXTREME, Kind.QUANTISE)

    @property
    def is_in_place(self) -> bool:
        return bool(_IN_PLACE.search(self.name))

    @property
    def index(self) -> Any:
        """Where it takes some rows of a tensor that comes from a call, as for an expert."""
        args = self.arguments[0]
        if self.kind is not Kind.INDEX or not args[0].reach or len(args[0].shape) != 2:
            return None
        if self.name == "index_select":
            return args[2] if len(args) == 3 and args[1] == 0 else None
        index = args[1]
        if isinstance(index, tuple):
            index = index[0] if index[1:] in ((), (slice(None),), (...,)) else None
        is_rows = isinstance(index, slice) or (isinstance(index, Step) and len(index.shape) == 1)
        return index if is_rows else None

    @property
    def sources(self) -> tuple["Step", ...]:
        """Of its values."""
        return self.parents if self.index is None else self.parents[:1]

    def behind(self, cut: "Step | None" = None) -> list["Step"]:
        """With itself, in the order of the calls."""
        found, left = {self}, [self]
        while left:
            if (step := left.pop()) is not cut:
                left += (new := set(step.sources) - found)
                found |= new
        return sorted(found, key=lambda each: each.order)

    def stretches(self) -> Iterator[tuple["Step", list["Step"]]]:
        """Backwards, each tensor through which all its large sources go, and the steps after it."""
        front, between = [(-self.order, self)], list[Step]()
        while front:
            step = heapq.heappop(front)[1]
            if between and not front:
                yield step, between[::-1]
                between = []
            if not step.function:
                return
            between.append(step)
            for each in step.sources:
                if 2 * each.reach >= self.size and (-each.order, each) not in front:
                    heapq.heappush(front, (-each.order, each))


def _with_items(tensor: Tensor, index: Any, values: Any) -> Tensor:
    tensor[index] = values
    return tensor


def opened(steps: Iterable[Step]) -> Iterator[Step]:
    """With what each `autograd.Function` does in its place."""
    for step in steps:
        yield from opened(step.inner) if step.inner else [step]


class Tape:
    def __init__(
        self, model: nn.Module, is_a_weight: Callable[[Tensor], object] = lambda _: False
    ) -> None:
        self._is_a_weight, self._orders = is_a_weight, itertools.count()
        self._steps = WeakIdKeyDictionary()
        self._recent, self._bytes = OrderedDict[Step, int](), 0
        self._kept = OrderedDict[Step, int]()
        self._inner: list[Step] | None = None
        self._names = {
            id(each): (joined(prefix, name), each)
            for prefix, module in model.named_modules()
            for name, each in (
                *vars(module).items(),
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            )
            if isinstance(each, Tensor)
        }

    def step_of(self, tensor: Tensor) -> Step:
        found: Step | None = self._steps.get(tensor)
        if found is None:
            name, _ = self._names.get(id(tensor), ("", None))
            found = self._new(tensor, 0 if name or self._is_a_weight(tensor) else tensor.numel())
            found.name = name
            if not (name or found.reach):  # a view or a copy, which lasts as long as its users do
                found.kept = tensor
                del self._steps[tensor]
        return found

    @contextlib.contextmanager
    def inside(self) -> Iterator[list[Step]]:
        """The steps of an `autograd.Function`."""
        outer, self._inner = self._inner, []
        try:
            yield self._inner
        finally:
            self._inner = outer

    def record(
        self,
        function: Any,
        name: str,
        args: Any,
        kwargs: Any,
        result: Any,
        inner: Sequence[Step] = (),
    ) -> None:
        if name == "__setitem__":
            function, name, result = _with_items, "with_items_", args[0]
        if name not in _TO_PYTHON and not pytree.tensors_in(result):
            return
        call = pytree.map_tensors(self.step_of, (args, kwargs))
        parents = tuple(dict.fromkeys(s for s in pytree.leaves(call) if isinstance(s, Step)))
        if name in _TO_PYTHON and parents[0].dtype.is_floating_point:
            for each in parents[0].behind():
                each.was_read = True
        reach = max((each.reach for each in parents), default=0)
        for place, tensor in enumerate(pytree.tensors_in(result)):
            if (same := self._steps.get(tensor)) in parents:
                if not _IN_PLACE.search(name):
                    continue
                if same.function or same.reach:
                    same.alive, same.kept = type(None), None
            elif self._is_a_weight(tensor):
                continue
            step = self._new(tensor, reach and max(reach, tensor.numel()))
            step.name, step.function, step.arguments, step.parents = name, function, call, parents
            step.place, step.has_grad, step.inner = place, torch.is_grad_enabled(), inner
            # A result is not yet part of the graph while its `forward` runs.
            joins = bool(inner) and any(t.requires_grad for t in pytree.tensors_in((args, kwargs)))
            step.requires_grad = tensor.requires_grad or (joins and step.has_grad)
            if self._inner is not None:
                self._inner.append(step)

    def forget(self, tensor: Tensor) -> None:
        """Where it came from, so that it is a root for later steps."""
        self._steps.pop(tensor, None)

    def keep(self, steps: Sequence[Step]) -> None:
        """For longer, since one quantised input may go to many experts."""
        for step in steps:
            for held in (self._recent, self._kept):
                if step in held:
                    held.move_to_end(step)

    def _new(self, tensor: Tensor, reach: int) -> Step:
        shape = torch.Size([tensor.numel()]) if tensor.is_nested else tensor.shape
        step = Step(next(self._orders), shape, tensor.dtype, weakref.ref(tensor), reach)
        self._steps[tensor] = step
        if reach:
            self._recent[step] = self._kept[step] = size = tensor.numel() * tensor.itemsize
            step.kept, self._bytes = tensor, self._bytes + size
        while self._bytes > _MOST_BYTES or len(self._kept) > _MOST_STEPS:
            old, size = self._kept.popitem(last=False)
            old.kept, self._bytes = None, self._bytes - size
        if len(self._recent) > _MOST_STEPS:
            old, _ = self._recent.popitem(last=False)
            old.name, old.function, old.arguments, old.parents = "", None, ((), {}), ()
        return step

    def close(self) -> None:
        for step in self._kept:
            step.kept = None
