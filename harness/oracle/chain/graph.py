"""A chain's dataflow, with every rounding that an implementation may or may not do.

A node has one or more *forms*, such as rounded and not, and a step has a form for each
combination of its inputs' forms. A `Use` settles on one. So each use of an intermediate may see
its own form, as it does when a compiler recomputes a value in one kernel and loads it in another.
"""

import itertools
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

SIGNS = (0, -1, 1)
# An "edge" is a library's way with a NaN or a very small scale, and an "exception" is one copy's
# own way. A "rare" choice has too many options to try before the usual ones have failed.
# So has one that says which inner value of an activation a compiler has "stored".
# A compiler that rounds one amax "apart" for its two factors does so for most.
Kind = Literal["usual", "apart", "edge", "exception", "rare", "stored"]


class Choice(NamedTuple):
    """One freedom. Option 0 is what an eager library with fused kernels does."""

    name: str
    options: int
    kind: Kind = "usual"
    usually_as: str = ""  # the name of another choice, with the same options


Picks = Mapping[Choice, int]


@dataclass(frozen=True)
class Reading:
    """One way to evaluate a chain."""

    picks: Picks = field(default_factory=dict)
    sign: int = 0  # every inexact step errs by its bound: 1 away from zero, -1 toward it
    loose_ties: bool = False  # scales that round by block then break their ties by `sign` too
    draw: int | None = None  # of stochastic rounding. None gives its expectation
    unquantised: bool = False  # and unrounded
    left_out: str | None = None  # the one copy that is not quantised
    evaluated: dict[tuple["Node", int], Any] = field(default_factory=dict, init=False)


class Node(ABC):
    forms: int
    choices: tuple[Choice, ...]  # all that it depends on, upstream first
    copies: tuple[str, ...]  # the same for the copies that are rounded to nearest
    random: bool

    @abstractmethod
    def at(self, reading: Reading, form: int = 0) -> Any: ...


class Constant(Node):
    forms, choices, copies, random = 1, (), (), False

    def __init__(self, value: Tensor) -> None:
        self._value = value.double()

    def at(self, reading: Reading, form: int = 0) -> Tensor:
        return self._value


class Step(Node):
    """`function(*inputs)` in float64, or `function(option, *inputs)` where it has options.

    `error(result, *inputs)` bounds what float32 arithmetic or the accumulator adds to that.
    Inputs that one program makes on several ranks are all `in_one_form`.
    """

    _SPARE = 4  # results kept beside one for each form

    def __init__(
        self,
        function: Callable[..., Any],
        *inputs: Node,
        options: Sequence[Hashable] = (),
        error: Callable[..., Tensor] | None = None,
        in_one_form: bool = False,
    ) -> None:
        self._function, self._inputs, self._error = function, inputs, error
        own: list[tuple[Hashable, ...]] = [(option,) for option in options] or [()]
        each = [range(node.forms) for node in inputs]
        theirs = zip(*each, strict=True) if in_one_form else itertools.product(*each)
        self._forms = list(itertools.product(own, theirs))
        self._known: OrderedDict[Hashable, tuple[Any, list[Any]]] = OrderedDict()
        self.forms = len(self._forms)
        self.choices = tuple(dict.fromkeys(c for node in inputs for c in node.choices))
        self.copies = tuple(dict.fromkeys(c for node in inputs for c in node.copies))
        self.random = any(node.random for node in inputs)

    def at(self, reading: Reading, form: int = 0) -> Any:
        if (self, form) not in reading.evaluated:
            reading.evaluated[self, form] = self._look_up(reading, form)
        return reading.evaluated[self, form]

    def _look_up(self, reading: Reading, form: int) -> Any:
        option, forms = self._forms[form]
        values = [node.at(reading, f) for node, f in zip(self._inputs, forms, strict=True)]
        key = option, self._affected_by(reading), *map(id, values)
        if key not in self._known:
            # Most choices change nothing. Returning the earlier object spares all that follows.
            result = self._compute(reading, option, values)
            result = next((r for r, _ in self._known.values() if self._equal(r, result)), result)
            self._known[key] = result, values  # which keeps their ids in use
            if len(self._known) > self.forms + self._SPARE:
                self._known.popitem(last=False)
        self._known.move_to_end(key)
        return self._known[key][0]

    def _affected_by(self, reading: Reading) -> Hashable:
        return self._error and reading.sign

    def _compute(self, reading: Reading, option: tuple[Any, ...], values: list[Any]) -> Any:
        result = self._function(*option, *values)
        if self._error is None or not reading.sign:
            return result
        return result + reading.sign * self._error(result, *values).copysign(result)

    def _equal(self, first: Any, second: Any) -> bool:
        return torch.equal(first, second) if isinstance(first, Tensor) else bool(first == second)


