"""Records to and from JSON. Their types, in `records`, say what a file may hold.

The standard library prints the text, and parses whatever is not a plain, sound row. msgspec's own
parser is three times as fast, but refuses an escaped lone surrogate, which is how a path that is
not UTF-8 gets into a file and out again unchanged.
"""

import json
from dataclasses import asdict, fields
from typing import Any, TypeVar

import msgspec

from quantcheck.harness.results.records import FORMAT, Manifest, Row, check_cell_id
from quantcheck.harness.spec.axes import Cell

_T = TypeVar("_T")


class DamageError(ValueError):
    """Its message names the field or the character at fault."""


class FormatError(Exception):
    """A run of another format, whose fields may mean something else."""


class _Header(msgspec.Struct):
    format: int


_REQUIRED = ("outcome", "reason", "evidence", "seconds", "checks")  # though a `Row` has defaults
_FIELDS = [field for field in fields(Row) if field.name != "cell"]
_Line: Any = msgspec.defstruct(
    "_Line",
    [
        ("id", str),
        *(
            (f.name, f.type, msgspec.NODEFAULT if f.name in _REQUIRED else f.default)
            for f in _FIELDS
        ),
    ],
    kw_only=True,
    namespace={"__post_init__": lambda line: check_cell_id("id", line.id)},
)
_LINES = msgspec.json.Decoder(_Line, strict=False)


def as_record(row: Row) -> dict[str, Any]:
    record: dict[str, Any] = msgspec.to_builtins(row)
    del record["cell"]
    return {"id": row.cell.id, **row.cell._asdict(), **record, "checks": list(record["checks"])}


def encode_row(row: Row) -> str:
    return json.dumps(as_record(row), allow_nan=False) + "\n"


def decode_row(line: bytes) -> Row:
    try:
        stored = _LINES.decode(line)
    except (ValueError, RecursionError):
        stored = decode(line, _Line)
    values = msgspec.structs.asdict(stored)
    return Row(cell=Cell._make(values.pop("id").split("/")), **values)


def encode_manifest(manifest: Manifest) -> str:
    return json.dumps(asdict(manifest), indent=1) + "\n"


def decode_manifest(content: bytes) -> Manifest:
    record = _parse(content)
    if (found := _convert(record, _Header).format) != FORMAT:
        raise FormatError(f"has format {found}, and this quantcheck reads format {FORMAT}")
    return _convert(record, Manifest)


def decode(content: bytes, kind: type[_T]) -> _T:
    return _convert(_parse(content), kind)


def _parse(content: bytes) -> Any:
    try:
        return json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise DamageError(f"not valid UTF-8 JSON: {error}") from None


def _convert(record: Any, kind: type[_T]) -> _T:
    """Fields may be added within a format, so unknown ones are passed over."""
    try:
        return msgspec.convert(record, kind, strict=False)  # in JSON, 1.0 is a count too
    except ValueError as error:
        raise DamageError(str(error)) from None
