"""Where faults are planted: a subject's cell, on the CPU or on a simulated GPU."""

import contextlib
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.simulation.device import HOST
from quantcheck.harness.execution.simulation.gpu import simulated
from quantcheck.harness.results.cache import cache_root
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import PlannedCell, Planner
from quantcheck.harness.runner.plan.tiers import full_tier, quick_tier
from quantcheck.harness.runner.processes import Send, messages_from
from quantcheck.harness.spec.axes import EAGER, MODES, NO_FALLBACK, Cell
from quantcheck.harness.spec.generations import CPU, find_generation, find_target

_OURS = Path(__file__).resolve().parents[3]
_OUR_HOSTS = (_OURS / "reference_impl", _OURS / "suites/mutants/plain")
_NEVER = ("torch", "triton", "numpy")


class Place(NamedTuple):
    cell: Cell
    target: str | None = None

    def __str__(self) -> str:
        return self.cell.id + (f" on {self.target}" if self.target else "")

    @property
    def is_eager(self) -> bool:
        return self.cell.mode == EAGER.name

    def planned(self, planner: Planner) -> PlannedCell:
        return planner.plan(self.cell, find_generation(self.target) if self.target else CPU)

    def config(self, planner: Planner) -> CellConfig:
        """It imports the subject."""
        planner.load(self.cell.subject)
        if self.target:
            return planner.config(self.cell, HOST, find_target(self.target))
        return replace(planner.config(self.cell, torch.device("cpu"), CPU), targets=())

    @contextlib.contextmanager
    def entered(self, planner: Planner) -> Iterator[CellConfig]:
        if self.target is None:
            yield self.config(planner)
            return
        with simulated(target := find_target(self.target)):
            yield replace(self.config(planner).standing_in(target, HOST), simulated=True)


@dataclass(frozen=True)
class Hosts:
    """The subjects in which faults are planted."""

    planner: Planner
    variants: Mapping[str, Collection[str]]  # of those that are written for only some

    @classmethod
    def of(cls, subjects: Sequence[str], ops: Sequence[str], target: str | None) -> "Hosts":
        """Without any, the reference and the controls. None is imported into this process."""
        ((subjects, variants),) = (
            [(subjects, {})] if subjects else messages_from(_send_ours, fork=True)
        )
        request = Request(axes={"subject": subjects, "op": ops}, targets=[target] if target else [])
        return cls(Planner(request, imports=False), variants)

    def places(self, *, quick: bool) -> list[Place]:
        """Of a tier: the eager cells on one rank, and those that compile for a pass."""
        planner, found = self.planner, list[Place]()
        for name, loaded in planner.subjects.items():
            for cell in (quick_tier if quick else full_tier)(loaded.subject, {}, on_gpu=False):
                op = planner.op(name, cell.op)
                has_a_pass = bool(op.graph_pass or op.model) and MODES[cell.mode].inductor
                if (
                    cell.op in planner.named.get("op", [cell.op])
                    and (cell.variant in self.variants.get(name, [cell.variant]) or not quick)
                    and (cell.fallback, cell.shapes)
                    == (NO_FALLBACK, op.variants[cell.variant].shapes)
                    and planner.ranks_of(cell) == 1
                    and (cell.mode == EAGER.name or has_a_pass)
                ):
                    targets = [] if has_a_pass else planner.targets(CPU)
                    found += [Place(cell), *(Place(cell, each.name) for each in targets)]
        return [place for place in found if place.planned(planner).skip is None]


def _send_ours(send: Send) -> None:
    from quantcheck.suites.mutants.catalogue import cells_of, source
    from quantcheck.suites.mutants.controls import CONTROLS

    variants = {each.name: {cell.variant for cell in cells_of(each)} for each in CONTROLS}
    send((["reference", *map(source, variants)], variants))


def shown_name(path: str, planner: Planner, subject: str) -> str | None:
    """Of a file of the subject's own. None for Python's, a compiler's, other libraries', ours."""
    file = Path(path).resolve()
    if file.suffix != ".py" or not file.is_file() or file.is_relative_to(cache_root().resolve()):
        return None
    for folder in filter(file.is_relative_to, _OUR_HOSTS):
        return str(folder.relative_to(_OURS) / file.relative_to(folder))
    for name in planner.subjects[subject].subject.requires:
        package = name.partition(".")[0]
        for folder in getattr(sys.modules.get(package), "__path__", ()):
            if package not in _NEVER and file.is_relative_to(own := Path(folder).resolve()):
                return str(file.relative_to(own.parent))
    installed = (
        Path(sysconfig.get_path(each)).resolve() for each in ("stdlib", "purelib", "platlib")
    )
    ours = (
        _OURS / each for each in ("harness", "suites", "quantcheck", "reference.py", "__init__.py")
    )
    if any(map(file.is_relative_to, (*installed, *ours))) or "site-packages" in file.parts:
        return None
    folders = (Path(each).resolve() for each in sys.path)
    return min(
        (str(file.relative_to(f)) for f in folders if file.is_relative_to(f)),
        key=len,
        default=file.name,
    )
