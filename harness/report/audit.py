"""What the terminal, the page and the frame say of an audit."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from quantcheck.harness.report.messages import counted
from quantcheck.harness.results.records import (
    EMULATED,
    NATIVE,
    STORED,
    UNKNOWN,
    WHOLE_MODEL,
    Audited,
    AuditedModel,
    CheckRecord,
    Diagnosis,
    Evidence,
    Outcome,
    Row,
)
from quantcheck.harness.results.store import Run

FIGURES = MappingProxyType(
    {
        "output_error": "The outputs are off by {:.2%} of the original's norm.",
        "kl_divergence": "The KL divergence from the original is {:.3g} nats.",
        "same_top_choice": "The top choice is the original's in {:.1%} of cases.",
        "original_perplexity": "The original's perplexity is {:.3f}.",
        "perplexity": "The perplexity is {:.3f}.",
        "original_accuracy": "The original answers {:.1%} of the questions.",
        "accuracy": "It answers {:.1%} of the questions.",
    }
)
_SHOWN = 5
_LEAST_SHOWN = 1e-4
_GREY = {"unquantised": "u", "unknown": "?"}
_WHERE = {
    Evidence.CPU: "It ran on a CPU, so it says nothing of a GPU's kernels.",
    Evidence.OFFLINE: "It ran on a simulated GPU, and not on a real one.",
}


class Share(NamedTuple):
    recipe: str
    flops: float
    layers: Sequence[str]
    details: str  # its path and its conventions


class Place(NamedTuple):
    """Of a layer on the map."""

    stack: str
    block: int | None
    kind: str


class Map(NamedTuple):
    """Of one stack of blocks."""

    title: str
    blocks: Sequence[int | None]
    lines: Mapping[str, Mapping[int | None, Sequence[Row]]]  # by the kind of layer, then its block


class Look(NamedTuple):
    letter: str
    style: str


def model_of(run: Run) -> AuditedModel:
    return run.manifest.audit or AuditedModel()


def audited(row: Row) -> Audited:
    return row.audit or Audited(recipe=row.cell.recipe)


def layer_rows(run: Run) -> list[Row]:
    return [row for row in run.rows if row.cell.op != WHOLE_MODEL]


def model_checks(run: Run) -> list[CheckRecord]:
    return [check for row in run.rows if row.cell.op == WHOLE_MODEL for check in row.checks]


def diagnosis_of(row: Row) -> Diagnosis | None:
    return next((check.diagnosis for check in row.checks if check.diagnosis), None)


def is_ok(run: Run) -> bool:
    return not run.unexpected and any(row.outcome is Outcome.PASSED for row in layer_rows(run))


def first_wrong(run: Run) -> str | None:
    """A backward pass meets the layers in reverse."""
    wrong = [row for row in layer_rows(run) if (found := diagnosis_of(row)) and found.layer]
    forward = (row for row in wrong if row.cell.op == "forward")
    return next((row.cell.variant for row in (*forward, *wrong[::-1])), None)


def flat(row: Row) -> dict[str, Any]:
    found, diagnosis, check = audited(row), diagnosis_of(row), next(iter(row.checks), None)
    return {
        "layer": row.cell.variant,
        "gemm": row.cell.op,
        "recipe": found.recipe,
        "outcome": str(row.outcome),
        "value": check and check.value,
        "limit": check and check.limit,
        "cause": diagnosis.cause if diagnosis else "",
        "detail": explanation(row),
        "expected": found.expected or "",
        "conventions": found.conventions,
        "path": row.path or "",
        "evidence": str(row.evidence or ""),
        "mode": row.cell.mode,
        **{name: getattr(found, name) for name in ("flops", "error", "saturated", "underflowed")},
        **{name: getattr(found, name) for name in ("staleness", "distance")},
    }


def explanation(row: Row) -> str:
    cause = found.detail if (found := diagnosis_of(row)) else ""
    return row.reason if cause in row.reason else f"{row.reason}. Cause: {cause}"


def shares(run: Run) -> list[Share]:
    by_recipe = defaultdict(list)
    for row in layer_rows(run):
        is_missing = audited(row).recipe == UNKNOWN and not audited(row).flops
        if row.outcome is not Outcome.SKIPPED and not is_missing:
            by_recipe[audited(row).recipe].append(row)
    total = sum(audited(row).flops for rows in by_recipe.values() for row in rows) or 1
    found = [
        Share(
            recipe,
            sum(audited(row).flops for row in rows) / total,
            list(dict.fromkeys(row.cell.variant for row in rows)),
            "; ".join([*_paths(rows), *_commonest([audited(row).conventions for row in rows])]),
        )
        for recipe, rows in by_recipe.items()
    ]
    return sorted(found, key=lambda share: -share.flops)


def _paths(rows: Sequence[Row]) -> list[str]:
    paths = {row.path for row in rows}
    return [" and ".join(each for each in (NATIVE, EMULATED) if each in paths)] * any(paths)


def _commonest(values: Sequence[str]) -> list[str]:
    return [value for value, _ in Counter(values).most_common(1) if value]


def costliest(run: Run) -> list[Row]:
    """The quantised forward GEMMs with the largest error of their own."""
    rows = (row for row in layer_rows(run) if row.cell.op == "forward" and audited(row).error)
    quantised = (row for row in rows if audited(row).recipe != "unquantised")
    return sorted(quantised, key=lambda row: -(audited(row).error or 0))[:_SHOWN]


def cost_words(found: Audited) -> str:
    words = {
        "error": "error {:.2%}",
        "saturated": "{:.2%} saturate",
        "underflowed": "{:.2%} underflow",
        "staleness": "amax {:.3g} times its static scale's",
        "distance": "{:.3g} times as far as the nearest rounding",
    }
    values = {name: getattr(found, name) or 0 for name in words}
    return ", ".join(words[name].format(v) for name, v in values.items() if v >= _LEAST_SHOWN)


def headline(run: Run) -> str:
    rows = layer_rows(run)
    failed = {row.cell.variant for row in rows if not row.outcome.expected}
    judged = {row.cell.variant for row in rows if row.outcome is not Outcome.SKIPPED}
    unjudged = len({row.cell.variant for row in rows} - judged)
    verdict = (
        f"{len(failed)} of {counted(len(judged), 'layer')} failed"
        if failed
        else f"{counted(len(judged), 'layer')} passed"
    )
    verdict = verdict if judged else "no layer was judged"
    wrong = [check.name for check in model_checks(run) if check.outcome is Outcome.FAILED]
    verdict += f", and the whole model failed {' and '.join(wrong)}" * bool(wrong)
    return verdict + f", with {unjudged} not judged" * bool(unjudged and judged)


def failures(run: Run) -> list[list[Row]]:
    """By cause, in the model's order."""
    groups = defaultdict(list)
    for row in layer_rows(run):
        if not row.outcome.expected:
            groups[(diagnosis_of(row) or Diagnosis()).cause, row.cell.op].append(row)
    return list(groups.values())


