"""Judging every layer of a model in eager mode."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import passes
from quantcheck.harness.audit.backward import Backward, real_rows
from quantcheck.harness.audit.calls import unquantised_output
from quantcheck.harness.audit.casts import FORWARD, Pair
from quantcheck.harness.audit.fused.verdicts import judge_fused
from quantcheck.harness.audit.gemms import Context
from quantcheck.harness.audit.layers import Visit, Weight, is_master, linear_modules, matrices_of
from quantcheck.harness.audit.products import FORMATS, Arithmetic, Side
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.views import in_dtype
from quantcheck.harness.audit.visits import judge_call
from quantcheck.harness.audit.watcher import Sightings
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.spec.errors import describe

_JUDGED_VISITS = 8  # of one layer in one call, as where a model repeats a block
_LATER = f"only its first {_JUDGED_VISITS} uses in a call were judged"


class Settled(NamedTuple):
    """What a GEMM was found to compute in eager mode, for a compiled call to be held to."""

    pair: Pair
    b: Side
    bias: Tensor | None
    arithmetic: Arithmetic
    weight: Weight


class _Tap(torch.autograd.Function):
    """Hands on a gradient, and shows it. A backward pass to `anchor` reaches every tap."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, anchor: Tensor, show: Callable[[Tensor], None]) -> Tensor:
        ctx.show = show
        return rows.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.show(gradient)
        return gradient, None, None


class EagerAudit:
    def __init__(
        self, context: Context, model: nn.Module, calls: Sequence[Call], *, keeps: bool
    ) -> None:
        """It `keeps` what a compiled call is then held to."""
        self._context, self._model, self._calls, self._keeps = context, model, calls, keeps
        self._gradients: dict[passes.Key, Tensor] = {}
        self._trained: set[str] = set()
        self.results: dict[tuple[str, str], Judged] = {}
        self.settled: dict[tuple[passes.Key, str], Settled] = {}
        self.seen = Sightings()
        self.backward_error: str | None = None

    @property
    def has_backward(self) -> bool:
        return bool(self._gradients)

    def run(self, advance: Callable[[str], None]) -> None:
        if self._may_train:
            self._record_gradients()

        def visitor(key: passes.Key, visit: Visit) -> Tensor | None:
            changed = self._judge(key, visit)
            advance(visit.name)
            return changed

        with passes.keeping_nothing_for_backward():
            for _ in passes.visited(self._context, self._model, self._calls, visitor, self.seen):
                pass

    @property
    def has_only_masters(self) -> bool:
        layers = linear_modules(self._model).values()
        return all(is_master(matrix) for each in layers for matrix in matrices_of(each).values())

    @property
    def _may_train(self) -> bool:
        return torch.is_grad_enabled() and (self._model.training or self.has_only_masters)

    def _is_trained(self, visit: Visit) -> bool:
        """A weight that is stored quantised may be, as in TransformerEngine."""
        held = visit.weight.held
        return held is not None and held.requires_grad and (is_master(held) or visit.owner.training)

    def _record_gradients(self) -> None:
        anchor = torch.zeros((), requires_grad=True)

        def tap(key: passes.Key, visit: Visit) -> Tensor | None:
            held = visit.weight.held
            is_passed_through = held is not None and is_master(held) and visit.output.requires_grad
            if not (is_passed_through or self._is_trained(visit)):
                return None
            self._trained.add(visit.name)
            if not visit.output.requires_grad:
                return None

            def show(gradient: Tensor) -> None:
                self._gradients[key] = real_rows(gradient).cpu()

            tapped: Tensor = _Tap.apply(visit.output, anchor, show)
            return tapped

        for result in passes.visited(self._context, self._model, self._calls, tap):
            outputs, seeds = passes.backward_seeds(result)
            try:
                if outputs and self._trained:
                    torch.autograd.grad(outputs, [anchor], seeds, allow_unused=True)
            except Exception as error:
                self.backward_error = describe(error)

    def _judge(self, key: passes.Key, visit: Visit) -> Tensor | None:
        known = self.results.get((visit.name, FORWARD))
        if visit.fault:
            verdict = Verdict(None, None, visit.fault.detail)
            self._add(Judged(visit.name, FORWARD, verdict=verdict, diagnosis=visit.fault))
            return None
        if visit.output.dtype == torch.float64 and not visit.is_fused:
            changed = self._judge(key, in_dtype(visit, torch.float32))
            return None if changed is None else changed.double()
        if visit.output.dtype not in FORMATS:
            notes = [f"its output is {visit.output.dtype}"]
            self._add(Judged(visit.name, FORWARD, notes=notes, has_run=bool(len(visit.input))))
            return None
        if known and (key[2] >= _JUDGED_VISITS or not len(visit.input)):
            self._count(visit)
            return None
        gradient = self._gradients.get(key)
        # Where something has cut the graph, only probes are left.
        if gradient is None and self._trained and self._is_trained(visit):
            gradient = visit.output.new_zeros(0, visit.output.shape[1])
        if visit.is_fused:
            for result in judge_fused(self._context, visit, gradient):
                self._add(result)
            return None
        forward, viewed = judge_call(self._context, visit, is_first=known is None)
        found, calls = [forward], viewed.calls
        if gradient is not None and forward.result.verdict:
            found += Backward(calls, viewed.found, gradient).judge()
        for result, evidence, pair in found:
            self._add(
                replace(result, audited=replace(result.audited, flops=forward.result.audited.flops))
            )
            if (
                self._keeps
                and calls.visit.is_the_modules
                and evidence
                and pair
                and not evidence.products[0].estimated
            ):
                evidence.forget()
                first = evidence.products[0]
                settled = Settled(pair, first.b, first.bias, first.arithmetic, visit.weight)
                self.settled[key, result.gemm] = settled
        # Later layers get what they would have had, so that one fault is found in one layer.
        is_wrong = forward.result.has_failed and not forward.result.if_calibrated
        return unquantised_output(self._context, visit) if is_wrong else None

    def _add(self, result: Judged) -> None:
        known = self.results.get(key := (result.layer, result.gemm))
        self.results[key] = known.joined(result) if known else result

    def _count(self, visit: Visit) -> None:
        more = 2 * visit.output.numel() * visit.input.shape[1]
        for key, known in self.results.items():
            if known.layer == visit.name:
                audited = replace(known.audited, flops=known.audited.flops + more)
                notes = list(dict.fromkeys([*known.notes, *[_LATER] * bool(more)]))
                self.results[key] = replace(known, audited=audited, notes=notes)
