"""What is printed and stored of generated faults."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from quantcheck.harness.spec.errors import UsageError
from quantcheck.suites.mutants.gates import GATES
from quantcheck.suites.mutants.generated.campaign import Fate, Fault
from quantcheck.suites.mutants.generated.places import Place
from quantcheck.suites.mutants.generated.source import Change

WORKING, HELD_OUT = "working", "held-out"
_LONGEST = 100  # characters of code


def share_of(change: Change) -> str:
    return HELD_OUT if change.is_held_out else WORKING


def record(fault: Fault) -> dict[str, object]:
    change = fault.change
    return {
        **change.record(),
        "share": share_of(change),
        "cell": fault.place.cell.id,
        "target": fault.place.target,
        "fate": fault.fate,
        "witness": fault.witness,
        "failure": fault.failure,
        "failed_in": fault.failed_in and fault.failed_in.cell.id,
        "peers": fault.peers,
    }


def read(file: Path, drawn: Mapping[Change, Place], others: Sequence[Place]) -> list[Fault]:
    """The faults of a stopped run, each of which must have been drawn again."""
    changes, found = defaultdict[object, list[Change]](list), list[Fault]()
    for change in drawn:
        changes[tuple(change.record().values())].append(change)  # a line may hold two alike
    places = {(each.cell.id, each.target): each for each in (*others, *drawn.values())}
    for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
        try:
            stored = json.loads(line)
            change = changes[tuple(stored[key] for key in Change.RECORDED)].pop(0)
            place = places[stored["cell"], stored["target"]]
            failed_in = stored["failed_in"] and places[stored["failed_in"], place.target]
            told = stored["witness"], stored["failure"], failed_in, stored["peers"]
            found.append(Fault(change, place, Fate(stored["fate"]), *told))
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                f"{file}:{number} is no fault that these flags draw from today's source"
            ) from None
    return found


def lines(faults: Sequence[Fault], *, has_shares: bool) -> Iterator[str]:
    fates = Counter(each.fate for each in faults)
    counted = [each for each in faults if each.fate in (Fate.CAUGHT, Fate.SURVIVED)]
    yield f"\nCaught: {_rate(counted)} faults that have a witness"
    if has_shares:
        yield from _table(counted, lambda each: share_of(each.change))
    raising, alike = fates[Fate.RAISES], fates[Fate.NO_WITNESS]
    yield f"Not counted: {raising} that raise, and {alike} with no witness"
    if fates[Fate.VOID]:
        yield f"Nor {fates[Fate.VOID]} whose cell fails without them too"
    yield "\nBy op:"
    yield from _table(counted, lambda each: each.place.cell.op)
    yield "By rule:"
    yield from _table(counted, lambda each: each.change.rule)
    yield from _peer_lines([each for each in counted if each.peers is not None])
    survivors = [each for each in counted if each.fate is Fate.SURVIVED]
    if survivors:
        yield "\nNo cell noticed these changes:"
    for each in sorted(survivors, key=lambda each: (each.change.file, each.change.span)):
        change = each.change
        yield f"{change.file}:{change.line}: {change.rule}"
        yield from (f"  - {change.before:.{_LONGEST}}", f"  + {change.after:.{_LONGEST}}")
        yield f"  in {each.place}, {each.witness}"


def unreached_lines(changes: Sequence[Change]) -> Iterator[str]:
    if changes:
        yield "\nNo eager call of the quick tier ran these lines:"
    for file, own in itertools.groupby(changes, lambda change: change.file):
        yield f"{file}: {', '.join(map(str, sorted({change.line for change in own})))}"


def _peer_lines(faults: Sequence[Fault]) -> Iterator[str]:
    if not faults:
        return
    yield "\nOther projects' thresholds on Gaussian inputs, which are not their whole suites:"
    yield f"  {'quantcheck':62}{_rate(faults)}"
    caught = Counter(name for each in faults for name in each.peers or ())
    counts = {gate.name: caught[gate.name] for gate in GATES}
    for name, count in (counts | {"any of those": sum(bool(f.peers) for f in faults)}).items():
        yield f"  {name:62}{_share(count, len(faults))}"


def _table(faults: Sequence[Fault], key: Callable[[Fault], str]) -> Iterator[str]:
    for name, own in itertools.groupby(sorted(faults, key=key), key):
        yield f"  {name:20}{_rate(list(own))}"


def _rate(faults: Sequence[Fault]) -> str:
    return _share(sum(each.fate is Fate.CAUGHT for each in faults), len(faults))


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole}" + (f" ({part / whole:.1%})" if whole else "")
