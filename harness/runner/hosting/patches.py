"""The patches that a test has in force. Each ends with its test, so none follows their order."""

import gc
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import pytest

from quantcheck.harness.compat import portable

_OF_AN_ATTRIBUTE: type = type(mock.patch.object(mock, ""))
_OF_ITEMS: Any = mock.patch.dict


class Patch(NamedTuple):
    target: Any
    key: Any
    is_item: bool
    values: tuple[Any, ...]  # one, or none where the patch deletes

    def apply(self) -> None:
        if self.is_item:
            self.target.pop(self.key, None)
            self.target.update((self.key, value) for value in self.values)
        elif self.values:
            setattr(self.target, self.key, *self.values)
        elif hasattr(self.target, self.key):
            delattr(self.target, self.key)


def in_force() -> Iterator[Patch]:
    """Neither pytest, `unittest.mock` nor torch lists them."""
    objects = gc.get_objects()
    of_options = {k for k in set(map(type, objects)) if k.__qualname__ == portable.OPTIONS_PATCH}
    kinds = {pytest.MonkeyPatch, _OF_AN_ATTRIBUTE, _OF_ITEMS, *of_options}
    found: list[Any] = [each for each in objects if type(each) in kinds]
    for each in found:
        if isinstance(each, pytest.MonkeyPatch):
            yield from (_attribute(target, name) for target, name, _ in each._setattr)
            yield from (_item(target, key) for target, key, _ in each._setitem)
        elif type(each) is _OF_ITEMS:
            keys = () if each._original is None else {*each._original, *each.values}
            changed = (key for key in keys if each.clear or key in each.values)
            yield from (_item(each.in_dict, key) for key in changed)
        elif type(each) in of_options:
            yield from itertools.starmap(_attribute, portable.options_patched_by(each))
        elif hasattr(each, "temp_original"):
            yield _attribute(each.target, each.attribute)


def of_compiler_options() -> Iterator[Patch]:
    """All that are not at their defaults, however they were set."""
    return itertools.starmap(_attribute, portable.changed_options())


def _attribute(target: Any, name: str) -> Patch:
    if name in getattr(target, "__dict__", ()):  # `getattr` would unwrap a static method
        return Patch(target, name, False, (vars(target)[name],))
    return Patch(target, name, False, (getattr(target, name),) if hasattr(target, name) else ())


def _item(target: Any, key: Any) -> Patch:
    return Patch(target, key, True, (target[key],) if key in target else ())
