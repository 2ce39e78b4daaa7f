"""`fallback`: a subject that declines to compile must say why, and then equal eager mode."""

import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import torch

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.held_memory import held_bytes
from quantcheck.harness.execution.instance import same_bits
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks.base import Check, CheckResult, counted
from quantcheck.harness.judge.checks.side_effects import step_with_side_effects
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.spec.axes import BASE, NO_FALLBACK
from quantcheck.harness.spec.errors import describe

_R = TypeVar("_R")
_OFFLOADED_TOKENS = 2**14  # a library may leave small tensors on the GPU


def applies(config: CellConfig, instances: Instances) -> bool:
    return instances.policy.refusal is not None or config.cell.fallback != NO_FALLBACK


def names_its_reason(config: CellConfig, message: str) -> bool:
    # Dynamo goes on to quote source lines, in which the words could stand by chance.
    own_words = message.partition("from user code:")[0]
    return bool(config.eager_reasons and re.search(config.eager_reasons, own_words, re.IGNORECASE))


def run(config: CellConfig, instances: Instances) -> CheckResult:
    if config.mode.compiled:
        found = [*_refusal(config, instances), *_without_fullgraph(config, instances)]
        note = "refused with its reason under fullgraph=True, and otherwise equals eager"
    else:
        found = step_with_side_effects(instances.eager(), config.inputs)[1]
        note = "its side effects are in order"
    # Another variant may save that memory already.
    if config.fallback.saves_memory and config.cell.variant == BASE:
        if config.fallback.saves_memory == "on a GPU" and config.device.type != "cuda":
            note += "; only a GPU can show that its memory is freed"
        else:
            found += _saved_memory(config, instances)
    return counted(found, note)


def _saved_memory(config: CellConfig, instances: Instances) -> Iterator[str]:
    tokens = _OFFLOADED_TOKENS if config.device.type == "cuda" else None
    usual = replace(config, cell=config.cell._replace(fallback=NO_FALLBACK))
    held, otherwise = (
        held_bytes(instances.afresh(c, instances.policy).eager(), replace(c.inputs, tokens=tokens))
        for c in (config, usual)
    )
    if held >= otherwise:
        yield (
            f"expected the forward pass to hold less than the {otherwise} bytes that it does "
            f"without {config.fallback.name}, saw {held}"
        )


def _refusal(config: CellConfig, instances: Instances) -> Iterator[str]:
    wanted = f"expected an error under fullgraph=True that matches /{config.eager_reasons}/"
    if instances.policy.refusal is None:
        if instances.policy.fullgraph:
            yield f"{wanted}, but it compiled"
    elif not names_its_reason(config, str(instances.policy.refusal)):
        yield f"{wanted}, saw {describe(instances.policy.refusal)}"


def _without_fullgraph(config: CellConfig, instances: Instances) -> Iterator[str]:
    compiled, eager = instances.build(), instances.eager()
    # TransformerEngine reruns a frame with delayed scaling eagerly, and without a word.
    must_warn = instances.policy.refusal is not None and not config.setting.recipe.eager_reason
    first, second = (replace(config.inputs, family=family) for family in STEPS[:2])
    breaks = compiler.graph_break_count()
    wanted = f"warning that matches /{config.eager_reasons}/"
    for inputs in (first, second):
        before = compiler.graph_break_count()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            got = _seeded(compiled.run, inputs).results
        announced = sum(names_its_reason(config, str(warning.message)) for warning in caught)
        if inputs is first and must_warn and not announced:
            yield f"expected a {wanted}, saw none"
        # Dynamo may pass a line several times as it traces, and a warning comes each time.
        if inputs is second and compiler.graph_break_count() == before and announced > 1:
            yield f"expected at most one {wanted} in a call that traces nothing, saw {announced}"
        yield from _differences(inputs, got, _seeded(eager.run, inputs).results)
    if must_warn and compiler.graph_break_count() == breaks:
        yield "expected a graph break without fullgraph=True, saw none"
    got, problems = _seeded(step_with_side_effects, compiled, first)
    yield from problems
    yield from _differences(first, got, _seeded(step_with_side_effects, eager, first)[0])


def _seeded(step: Callable[..., _R], *args: object) -> _R:
    torch.manual_seed(0)
    return step(*args)


def _differences(inputs: Inputs, got: Mapping[str, Any], eager: Mapping[str, Any]) -> Iterator[str]:
    for name, result in eager.items():
        if not same_bits(result, got.get(name)):
            yield f"[{inputs.label}] {name}: expected the bits of eager mode, saw others"


FALLBACK = Check("fallback", run, applies)
