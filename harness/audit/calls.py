"""The forward calls of one layer that are judged: its real one, and those on probes."""

import functools

import torch
from torch import Tensor

from quantcheck.harness.audit import probes, state
from quantcheck.harness.audit.casts import FORWARD, KINDS, ROW, kind_of, transposed
from quantcheck.harness.audit.gemms import Context, PathWatcher
from quantcheck.harness.audit.layers import Visit
from quantcheck.harness.audit.original import oriented
from quantcheck.harness.audit.products import Decoded, Probed, Product, Side, unwatched
from quantcheck.harness.audit.quirks import is_rare
from quantcheck.harness.audit.search import Evidence
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.errors import describe
from quantcheck.harness.spec.recipes import Cast, ScaleRule

REAL = "real"
_AIMED = 6  # rows of the weight, beside the usual sample


class Calls:
    def __init__(self, context: Context, visit: Visit, *, probing: bool) -> None:
        self.context, self.visit, self.path = context, visit, PathWatcher(context)
        dtype = visit.output.dtype
        self.arithmetic = context.arithmetic(visit.result_dtype or dtype)
        self.wanted = context.recipes.of(visit.name)
        self.allowed = context.allowed(self.wanted, FORWARD, self.arithmetic.output)
        # As autocast does.
        self.input = x = visit.input if visit.reachable else visit.input.to(dtype)
        bias, rounded = bias_of(context, visit), visit.bias_dtype or dtype
        self._bias = None if bias is None else bias.detach().to(rounded).cpu().double()
        self.notes = [*visit.notes]
        self.refusal = ""  # of a probe
        self.master = self.reference = reference_of(context, visit)
        self.has_original = bool(context.original and not context.original.lacks(visit))
        if context.original and not self.has_original:
            self.notes.append("the original has no weight of this name")
        self._results: dict[str, tuple[Side, Tensor]] = {}
        self._like = x if len(x) else x.new_ones(1, x.shape[1])
        self._multiply = functools.partial(_multiplied, visit)
        self.has_real = bool(len(x) and x.isfinite().all())
        if self.has_real:
            self._results[REAL] = (Decoded if visit.came_quantised else Side)(x), visit.output
        else:
            self.notes.append("its real input is not finite" if len(x) else "it got no token")
        is_needed = probing or not self.has_real or self.reference is None
        self.has_probes = is_needed and self._probe()

    def forget_its_master(self) -> None:
        """Which has turned out to be quantised already."""
        self.reference = None
        self.has_probes = self.has_probes or self._probe()

    @property
    def can_be_judged(self) -> bool:
        return self.has_probes or (self.has_real and self.reference is not None)

    @functools.cached_property
    def is_delayed(self) -> bool:
        return state.keeps_a_history(self.visit.owner)

    @functools.cached_property
    def catalogue(self) -> tuple[list[Cast], list[Cast]]:
        """What its input and its weight may be."""
        casts = self.context.catalogue(self.arithmetic.output)
        if not any(isinstance(each, int) for each in self._numbers):
            casts = [cast for cast in casts if not (cast.zero_point and cast.static_scale)]
        weights = [cast for cast in casts if self.is_delayed or cast.rule is not ScaleRule.STATIC]
        by_rows = (cast for cast in casts if cast.block == ROW and not is_rare(cast))
        # A library may take the rows of what is stored for the output features.
        is_flipped = self.visit.weight.stored_transposed
        weights += [c for c in map(transposed, by_rows) if is_flipped or kind_of(c) in KINDS]
        return [cast for cast in casts if cast.block[0] <= 1], weights

    @functools.cached_property
    def scales(self) -> list[Tensor]:
        """Those that it holds for blocks. A bare product's owner may hold many layers'."""
        return [] if self.visit.weight.oriented else state.scales_in(self.visit.owner)

    @functools.cached_property
    def _numbers(self) -> list[float]:
        return [*self.visit.scales, *state.numbers_in(self.visit.owner)]

    @functools.cached_property
    def by_reference(self) -> Evidence:
        """The sample takes in the output features that are furthest off, wherever they are."""
        assert self.reference is not None
        a, y = next(iter(self._results.values()))
        with unwatched():
            x, bias = a.matrix[a.rows], 0.0 if self._bias is None else self._bias.to(y)
            rough = (x @ self.reference.to(x).t()).float()
            off = (y[a.rows].float() - bias - rough).norm(dim=0) / rough.norm(dim=0)
            off = off.nan_to_num(0.0).masked_fill(~y.isfinite().all(dim=0), torch.inf)
            return self._evidence(Side(self.reference, off.topk(min(_AIMED, len(off))).indices))

    @functools.cached_property
    def by_read_out(self) -> Evidence:
        visit, dtype = self.visit, self.arithmetic.output
        if visit.decoded_weight is not None:
            return self._evidence(Probed(visit.decoded_weight, None, None, dtype))
        return self._evidence(
            probes.read_out(self._multiply, self._like, self._bias, dtype, visit.tokens)
        )

    def _probe(self) -> bool:
        found: dict[str, tuple[Side, Tensor]] = {}
        try:
            if self.has_real and self._bias is not None:
                self._like = probes.above_the_bias(self.input, self.visit.output, self._bias)
            shape = self.visit.tokens or probes.TOKENS, self._like.shape[1]
            for label, x in (
                *probes.in_several_calls(shape[0], self._like),
                *probes.probes(shape, self._like),
            ):
                x = self.visit.reachable(x) if self.visit.reachable else x
                y = self._multiply(x) if found else self.path.watched(self._multiply, x)
                found[label] = Side(x), y
        except Exception as error:  # it may take only the shapes of its model
            self.refusal = f"it takes no other input, and raises {describe(error)}"
            self.notes.append(self.refusal)
            return False
        first, *others = found.items()
        self._results = dict([first, *self._results.items(), *others])
        return True

    def _evidence(self, b: Side) -> Evidence:
        results = self._results.items()
        products = [Product(name, a, b, y, self._bias, self.arithmetic) for name, (a, y) in results]
        return Evidence(
            FORWARD, products, self._numbers, self._multiply if self.has_probes else None
        )


