"""What a subject's code reads beside its modules, seen from inside a throw-away process.

Each read is a kind and a name, as in `variable:MYLIB_GAIN`, and never holds a value.
"""

import contextlib
import functools
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from quantcheck.harness.results.cache import cache_root

VARIABLE, FILE, EXISTS, LISTING, OWN = "variable", "file", "exists", "listing", "own"
SCANS = "scans"  # code in that folder went through the whole environment
SPAWNS = "spawns:"  # it started a program

_COMPILERS = ("torch.", "triton.", "networkx.", "sympy.", "mpmath.", "setuptools.")
# These work on code or for us, whoever calls them.
_NEVER_FOR_A_SUBJECT = (
    *(
        "quantcheck.harness.",
        "inspect.",
        "linecache.",
        "importlib._bootstrap.",
    ),
    *("importlib.metadata.", "importlib_metadata.", "pkg_resources."),
)
_OF_THE_MACHINE = re.compile(
    r"/(proc|sys|dev|run|var/run)(/.*)?|/etc/(host\w*|machine-id|resolv\.conf|ld\.so\.cache)"
)
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# By audit event: the kind of read, and the argument that has the path.
_EVENTS = {
    "open": (FILE, 0),
    **dict.fromkeys(("os.listdir", "os.scandir"), (LISTING, 0)),
    **dict.fromkeys(("os.mkdir", "tempfile.mkdtemp", "sqlite3.connect"), (OWN, 0)),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink"), (OWN, 1)),
}
_SPAWNING = frozenset({"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"})


class Journal:
    """The reads of a run's cells, written as they happen, so that a crash loses none."""

    def __init__(self, folder: Path) -> None:
        self._path, self._taken = folder / "reads.jsonl", 0

    def append(self, subject: str, read: str) -> None:
        with contextlib.suppress(OSError), self._path.open("ab", buffering=0) as file:
            file.write(f"{json.dumps([subject, read])}\n".encode())

    def take_new(self) -> dict[str, list[str]]:
        """By subject."""
        found: dict[str, list[str]] = {}
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._taken)
            for line in (line for line in file if line.endswith(b"\n")):
                self._taken += len(line)
                with contextlib.suppress(ValueError):  # a full disk cut it short
                    subject, read = json.loads(line)
                    found.setdefault(subject, []).append(read)
        return found


def watch_reads(tell: Callable[[str], object], *scratch: Path) -> None:
    """Tells each read outside `scratch` once, until the process ends. The subject loads later."""
    watcher = _Watcher(tell, scratch)
    _watch_variables(watcher)
    _watch_stat(watcher)
    sys.addaudithook(watcher.audit)


class _Watcher:
    def __init__(self, tell: Callable[[str], object], scratch: Sequence[Path]) -> None:
        self._tell, self._told = tell, set[str]()
        self._before, self._folder = set(sys.modules), Path.cwd()
        installed = (sys.modules.get(name) for name in ("torch", "triton"))
        folders = [cache_root(), *scratch, *(each.__path__[0] for each in installed if each)]
        self._ours = tuple(f"{folder}/" for folder in folders)

    def note(self, read: str) -> None:
        if read not in self._told:
            self._told.add(read)
            self._tell(read)

    def callers(self, *, through_compilers: bool = False) -> Iterator[str]:
        """The subject's modules on whose behalf the present call is made, from the innermost.

        Python's own modules, and those that were loaded before the subject, act for their caller.
        """
        ends = _NEVER_FOR_A_SUBJECT if through_compilers else _NEVER_FOR_A_SUBJECT + _COMPILERS
        frame: FrameType | None = sys._getframe()
        while frame := frame and frame.f_back:
            name = str(frame.f_globals.get("__name__"))
            if name != __name__ and f"{name}.".startswith(ends):
                return
            passed = name in self._before or name.split(".")[0] in sys.stdlib_module_names
            if not passed and not f"{name}.".startswith(_COMPILERS):
                yield name

    def audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            if event == "os.mkdir" and os.path.lexists(args[0]):
                return
            kind, index = _EVENTS[event]
            writes = event == "open" and args[2] & _WRITES
            path = "." if args[index] is None else args[index]
            self.touched(OWN if writes else kind, path, "/" * (event == "tempfile.mkdtemp"))
        elif event in _SPAWNING and any(self.callers()):
            self.note(SPAWNS)

    def touched(self, kind: str, given: Any, ending: str = "") -> None:
        """`torch.load` opens a file for its caller, so here the compilers' frames are passed."""
        if not isinstance(given, str | bytes | os.PathLike):
            return
        with contextlib.suppress(OSError, ValueError, TypeError):
            if not any(self.callers(through_compilers=True)):
                return
            path = os.fsdecode(given)
            if kind == FILE and "__pycache__" in path:  # it is loaded by its path
                path = importlib.util.source_from_cache(path)
            whole = os.path.abspath(path)  # noqa: PTH100
            ours = f"{whole}/".startswith(self._ours)
            if ours or "\0" in whole or _OF_THE_MACHINE.fullmatch(whole):
                return
            # A relative path names another file when the run resumes in another folder.
            self.note(f"{kind}:{path if Path.cwd() == self._folder else whole}{ending}")


def _watch_variables(watcher: _Watcher) -> None:
    import torch

    listed: dict[int, object] = {}  # `items()` and `copy()` look each of these up, to no purpose

    def saw(key: Any, scanning: bool) -> None:
        traced = sys._getframe(1).f_globals is not globals()
        if id(key) in listed or not (traced or any(watcher.callers())):
            return
        if not scanning:
            watcher.note(f"{VARIABLE}:{os.fsdecode(key)}")
            return
        listed[id(key)] = key
        for name in ("",) if traced else watcher.callers():
            watcher.note(f"{SCANS}:{_folder_of(name)}")

    torch.compiler.assume_constant_result(saw)  # Dynamo calls it as it traces, with no graph break
    plain: Any = type(os.environ)

    class Environment(plain):  # type: ignore[misc]
        def __getitem__(self, key: Any) -> Any:
            if isinstance(key, (str, bytes)):
                saw(key, False)
            return plain.__getitem__(self, key)

        def __iter__(self) -> Iterator[Any]:
            for key in plain.__iter__(self):
                saw(key, True)
                yield key

    os.environ.__class__ = os.environb.__class__ = Environment


def _folder_of(module: str) -> str:
    """That of its whole package. Where it is not known, every path begins with the answer."""
    file = getattr(sys.modules.get(module.partition(".")[0]), "__file__", None)
    return f"{Path(file).parent}/" if file else ""


def _watch_stat(watcher: _Watcher) -> None:
    """No audit event tells of a file that the subject looks for, and does not find."""
    plain = os.stat

    @functools.wraps(plain)
    def stat(path: Any, **options: Any) -> os.stat_result:
        watcher.touched(EXISTS, path)
        return plain(path, **options)

    for able in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if plain in able:
            able.add(stat)
    os.stat = stat
