"""What the terminal and the page both say."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from quantcheck.harness.results.records import (
    Comparison,
    Diagnosis,
    Environment,
    Evidence,
    Outcome,
    Row,
)
from quantcheck.harness.results.store import Run
from quantcheck.harness.spec.axes import EAGER, MODES

NO_GPU = "Nothing was verified on a GPU: this run used the CPU."

GridKey = tuple[str, str, str]  # subject, op, recipe


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def machine(environment: Environment) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    generation = environment.generation
    if environment.undeclared:
        generation = f"{environment.undeclared}, which is not known: judged by {generation}'s rules"
    return f"{environment.device_name} ({generation}); {versions}"


def interpreted(rows: Iterable[Row]) -> int:
    """The passes that rest on the interpreter or on a simulation alone."""
    return sum(row.evidence is Evidence.OFFLINE and row.outcome is Outcome.PASSED for row in rows)


def offline(rows: Sequence[Row]) -> list[str]:
    """What stood in for a GPU."""
    lines = []
    if count := interpreted(rows):
        lines.append(f"{count} of the passes ran only in Triton's interpreter or in a simulation.")
        lines.append("Only a GPU shows a race, or an overrun through a pointer made of an integer.")
    simulated = [
        (row.cell, check.target)
        for row in rows
        for check in row.checks
        if check.target and check.name != "build" and check.outcome is not Outcome.SKIPPED
    ]
    if simulated:
        targets = ", ".join(dict.fromkeys(target for _, target in simulated))
        cells = counted(len(dict(simulated)), "cell")
        lines.append(f"Judged eagerly on a simulated {targets}: {cells}.")
    builds = [(row.cell, c) for row in rows for c in row.checks if c.name == "build"]
    judged = [(cell, check) for cell, check in builds if check.outcome is not Outcome.SKIPPED]
    built = {cell for cell, check in judged if check.binary}
    targets = ", ".join(dict.fromkeys(str(check.target) for _, check in judged))
    if built:
        lines.append(f"Built without running, for {targets}: {counted(len(built), 'cell')}.")
    if traced := dict(judged).keys() - built:
        cells = counted(len(traced), "cell")
        lines.append(f"Only traced for {targets}, with no kernel built: {cells}.")
    return lines


def unreached(run: Run) -> str | None:
    count, budget = len(run.manifest.unreached_cells), run.manifest.request.budget or 0
    return f"The budget of {budget:g} s left {counted(count, 'cell')} unreached." if count else None


def survey(comparisons: Sequence[Comparison]) -> list[str]:
    """How far the GPU agrees with its simulation, and then each disagreement."""
    wrong = [each for each in comparisons if not each.agrees]
    agreed = f"{len(comparisons) - len(wrong)} of {counted(len(comparisons), 'call')}"
    lines = [f"The GPU and its simulation agree on {agreed} of torch's scaled GEMM."]
    for each in wrong:
        if each.same_share is not None:
            equal = f"{each.same_share:.1%} of the sums are equal"
            how = f"{equal}, and they differ by {each.distance or 0:.2g} of their norm"
        elif each.refused:
            how = f"only the GPU refuses it: {each.refused}"
        else:
            how = f"only the simulation refuses it: {each.refused_in_simulation}"
        lines.append(f"{each.call}: {how}")
    return lines if comparisons else []


def skipped_checks(rows: Sequence[Row]) -> list[tuple[str, int]]:
    """Why checks were skipped, and how many. A skipped cell's own reason is not repeated."""
    return Counter(
        f"{check.title}: {check.detail.partition(chr(10))[0]}"
        for row in rows
        for check in row.checks
        if check.outcome is Outcome.SKIPPED and (check.target or check.detail != row.reason)
    ).most_common()


