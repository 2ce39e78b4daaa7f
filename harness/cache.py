"""Where compiled code is cached, and what its key must add.

Inductor's key ignores a custom op's schema and fake, so a mended op would be served its old
graph. Every graph is therefore also keyed by the loaded source and the installed libraries.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import sys
import sysconfig
from pathlib import Path


def inductor_cache() -> Path:
    return _root() / f"torch-{importlib.metadata.version('torch')}" / "inductor"


def triton_cache() -> Path:
    return _root() / "triton"


def use_own_caches() -> None:
    """Call this before torch or matplotlib is imported."""
    os.environ.setdefault("MPLCONFIGDIR", str(_root() / "matplotlib"))
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # reports need no torch
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(inductor_cache())
    os.environ["TRITON_CACHE_DIR"] = str(triton_cache())


def locks_folder() -> Path:
    return _root() / "locks"


def _root() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("QUANTCHECK_CACHE_DIR") or shared / "quantcheck").absolute()


def source_fingerprint() -> str:
    """Covers the version of every installed library, and the text of every other module."""
    installed = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
    files = {
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    }
    sources = sorted(f for f in files if isinstance(f, str) and not f.startswith(installed))
    return hashlib.sha256(b"".join([_libraries(), *map(_contents, sources)])).hexdigest()[:16]


@functools.cache
def _libraries() -> bytes:
    """RECORD lists each file's hash, so a rebuild under the same version counts too."""
    records = sorted(
        found.read_text("RECORD") or "" for found in importlib.metadata.distributions()
    )
    return hashlib.sha256("".join(records).encode()).digest()


@functools.cache
def _contents(filename: str) -> bytes:
    try:
        return hashlib.sha256(Path(filename).read_bytes()).digest()
    except OSError:
        return b""
