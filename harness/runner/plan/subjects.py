"""Loading subjects. The built-in ones are dotted names, loaded like a user's."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any

from packaging.utils import canonicalize_name

from quantcheck.harness.ops import OPS, ops_of, own_ops
from quantcheck.harness.ops.base import Op
from quantcheck.harness.results.cache import cache_root
from quantcheck.harness.runner.machine import library_version
from quantcheck.harness.runner.processes import EndedError, Send, can_fork, messages_from
from quantcheck.harness.runner.reads import watch_reads
from quantcheck.harness.spec.axes import NO_FALLBACK
from quantcheck.harness.spec.errors import UsageError, describe, unknown
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.subject import (
    Implementation,
    Subject,
    declarations_of,
    implementations,
    recipes_of,
)

BUILT_IN = MappingProxyType(
    {
        "reference": "quantcheck.suites.subjects.reference",
        "torchao": "quantcheck.suites.subjects.torchao",
        "torchao_inference": "quantcheck.suites.subjects.torchao_inference",
        "torchao_prototypes": "quantcheck.suites.subjects.torchao_prototypes",
        "torch": "quantcheck.suites.subjects.pytorch",
        "torch_plain": "quantcheck.suites.subjects.pytorch_plain",
        "transformer_engine": "quantcheck.suites.subjects.transformer_engine",
        "transformer_engine_stand_in": "quantcheck.suites.subjects.te_stand_in",
        "vllm": "quantcheck.suites.subjects.vllm_kernels",
        "sglang": "quantcheck.suites.subjects.sglang_kernels",
        "compressed_tensors": "quantcheck.suites.subjects.compressed_tensors_presets",
        "modelopt": "quantcheck.suites.subjects.nvidia_modelopt",
        "quanto": "quantcheck.suites.subjects.optimum_quanto",
        "torchtitan": "quantcheck.suites.subjects.torchtitan_steps",
    }
)
DEFAULT_SUBJECTS = ("reference", "torchao", "torch")
_ENTRY_POINTS = "quantcheck.subjects"
_NOT_OF_A_SUBJECT = ("torch.", "triton.", "quantcheck.harness.")

# It sets a process up as a caller's was, and returns the subject or its source.
Fetch = Callable[[], str | Subject]
# A test file may be imported for its subject, and must then judge no cells of its own.
loading: ContextVar[bool] = ContextVar("loading", default=False)


@dataclass(frozen=True)
class LoadedSubject:
    subject: Subject
    source: str  # a `--subject` value that finds it from any folder
    absent: tuple[str, ...]  # the modules it requires that are not installed
    # What its import brought, where that was in another process.
    versions: Mapping[str, str | None] = field(default_factory=dict)
    files: Sequence[str] = ()
    reads: Sequence[str] = ()
    folders: Sequence[str] = ()  # of the import path
    fetch: Fetch | None = None  # in place of the source


def load_subject(given: str | Subject | Fetch) -> LoadedSubject:
    """A name, a file or a module. The last two may end in `:attribute`."""
    token = loading.set(True)
    try:
        return _load(given() if callable(given) else given)
    finally:
        loading.reset(token)


def _load(given: str | Subject) -> LoadedSubject:
    source = given.name if isinstance(given, Subject) else _absolute(given)
    try:
        subject = given if isinstance(given, Subject) else _find(source)
        _validate(subject)
        absent = tuple(name for name in subject.requires if not _import_if_installed(name))
    except UsageError as error:
        raise UsageError(f"subject {source}: {error}") from None
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # sys.exit and pytest.skip are no Exception
        raise UsageError(f"subject {source} failed to import: {describe(error)}") from None
    return LoadedSubject(subject, source, absent)


def read_declarations(sources: Sequence[str]) -> list[LoadedSubject]:
    """Each module is imported in a process of its own, so that it changes nothing here."""
    sources, found, fork = list(map(_absolute, sources)), dict[str, LoadedSubject](), can_fork()
    by_module: dict[str, list[str]] = {}
    for source in sources:
        by_module.setdefault(_split(BUILT_IN.get(source, source))[0], []).append(source)
    for group in by_module.values():
        try:
            (answer,) = messages_from(_declare, group, fork=fork)
        except EndedError as error:
            answer = UsageError(f"subject {group[0]} failed to import: the process died ({error})")
        if isinstance(answer, UsageError):
            raise answer
        found |= zip(group, answer, strict=True)
    return [found[source] for source in sources]


def files_imported_since(before: Collection[str]) -> list[str]:
    """Without Python's, torch's, the harness's, and those that a compiler has generated."""
    others = (*(f"{name}." for name in sys.stdlib_module_names), *_NOT_OF_A_SUBJECT)
    found = (
        getattr(module, "__dict__", {}).get("__file__")
        for name, module in list(sys.modules.items())
        if name not in before and not f"{name}.".startswith(others)
    )
    cache = f"{cache_root()}/"
    files = {file for file in found if isinstance(file, str) and not file.startswith(cache)}
    return sorted(files | _libraries_beside(files))


def _libraries_beside(files: Collection[str]) -> set[str]:
    """Shared libraries that ctypes or `torch.ops.load_library` has loaded, and so are no module."""
    maps = Path("/proc/self/maps")
    text = os.fsdecode(maps.read_bytes()) if maps.exists() else ""
    paths = [Path(file).resolve() for file in files]
    folders = {path.parent for path in paths}
    packages = {path.parent for path in paths if path.name == "__init__.py"}
    return {
        str(library)
        for library in map(Path, set(re.findall(r"(?m) (/.*\.so[.\d]*)$", text)))
        if library.parent in folders or not packages.isdisjoint(library.parents)
    }


