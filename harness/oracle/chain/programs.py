"""Elementwise operators that a subject was seen to run, and running them again on other values."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

# "stepwise" is eager mode on a GPU, and "compiled" rounds only what it stores.
Style = Literal["exact", "eager", "stepwise", "compiled"]
CAST = "_to_copy.default"
_STEPWISE: Mapping[str, Callable[..., Tensor]] = {
    "sigmoid_backward.default": lambda grad, y: grad * (1 - y) * y,
    "tanh_backward.default": lambda grad, y: grad * (1 - y * y),
}


class Ref(NamedTuple):
    position: int  # of the instruction whose result it is


class Scalar(NamedTuple):
    """A tensor of one element."""

    value: float
    dtype: torch.dtype
    dims: int  # with any, it promotes the other operand


class Instruction(NamedTuple):
    dtype: torch.dtype  # of its result
    operator: str = ""  # ATen's, such as "mul.Tensor". With none, its result comes from elsewhere
    args: tuple[Any, ...] = ()
    kwargs: tuple[tuple[str, Any], ...] = ()

    @property
    def sources(self) -> list[int]:
        return [arg.position for arg in self.args if isinstance(arg, Ref)]

    @property
    def rounds(self) -> bool:
        narrow = self.dtype.is_floating_point and self.dtype.itemsize == 2
        return narrow and bool(self.operator)

    def run(self, known: Mapping[int, Tensor], style: Style) -> Tensor:
        def given(arg: Any) -> Any:
            if isinstance(arg, Scalar):
                return held(
                    torch.full([1] * arg.dims, arg.value, dtype=arg.dtype), arg.dtype, style
                )
            return known[arg.position] if isinstance(arg, Ref) else arg

        args, (name, overload) = list(map(given, self.args)), self.operator.split(".")
        if self.operator == CAST:
            return cast(Tensor, args[0])
        if style == "stepwise" and self.operator in _STEPWISE:
            return _STEPWISE[self.operator](*args)
        if name.endswith("_"):
            args[0] = args[0].clone()
        operator = getattr(getattr(torch.ops.aten, name), overload)
        return cast(Tensor, operator(*args, **dict(self.kwargs)))


def held(values: Tensor, dtype: torch.dtype, style: Style) -> Tensor:
    wide = {"exact": torch.float64, "compiled": torch.float32}.get(style, dtype)
    return values.to(wide if dtype.is_floating_point else dtype)


class Program(NamedTuple):
    """A function of the results at `inputs`. Its value is the last instruction's."""

    inputs: tuple[int, ...]
    instructions: tuple[tuple[int, Instruction], ...]  # by position, the inputs' too

    def __call__(self, style: Style, *values: Tensor, stored: Collection[int] = ()) -> Tensor:
        known = dict(zip(self.inputs, values, strict=True))
        for position, each in self.instructions:
            given = position in self.inputs
            result = known[position] if given else each.run(known, style)
            result = result.to(each.dtype) if position in stored else result
            known[position] = held(result, each.dtype, style)
        return known[position].double()

    @property
    def inner_roundings(self) -> set[int]:
        return {at for at, each in self.instructions[:-1] if each.rounds} - set(self.inputs)


class Listing:
    """A call's instructions, in order."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._instructions = instructions
        self._ancestors: list[set[int]] = []  # each with its own position
        for position, each in enumerate(instructions):
            self._ancestors.append({position}.union(*(self._ancestors[s] for s in each.sources)))

    def input_choices(self, count: int) -> Iterator[tuple[int, ...]]:
        """One value that goes through 16-bit operators, and others that are combined with it."""
        floats = [at for at, each in enumerate(self._instructions) if each.dtype.is_floating_point]
        for first in floats:
            later = self._after(first)
            rounding = [self._instructions[at] for at in later if self._instructions[at].rounds]
            if len(rounding) > 1 and any(each.operator != CAST for each in rounding):
                beside = set(floats) & set().union(*(self._ancestors[at] for at in later))
                others = sorted(beside - {*later, *self._ancestors[first]})
                yield from ((first, *rest) for rest in itertools.permutations(others, count - 1))

    def results(self, given: Mapping[int, Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Of each instruction that follows from `given` alone, in exact arithmetic."""
        known = dict(given)
        for position in sorted(set().union(*map(self._after, given)) - given.keys()):
            each = self._instructions[position]
            if all(source in known for source in each.sources):
                known[position] = held(each.run(known, "exact"), each.dtype, "exact")
                yield position, known[position]

    def program(self, inputs: tuple[int, ...], result: int) -> Program:
        needed = [result]
        for position in needed:
            sources = () if position in inputs else self._instructions[position].sources
            needed += [source for source in dict.fromkeys(sources) if source not in needed]
        return Program(inputs, tuple((at, self._instructions[at]) for at in sorted(needed)))

    def _after(self, position: int) -> list[int]:
        later = range(position + 1, len(self._instructions))
        return [at for at in later if position in self._ancestors[at]]
