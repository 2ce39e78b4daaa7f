"""The verdicts on a layer's two gradient GEMMs."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.audit import causes, costs, probes, state
from quantcheck.harness.audit.calls import REAL, Calls
from quantcheck.harness.audit.casts import (
    FORWARD,
    GRAD_INPUT,
    GRAD_WEIGHT,
    KINDS,
    TENSOR,
    Pair,
    built_in,
    kind_of,
    pair_of,
    transposed,
)
from quantcheck.harness.audit.estimators import estimated, is_incidental
from quantcheck.harness.audit.gemms import (
    Found,
    PathWatcher,
    identified,
    not_as_wanted,
    unexplained,
    with_convention,
)
from quantcheck.harness.audit.gradients import gradients, recording
from quantcheck.harness.audit.layers import Visit
from quantcheck.harness.audit.products import Decoded, Probed, Product, Side, unwatched
from quantcheck.harness.audit.quirks import has_odd_points, subtracts_late
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.search import Evidence, Fit, is_among
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.results.records import UNKNOWN, Audited, Diagnosis
from quantcheck.harness.spec.errors import describe
from quantcheck.harness.spec.recipes import UNQUANTISED

_NO_GRADIENT = "it gives no such gradient"
_NO_COPY = "only an original shows the values from which its transposed weight was quantised"
_HIDDEN = "its gradients come from a backward function that does more"
_ESTIMATED = "a straight-through estimator"
_SPARSE = 1 / 16
_DELAYED = [Pair(KINDS[f"{each}-static"], KINDS["e4m3-static"]) for each in ("e5m2", "e4m3")]


class _NoGradientError(Exception):
    pass


class Backward:
    """Calls the layer again with some of its real tokens, and their real gradients."""

    def __init__(self, calls: Calls, forward: Found, grad_output: Tensor) -> None:
        self._calls, self._forward, self._context = calls, forward, calls.context
        # The weight's gradient must sum over more than one block.
        x, is_long = calls.input, forward.pair and forward.pair.a.block[1] >= probes.TOKENS
        tokens = probes.TOKENS * (2 if is_long else 1)
        tokens = calls.visit.tokens or tokens
        if calls.refusal:  # only its gradient can be probed
            self._x, tokens = x, len(x)
        elif calls.has_real:
            self._x = filled(real_rows(x), tokens)
        else:
            self._x = next(probes.probes((tokens, x.shape[1]), x.new_ones(1, 1)))[1]
        self._x = calls.visit.reachable(self._x) if calls.visit.reachable else self._x
        is_usable = len(grad_output) and grad_output.isfinite().all() and grad_output.any()
        self._real = filled(grad_output.to(calls.visit.output), tokens) if is_usable else None

    def judge(self) -> Iterator[Found]:
        visit, wanted, held = self._calls.visit, self._calls.wanted, self._calls.visit.weight.held
        audited = Audited(recipe=UNKNOWN, flops=self._forward.result.audited.flops)
        for gemm in (GRAD_INPUT, GRAD_WEIGHT)[: 1 + (held is not None and held.requires_grad)]:
            expected = wanted.name if wanted and wanted.has(gemm) else None
            result = Judged(visit.name, gemm, audited, expected=expected)
            if gemm == GRAD_INPUT and self._calls.master is None:
                yield Found(replace(result, notes=[_NO_COPY]))
                continue
            if visit.hides_gradients or (self._calls.refusal and not self._takes_its_own_input()):
                notes = [_HIDDEN if visit.hides_gradients else self._calls.refusal]
                yield Found(replace(result, notes=notes, has_run=visit.owner.training))
                continue
            try:
                found = self._judged(result)
            except _NoGradientError as error:
                yield Found(
                    replace(
                        result,
                        verdict=Verdict(None, None, str(error)),
                        diagnosis=Diagnosis(cause="no_gradient", detail=str(error)),
                        is_incidental=self._is_incidental(gemm),
                    )
                )
            else:
                incidental = found.result.has_failed and self._is_incidental(gemm)
                yield found._replace(result=replace(found.result, is_incidental=incidental))

    def _takes_its_own_input(self) -> bool:
        visit = self._calls.visit
        try:
            visit.call(self._x.to(visit.input.dtype, copy=True))
        except Exception:
            return False
        return self._calls.has_real and self._calls.master is not None

    def _is_incidental(self, gemm: str) -> bool:
        visit = self._calls.visit
        with recording():
            x = self._x.to(visit.input.dtype, copy=True).requires_grad_()
            weight = visit.weight.held
            return is_incidental(
                visit.call(x), x if gemm == GRAD_INPUT or weight is None else weight
            )

    def _evidence(self, gemm: str, second: Tensor, path: PathWatcher) -> Callable[[Side], Evidence]:
        """It takes the second operand, in one form or another."""
        visit, tokens = self._calls.visit, len(self._x)
        width, multiply = visit.output.shape[1], functools.partial(_gradient, visit, self._x, gemm)
        like = visit.output.new_full((1, 1), 2.0**-6) if self._real is None else self._real
        shape = (tokens, width) if gemm == GRAD_INPUT else (width, tokens)
        first, *others = probes.probes(shape, like)
        real = [] if self._real is None else [(REAL, like if gemm == GRAD_INPUT else like.t())]
        results: list[tuple[str, Side, Tensor]] = []
        for label, a in (first, *real, *others):
            y, side = multiply(a) if results else path.watched(multiply, a), Side(a)
            # Rounding with no straight-through estimator leaves one only where a scale was taken.
            if not results and y.count_nonzero() < _SPARSE * len(y) * second.any(dim=0).sum():
                raise _NoGradientError(_NO_GRADIENT)
            results.append((label, side, y[side.rows]))
            del y  # it may have a weight's size
        scales, arithmetic = [*visit.scales, *state.numbers_in(visit.owner)], self._calls.arithmetic

        def against(b: Side) -> Evidence:
            products = [Product(label, a, b, y, None, arithmetic) for label, a, y in results]
            return Evidence(gemm, products, scales, multiply)

        return against

    def _judged(self, result: Judged) -> Found:
        context, gemm, calls = self._context, result.gemm, self._calls
        second = calls.master if gemm == GRAD_INPUT else self._x
        assert second is not None
        against = self._evidence(gemm, second, path := PathWatcher(context))
        evidence = against(Side(second.t()))
        search, output = context.searches[gemm], calls.arithmetic.output
        allowed = context.allowed(calls.wanted, gemm, output)
        anything = calls.catalogue[0], context.catalogue(output)
        # What is wrong in the forward GEMM is in these too, and no search would end that.
        is_hopeless = self._forward.pair is None and search.usual
        find = search.as_usual if is_hopeless else search.fit
        also = () if allowed else self._also(gemm)
        known = search.as_before(evidence, allowed or anything, also)
        if not known and calls.is_delayed:
            # A gradient of another size than in training saturates, and then all casts look alike.
            fits = (
                evidence.fit(pair) for pair in _DELAYED if not allowed or is_among(pair, allowed)
            )
            known = next((each for each in fits if not each.verdict.problem), None)
        if not (known or allowed) and (own := self._by_the_forward_copy(against, evidence)):
            evidence, known = own
        first = fit = known or find(evidence, allowed or anything, also)
        if fit.verdict.problem and allowed:
            fit = find(evidence, anything, self._also(gemm))
            if fit.verdict.problem:
                evidence, fit = self._by_the_forward_copy(against, evidence) or (evidence, fit)
        if fit.verdict.problem:
            usual = [evidence.fit(pair) for pair in search.usual[:1] if not allowed]
            return Found(self._diagnosed(result, evidence, next(iter(usual), first)))
        fit = fit._replace(pair=fit.pair.delayed()) if calls.is_delayed else fit
        result = identified(result, fit, self._forward.result.audited.recipe)
        result = with_convention(result, _ESTIMATED * bool(evidence.products[0].estimated))
        result = replace(result, path=path.path_of(fit.pair))
        if real := next((each for each in evidence.products if each.label == REAL), None):
            result = replace(result, audited=costs.with_costs(result.audited, real, fit.pair))
        is_other = allowed and first.verdict.problem
        return Found(
            not_as_wanted(result, first, fit.pair) if is_other else result, evidence, fit.pair
        )

    def _also(self, gemm: str) -> list[Pair]:
        """Those that round at random or rotate, and the forward pass's own copy of an operand."""
        if (forward := self._forward.pair) is None:
            return []
        pairs = [pair_of(each, gemm) for each in built_in(forward, FORWARD) if each.stochastic]
        pairs += [pair._replace(a=replace(pair.a, stochastic=False)) for pair in pairs]
        cast = forward.b if gemm == GRAD_INPUT else forward.a
        return pairs + [Pair(UNQUANTISED, transposed(cast))] * (cast.block != TENSOR)

    def _by_the_forward_copy(
        self, against: Callable[[Side], Evidence], plain: Evidence
    ) -> tuple[Evidence, Fit] | None:
        """An unquantised gradient times the operand as the forward pass has quantised it."""
        _, forward, pair = self._forward
        if not forward or not pair or not pair.quantizes:
            return None
        is_of_input, calls = plain.gemm == GRAD_INPUT, self._calls
        own, other = pair if is_of_input else pair[::-1]
        operand = self._x if is_of_input else calls.master
        if operand is None:  # the weight's own codes, through which a gradient passes straight
            operand, own = calls.by_read_out.products[0].b.matrix, UNQUANTISED

        def copies() -> Iterator[Evidence]:
            if not (is_of_input and isinstance(forward.products[0].b, Probed)):
                yield plain
            if is_of_input and calls.has_probes:  # only that shows how each block broke its ties
                shown = calls.by_read_out.products[0].b
                assert isinstance(shown, Probed)
                with unwatched():
                    decoded = Decoded(shown.whole(pair.a).t())
                yield against(decoded)

        # What passes in the forward GEMM need not be exactly its convention.
        odd = (c for c in calls.catalogue[0] if has_odd_points(c) and not subtracts_late(c))
        casts = [other, *(c for c in odd if kind_of(c) == kind_of(other) and not is_of_input)]
        for copy in copies():
            changed = [
                replace(each, estimated=estimated(operand, each.a.rows, own))
                for each in copy.products
            ]
            for cast, products in itertools.product(casts, (copy.products, changed)):
                evidence = replace(copy, products=products)
                fit = evidence.fit(Pair(UNQUANTISED, transposed(cast)))
                if not fit.verdict.problem:
                    return evidence, fit
        return None

    def _diagnosed(self, result: Judged, evidence: Evidence, base: Fit) -> Judged:
        diagnosis = causes.of_the_result(evidence.failing(base.pair), base.pair)
        if diagnosis := diagnosis or self._context.flaws(evidence, base.pair):
            named = identified(result, base, self._forward.result.audited.recipe)
            return replace(named, diagnosis=diagnosis)
        return unexplained(result, base.verdict)