def notes(run: Run) -> list[str]:
    """Of all that was not checked."""
    layers = defaultdict(list)
    for row in layer_rows(run):
        for note in row.reason.split("; ") if row.outcome.expected and row.reason else ():
            layers[note.partition("\n")[0]].append(row.cell.variant)
    where = dict.fromkeys(_WHERE[row.evidence] for row in run.rows if row.evidence in _WHERE)
    found = [f"{some(list(dict.fromkeys(names)))}: {note}." for note, names in layers.items()]
    return [
        *model_of(run).notes,
        *found,
        *(where if run.manifest.request.axes.get("mode") != [STORED] else ()),
    ]


def some(layers: Sequence[str]) -> str:
    return ", ".join(layers) if len(layers) <= 3 else f"{layers[0]} and {len(layers) - 1} more"


def figures(run: Run) -> list[str]:
    known = model_of(run).figures
    return [words.format(known[name]) for name, words in FIGURES.items() if name in known]


def summary(run: Run) -> Iterator[str]:
    yield f"{next(iter(run.manifest.sources))}: {headline(run)}."
    for rows in failures(run):
        for row in rows[:_SHOWN]:
            yield f"\nFAILED {row.cell.variant} ({row.cell.op})\n  {row.reason}"
            if (found := diagnosis_of(row)) and found.detail not in row.reason:
                yield f"  Cause: {found.detail}"
        if more := len(rows[_SHOWN:]):
            yield f"\n{counted(more, 'more layer')} with that cause."
    if checks := model_checks(run):
        yield "\nThe whole model:"
        yield from (f"  {c.name} {c.outcome}: {c.detail}".replace("\n", "\n    ") for c in checks)
    if layer := first_wrong(run):
        yield f"  The first layer that compiling makes wrong is {layer}."
    yield "\nRecipes, by their share of the layers' FLOPs:" * bool(shares(run))
    for share in shares(run):
        details = f" ({share.details})" if share.details else ""
        yield f"  {share.flops:6.1%}  {share.recipe}{details}: {some(share.layers)}"
    if rows := costliest(run):
        yield "\nThe layers with the largest errors:"
        yield from (f"  {row.cell.variant}: {cost_words(audited(row))}" for row in rows)
    for lines in (figures(run), notes(run)):
        yield from ["", *lines] if lines else ()


def place(layer: str) -> Place:
    """`model.layers.3.mlp.up` is `mlp.up` in the block 3 of `model.layers`."""
    match = re.fullmatch(r"(?:(.*?)\.)??(\d{1,6})(?:\.(.*))?", layer)
    return Place(match[1] or "", int(match[2]), match[3] or "") if match else Place("", None, layer)


def maps(run: Run) -> list[Map]:
    stacks: dict[str | None, dict[str, dict[int | None, list[Row]]]] = defaultdict(dict)
    for row in layer_rows(run):
        stack, index, kind = place(row.cell.variant)
        line = stacks[None if index is None else stack].setdefault(kind, {})
        line.setdefault(index, []).append(row)
    return [
        Map(
            "outside the blocks" if stack is None else stack or "layers",
            sorted({index for line in lines.values() for index in line}, key=lambda i: i or 0),
            lines,
        )
        for stack, lines in stacks.items()
    ]


def looks(run: Run) -> dict[str, Look]:
    """By recipe. Each has a letter, so that none is told by its colour alone."""
    recipes = [share.recipe for share in shares(run) if share.recipe not in _GREY]
    coloured = {r: Look(chr(ord("A") + i % 26), f"tint{i % 5}") for i, r in enumerate(recipes)}
    return coloured | {recipe: Look(letter, "") for recipe, letter in _GREY.items()}


def naturally(name: str) -> str:
    """As a key, it puts 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(8), name)