def unjudged(run: Run) -> list[str]:
    """Why a run in which nothing failed is still an error."""
    if run.checked_nothing and run.manifest.unreached_cells:
        return ["no cell ended within --budget, so nothing was checked."]
    if run.checked_nothing:
        return ["nothing but skips was selected, so nothing was checked."]
    lines = []
    for name in run.unjudged:
        reasons = by_reason([row for row in run.rows if row.cell.subject == name], Outcome.SKIPPED)
        why = f": {reasons[0][0]}" if reasons else ""
        lines.append(f"nothing of {name} was judged, since each of its cells was skipped{why}")
    return lines + [f"no cell was judged at --shape {shape}" for shape in run.unjudged_shapes]


def largest(rows: Iterable[Row]) -> list[tuple[str, str, str, str]]:
    """The largest sizes judged: an op, the subjects and the modes that reached them, and those."""
    reached: dict[tuple[str, str], dict[str, dict[str, int]]] = defaultdict(dict)
    for row in rows:
        kind = "eager" if row.cell.mode == EAGER.name else "compiled"
        for name, size in (row.largest or {}).items():
            most = reached[row.cell.op, row.cell.subject].setdefault(kind, {})
            most[name] = max(size, most.get(name, 0))
    subjects = defaultdict(list)
    for (op, subject), by_kind in reached.items():
        alike = by_kind.get("eager") == by_kind.get("compiled")
        for kind, most in ({"eager, compiled": by_kind["eager"]} if alike else by_kind).items():
            subjects[op, kind, sizes(most)].append(subject)
    return [(op, ", ".join(names), kind, most) for (op, kind, most), names in subjects.items()]


def sizes(by_dimension: Mapping[str, int]) -> str:
    return "; ".join(f"{size:,} {name}" for name, size in by_dimension.items())


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(row.outcome for row in rows)
    parts = [f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome]]
    return ", ".join(parts) or "no cells"


def worst(rows: Iterable[Row]) -> Outcome:
    order = [Outcome.SKIPPED, *(outcome for outcome in Outcome if outcome is not Outcome.SKIPPED)]
    return max((row.outcome for row in rows), key=order.index)


def explain(row: Row) -> list[str]:
    """What was expected and what was seen, for a cell that did not go as expected."""
    lines = [
        "\n".join([f"{check.title}: {check.detail}", *diagnosis(check.diagnosis)])
        for check in row.checks
        if check.outcome in (Outcome.FAILED, Outcome.XPASSED)
    ]
    return lines or [row.reason]


def diagnosis(found: Diagnosis | None) -> list[str]:
    if found is None:
        return []
    lines = [f"Cause: {found.detail}"] if found.detail else []
    lines += [f"First wrong in: {found.layer}"] if found.layer else []
    lines += [found.legend, *(f"  {line}" for line in found.map)] if found.map else []
    if found.declaration:
        unmet = ", ".join(f"[{label}]" for label in found.unmet)
        lines.append(f"It satisfies this recipe{unmet and f', except on {unmet}'}:")
        lines += [
            f"  {line}"
            for line in (*found.declaration.splitlines(), *(f"# {each}" for each in found.costs))
        ]
    return lines


def grid(run: Run) -> tuple[list[str], dict[GridKey, dict[str, list[Row]]]]:
    """The modes, and the rows under each. Lines on which nothing was checked are left out."""
    lines: dict[GridKey, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    subjects = list(run.manifest.sources)
    for row in sorted(run.rows, key=lambda row: subjects.index(row.cell.subject)):
        lines[row.cell.subject, row.cell.op, row.cell.recipe][row.cell.mode].append(row)
    shown = {
        key: by_mode
        for key, by_mode in lines.items()
        if any(r.outcome is not Outcome.SKIPPED or r.checks for rs in by_mode.values() for r in rs)
    }
    used = {mode for by_mode in shown.values() for mode in by_mode}
    return [mode for mode in MODES if mode in used], shown


def gemm_path(by_mode: dict[str, list[Row]]) -> str:
    return ", ".join(sorted({row.path for rows in by_mode.values() for row in rows if row.path}))


def by_reason(rows: Sequence[Row], outcome: Outcome) -> list[tuple[str, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        if row.outcome is outcome:
            groups[row.reason].append(row)
    return sorted(groups.items(), key=lambda group: -len(group[1]))
