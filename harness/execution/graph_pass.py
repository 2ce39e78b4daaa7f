"""Running a subject's graph pass, and noting what it did to each graph."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any

from torch import fx

from quantcheck.harness.compat import compiler
from quantcheck.harness.spec.subject import Rewrite


@dataclass(frozen=True)
class PassRun:
    matches: object  # whatever the pass returned
    changed: bool
    before: Mapping[object, int]  # by the keys of `Rewrite.nodes`
    after: Mapping[object, int]
    misses: Sequence[str]


class WatchedPass(compiler.CustomGraphPass):
    def __init__(self, rewrite: Rewrite) -> None:
        for key in itertools.filterfalse(compiler.can_select, rewrite.nodes):
            raise TypeError(
                f"Rewrite.nodes takes operators such as torch.ops.aten.mm, or functions of a "
                f"node, not {key!r}"
            )
        self.rewrite = rewrite
        self.runs: list[PassRun] = []

    @property
    def options(self) -> dict[str, Any]:
        return {**self.rewrite.options, **compiler.running_pass(self)}

    def uuid(self) -> None:
        return None

    def __call__(self, graph: fx.Graph) -> None:
        text, before = str(graph), self._count(graph)
        matches = self.rewrite.run(graph)
        changed = str(graph) != text
        graph.eliminate_dead_code()
        misses = tuple(self.rewrite.misses())
        self.runs.append(PassRun(matches, changed, before, self._count(graph), misses))

    def _count(self, graph: fx.Graph) -> Counter[object]:
        calls = [node for node in graph.nodes if node.op == "call_function"]
        return Counter(k for k in self.rewrite.nodes for node in calls if compiler.selects(k, node))


def problems(rewrite: Rewrite, runs: Sequence[PassRun], matches: int) -> Iterator[str]:
    """For one compilation: its forward graph and, where there is one, its backward graph."""
    if not runs:
        yield "expected the pass to run, but no graph reached it"
        return
    count, changed = counted(runs), any(run.changed for run in runs)
    if odd := [run.matches for run in runs if type(run.matches) not in (int, NoneType)]:
        yield f"expected the pass to return its number of matches or None, saw {odd[0]!r}"
    elif count not in (None, matches):
        yield f"expected {matches} match(es), saw {count}{explained(runs)}"
    elif matches and not changed:
        yield f"expected {matches} match(es) to change the graph, but it is as it was"
    elif not matches and changed and count is None:
        yield "expected no match, but the pass changed the graph"
    for key, wanted in rewrite.nodes.items():
        seen = sum(run.before[key] for run in runs), sum(run.after[key] for run in runs)
        if seen != tuple(wanted):
            yield (
                f"expected {wanted[0]} node(s) of {compiler.spoken(key)} before the pass and "
                f"{wanted[1]} after it, saw {seen[0]} and {seen[1]}"
            )


def counted(runs: Sequence[PassRun]) -> int | None:
    """Its matches, unless the pass does not say."""
    counts = [run.matches for run in runs if type(run.matches) is int]
    return sum(counts) if len(counts) == len(runs) else None


def explained(runs: Sequence[PassRun]) -> str:
    misses = dict.fromkeys(miss for run in runs for miss in run.misses)
    return f" (not matched: {'; '.join(misses)})" if misses else ""
