"""The contexts that turn quantisation on."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.autograd import set_multithreading_enabled
from torch.compiler import is_compiling

from quantcheck.reference_impl.compat import at_end_of_backward, backward_pass_id, eager_only
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer, advance, end_step
from quantcheck.reference_impl.recipes import NAMED_RECIPES, Recipe
from quantcheck.reference_impl.settings import Override

_Joined = dict[int, tuple[DelayedQuantizer, str]]  # by `id`, each with its group of ranks


@dataclass
class DelayedRegion:
    """The delayed quantisers used inside one outermost `autocast`, which update together."""

    forward: _Joined = field(default_factory=dict)
    backward: _Joined = field(default_factory=dict)

    def join(self, quantizer: DelayedQuantizer, group: str, *, backward: bool) -> None:
        (self.backward if backward else self.forward)[id(quantizer)] = quantizer, group

    def update_backward(self) -> None:
        _update(self.backward)

    def update_after_backward(self) -> None:
        """Any of the region's modules may be the only one that the running backward reaches."""
        fresh = DelayedRegion()
        due = _due.setdefault(backward_pass_id(), fresh)
        due.backward.update(self.backward)
        if due is fresh:
            at_end_of_backward(due.update_backward)


# What each running backward pass will update, once, however many regions share a quantiser.
# Only the pass's callback keeps an entry alive, so a pass that fails leaves nothing behind.
_due: WeakValueDictionary[int, DelayedRegion] = WeakValueDictionary()


class Member:
    """How compiled calls of one GEMM join a region. A shared list would recompile every layer."""

    def __init__(self) -> None:
        self.thread: int | None = None  # whose region it is in
        self.quantizers: list[DelayedQuantizer] = []
        self.group = ""
        _members[next(_serial)] = self

    def __reduce__(self) -> tuple[type["Member"], tuple[()]]:
        return Member, ()

    def join(self, quantizers: list[DelayedQuantizer], group: str) -> None:
        is_first = _state.traced is not None and self.thread is None
        self.thread, self.quantizers, self.group = _state.thread, quantizers, group
        if _state.traced is None:
            _outside.has_members = True
        elif is_first:
            _state.traced.append(self)


class _Outside:
    """Of the regions around a graph. Dynamo loses what a graph writes to a thread's own state."""

    def __init__(self) -> None:
        self.has_members = False


_outside = _Outside()
_members: WeakValueDictionary[int, Member] = WeakValueDictionary()  # in the same order on all ranks
_serial = itertools.count()


class _State(threading.local):
    def __init__(self) -> None:
        # On the instance from the start: an attribute that appears later would recompile.
        self.depth = 0
        self.region: DelayedRegion | None = None
        self.threading: list[Any] = []
        self.thread = threading.get_ident()
        self.traced: list[Member] | None = None  # where the region itself is inside the graph


_state = _State()


class autocast(Override):  # noqa: N801  (upstream's name)
    """Run the reference's modules under `recipe`, given as an object or by name.

    It holds for the calling thread. Contexts nest, and each restores the outer one.
    The default recipe is `fp8_current`. Delayed scaling takes each amax over
    `amax_reduction_group`, and over a module's own `tp_group`.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | str | None = None,
        amax_reduction_group: Any = None,
    ) -> None:
        if calibrating:
            raise NotImplementedError("calibrating is not supported")
        self._recipe = resolve_recipe(recipe) if enabled else None
        group = "" if amax_reduction_group is None else amax_reduction_group.group_name
        super().__init__(recipe=self._recipe, amax_group=group)

    def __enter__(self) -> None:
        super().__enter__()
        if not is_compiling():
            # A backward pass that starts in here may recompute a module. On a GPU, autograd would
            # do so in a thread of its own, which has no recipe.
            _state.threading.append(set_multithreading_enabled(False))
        if self._recipe is not None:
            if _state.depth == 0 and is_compiling():
                _state.traced = []
            _state.depth += 1

    def __exit__(self, *exception: object) -> None:
        if not self._traced_outer:
            _state.threading.pop().__exit__(None, None, None)
        super().__exit__()
        if self._recipe is not None:
            _state.depth -= 1
            if _state.depth == 0:
                is_traced = _state.traced is not None
                _close_in_the_graph()
                if _state.region is not None or (not is_traced and _outside.has_members):
                    _close_region()


def quantized_model_init(
    enabled: bool = True,
    recipe: Recipe | str | None = None,
    preserve_high_precision_init_val: bool = False,
) -> Override:
    """Modules built in this context keep only quantised copies of their GEMM weights."""
    return Override(
        weight_recipe=resolve_recipe(recipe) if enabled else None,
        keep_initial_weights=preserve_high_precision_init_val,
    )


def delayed_region() -> DelayedRegion:
    if _state.region is None:
        _state.region = DelayedRegion()
    return _state.region


def gradient_update() -> Callable[[], None] | None:
    """What the backward of a module that runs now must call, if any scale is delayed."""
    return None if _state.region is None else _state.region.update_after_backward


def resolve_recipe(recipe: Recipe | str | None) -> Recipe | None:
    if isinstance(recipe, Recipe):
        return recipe
    if recipe is None:
        return NAMED_RECIPES["fp8_current"]
    if recipe == "bf16":
        return None
    if not isinstance(recipe, str) or recipe not in NAMED_RECIPES:
        names = ", ".join(["bf16", *NAMED_RECIPES])
        raise ValueError(f"unknown recipe {recipe!r}: pass a recipe object, or one of {names}")
    return NAMED_RECIPES[recipe]


def _close_in_the_graph() -> None:
    for member in _state.traced or ():
        member.thread = None
        for quantizer in member.quantizers if torch.is_grad_enabled() else ():
            advance(*quantizer.link(member.group, ends=True), None)
    _state.traced = None


@eager_only
def _close_region() -> None:
    region, _state.region = delayed_region(), None
    had_members, _outside.has_members = _outside.has_members, False
    for member in list(_members.values()) if had_members else ():
        if member.thread == _state.thread:
            member.thread = None
            for quantizer in member.quantizers:
                region.join(quantizer, member.group, backward=False)
        elif member.thread is not None:
            _outside.has_members = True
    if torch.is_grad_enabled():
        _update(region.forward)


def _update(joined: _Joined) -> None:
    for group in dict.fromkeys(group for _, group in joined.values()):
        end_step([quantizer for quantizer, own in joined.values() if own == group], group)
