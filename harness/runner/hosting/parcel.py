"""A caller's subject and patches, in a form that another process can open."""

import importlib.util
import io
import pickle
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from quantcheck.harness.compat import portable
from quantcheck.harness.runner.hosting import patches, settings
from quantcheck.harness.runner.hosting.pickling import Names, Pickler, files_of, find
from quantcheck.harness.spec.errors import UsageError, describe
from quantcheck.harness.spec.subject import Subject


class StrandedError(UsageError):
    """Something exists only in the caller's process."""


class Packed(NamedTuple):
    data: bytes
    operators: Mapping[str, frozenset[str]]  # that it needs, with the caller's kinds of kernel
    is_of_a_script: bool

    @classmethod
    def of(cls, value: object, names: Names) -> "Packed":
        pickler = Pickler(names)
        try:
            data = pickler.pickled(value)
        except Exception as error:
            raise StrandedError(f"{type(error).__name__}: {error}") from None
        operators = {name: portable.registrations(name) for name in pickler.operators}
        return cls(data, operators, pickler.met_a_script)

    def open(self) -> Any:
        try:
            value = _Unpickler(io.BytesIO(self.data)).load()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and pytest.skip are no Exception
            raise StrandedError(describe(error)) from None
        for name, kinds in self.operators.items():
            if not kinds <= portable.registrations(name):
                raise StrandedError(f"no import registers the operator {name} in full")
        return value


@dataclass(frozen=True)
class Parcel:
    subject: str | Packed
    patches: Sequence[Packed] = ()
    # Of the caller's modules. pytest and quantcheck import some that no import path leads to.
    files: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __call__(self) -> str | Subject:
        sys.meta_path.append(self)
        for patch in self.patches:
            patch.open().apply()
        return self.subject if isinstance(self.subject, str) else self.subject.open()

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name in self.files:
            return importlib.util.spec_from_file_location(name, self.files[name])
        if any(each.startswith(f"{name}.") for each in self.files):
            return ModuleSpec(name, None, is_package=True)
        return None


def pack(subject: Subject) -> Packed:
    return Packed.of(subject, Names(list(patches.in_force())))


def wrap(subject: str | Packed, libraries: Collection[str], defaults: settings.Defaults) -> Parcel:
    """A patch that cannot be pickled matters only if it is of one of these libraries."""
    found = [*settings.changed_from(defaults), *patches.in_force()]
    if isinstance(subject, Packed) and subject.is_of_a_script:  # which no import would run again
        found += patches.of_compiler_options()
    names, packed = Names(found), []
    for patch in found:
        if path := names.path_of(patch.target):  # or else it goes with the subject, if at all
            try:
                packed.append(Packed.of(patch, names))
            except StrandedError as error:
                if path[0].partition(".")[0] in libraries:
                    raise StrandedError(f"the patch of {patch.key!r}: {error}") from None
    return Parcel(subject, packed, files_of(names.modules))


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: tuple[str, ...]) -> Any:
        return find(name)