class Option(Node):
    """One of `options`, the same wherever it has this name, unless an `exception` is made."""

    forms, copies, random = 1, (), False

    def __init__(
        self, name: str, kind: Kind, options: Sequence[object], exception: str = ""
    ) -> None:
        self._options, self._choice = options, Choice(name, len(options), kind)
        own: Kind = "exception" if kind == "edge" else kind
        self._exception = Choice(f"{name} in {exception}", len(options) + 1, own)
        choices = (self._choice, self._exception) if exception else (self._choice,)
        self.choices = choices if len(options) > 1 else ()

    def at(self, reading: Reading, form: int = 0) -> Any:
        own = reading.picks.get(self._exception, 0)
        return self._options[own - 1 if own else reading.picks.get(self._choice, 0)]


class _Chosen(Node):
    def __init__(self, node: Node, choice: Choice) -> None:
        self._node, self._choice = node, choice
        self.forms, self.copies, self.random = 1, node.copies, node.random
        self.choices = (*node.choices, choice) if choice.options > 1 else node.choices


class Use(_Chosen):
    """The one form that this use of `node` sees."""

    def __init__(self, name: str, node: Node, usually_as: str = "") -> None:
        super().__init__(node, Choice(name, node.forms, usually_as=usually_as))

    def at(self, reading: Reading, form: int = 0) -> Any:
        return self._node.at(reading, reading.picks.get(self._choice, 0))


class Again(_Chosen):
    """A second use, which may differ from the `first` in the value's last rounding.

    That rounding is the last step's own option, so it divides the forms into two halves.
    """

    def __init__(self, name: str, first: Use) -> None:
        super().__init__(first, Choice(name, 2, "apart"))
        self._first = first

    def at(self, reading: Reading, form: int = 0) -> Any:
        if not reading.picks.get(self._choice, 0):
            return self._first.at(reading)
        node, form = self._first._node, reading.picks.get(self._first._choice, 0)
        return node.at(reading, (form + node.forms // 2) % node.forms)


class BeforeStoring(Node):
    """As the kernel that stores an activation's inner values may see it: with those unrounded."""

    def __init__(self, name: str, node: Node) -> None:
        self._node, self._loads = node, Choice(f"{name} loads", 2, "rare")
        self.forms, self.copies, self.random = node.forms, node.copies, node.random
        has_any = any(choice.kind == "stored" for choice in node.choices)
        self.choices = (*node.choices, self._loads) if has_any else node.choices

    def at(self, reading: Reading, form: int = 0) -> Any:
        others = {c: option for c, option in reading.picks.items() if c.kind != "stored"}
        if len(others) < len(reading.picks) and not reading.picks.get(self._loads):
            reading = replace(reading, picks=others)
        return self._node.at(reading, form)


class Pinned(_Chosen):
    """A value whose error is searched for and not bounded, since it would move every code."""

    def __init__(self, name: str, node: Node) -> None:
        super().__init__(node, Choice(name, len(SIGNS)))

    def at(self, reading: Reading, form: int = 0) -> Any:
        sign = SIGNS[reading.picks.get(self._choice, 0)]
        return self._node.at(reading if sign == reading.sign else replace(reading, sign=sign))
