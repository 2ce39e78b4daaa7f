"""Loading subjects. The built-in ones are dotted names, loaded like a user's."""

import hashlib
import importlib
import importlib.machinery
import importlib.util
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType, ModuleType

from harness.errors import UsageError, describe, unknown
from harness.ops import OPS
from harness.spec.axes import NO_FALLBACK
from harness.subject import Subject, implementations

BUILT_IN = MappingProxyType(
    {
        "reference": "suites.subjects.reference",
        "torchao": "suites.subjects.torchao",
        "torch": "suites.subjects.pytorch",
        "transformer_engine": "suites.subjects.transformer_engine",
    }
)
DEFAULT_SUBJECTS = ("reference", "torchao", "torch")


@dataclass(frozen=True)
class LoadedSubject:
    subject: Subject
    source: str  # a `--subject` value that finds it from any folder
    absent: tuple[str, ...]  # the modules it requires that are not installed


def load_subject(source: str) -> LoadedSubject:
    is_file = source.endswith(".py") or "/" in source
    if is_file:
        source = str(Path(source).expanduser().absolute())
    try:
        module = _import_file(Path(source)) if is_file else _import_module(source)
        subject = getattr(module, "subject", None)
        if not isinstance(subject, Subject):
            raise UsageError("it must set `subject = quantcheck.Subject(...)`")
        _validate(subject)
        absent = tuple(name for name in subject.requires if not _import_if_installed(name))
    except UsageError as error:
        raise UsageError(f"subject {source}: {error}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit and pytest.skip are no Exception
        raise UsageError(f"subject {source} failed to import: {describe(error)}") from None
    return LoadedSubject(subject, source, absent)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise UsageError("no such file")
    # Named after its path, so that it shadows no library and no other subject.
    name = f"quantcheck_subject_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise UsageError("a subject file must end in .py")
    _prefer(path.parent, unless_it_hides=path.stem)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _import_module(source: str) -> ModuleType:
    name = BUILT_IN.get(source, source)
    if source not in BUILT_IN:
        _prefer(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"{unknown('module', source, BUILT_IN)} Or give a .py file or an importable module."
        ) from None


def _prefer(folder: Path, unless_it_hides: str | None = None) -> None:
    """As for a script, a checkout beside the subject comes before an installed release.

    The exception is an adapter named after its library, which would then import itself.
    """
    if str(folder) not in sys.path:
        hides = unless_it_hides and importlib.machinery.PathFinder.find_spec(unless_it_hides)
        sys.path.insert(len(sys.path) if hides else 0, str(folder))


def _import_if_installed(name: str) -> bool:
    logging.disable(logging.WARNING)  # a library's chatter on import would bury our messages
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return False
        raise
    finally:
        logging.disable(logging.NOTSET)
    return True


def _validate(subject: Subject) -> None:
    if not implementations(subject):
        raise UsageError("it implements nothing: decorate a builder with @subject.implements(...)")
    seen = set()
    for found in implementations(subject):
        if found.op not in OPS:
            raise unknown("op", found.op, OPS)
        if not found.recipes:
            raise UsageError(f"its {found.op} names no recipe")
        for kind, names, legal in (
            ("recipe", found.recipes, list(OPS[found.op].recipes)),
            ("variant", found.variants, list(OPS[found.op].variants)),
            ("fallback", found.fallbacks, [NO_FALLBACK, *OPS[found.op].fallbacks]),
        ):
            for name in names:
                if name not in legal:
                    raise unknown(kind, name, legal)
        for recipe in found.recipes:
            if (found.op, recipe) in seen:
                raise UsageError(f"it implements {found.op} in {recipe} twice")
            seen.add((found.op, recipe))
