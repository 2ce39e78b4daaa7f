"""The changes that the rules make to a file, and importing files with some of them."""

import ast
import functools
import importlib.machinery
import importlib.util
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import ClassVar

from quantcheck.suites.mutants.generated.rules import RULES, Rule

_NEVER_RUN = ("annotation", "returns", "decorator_list")  # or only for a message
_MESSAGES = (ast.Raise, ast.Assert, ast.JoinedStr, ast.Import, ast.ImportFrom)
_ONE_IN = 5  # rules, and files


@dataclass(frozen=True)
class Change:
    RECORDED: ClassVar = ("file", "line", "rule", "before", "after")

    path: str
    file: str  # as it is shown, which is the same on every machine
    rule: str
    line: int
    span: tuple[int, int]  # in the source's bytes
    before: str
    after: str

    @property
    def is_held_out(self) -> bool:
        return any(zlib.crc32(each.encode()) % _ONE_IN == 0 for each in (self.rule, self.file))

    def overlaps(self, other: "Change") -> bool:
        (start, end), (other_start, other_end) = self.span, other.span
        return self.path == other.path and start < other_end and other_start < end

    def record(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in self.RECORDED}


def applied(*changes: Change) -> bytes:
    """To one file, and none within another."""
    source = _source(changes[0].path)
    for change in sorted(changes, key=lambda each: each.span, reverse=True):
        start, end = change.span
        source = source[:start] + change.after.encode() + source[end:]
    return source


def changes_in(path: str, file: str, rules: Mapping[str, Rule] = RULES) -> list[Change]:
    """Inside its functions."""
    source, found = _source(path), dict[object, Change]()
    starts = [0]
    for line in source.splitlines(keepends=True):
        starts.append(starts[-1] + len(line))
    nodes = list(_nodes(ast.parse(source), None))
    for name, rule in rules.items():
        for node, function in nodes:
            for other in rule(node, function):
                # Of an `if`, only the condition is replaced.
                old, new = (n.test if isinstance(n, ast.If) else n for n in (node, other))
                assert isinstance(old, ast.expr | ast.stmt)
                assert old.end_lineno and old.end_col_offset is not None  # noqa: PT018
                start = starts[old.lineno - 1] + old.col_offset
                span = start, starts[old.end_lineno - 1] + old.end_col_offset
                before, after = _text(old), _text(new)
                if before != after:
                    change = Change(path, file, name, old.lineno, span, before, after)
                    found.setdefault((span, after), change)
    return list(found.values())


def import_with(changes: Sequence[Change], folder: Path) -> None:
    """From now on, in this process. The user's files are never written.

    Triton and `inspect` read a function's source from its file, so each changed one gets a copy.
    """
    copies = {}
    for index, path in enumerate({change.path for change in changes}):
        copies[Path(path)] = copy = folder / f"{index}_{Path(path).name}"
        copy.write_bytes(applied(*(change for change in changes if change.path == path)))
    usual = importlib.machinery.SourceFileLoader.get_code

    def get_code(loader: importlib.machinery.SourceFileLoader, name: str) -> CodeType | None:
        if copy := copies.get(Path(loader.path).resolve()):
            return compile(copy.read_text("utf-8"), str(copy), "exec", dont_inherit=True)
        return usual(loader, name)

    importlib.machinery.SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]


@functools.cache
def _source(path: str) -> bytes:
    """In UTF-8, in which `ast` counts its columns. Its own declaration of another must go."""
    lines = importlib.util.decode_source(Path(path).read_bytes()).split("\n")
    lines[:2] = ("#" if line.lstrip().startswith("#") else line for line in lines[:2])
    return "\n".join(lines).encode()


def _nodes(node: ast.AST, function: ast.AST | None) -> Iterator[tuple[ast.AST, ast.AST]]:
    if isinstance(node, _MESSAGES):
        return
    if function and isinstance(node, ast.expr | ast.stmt):
        yield node, function
    for field, value in ast.iter_fields(node):
        is_a_body = field == "body" and isinstance(node, ast.FunctionDef | ast.Lambda)
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST) and field not in _NEVER_RUN:
                yield from _nodes(child, function or (node if is_a_body else None))


def _text(node: ast.AST) -> str:
    """It may stand wherever an expression did."""
    is_whole = isinstance(node, ast.stmt | ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    text = ast.unparse(node)
    return text if is_whole or (isinstance(node, ast.Constant) and text[0] != "-") else f"({text})"
