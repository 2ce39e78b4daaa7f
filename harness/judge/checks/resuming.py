"""For `state`: a fresh instance that loads what another saved must go on as that one does."""

import importlib
import io
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import Instance, Observation, same_bits
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.verdicts import judge_calls, problems
from quantcheck.harness.ops.inputs.families import IDENTITY_GRADIENT, STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.spec.recipes import AmaxOver, Recipe

_SAVED_AFTER = 3  # steps, so that the largest amax is in the past


def note(recipe: Recipe) -> str:
    halved = ", also on half the ranks" if _moves_to_other_ranks(recipe) else ""
    return f"; resumed through state_dict and torch.distributed.checkpoint{halved}"


def found(config: CellConfig, instances: Instances) -> Iterator[str]:
    dcp = importlib.import_module("torch.distributed.checkpoint")
    ranks, original = config.ranks, instances.build()
    steps = [replace(config.inputs, family=family) for family in STEPS]
    # A weight that is quantised twice changes only where its blocks lie far apart. A history
    # would leave the later steps nothing but zeros after such a one.
    if not config.recipe.stateful:
        steps[_SAVED_AFTER - 1] = replace(config.inputs, family=IDENTITY_GRADIENT)
    for step in steps[:_SAVED_AFTER]:
        original.run(step)
    # The first has the parameters that were saved, so that nothing is made anew from others.
    later = [replace(step, microbatch=1), *steps[_SAVED_AFTER:]]
    folder, local = ranks.on_the_first("a folder", tempfile.mkdtemp), io.BytesIO()
    with ranks.together("saving"):
        torch.save(_stateful(original).state_dict(), local)
        dcp.save(_stateful(original).state_dict(), checkpoint_id=folder)

    def resumed(among: Instances, *, distributed: bool) -> Instance:
        fresh = among.build(replace(among.config.inputs, seed=config.inputs.seed + 1))
        with ranks.together("loading"):
            if distributed:
                dcp.load(state := _stateful(fresh).state_dict(), checkpoint_id=folder)
            else:
                state = torch.load(io.BytesIO(local.getvalue()), weights_only=False)
            _stateful(fresh).load_state_dict(state)
        fresh.go_on_from(original)
        return fresh

    same = {
        "state_dict": resumed(instances, distributed=False),
        "torch.distributed.checkpoint": resumed(instances, distributed=True),
    }
    fewer = instances.afresh(replace(config, ranks=ranks.halved()), instances.policy)
    halved = resumed(fewer, distributed=True) if _moves_to_other_ranks(config.recipe) else None
    ranks.on_the_first("a folder", lambda: shutil.rmtree(folder))

    expected = _go_on(original, later)
    for way, fresh in same.items():
        yield from _unrestored(fresh, later[0], f"resumed through {way}")
        for step, ours, theirs in zip(later, expected, _go_on(fresh, later), strict=True):
            if wrong := [n for n, r in ours.results.items() if not same_bits(r, theirs.results[n])]:
                label = f"{step.label}, resumed through {way}"
                yield f"[{label}] {wrong[0]}: expected the bits of the instance that was saved"
                break
    if halved:
        # Other ranks have other batches and sums, so only the oracle knows what is right.
        label = f"resumed on {fewer.config.ranks.size} of {ranks.size} ranks"
        saved, step = (replace(fewer.config.inputs, family=each.family) for each in later[:2])
        yield from _unrestored(halved, saved, label)
        yield from problems(judge_calls(halved.run, step), label)


def _moves_to_other_ranks(recipe: Recipe) -> bool:
    """Histories that are each rank's own have no meaning on other ranks."""
    shared = all(cast.amax_ranks is AmaxOver.WORLD for cast in recipe.casts.values())
    return shared or not recipe.stateful


def _stateful(instance: Instance) -> Any:
    state = instance.hooks.state or instance.hooks.call
    if not hasattr(state, "state_dict"):
        raise TypeError("the variant resumed needs a module, or Hooked(..., state=...)")
    return state


def _unrestored(instance: Instance, inputs: Inputs, label: str) -> Iterator[str]:
    for name, saved in inputs.given.params.items():
        if not same_bits(instance.case.params[name].cpu(), saved):
            yield f"[{label}] expected case.params to hold the {name} that was saved"


def _go_on(instance: Instance, steps: Sequence[Inputs]) -> list[Observation]:
    torch.manual_seed(0)
    return [instance.run(step) for step in steps]
