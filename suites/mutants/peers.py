"""Putting a written mutant before other projects' gates."""

from collections.abc import Sequence
from dataclasses import replace

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.isolation import isolated
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.suites.mutants import gates
from quantcheck.suites.mutants.faults import sizes
from quantcheck.suites.mutants.mutant import Mutant


def catching(mutant: Mutant, config: CellConfig) -> tuple[set[str], set[str]]:
    """The gates that catch it on Gaussian inputs, and those that do on any of ours."""
    usual, gaussian = config.inputs, gates.gaussian_calls(config)
    ours = [replace(usual, family=family) for family in (*STEPS, *usual.families)]
    if config.shapes.varies:
        ours += [replace(usual, tokens=tokens) for tokens in config.setting.token_counts[1:]]
    sequences = [[*gaussian, *ours]]
    if config.mode.thorough and config.is_plain and not config.shapes.varies:
        sequences += [[replace(usual, layout=layout)] for layout in config.op.layouts]
    if mutant in sizes.MUTANTS:  # the others show on smaller inputs, which cost far less
        sequences += [[usual.at(real)] for real in config.op.real_sizes(config.setting)]
    on_gaussian = _catching(mutant, config, gaussian)
    return on_gaussian, on_gaussian.union(*(_catching(mutant, config, each) for each in sequences))


def _catching(mutant: Mutant, config: CellConfig, calls: Sequence[Inputs]) -> set[str]:
    right = replace(config, builder=mutant.over.build)
    with isolated(config), Instances(config).interpreting():
        faulty = gates.answers(Instances(config), calls)
        return gates.rejecting(config, faulty, gates.standards(Instances(right), calls))
