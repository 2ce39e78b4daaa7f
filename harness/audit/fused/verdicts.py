"""The verdicts on a fused module's output and gradients, by the recipe that fits them."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.audit import causes, costs, probes
from quantcheck.harness.audit.backward import filled, real_rows
from quantcheck.harness.audit.calls import REAL
from quantcheck.harness.audit.casts import FORWARD, GRAD_INPUT, GRAD_WEIGHT, PLAIN, pair_of
from quantcheck.harness.audit.fused.gains import by_its_gain, unlike_its_repeat
from quantcheck.harness.audit.fused.module import Fused, RefusedError, Results
from quantcheck.harness.audit.gemms import Context, PathWatcher
from quantcheck.harness.audit.layers import Visit, is_coded, joined
from quantcheck.harness.audit.products import FORMATS, unwatched
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.wanted import Wanted
from quantcheck.harness.ops.base import Setting
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.ops.variants import Variant
from quantcheck.harness.oracle.chain.search import ChainExpectation
from quantcheck.harness.oracle.operand import Operand, Suppose, as_written
from quantcheck.harness.oracle.retries import HASTY_ATTEMPTS, MANY_DRAWS, retried
from quantcheck.harness.oracle.verdict import Verdict, average, norm
from quantcheck.harness.results.records import UNKNOWN, Audited, Diagnosis
from quantcheck.harness.spec.axes import NO_FALLBACK
from quantcheck.harness.spec.fallbacks import FALLBACKS
from quantcheck.harness.spec.formats import E4M3, E5M2
from quantcheck.harness.spec.recipes import RECIPES, Recipe

_PROBE = "unlike_blocks"
_LOUD = "loud_run"  # in the weight, which shows the blocks of scales that are powers of two
_REAL_SIZE = "real_size"  # the real number of tokens, with no backward pass
_AS_NEAR = 1.25
_BF16 = RECIPES["bf16"]
_SAMPLED = "only some runs of its features were judged, with zeros in place of the others"


def judge_fused(context: Context, visit: Visit, gradient: Tensor | None) -> list[Judged]:
    module, wanted = Fused(visit, context.original), context.recipes.of(visit.name)
    audited = Audited(recipe=UNKNOWN, flops=module.flops)
    start = Judged(visit.name, FORWARD, audited, notes=[_SAMPLED] * module.is_sampled)
    start = replace(start, expected=wanted.name if wanted else None)
    masters = {name: each for name, each in module.params.items() if not is_coded(each)}
    for name, parameter in masters.items():
        if context.original and context.original.differs(
            joined(visit.weight.parameter, name), parameter
        ):
            return _failed(
                start, Diagnosis(cause="changed", detail=f"its {name} is not the original's")
            )
    known = [RECIPES[name] for name in module.op.recipes_among(RECIPES)]
    if gradient is not None:
        known += [other for each in known for other in _with_other_gradients(each)]
    try:
        if diagnosis := unlike_its_repeat(visit.output, module.repeated(), module.aim.unquantised):
            return _failed(start, diagnosis)
        return _by_recipe(_Trial(context, visit, module, gradient), start, wanted, known)
    except RefusedError as error:
        return [replace(start, notes=[str(error)], has_run=True)]


def _failed(start: Judged, diagnosis: Diagnosis) -> list[Judged]:
    return [replace(start, verdict=Verdict(None, None, diagnosis.detail), diagnosis=diagnosis)]


def _with_other_gradients(recipe: Recipe) -> Iterator[Recipe]:
    """TransformerEngine's recipes have switches for these."""
    if (cast := recipe.grad_output) and cast.format in (E4M3, E5M2):
        yield replace(
            recipe, grad_output=replace(cast, format=E4M3 if cast.format is E5M2 else E5M2)
        )
    if cast and cast.stochastic:
        yield replace(recipe, grad_output=replace(cast, stochastic=False))


def _by_recipe(
    trial: "_Trial", start: Judged, wanted: Wanted | None, known: list[Recipe]
) -> list[Judged]:
    if not wanted:
        return trial.nearest(start, known)[1]
    found = trial.judged(start, wanted.recipe)
    others = [each for each in known if each != wanted.recipe]
    if any(each.has_failed for each in found) and trial.is_as_near(others, wanted.recipe):
        recipe, computed = trial.nearest(start, others)
        if not any(each.has_failed for each in computed):
            return [
                _as_other(*each, wanted.recipe, recipe)
                for each in zip(found, computed, strict=False)
            ]
    return found