def _declare(send: Send, sources: Sequence[str]) -> None:
    try:
        send(declare(sources))
    except UsageError as error:
        send(error)


def declare(sources: Sequence[str | Fetch]) -> list[LoadedSubject]:
    """Imports them here, and returns what another process may know of them."""
    before, declared = set(sys.modules), functools.cache(declarations_of)
    reads: list[str] = []
    watch_reads(reads.append)
    subjects = list(map(load_subject, sources))
    names = {name for name in sys.modules.keys() - before if "." not in name}
    names.update(*(loaded.subject.requires for loaded in subjects))
    brought: dict[str, Any] = {
        "versions": {name: library_version(name) for name in names},
        "files": files_imported_since(before),
        "reads": reads,
        "folders": list(map(str, sys.path)),
    }
    return [replace(each, subject=declared(each.subject), **brought) for each in subjects]


def _is_file(place: str) -> bool:
    return place.endswith(".py") or "/" in place


def _split(source: str) -> tuple[str, str]:
    place, _, attribute = source.rpartition(":")
    is_attribute = place and not _is_file(attribute)
    return (place, attribute) if is_attribute else (source, "subject")


def _absolute(source: str) -> str:
    return str(Path(source).expanduser().absolute()) if _is_file(_split(source)[0]) else source


def _registered() -> dict[str, str]:
    """What installed packages offer, beside the built-in subjects."""
    points = importlib.metadata.entry_points(group=_ENTRY_POINTS)
    return {point.name: point.value for point in points} | BUILT_IN


def _find(source: str) -> Subject:
    place, attribute = _split(source)
    if _is_file(place):
        module = _import_file(Path(place))
    elif registered := BUILT_IN.get(source) or _registered().get(source):
        place, attribute = _split(registered.replace(" ", ""))
        module = importlib.import_module(place)
    else:
        module = _import_module(place)
    subject: object = module
    for name in attribute.split("."):
        subject = getattr(subject, name, None)
    if not isinstance(subject, Subject):
        raise UsageError(f"it must set `{attribute} = quantcheck.Subject(...)`")
    return subject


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


def _import_module(name: str) -> ModuleType:
    _prefer(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"{unknown('module', name, _registered())} Or give a .py file or an importable module."
        ) from None


def _prefer(folder: Path, unless_it_hides: str | None = None) -> None:
    """As for a script, a checkout beside the subject comes before an installed release.

    The exception is an adapter named after its library, which would then import itself.
    """
    if str(folder) not in sys.path:
        hides = unless_it_hides and importlib.machinery.PathFinder.find_spec(unless_it_hides)
        sys.path.insert(len(sys.path) if hides else 0, str(folder))


def _import_if_installed(name: str) -> bool:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # a library's chatter on import would bury our messages
    try:
        importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        _refuse_a_distribution(name)
        return False
    finally:
        logging.disable(before)
    return True


def _refuse_a_distribution(name: str) -> None:
    """pip's name for a library would be taken for a module that is not installed."""
    modules = [
        module
        for module, owners in importlib.metadata.packages_distributions().items()
        if module != name and canonicalize_name(name) in map(canonicalize_name, owners)
    ]
    if modules or not all(map(str.isidentifier, name.split("."))):
        hint = f" Did you mean {min(modules, key=len)!r}?" if modules else ""
        raise UsageError(f"`requires` takes the names of modules, and {name!r} is none.{hint}")


def _validate(subject: Subject) -> None:
    if not implementations(subject):
        raise UsageError("it implements nothing: decorate a builder with @subject.implements(...)")
    for name, own in own_ops(subject).items():
        if name in OPS:
            raise UsageError(f"op {name!r} is built in: choose another `name`")
        own.check()
    seen, ops, recipes = set(), ops_of(subject), recipes_of(subject)
    for found in implementations(subject):
        if (op := ops.get(found.op)) is None:
            raise unknown("op", found.op, ops)
        if not found.recipes:
            raise UsageError(f"its {found.op} names no recipe")
        for name in recipes.keys() & found.recipes:
            if refusal := op.refusal(recipes[name]):
                raise UsageError(f"{found.op} cannot take the recipe {name}: {refusal}")
        for kind, names, legal in (
            ("recipe", found.recipes, op.recipes_among(recipes)),
            ("variant", found.variants, list(op.variants)),
            ("fallback", found.fallbacks, [NO_FALLBACK, *op.fallbacks]),
        ):
            for name in names:
                if name not in legal:
                    raise unknown(kind, name, legal)
        _validate_weights(found, op, recipes)
        for recipe in found.recipes:
            if (found.op, recipe) in seen:
                raise UsageError(f"it implements {found.op} in {recipe} twice")
            seen.add((found.op, recipe))


def _validate_weights(found: Implementation, op: Op, recipes: Mapping[str, Recipe]) -> None:
    fixed = 'weights="fixed"'
    variants = [op.variants[name] for name in found.variants]
    if not found.fixed_weights:
        if needy := [each.name for each in variants if each.needs_fixed_weights]:
            raise UsageError(f"the variant {needy[0]} needs {fixed}")
        return
    if not op.takes_fixed_weights:
        raise UsageError(f"{found.op} does not take {fixed}, which is for ops with weights")
    for_training = [
        *(f"variant {v.name}" for v in variants if v.is_for_training),
        *(f"recipe {name}" for name in found.recipes if recipes[name].stateful),
        *(f"fallback {name}" for name in found.fallbacks if name != NO_FALLBACK),
    ]
    if for_training:
        raise UsageError(f"{fixed} is for inference, and the {for_training[0]} is for training")
