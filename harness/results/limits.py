"""The limits on what quantcheck takes. Input past one is refused before it is read."""

import json
from pathlib import Path
from typing import Any

from quantcheck.harness.spec.errors import UsageError

_MIB = 1 << 20
EXPECTATIONS_BYTES = _MIB
MANIFEST_BYTES = 64 * _MIB
ROWS_BYTES = 1024 * _MIB
CELLS = 200_000
WORKERS = 512


def check_size(path: Path, limit: int) -> None:
    if path.exists() and path.stat().st_size > limit:
        raise _too_large(path, limit)


def read_at_most(path: Path, limit: int) -> bytes:
    """A pipe or a device has no size, so its end is not waited for."""
    check_size(path, limit)
    with path.open("rb") as file:
        content = file.read() if path.is_file() else file.read(limit + 1)
    if len(content) > limit:
        raise _too_large(path, limit)
    return content


def read_json(path: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    try:
        found = json.loads(read_at_most(path, MANIFEST_BYTES).decode("utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path} as UTF-8 JSON: {error}") from None
    if not isinstance(found, dict):
        raise UsageError(f"{path} must hold a JSON object")
    return found


def _too_large(path: Path, limit: int) -> UsageError:
    return UsageError(f"{path} is larger than the limit of {limit // _MIB} MiB")