def _as_other(found: Judged, computed: Judged, wanted: Recipe, seen: Recipe) -> Judged:
    if not found.has_failed:
        return found
    name = computed.audited.recipe
    pairs = (pair_of(each, found.gemm) for each in (wanted, seen))
    diagnosis = causes.other_recipe(found.gemm, next(pairs), next(pairs), name)
    return replace(computed, verdict=found.verdict, diagnosis=diagnosis)


class _Trial:
    """One module's calls. A tentative problem stands only if it comes back on other inputs."""

    def __init__(
        self, context: Context, visit: Visit, module: Fused, gradient: Tensor | None
    ) -> None:
        self._context, self._module, self._path = context, module, PathWatcher(context)
        x, y = visit.input, visit.output.detach()
        self._dtype, options = FORMATS[y.dtype], tuple(module.options.items())
        self._variant = Variant("audited", options, self._dtype)
        is_usable = x.isfinite().all() and x.any()
        probe = dict(probes.probes((probes.TOKENS, x.shape[1]), x if is_usable else x.new_ones(1)))
        real = {REAL: filled(real_rows(x), probes.TOKENS)} if is_usable else {}
        self._inputs = {_PROBE: probe[_PROBE], **real}
        self._gradients: dict[str, Tensor] = {}
        if gradient is not None:
            like = y.new_full((1, 1), 2.0**-6)
            if len(gradient) and gradient.isfinite().all() and gradient.any():
                like = self._gradients[REAL] = filled(gradient.to(y), probes.TOKENS)
            made = dict(probes.probes((probes.TOKENS, y.shape[1]), like))[_PROBE]
            self._gradients = dict.fromkeys(self._inputs, made) | self._gradients
        if is_usable and (len(x) != probes.TOKENS):
            self._inputs[_REAL_SIZE] = x[module.aim.tokens]
        self._called = functools.cache(self._call)
        self._misfit = functools.cache(self._misfit_of)

    def is_as_near(self, others: list[Recipe], recipe: Recipe) -> bool:
        return min(map(self._misfit, others)) <= _AS_NEAR * self._misfit(recipe)

    def nearest(self, start: Judged, recipes: list[Recipe]) -> tuple[Recipe, list[Judged]]:
        """One that has fitted an earlier module comes first, if it is as near as it was there."""
        before = self._context.fused.get(self._module.op.name)
        likely = [before[0]] if before and self._misfit(before[0]) <= 2 * before[1] else []

        def others() -> Iterator[Recipe]:
            near = _AS_NEAR * min(map(self._misfit, recipes))
            yield from (r for r in recipes if self._misfit(r) <= near and r not in likely)

        tried = []
        for recipe in itertools.chain(filter(recipes.__contains__, likely), others()):
            tried.append((recipe, found := self.judged(start, recipe)))
            if not any(each.has_failed for each in found):
                self._context.fused[self._module.op.name] = recipe, self._misfit(recipe)
                return recipe, found
        return min(tried, key=lambda trial: sum(each.has_failed for each in trial[1]))

    def judged(self, start: Judged, recipe: Recipe) -> list[Judged]:
        verdicts: dict[str, Verdict] = {}
        diagnoses: dict[str, Diagnosis | None] = {}
        hides_blocks = recipe.quantizes and recipe.weight.rule.power_of_two
        for label in [*[_LOUD] * (hides_blocks and self._dtype.has_wide_range), *self._inputs]:
            for name, verdict in self._confirmed(recipe, label, verdicts).items():
                if verdict.problem:
                    verdict = replace(verdict, problem=f"[{label}] {name}: {verdict.problem}")
                    diagnoses[name] = self._diagnosis(recipe, label, name)
                verdicts[name] = max(verdict, verdicts.get(name, verdict), key=_gravity)
        own = recipe.name if recipe.quantizes else PLAIN
        found = []
        for gemm in (FORWARD, GRAD_INPUT, GRAD_WEIGHT):
            if names := [name for name in verdicts if _gemm_of(name) == gemm]:
                name = max(names, key=lambda each: _gravity(verdicts[each]))
                result = replace(
                    start, gemm=gemm, verdict=verdicts[name], diagnosis=diagnoses.get(name)
                )
                if result.diagnosis or not result.has_failed:
                    pair = pair_of(recipe, gemm)
                    is_changed = pair != pair_of(RECIPES.get(own, recipe), gemm)
                    named = replace(
                        start.audited, recipe="+".join(pair.kinds) if is_changed else own
                    )
                    result = replace(result, audited=named, path=self._path.path_of(pair))
                found.append(result)
        return [self._with_costs(found[0], recipe), *found[1:]]

    def _confirmed(
        self, recipe: Recipe, label: str, known: dict[str, Verdict]
    ) -> dict[str, Verdict]:
        """Without the tensors that are `known` to be wrong."""
        names = [n for n in self._tensors(recipe, label) if n not in known or not known[n].problem]
        verdicts = functools.partial(self._verdicts, recipe, label, names=names)
        return retried(verdicts(0), verdicts)

    def _tensors(self, recipe: Recipe, label: str) -> list[str]:
        return list(self._called(label, 0, 0).tensors) if recipe.trainable else [OUTPUT]

    def _draws(self, recipe: Recipe, label: str, attempt: int) -> list[Results]:
        count = MANY_DRAWS if recipe.stochastic and label in self._gradients else 1
        return [self._called(label, attempt, draw) for draw in range(count)]

    def _verdicts(
        self, recipe: Recipe, label: str, attempt: int, names: list[str]
    ) -> dict[str, Verdict]:
        draws = self._draws(recipe, label, attempt)
        with unwatched():
            expected = self._expected(recipe, draws[0])
            chain, key = expected[OUTPUT].chain, (self._module.op.name, recipe.name)
            chain.start_from(self._context.picks.get(key, {}))
            chain.hasty = attempt < HASTY_ATTEMPTS
            found = {n: expected[n].judge([each.tensors[n] for each in draws]) for n in names}
            for name in names if recipe.input.format.bits < 8 else ():
                if not found[name].problem:
                    got = average([each.tensors[name] for each in draws])
                    found[name] = by_its_gain(got, expected[name].legal()) or found[name]
        self._context.picks[key] = chain.matched
        return found

    def _call(self, label: str, attempt: int, draw: int) -> Results:
        x, rng = (
            self._inputs[_PROBE if label == _LOUD else label],
            torch.Generator().manual_seed(attempt),
        )
        if attempt:
            x = x * (1 + torch.rand(x.shape, generator=rng) / 4).to(x)
        if label == _REAL_SIZE:
            return self._module.at_the_real_size(x)
        call = functools.partial(self._module.called, is_loud=label == _LOUD)
        found: Results = self._path.watched(call, x, self._gradients.get(label))
        return found

    def _expected(
        self, recipe: Recipe, results: Results, suppose: Suppose = as_written
    ) -> dict[str, ChainExpectation]:
        setting = Setting.on(
            self._context.generation, recipe, self._variant, FALLBACKS[NO_FALLBACK]
        )
        sample = results.sample if recipe.trainable else replace(results.sample, grads={})
        expected = self._module.op.expect(
            replace(setting, suppose=suppose), sample, self._module.history(recipe)
        )
        return {n: e for n, e in expected.tensors.items() if isinstance(e, ChainExpectation)}

    def _misfit_of(self, recipe: Recipe) -> float:
        """Of the recipe as it is written."""
        results = self._called(_PROBE, 0, 0)
        with unwatched():
            if self._gradients and not recipe.trainable:
                return torch.inf
            expected = self._expected(recipe, results)
            return sum(
                norm(got - (legal := expected[name].legal())) / (norm(legal) or 1.0)
                for name, got in results.tensors.items()
                if got is not None and name in (OUTPUT, GRAD_INPUT)
            )

    def _diagnosis(self, recipe: Recipe, label: str, name: str) -> Diagnosis | None:
        draws = self._draws(recipe, label, 0)
        if draws[0].tensors[name] is None:
            return Diagnosis(cause="no_gradient", detail="it gives no such gradient")
        with unwatched():
            expectation = self._expected(recipe, draws[0])[name]
            expectation.chain.start_from(self._context.picks[self._module.op.name, recipe.name])
            got, legal = average([each.tensors[name] for each in draws]), expectation.legal()
            if (found := causes.beside(got, legal, 0.0)) or not (gain := by_its_gain(got, legal)):
                return found
            return Diagnosis(cause="gain", detail=str(gain.problem))

    def _with_costs(self, result: Judged, recipe: Recipe) -> Judged:
        if REAL not in self._inputs or result.audited.recipe == UNKNOWN:
            return result
        results, operands = self._called(REAL, 0, 0), list[Operand]()

        def note(name: str, operand: Operand) -> Operand:
            operands.append(operand)
            return operand

        with unwatched():
            self._expected(recipe, results, note)[OUTPUT].legal()
            got = results.tensors[OUTPUT]
            assert got is not None
            error = costs.relative_error(got, self._expected(_BF16, results)[OUTPUT].legal())
            return replace(
                result, audited=costs.with_losses(replace(result.audited, error=error), operands)
            )


def _gravity(verdict: Verdict) -> tuple[bool, float]:
    return bool(verdict.problem), verdict.share


def _gemm_of(tensor: str) -> str:
    return {OUTPUT: FORWARD, GRAD_INPUT: GRAD_INPUT}.get(tensor, GRAD_WEIGHT)
