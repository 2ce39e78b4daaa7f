"""Eager calls that find the state outside a function, and how far it can be put back.

Not all of it can: a flag may say that an operator has been registered. So each start is tried
before it is used, and the last of them is where the calls have really left the library.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from quantcheck.harness.compat import pytree
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.execution.module.contents import Item, Kind
from quantcheck.harness.execution.module.instance import ModuleInstance
from quantcheck.harness.execution.module.named import Named
from quantcheck.harness.execution.module.outside import Outside
from quantcheck.harness.execution.module.saved_state import Place, Saved, Variable
from quantcheck.harness.execution.module.snapshots import widened

_NOISE = 0.1  # of a norm: between eager runs, only a clock or a random draw moves a tensor so far


@contextlib.contextmanager
def rehearsed(function: Callable[..., Any], calls: Sequence[Call]) -> Iterator[Iterator[Outside]]:
    """Each of the starts is in place once it is taken. The first is also what the caller keeps."""
    rehearsal, taken = _Rehearsal(function, calls), list[Saved]()

    def starts() -> Iterator[Outside]:
        for start, outside in rehearsal.starts():
            taken.append(start)
            yield outside

    try:
        yield starts()
    finally:
        for start in taken[:1]:
            start.restore()


class _Moment(NamedTuple):
    saved: Saved
    items: dict[str, list[Item]]  # by root
    values: dict[str, Any]  # by path
    # What a call has changed even when it was made again: places, and paths with a new object.
    changing: frozenset[Place] = frozenset()
    rebound: frozenset[str] = frozenset()

    def copies(self, path: str) -> list[Tensor]:
        """Of the tensor there, as it then was."""
        kept = (self.saved.places.get(place) for place in _places_of(self.values.get(path)))
        return [widened(each.content).double() for each in kept if each]


class _Rehearsal:
    def __init__(self, function: Callable[..., Any], calls: Sequence[Call]) -> None:
        self._function, self._calls = function, calls
        self._near: set[Place] = set()  # what an instance puts back and compares by itself
        self._named = Named(self._near)
        self._instances: list[ModuleInstance] = []  # a cache may know their modules by `id`

    def starts(self) -> Iterator[tuple[Saved, Outside]]:
        try:
            end = self._each_twice(self._named.watching)
        except Exception:  # the assertion's own calls raise it, unless only compiled code can run
            yield Saved(), Outside()
            return
        cold, warm = self._named.at_first, end.saved
        # Ranks must make the same calls, though only one of them may have warned of something.
        in_step = dist.is_available() and dist.is_initialized()
        candidates = [warm | cold.only(end.changing)]  # what was done only once stays done
        if cold.changed_in(warm) - end.changing and not in_step:
            candidates.insert(0, warm | cold)
        for start in candidates:
            if again := self._repeated(start, end):
                start.restore()
                yield start, self._outside(end, again)
                if in_step or not start.changed_in(warm):
                    return
        warm.restore()
        yield warm, self._outside(end, None)

    def _each_twice(self, watching: Callable[[], Any]) -> _Moment:
        self._instances.append(instance := ModuleInstance(self._function))
        staged = [(instance.stage(args), instance.stage(args)) for args in self._calls]
        self._near.update(instance.save().places)

        def after(args: Call) -> _Moment:
            torch.manual_seed(0)
            with watching():
                instance.step(args)
            self._named.add_new_variables()
            return self._now()

        changing, rebound = set[Place](), set[str]()
        with instance.turn():
            for once, twice in (map(after, pair) for pair in staged):
                changing |= once.saved.changed_in(twice.saved)
                rebound |= {p for p, v in twice.values.items() if v is not once.values.get(p)}
        return twice._replace(changing=frozenset(changing), rebound=frozenset(rebound))

    def _now(self) -> _Moment:
        roots = self._named.roots
        items = {root: list(Outside({root: each}).items()) for root, each in roots.items()}
        flat = [item for each in items.values() for item in each]
        far = (item for item in flat if (id(item.value), None) not in self._near)
        saved = Saved(far, variables=roots.values())
        values = {item.path: item.value for item in flat}
        return _Moment(saved.only(saved.places.keys() - self._near), items, values)

    def _repeated(self, start: Saved, end: _Moment) -> _Moment | None:
        """Where the calls end from this start, if they do again all that it has undone."""
        start.restore()
        try:
            again = self._each_twice(contextlib.nullcontext)
        except Exception:
            return None
        redone = start.changed_in(end.saved) <= start.changed_in(again.saved)
        return again if redone and end.values.keys() <= again.values.keys() else None

    def _outside(self, end: _Moment, again: _Moment | None) -> Outside:
        """With the start in place. A variable that nothing has changed counts for its tensors."""
        start, changed = self._now(), end.changing | self._named.at_first.changed_in(end.saved)
        roots, required, optional, counters = {}, set[str](), {}, dict[str, object]()
        for root, items in end.items.items():
            variable = self._named.roots[root]
            compared = [i for i in items if self._is_compared(variable, i, start, end, again)]
            for path, value, _, _ in compared:
                first = start.values.get(path)
                goes_on = path in end.rebound or not end.changing.isdisjoint(_places_of(value))
                if type(value) is int:
                    counters |= {path: first} if goes_on else {}
                elif goes_on or value is first:
                    required.add(path)
                else:
                    optional[path] = first
            holders = Saved((i for i in items if i.kind is Kind.HOLDER), variables=[variable])
            places = {*holders.places, *(p for item in items for p in _places_of(item.value))}
            if compared or not changed.isdisjoint(places):
                roots[root] = variable
        return Outside(roots, frozenset(required), optional, counters)

    def _is_compared(
        self, variable: Variable, item: Item, start: _Moment, end: _Moment, again: _Moment | None
    ) -> bool:
        """Not if eager mode itself does not repeat it."""
        path, value, named = item.path, item.value, self._named
        as_at_start = value is start.values.get(path)
        if item.kind is not Kind.TENSOR:
            number = type(value) in (int, float) and variable.name not in named.in_subclasses
            return number and not as_at_start and again is not None and value == again.values[path]
        if variable.place in self._near or (id(value), None) in self._near:
            return False
        # A workspace that the calls have made holds whatever was in its memory.
        workspace = variable.name in named.beside_an_allocation and path not in end.rebound
        return as_at_start or (not workspace and (again is None or _alike(end, again, path)))


def _places_of(value: object) -> list[Place]:
    parts = pytree.inner_tensors(value).values() if isinstance(value, Tensor) else [value]
    return [(id(part), None) for part in parts]


def _alike(first: _Moment, second: _Moment, path: str) -> bool:
    if not isinstance(first.values[path], Tensor):
        return True
    ours, theirs = first.copies(path), second.copies(path)
    return [t.shape for t in ours] == [t.shape for t in theirs] and not any(
        (a - b).norm() > _NOISE * a.norm() for a, b in zip(ours, theirs, strict=True)
    )
