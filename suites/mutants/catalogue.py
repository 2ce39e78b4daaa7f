"""Every mutant and control as a subject.

Run one with `--subject quantcheck.suites.mutants.catalogue:SUBJECTS.<name>`.
"""

from collections.abc import Callable
from types import SimpleNamespace

from quantcheck.harness.spec.axes import Cell
from quantcheck.suites.mutants.controls import CONTROLS
from quantcheck.suites.mutants.faults import (
    compiling,
    gpu_paths,
    kernels,
    modules,
    neighbours,
    passes,
    quantizers,
    ranks,
    serving,
    serving_kernels,
    sizes,
    state,
)
from quantcheck.suites.mutants.mutant import Control, as_subject, only_on_a_gpu
from quantcheck.suites.mutants.plain.linears import Builder

MUTANTS = tuple(
    mutant
    for kind in (
        quantizers,
        modules,
        state,
        compiling,
        kernels,
        passes,
        neighbours,
        sizes,
        gpu_paths,
        serving,
        serving_kernels,
        ranks,
    )
    for mutant in kind.MUTANTS
)


def cells_of(control: Control) -> list[Cell]:
    return [control.cell, *(mutant.twin for mutant in MUTANTS if mutant.over is control)]


def _subjects(change: Callable[[Builder], Builder]) -> SimpleNamespace:
    subjects = {m.name: as_subject(m.over, change(m.build), [m.cell]) for m in MUTANTS}
    for control in CONTROLS:
        subjects[control.name] = as_subject(control, change(control.build), cells_of(control))
    return SimpleNamespace(**subjects)


SUBJECTS, SIMULATED = _subjects(lambda build: build), _subjects(only_on_a_gpu)


def source(name: str, *, simulated: bool = False) -> str:
    return f"{__name__}:{'SIMULATED' if simulated else 'SUBJECTS'}.{name}"
