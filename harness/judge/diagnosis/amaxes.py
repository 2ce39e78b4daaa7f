"""Whether a subject on several ranks shares its amaxes between other ranks than its recipe says."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.judge.verdicts import Judged, expected_of
from quantcheck.harness.results.records import Diagnosis
from quantcheck.harness.spec.parallelism import Tokens
from quantcheck.harness.spec.recipes import GIVEN_RULES, AmaxOver, Recipe, ScaleRule
from quantcheck.harness.spec.user_recipes import declaration_of

_MOST_CALLS = 3


def with_other_amaxes(
    found: Diagnosis | None, calls: Sequence[Judged], config: CellConfig
) -> Diagnosis | None:
    wrong = [call for call in calls if any(each.problem for each in call.verdicts.values())]
    parallelism, casts = config.setting.variant.parallelism, config.recipe.casts
    assert parallelism is not None
    other = AmaxOver.WORLD if parallelism.tokens is Tokens.BATCH else AmaxOver.RANK
    measured = [role for role in casts if casts[role].rule not in (ScaleRule.NONE, *GIVEN_RULES)]

    def changed(recipe: Recipe, roles: Sequence[str]) -> Recipe:
        own = {role: replace(recipe.casts[role], amax_over=other) for role in roles}
        return replace(recipe, **own)  # type: ignore[arg-type]

    def fits(call: Judged, roles: Sequence[str]) -> bool:
        tensors = expected_of(call.draws[0], recipe=changed(config.setting.recipe, roles)).tensors
        verdicts = (tensors[n].judge([d.results[n] for d in call.draws]) for n in call.verdicts)
        return all(verdict.suspects or not verdict.problem for verdict in verdicts)

    for count in range(1, len(measured) + 1) if wrong and not wrong[0].draws[0].replicas else ():
        for roles in itertools.combinations(measured, count):
            if all(fits(call, roles) for call in wrong[:_MOST_CALLS]):
                whose = "each rank's own" if other is AmaxOver.RANK else "shared by all ranks"
                return replace(
                    found or Diagnosis(),
                    cause="amax",
                    operands=list(roles),
                    detail=f"the amax of {' and '.join(roles)} is {whose}",
                    declaration=declaration_of(changed(config.recipe, roles)),
                )
    return found