def _multiplied(visit: Visit, rows: Tensor) -> Tensor:
    parts = rows.split(visit.tokens or len(rows))
    results = [visit.call(each.to(visit.input.dtype, copy=True)).detach() for each in parts]
    return torch.cat(results) if results[1:] else results[0]


def reference_of(context: Context, visit: Visit) -> Tensor | None:
    """The unquantised weight, with its sum last, in the dtype from which the layer quantises it."""
    weight, x, y = visit.weight, visit.input, visit.output.detach()
    found = context.original.matrices(visit) if context.original else []
    if not found and (master := weight.master) is not None:
        shape, flipped = (y.shape[1], x.shape[1]), weight.stored_transposed
        found = [weight.oriented(master)] if weight.oriented else oriented(master, shape, flipped)
    if not found:
        return None
    held = weight.held if weight.held is not None else y
    dtype = held.dtype if held.is_floating_point() and held.itemsize > 1 else y.dtype
    with unwatched():
        found = [each.to(y.device, dtype) for each in found]
        if len(found) > 1:
            found.sort(key=lambda each: norm(y[:64].float() - x[:64].float() @ each.float().t()))
    return weight.changed(found[0])


def bias_of(context: Context, visit: Visit) -> Tensor | None:
    return context.original.bias(visit) if context.original else visit.bias


def unquantised_output(context: Context, visit: Visit) -> Tensor | None:
    if (weight := reference_of(context, visit)) is None:
        return None
    bias, y = bias_of(context, visit), visit.output
    bias = None if bias is None else bias.detach().to(y)
    return torch.nn.functional.linear(visit.input.to(y), weight.to(y), bias)
