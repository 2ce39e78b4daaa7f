"""Compile-time values: settings that cross a custom op's boundary spelt as a string.

A string is a constant that Dynamo guards on and Inductor's cache hashes, in every torch release.
The opaque types that TransformerEngine uses for this are private, and change between releases.
"""

import ast
import dataclasses
import functools
from collections.abc import Iterator
from enum import StrEnum
from typing import Any


class Value:
    """Base of frozen dataclasses. Build them outside compiled code.

    `key` is None for what cannot be rebuilt from a string: an instance that holds a tensor or a
    function, or one whose class comes from outside this package and so may hide state.
    """

    key: str | None = None

    def __post_init__(self) -> None:
        assert dataclasses.is_dataclass(self)
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if f.init}
        fields = {name: str(v) if isinstance(v, StrEnum) else v for name, v in fields.items()}
        if _is_ours(type(self)) and all(map(_is_literal, fields.values())):
            # An infinity has no literal, but this one overflows to it.
            key = repr((type(self).__name__, fields)).replace(": inf", ": 1e999")
            object.__setattr__(self, "key", key)


@functools.cache
def from_key(key: str) -> Any:
    name, fields = ast.literal_eval(key)
    for cls in _descendants(Value):
        if cls.__name__ == name and _is_ours(cls):
            return cls(**fields)
    raise TypeError(f"{name} is not one of the reference's compile-time values")


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith(f"{__package__}.")


def _is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _descendants(cls: type[Value]) -> Iterator[type[Value]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)
