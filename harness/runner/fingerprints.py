"""What each subject was made of when its cells ran, so that no run joins two versions of one.

A subject's entries are its modules and its `reads`. Each has a digest, and none a value.
"""

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from quantcheck.harness.results.codec import DamageError, decode
from quantcheck.harness.results.limits import MANIFEST_BYTES, read_at_most
from quantcheck.harness.results.store import FINGERPRINTS
from quantcheck.harness.runner.reads import EXISTS, FILE, LISTING, OWN, SCANS, SPAWNS, VARIABLE
from quantcheck.harness.spec.errors import UsageError

_MODULE, _PICKED = "module", "picked"
_CHANGES = {
    _MODULE: "{} has changed, or a variable that it names for compiled code",
    _PICKED: "a variable has changed that {} may pick from the environment",
    VARIABLE: "the variable {} has changed",
    FILE: "{} has changed",
    EXISTS: "{} has come or gone",
    LISTING: "the folder {} has other files",
}
# These change with each shell, or whenever a job is requeued.
_OF_THE_SESSION = re.compile(
    r"(SLURMD?|SRUN|SUBMITIT|PMIX?|PYTEST|SSH|TMUX|TERM|ITERM|VSCODE|DBUS|XDG_SESSION)(_.*)?"
    r"|.*_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|HOST(NAME)?|TMP(DIR)?|TEMP|XDG_RUNTIME_DIR|PATH"
    r"|_|(OLD)?PWD|SHLVL|COLUMNS|LINES|COLORTERM|DISPLAY|XAUTHORITY|WINDOW(ID)?|STY|KRB5CCNAME"
)
_CALLS_GETENV = re.compile(rb"(?<!os\.)getenv")
# String literals, in source or in a binary: a variable's whole name, and a part of one.
_NAME = re.compile(rb"""["'\0]([A-Z][A-Z0-9_]+)(?=["'\0\\])""")
_PART = re.compile(rb"""["'}^](\w{2,})(?![\w ])""")
_SETTINGS = re.compile(rb"""["'\0]([\w./-]+\.(?:json|toml|ya?ml|ini|cfg|conf))(?=["'\0])""")


class Fingerprints:
    def __init__(self, started: float) -> None:
        self._started, self._variables = started, dict(os.environ)
        self._by_subject: dict[str, dict[str, str]] = {}
        self._digests: dict[str, str] = {}
        self._written: dict[str, float] = {}
        # What any subject has written, and the folders that hold those.
        self._own, self._caches = set[str](), set[str]()

    def load(self, folder: Path) -> None:
        """Where nothing can be read, every subject counts as changed."""
        with contextlib.suppress(OSError, DamageError, UsageError):
            content = read_at_most(folder / FINGERPRINTS, MANIFEST_BYTES)
            self._by_subject = decode(content, dict[str, dict[str, str]])
        for recorded in self._by_subject.values():
            self._note_own(recorded)

    def to_json(self) -> str:
        return json.dumps(self._by_subject) + "\n"

    def forget_if_changed(
        self, subject: str, files: Iterable[str], reads: Iterable[str]
    ) -> str | None:
        """How it differs from what was loaded. `files` and `reads` are those of its import now."""
        if (recorded := self._by_subject.get(subject)) is None:
            return "the run has no record of its code"
        self._note_own(now := _entries(files, reads))
        # Whatever else is new follows from one of these, or from the session.
        opened = [each for each in now if _split(each)[0] in (_MODULE, FILE) and _written(each)]
        for entry in filter(self._counts, (*recorded, *opened)):
            if recorded.get(entry) != self._digest(entry):
                self._by_subject[subject] = {e: "" for e in recorded if _split(e)[0] == OWN}
                kind, name = _split(entry)
                return _CHANGES[kind].format(name)
        return None

    def add(self, subject: str, files: Iterable[str], reads: Iterable[str] = ()) -> bool:
        """Whether any was new. Each cell imports its subject afresh, so an edit ends the run."""
        recorded = self._by_subject.setdefault(subject, {})
        count, entries = len(recorded), _entries(files, reads)
        entries += [file for each in entries if each not in recorded for file in _settings(each)]
        self._note_own(entries)
        for entry in entries:
            if self._counts(entry) or _split(entry)[0] not in _CHANGES:
                recorded.setdefault(entry, self._digest(entry))
        named = list(map(_split, recorded))
        scanning = tuple(name for kind, name in named if kind == SCANS)
        for kind, name in named if scanning else ():
            knows_prefix = kind == FILE or (kind == _MODULE and name.startswith(scanning))
            if knows_prefix and self._counts(picked := f"{_PICKED}:{name}"):
                recorded.setdefault(picked, self._digest(picked))
        for entry in list(recorded):
            self._check_for_a_write(entry, recorded)
        return len(recorded) > count

    def _check_for_a_write(self, entry: str, recorded: dict[str, str]) -> None:
        """By the user, or where Python sees none: in `torch.save`, or in another program."""
        kind, name = _split(entry)
        then, now = self._written.get(entry, 0), _written(entry)
        during, older = self._started <= now <= time.time(), 0 < then < self._started
        if not (during or now != then) or not self._counts(entry):
            return
        if (
            kind != _MODULE
            and during
            and (not _is_text(name) or (SPAWNS in recorded and not older))
        ):
            recorded[f"{OWN}:{name}"] = ""
            self._note_own([f"{OWN}:{name}"])
        elif older and (now or kind == _MODULE) and self._hash(entry) != recorded[entry]:
            raise UsageError(f"{name} changed during the run")

    def _note_own(self, entries: Iterable[str]) -> None:
        for kind, name in map(_split, entries):
            if kind == OWN:
                self._own.add(_whole(name) + "/" * name.endswith("/"))
                self._caches.add(_whole(f"{name}/.."))

    def _counts(self, entry: str) -> bool:
        kind, name = _split(entry)
        if kind == VARIABLE:
            return not _OF_THE_SESSION.fullmatch(name)
        if kind not in _CHANGES:
            return False
        path = _whole(name)
        temporary = (f"{path}/"[: end.end()] for end in re.finditer("/", f"{path}/"))
        own = path in self._own or not self._own.isdisjoint(temporary)
        return not own and not (kind == LISTING and path in self._caches)

    def _digest(self, entry: str) -> str:
        if entry not in self._digests:
            self._written[entry], self._digests[entry] = _written(entry), self._hash(entry)
        return self._digests[entry]

    def _hash(self, entry: str) -> str:
        hashed = hashlib.sha256(os.fsencode(entry))
        for part in _parts(*_split(entry), self._variables):
            hashed.update(part)
        return hashed.hexdigest()[:16] if _split(entry)[0] in _CHANGES else ""


