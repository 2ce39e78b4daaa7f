"""The verdicts on a whole model's results, from what its probes saw of each layer."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Sample, Setting
from quantcheck.harness.ops.chain_builder import ChainBuilder
from quantcheck.harness.ops.module import SingleLinear
from quantcheck.harness.ops.parallel_linear import ParallelLinear
from quantcheck.harness.ops.sharding import on_rank
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.chain.graph import Constant
from quantcheck.harness.oracle.exact import Exactly, Grouped, Stacked
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.llama import LOSS, Model, Probed, Smooth, SmoothSum
from quantcheck.harness.oracle.prequantized import RepeatedOperand
from quantcheck.harness.oracle.verdict import Expectation, Result, Verdict, shape_problem


def expectations(
    setting: Setting, sample: Sample, model: Model, quantized: Collection[str]
) -> dict[str, Expectation]:
    """A probed layer that is not `quantized` is a router."""
    names = [OUTPUT, *(f"grad_{name}" for name in sample.params), *sample.probes]
    if problem := _incomplete(sample):
        return dict.fromkeys(names, _Lazy(lambda _: Verdict(None, None, problem)))
    tensors: dict[str, Expectation] = {name: Smooth(model, name) for name in names}
    tensors[OUTPUT] = Smooth(model, LOSS)
    for name in sample.probes:
        layer = _Layer(setting, model, name)
        tensors[name] = _Lazy(layer.judge if name in quantized else layer.judge_router)
        if name in quantized:
            tensors[f"grad_{name}.weight"] = _Lazy(layer.judge_weight_gradient)
    return tensors


def expectations_on_ranks(setting: Setting, sample: Sample, model: Model) -> dict[str, Expectation]:
    """Of a dense model: each rank's loss, and the sum of the ranks' gradients."""
    if _incomplete(sample):
        return expectations(setting, sample, model, ())
    models = model.on_ranks(setting.ranks)
    tensors: dict[str, Expectation] = {OUTPUT: _Lazy(functools.partial(_judge_losses, models))}
    tensors |= {f"grad_{name}": SmoothSum(models, f"grad_{name}") for name in sample.params}
    for name in sample.probes:
        layer = _LayerOnRanks(setting, model, models, name)
        tensors[name] = _Lazy(layer.judge)
        tensors[f"grad_{name}.weight"] = _Lazy(layer.judge_weight_gradient)
    return tensors


@dataclass(frozen=True)
class _Lazy:
    verdict: Callable[[Sequence[Any]], Verdict]

    def judge(self, draws: Sequence[Any]) -> Verdict:
        return self.verdict(draws)


@dataclass(frozen=True)
class _Layer:
    """What it was given must follow from the model, and its GEMMs from what it was given."""

    setting: Setting
    model: Model
    name: str
    given: Tensor | None = None  # in place of the input that its probe saw last

    def judge(self, draws: Sequence[Probed]) -> Verdict:
        x, output, grad_output, grad_input = self._rows
        verdicts = {
            "its input": Smooth(self.model, f"{self.name}.input").judge([x]),
            "its output gradient": Smooth(self.model, f"{self.name}.grad_output").judge(
                [grad_output]
            ),
            "the forward GEMM": self._as_first_run._by_rows(output, lambda g, s: g.output(s, None)),
            "the input gradient GEMM": self._by_rows(grad_input, SingleLinear.grad_input),
        }
        if self._is_stochastic and len(draws) > 1:
            gradients = [each.grad_input for each in draws]
            verdicts["the input gradient's rounding"] = _drawn_afresh(gradients)
        return _gravest(verdicts)

    def judge_weight_gradient(self, draws: Sequence[Tensor]) -> Verdict:
        if self._is_stochastic and len(draws) > 1:
            # Only the first call's operands are known.
            verdict = self.judge_weight_gradient(draws[:1])
            again = _drawn_afresh(draws)
            return again if again.problem and not verdict.problem else verdict
        weight = self.model.params[f"{self.name}.weight"]
        if weight.dim() == 2:
            return self._repeated(self._groups[0].grad_weight()).judge(draws)
        parts = [
            self._groups[index].grad_weight() if index in self._groups else Exactly(0 * each)
            for index, each in enumerate(weight)
        ]
        return Stacked(parts, weight.shape).judge(draws)

    def judge_router(self, draws: Sequence[Probed]) -> Verdict:
        logits = draws[0].output
        assert logits is not None
        return Smooth(self.model, f"{self.name}.output").judge([logits.flatten(0, -2)])

    @property
    def _as_first_run(self) -> "_Layer":
        earlier = self.model.probes[self.name].earlier_input
        return self if earlier is None else replace(self, given=earlier)

    @property
    def _is_stochastic(self) -> bool:
        return self.setting.recipe.stochastic

    def _repeated(self, gemm: GemmExpectation) -> GemmExpectation:
        """At a real size a token stands for many."""
        if (rows := self.setting.stretched("tokens")) is None:
            return gemm
        return replace(gemm, a=RepeatedOperand(gemm.a, rows.repeats))

    @functools.cached_property
    def _counts(self) -> list[int]:
        ends = self.model.exact.ends[self.name] or [self.model.tokens.numel()]
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]

    @functools.cached_property
    def _rows(self) -> list[Tensor]:
        seen = self.model.probes[self.name]
        seen = seen if self.given is None else seen._replace(input=self.given)
        return [t.flatten(0, -2)[: sum(self._counts)] for t in seen[:4] if t is not None]

    @functools.cached_property
    def _groups(self) -> dict[int, SingleLinear]:
        weight = self.model.params[f"{self.name}.weight"]
        x, _, grad_output, _ = (rows.split(self._counts) for rows in self._rows)
        each = zip(x, weight.view(-1, *weight.shape[-2:]), grad_output, strict=True)
        return {i: SingleLinear(self.setting, {}, o) for i, o in enumerate(each) if len(o[0])}

    def _by_rows(self, got: Tensor, expect: Callable[..., Expectation]) -> Verdict:
        parts = {
            index: expect(group, torch.Size((self._counts[index], got.shape[1])))
            for index, group in self._groups.items()
        }
        whole = parts[0] if len(self._counts) == 1 else Grouped(parts, self._counts, got.shape)
        return whole.judge([got])


@dataclass(frozen=True)
class _LayerOnRanks:
    """As `_Layer`, with the GEMMs of a module under FSDP, whose recipe says whose amax it is."""

    setting: Setting
    whole: Model
    models: Sequence[Model]
    name: str

    def judge(self, draws: Sequence[Probed]) -> Verdict:
        verdicts = {}
        for rank, model in enumerate(self.models):
            for what, field in ("its input", "input"), ("its output gradient", "grad_output"):
                seen = getattr(model.probes[self.name], field).flatten(0, -2)
                verdicts[on_rank(what, rank)] = Smooth(model, f"{self.name}.{field}").judge([seen])
        _, output, _, grad_input = self._rows
        verdicts["the forward GEMM"] = self._gemms[OUTPUT].judge([output])
        verdicts["the input gradient GEMM"] = self._gemms["grad_input"].judge([grad_input])
        if self.setting.recipe.stochastic and len(draws) > 1:
            gradients = [each.grad_input for each in draws]
            verdicts["the input gradient's rounding"] = _drawn_afresh(gradients)
        return _gravest(verdicts)

    def judge_weight_gradient(self, draws: Sequence[Tensor]) -> Verdict:
        if not self.setting.recipe.stochastic or len(draws) == 1:
            return self._gemms["grad_weight"].judge(draws)
        verdict, again = self.judge_weight_gradient(draws[:1]), _drawn_afresh(draws)
        return again if again.problem and not verdict.problem else verdict

    @functools.cached_property
    def _rows(self) -> list[Tensor]:
        return [t.flatten(0, -2) for t in self.whole.probes[self.name][:4] if t is not None]

    @functools.cached_property
    def _gemms(self) -> dict[str, Expectation]:
        x, output, grad_output, _ = self._rows
        builder, weight = ChainBuilder(self.setting, {}), self.whole.params[f"{self.name}.weight"]
        saved, given = Constant(x), Constant(grad_output)
        earlier = self.whole.probes[self.name].earlier_input
        first = saved if earlier is None else Constant(earlier.flatten(0, -2))
        unsplit = builder.linear("", first, weight, None, saved)
        layer = ParallelLinear(**vars(unsplit), split="tokens", ranks=len(self.models))
        return builder.expect(
            {
                OUTPUT: (layer.output(), output.shape),
                "grad_input": (layer.grad_input(given), x.shape),
                "grad_weight": (layer.grad_weight(given), weight.shape),
            }
        )


def _judge_losses(models: Sequence[Model], draws: Sequence[Result]) -> Verdict:
    if not isinstance(losses := draws[0], Tensor) or losses.shape != (len(models),):
        problem = shape_problem(losses, torch.Size([len(models)]))
        return Verdict(None, None, f"the ranks' losses, stacked: {problem}")
    each = (Smooth(model, LOSS).judge([loss]) for model, loss in zip(models, losses, strict=True))
    return _gravest({on_rank("the loss", rank): verdict for rank, verdict in enumerate(each)})


def _gravest(verdicts: Mapping[str, Verdict]) -> Verdict:
    """The first problem that is sure, since a retry may clear a tentative one."""
    wrong = [
        replace(v, problem=f"{what}: {v.problem}") for what, v in verdicts.items() if v.problem
    ]
    if wrong:
        return min(wrong, key=lambda verdict: (verdict.tentative, bool(verdict.suspects)))
    return max(verdicts.values(), key=lambda verdict: verdict.share)


def _drawn_afresh(draws: Sequence[Tensor | None]) -> Verdict:
    """A trace or a capture may have frozen the seed. Zeros have nothing to round."""
    first, second = draws[:2]
    if first is not None and second is not None and first.any() and torch.equal(first, second):
        return Verdict(None, None, "expected fresh stochastic rounding, saw two calls agree")
    return Verdict(0.0, 1.0)


def _incomplete(sample: Sample) -> str | None:
    for name, seen in sample.probes.items():
        weight = sample.params[f"{name}.weight"]
        widths = weight.shape[-1], weight.shape[-2], weight.shape[-2], weight.shape[-1]
        for field, tensor, width in zip(Probed._fields, seen, widths, strict=False):
            if tensor is None:
                return f"expected the probe of {name} to see its {field}: call case.probe(...)"
            if tensor.shape[-1] != width or tensor.numel() < width * sample.args[0].numel():
                return f"expected {name}'s {field} {width} wide, saw {tuple(tensor.shape)}"
    return None
