"""For `state`: the histories of delayed scaling that a subject shows, and their window."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from quantcheck.harness.compat import pytree
from quantcheck.harness.execution.instance import Observation
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.verdicts import Draws, recorded_amaxes
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.oracle.verdict import norm, ratio

# The steps' amaxes differ by far more than the widest gap of E4M3, within which a recorded one
# must lie. Its exact value is judged through the next step's results.
_AMAX_TOLERANCE = 2.0**-3
_LOUD, _QUIET = STEPS[1], STEPS[2]


class Shown(NamedTuple):
    """After one training step."""

    label: str
    step: Observation
    histories: Mapping[str, Tensor]


def problems(shown: Sequence[Shown]) -> Iterator[str]:
    """Each operand's history must have gained one amax for each step, whatever its layout."""
    expected: dict[str, list[tuple[float, ...]]] = {}
    recorded = [recorded_amaxes(each.step) for each in shown]
    for (label, step, histories), of_all in zip(shown, recorded, strict=True):
        sharding = step.inputs.sharding
        own = sharding.operands(of_all, step.inputs.rank) if sharding else of_all
        for name, amaxes in own.items():
            expected.setdefault(name, []).append(amaxes)
        for name, steps in expected.items():
            if name not in histories:
                yield f"expected amax_histories to have {name!r}, saw {sorted(histories)}"
                return
            seen = sorted(histories[name][histories[name] != 0].tolist())
            wanted = sorted(amaxes[0] for amaxes in steps)
            if len(seen) != len(wanted) or any(
                abs(got - amax) > _AMAX_TOLERANCE * amax
                for got, amax in zip(seen, wanted, strict=True)
            ):
                yield (
                    f"[{label}] expected the amax history of {name} to hold {_listed(wanted)}, "
                    f"saw {_listed(seen)}"
                )
                return


def window(shown: Sequence[Shown]) -> int | None:
    """The length that they all keep. A history that grows has none."""
    names = recorded_amaxes(shown[0].step) if shown else ()
    lengths = {each.histories[name].numel() for each in shown for name in names}
    return lengths.pop() if len(lengths) == 1 else None


def across_the_window(instances: Instances, length: int, usual: Inputs) -> list[Draws]:
    """After a loud step and many quiet ones: one that must remember it, and one that must not.

    The step between those may do either, since a history may keep an entry for the running step.
    """
    instance, quiet = instances.build(), replace(usual, family=_QUIET)
    instance.run(replace(usual, family=_LOUD))
    first = instance.run(quiet)
    for _ in range(length - 3):  # these record what `first` did
        instance.step(instance.stage(quiet))
    within, between, beyond = (instance.run(quiet) for _ in range(3))
    forgetful = between if _distance(between, within) > _distance(beyond, within) / 2 else beyond
    return [[within], [replace(forgetful, previous=replace(first, clears_history=True))]]


def _distance(first: Observation, second: Observation) -> float:
    pairs = zip(*(pytree.tensors_in(dict(each.results)) for each in (first, second)), strict=True)
    return sum(ratio(norm(a.double() - b.double()), norm(b.double())) for a, b in pairs)


def _listed(amaxes: Sequence[float]) -> str:
    return "[" + ", ".join(f"{amax:.3g}" for amax in amaxes) + "]"