def _parts(kind: str, name: str, variables: Mapping[str, str]) -> Iterator[bytes]:
    def values(names: Iterable[str]) -> Iterator[bytes]:
        for each in sorted(variables.keys() & names):
            if not _OF_THE_SESSION.fullmatch(each):
                yield os.fsencode(f"{each}={variables[each]}\0")

    if kind == VARIABLE:
        yield from values([name])
    elif kind == EXISTS:
        yield bytes([os.path.exists(name)])  # noqa: PTH110
    elif kind == LISTING:
        with contextlib.suppress(OSError, ValueError):
            for path in sorted(filter(Path.is_file, Path(name).iterdir())):
                if path.name[0] != "." and path.suffix not in (".log", ".out", ".err"):
                    yield os.fsencode(f"{path.name}\0")
    elif kind == _PICKED:
        yield from values(_picked(name, variables))
    elif kind in (_MODULE, FILE):
        yield from _chunks(name)
        # No hook sees C's `getenv`, in a library or in source that the subject compiles.
        code = b"".join(_chunks(name)) if kind == _MODULE or _is_text(name) else b""
        if _CALLS_GETENV.search(code):
            names = variables.keys() & map(bytes.decode, _NAME.findall(code))
            yield from values(names)
            for each in sorted(names):
                yield from _chunks(variables[each])


def _settings(entry: str) -> list[str]:
    """Those that a module names, and that lie beside it. No hook sees compiled code open them."""
    kind, file = _split(entry)
    names = _SETTINGS.findall(b"".join(_chunks(file))) if kind == _MODULE else ()
    paths = sorted({Path(file).parent / name.decode() for name in names})
    return [entry for path in paths if _written(entry := f"{FILE}:{path}")]


def _picked(file: str, variables: Iterable[str]) -> Iterator[str]:
    """A scan reads every variable. It can tell only by a string that its subject has."""
    text = b"".join(_chunks(file)) if _is_text(file) else b""
    parts = {*map(bytes.decode, _PART.findall(text)), Path(file).stem, Path(file).parent.name}
    prefixes = tuple(f"{part.upper().rstrip('_')}_" for part in parts)
    anywhere = [part for part in parts if part.isupper() and len(part) > 2]
    for name in variables:
        if name.upper().startswith(prefixes) or any(part in name for part in anywhere):
            yield name


def _entries(files: Iterable[str], reads: Iterable[str]) -> list[str]:
    return [*(f"{_MODULE}:{file}" for file in files), *reads]


def _split(entry: str) -> tuple[str, str]:
    kind, _, name = entry.partition(":")
    return kind, name


def _whole(path: str) -> str:
    return os.path.abspath(path)  # noqa: PTH100


def _written(entry: str) -> float:
    """0 unless it is a file that exists."""
    kind, name = _split(entry)
    with contextlib.suppress(OSError, ValueError):
        if kind in (_MODULE, FILE, EXISTS) and Path(name).is_file():
            return max(Path(name).stat().st_mtime, 1)
    return 0


def _is_text(file: str) -> bool:
    return b"\0" not in next(_chunks(file), b"")


def _chunks(file: str) -> Iterator[bytes]:
    with contextlib.suppress(OSError, ValueError):
        if Path(file).is_file():
            with Path(file).open("rb") as opened:
                yield from iter(lambda: opened.read(2**20), b"")
