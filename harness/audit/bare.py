"""A product with a parameter that no layer's module makes, from its input's cast to its scales."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.fused_casts import StandIn
from quantcheck.harness.audit.indices import Told
from quantcheck.harness.audit.layers import Visit, Weight, bits_of, decoded, layer_name
from quantcheck.harness.audit.operands import Operands
from quantcheck.harness.audit.products import unwatched
from quantcheck.harness.audit.replay import Replay
from quantcheck.harness.audit.routes import Rigid, Route, extreme_rows, is_alike, route_of
from quantcheck.harness.audit.tape import Kind, Step
from quantcheck.harness.audit.taped_casts import TapedCast
from quantcheck.harness.audit.writes import NO_ROLE
from quantcheck.harness.results.records import Diagnosis

Reference = Callable[[Visit], Tensor | None]  # its unquantised weight, where that is known

_FOLLOWED = (Kind.SHAPE, Kind.LAYOUT, Kind.TRANSPOSE, Kind.CAST, Kind.SCALE, Kind.SHIFT)
_PACKED = (torch.uint8, torch.float4_e2m1fn_x2)  # which may hold two codes
_A_SCALE = 4.0  # a result that is off by more has yet to meet one
_FAINTER, _UNMOVED = 16, 0.8  # times the input, and the share of the result that then remains
_TOKENS = 16  # that tell a result's size


class Share(NamedTuple):
    """One matrix's, of a product's result."""

    rows: Tensor
    visit: Visit
    factors: Tensor | None = None  # by which the result's rows differ from the visit's


@dataclass(frozen=True)
class BareProduct:
    """It ends at the first tensor that has met all the scales of its operands."""

    operands: Operands
    cast: TapedCast | None
    product: Step
    end: Step
    is_transposed: bool  # its end has a column for each token
    lacks_a_weight_scale: bool
    lacks_a_zero_point: bool
    met: frozenset[Step] = frozenset()  # what its result has been multiplied by
    was_seen_inside: bool = False  # of an `autograd.Function`, where its routing is checked

    @classmethod
    def of(cls, operands: Operands, cast: TapedCast | None, product: Step) -> "BareProduct":
        shifts = bool(cast and cast.has_a_zero_point) and not operands.is_opaque
        if shifts and (codes := operands.input.alive()) is not None:
            shifts = not codes.float().frac().any()  # or it has only added to their bits
        is_packed = operands.input.dtype in _PACKED and operands.input.shape[-1] == operands.inner
        if cast and is_packed and cast.start.shape[-1] == 2 * operands.inner:
            operands = replace(operands, inner=2 * operands.inner)
        bare = cls(
            operands, cast, product, product, operands.is_swapped, not operands.is_scaled, shifts
        )
        others = set(product.parents) - {operands.input, operands.weight, operands.bias}
        scales = [s for s in others if s.dtype.is_floating_point or s.dtype == torch.uint8]
        return bare._having_met(scales)

    @property
    def start(self) -> Step:
        return self.cast.start if self.cast else self.operands.input

    def followed(self, step: Step) -> "BareProduct | None":
        """None where that step brings in anything but its input and the model's own tensors."""
        sides = [each for each in step.parents if each is not self.end]
        sides = sides if step.kind in (Kind.SCALE, Kind.SHIFT) else []
        roots = (s for side in sides for s in side.behind(self.start) if not s.function)
        is_foreign = any(s is not self.start and s.reach > 1 for s in roots)
        if step.kind not in _FOLLOWED or step.size != self.end.size or is_foreign:
            return None
        moved = replace(
            self,
            end=step,
            is_transposed=self.is_transposed != (step.kind is Kind.TRANSPOSE),
            lacks_a_zero_point=self.lacks_a_zero_point and step.kind is not Kind.SHIFT,
        )
        return moved._having_met(sides) if step.kind is Kind.SCALE else moved

    def _having_met(self, scales: Sequence[Step]) -> "BareProduct":
        met = {step for each in scales for step in each.behind(self.start)}
        of_the_input = set(self.operands.input.behind(self.start))
        is_of_the_weight = any(not each.function for each in met - of_the_input)
        lacks = self.lacks_a_weight_scale and not is_of_the_weight
        return replace(self, lacks_a_weight_scale=lacks, met=self.met | met)

    def rows_of(self, result: Tensor) -> Tensor:
        rows = decoded(result.mT if self.is_transposed else result)
        return rows.reshape(-1, self.operands.outer)

    def shaped_like(self, result: Tensor, rows: Tensor) -> Tensor:
        return rows.reshape(result.mT.shape).mT if self.is_transposed else rows.view(result.shape)

    def visits(self, result: Tensor, reference: Reference) -> list[Share] | None:
        """Of each matrix. None before its end."""
        if self.lacks_a_weight_scale or self.lacks_a_zero_point or not result.is_floating_point():
            return None
        if self.start.size % self.operands.inner:
            return None
        tokens = self.operands.tokens, self.start.size // self.operands.inner
        turns = sum(each.kind is Kind.TRANSPOSE for each in self.cast.steps) if self.cast else 0
        has_columns = self.start.shape[-2:] == self.operands.input.shape[-2:] and not turns % 2
        has_columns &= self.operands.is_swapped
        replay = Replay(self.start, self.product, self.end, tokens, has_columns)
        try:
            x = decoded(replay.value(self.start)).detach()
            x, y = (x.mT if has_columns else x).reshape(tokens[1], -1), self.rows_of(result)
            is_rigid = replay.is_rigid or self.operands.is_routed
            find = self._rigid_shares if is_rigid else self._shares
            found = find(replay, x, y.to(x.dtype) if self.cast else y)
        except LookupError:
            return None
        if self.operands.is_plain and not self.cast:
            return found
        busiest = max(found, key=lambda each: len(each.rows), default=None)
        if busiest is None or not self._has_ended(replay, busiest.visit, reference):
            return None
        for step in self.cast.steps if self.cast else ():
            if isinstance(step.function, StandIn):
                found = [s._replace(visit=step.function.shown(s.visit, y.dtype)) for s in found]
        return [each._replace(visit=_with_shared_extremes(each.visit, x)) for each in found]

    def _routes(self, replay: Replay, x: Tensor) -> list[Route]:
        sources = torch.arange(len(x))
        for step in self.cast.steps if self.cast else ():
            if (index := step.index) is not None and len(sources) == step.parents[0].shape[0]:
                sources = sources[replay.value(index).cpu() if isinstance(index, Step) else index]
        groups = self.operands.groups(replay) if len(sources) == self.operands.tokens else ()
        return [Route(matrix, expert, rows, sources[rows]) for matrix, expert, rows in groups]

    def _shares(self, replay: Replay, x: Tensor, y: Tensor) -> list[Share]:
        def call(route: Route, rows: Tensor) -> Tensor:
            return self.rows_of(replay(rows, route.matrix, self.operands.stack)).to(y.dtype)

        routes = self._routes(replay, x)
        return [Share(each.rows, self._visit(replay, each, call, x, y)) for each in routes]

    def _rigid_shares(self, replay: Replay, x: Tensor, y: Tensor) -> list[Share]:
        """A kernel may multiply each row by its router's factor, which is no part of the layer."""
        operands = self.operands
        if operands.is_routed and self.start.shape[-1] != operands.inner:
            return []  # its cast's kernel does more, as an activation that halves each row
        sides = (s for s in self.product.parents if s.reach and not replay.varies(s))
        by_rows = (s for s in sides if s.size == len(y) and s.dtype.is_floating_point)
        step = next(by_rows, None) if operands.is_routed else None
        ones = {step: torch.ones_like(replay.value(step))} if step else {}

        def run(rows: Tensor, others: Mapping[Step, Tensor]) -> Tensor:
            return self.rows_of(replay.exactly(rows, {**ones, **others})).to(y.dtype)

        rigid = Rigid(run, x)
        if not (routes := self._rigid_routes(replay, rigid)):
            return []
        again, rows = rigid.usual, torch.cat([each.rows for each in routes])
        factors = replay.value(step).reshape(-1, 1) if step else None
        if factors is not None:  # it may be given them, and told to leave them out
            with_them, without = ((t - y)[rows].float().norm() for t in (again * factors, again))
            factors = factors if with_them < without else None
        if not is_alike((again if factors is None else again * factors)[rows], y[rows]):
            return []
        found = []
        for each in routes:
            visit = self._visit(replay, each, rigid.call, x, y if factors is None else again)
            own = None if factors is None else factors[each.rows]
            found.append(Share(each.rows, replace(visit, tokens=len(each.rows)), own))
        return found

    @torch.no_grad()
    def _rigid_routes(self, replay: Replay, rigid: Rigid) -> list[Route]:
        operands = self.operands
        if operands.is_routed:
            told = None if self.was_seen_inside else self._told(replay, rigid.input)
            return rigid.routes(operands.weight, replay.value(operands.weight), told)
        if not (self.cast and any(each.name == NO_ROLE for each in self.cast.steps)):
            return [each for each in self._routes(replay, rigid.input) if len(each.rows)]
        if (sources := rigid.sources()) is None:  # a kernel may have moved them after their cast
            return []
        routes = (route_of(*group, sources) for group in operands.groups(replay))
        return [each for each in routes if len(each.rows)]

    def _told(self, replay: Replay, x: Tensor) -> Told:
        def given(rows: Tensor, others: Mapping[Step, Tensor]) -> Tensor:
            found = decoded(replay.exactly(rows, others, self.operands.input))
            return (bits_of(found) if found.dtype in _PACKED else found).flatten(0, -2)

        inputs = Rigid(given, x).sources()
        return (
            Told([], x[:0])
            if inputs is None
            else Told(self.operands.indices(self.product, replay), inputs)
        )

    def _visit(
        self,
        replay: Replay,
        route: Route,
        multiply: Callable[[Route, Tensor], Tensor],
        x: Tensor,
        y: Tensor,
    ) -> Visit:
        operands, origin, index, expert = self.operands, self.operands.origin, *route[:2]
        x, y = x[route.sources], y[route.rows]

        def call(rows: Tensor) -> Tensor:
            if not (replay.is_whole or torch.equal(rows, x)):
                raise NotImplementedError("Python has read a scale from the real input")
            return multiply(route, rows)

        held = replay.value(operands.weight) if origin.source is None else origin.source
        place = origin.expert if held.dim() == 3 and isinstance(origin.expert, int) else index
        flipped = operands.is_sum_first(held, place, x, y)

        def oriented(tensor: Tensor) -> Tensor:
            if operands.unfolded:
                return operands.unfolded(tensor)
            matrix = tensor if place is None else tensor[place]
            return matrix.t() if flipped else matrix

        stored = None if flipped is None else flipped != origin.transposed
        is_folded = bool(operands.unfolded)
        weight = Weight(
            origin.parameter, held, expert, stored, oriented, part=origin.part, is_folded=is_folded
        )
        bias = replay.value(operands.bias) if operands.bias else None
        bias = bias[index] if bias is not None and bias.dim() == 2 else bias
        name = layer_name(origin.parameter, expert, part=origin.part)
        fault = Diagnosis(cause="routing", detail=route.problem) if route.problem else None
        seen = name, x, y, call, weight, bias, origin.owner
        return Visit(*seen, scales=replay.numbers, fault=fault)

    def _has_ended(self, replay: Replay, visit: Visit, reference: Reference) -> bool:
        x, bias = visit.input, 0.0 if visit.bias is None else visit.bias.detach()
        with unwatched():
            y = visit.output.detach().float() - bias
        if not (x.isfinite().all() and y.isfinite().all() and x.any()):
            return True
        # Codes without their dynamic scale stay as they are for a fainter input, as a norm's do.
        if replay.measures or self.operands.is_opaque:
            with torch.no_grad(), contextlib.suppress(Exception):  # it may take no other input
                if (visit.call(x / _FAINTER) - bias).norm() > _UNMOVED * y.norm():
                    return False
        static = self.cast.static_scales if self.cast else set()
        if static and not static & self.met:
            gain = replay.value(self.operands.input).float().norm() / x.float().norm()
            # Any other is told by the result's size, or else makes no difference to a read-out.
            if 1 / _A_SCALE < gain < _A_SCALE and abs(gain - 1) > 2**-6:
                return False
        if (weight := reference(visit)) is None:
            return True
        with unwatched():
            product = x[:_TOKENS].to(weight) @ weight.t()
            gain = y[:_TOKENS].norm() / product.float().norm()
        return not (gain > _A_SCALE or gain < 1 / _A_SCALE)


def _with_shared_extremes(visit: Visit, whole: Tensor) -> Visit:
    """One scale for the tokens of all experts may come from another's, which then join its own."""
    x = visit.input
    if len(x) in (0, len(whole)):
        return visit
    rows = torch.cat([x, whole[torch.stack(extreme_rows(whole))]])
    try:
        with torch.no_grad():
            alone, joined = visit.call(x), visit.call(rows)
    except Exception:
        return visit
    distances = [(each[: len(x)] - visit.output).float().norm() for each in (alone, joined)]
    if not 2 * distances[1] < distances[0]:
        return visit
    return replace(visit, input=rows, output=torch.cat([visit.output, joined[len(x) :]]))