def _gradient(visit: Visit, rows: Tensor, gemm: str, a: Tensor) -> Tensor:
    """For that GEMM's first operand, with the result as the oracle has it."""
    with recording():
        x = rows.to(visit.input.dtype, copy=True).requires_grad_()
        if not (y := visit.call(x)).requires_grad:
            raise _NoGradientError(_NO_GRADIENT)
        weight = visit.weight.held
        leaves = [x] if gemm == GRAD_INPUT or weight is None else [weight, x]
        given = (a if gemm == GRAD_INPUT else a.t()).clone(memory_format=torch.contiguous_format)
        try:
            found = gradients(y, leaves, given, visit.owner)[0]
        except RuntimeError as error:
            raise _NoGradientError(f"its backward pass raises {describe(error)}") from None
    if found is None:
        raise _NoGradientError(_NO_GRADIENT)
    return (
        found
        if gemm == GRAD_INPUT
        else visit.weight.gradient_changed(visit.weight.as_matrix(found))
    )


def real_rows(matrix: Tensor) -> Tensor:
    """The same of an input as of its output's gradient."""
    return matrix[:: max(len(matrix) // probes.TOKENS, 1)][: probes.TOKENS].detach().clone()


def filled(rows: Tensor, tokens: int) -> Tensor:
    """With copies of them, each smaller than the one before."""
    places = torch.arange(tokens, device=rows.device)
    gains = 1 / (1 + places // len(rows) / math.e)
    return (rows[places % len(rows)] * gains[:, None]).to(rows.dtype)
