"""Settings that a caller has assigned in a library, such as `mylib.config.fast = True`.

They differ from what a new import gives. So does what the library remembers of earlier calls,
which must stay behind, and which is told apart by the library's own code assigning it. A setter's
assignment is the caller's, since it only stores what it is told.
"""

import enum
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from quantcheck.harness.runner.hosting.assignments import Package
from quantcheck.harness.runner.hosting.patches import Patch
from quantcheck.harness.runner.hosting.pickling import attributes

# By module, the global that holds it or else "", and key. Each is a `repr`.
Defaults = Mapping[tuple[str, str, str], str]

_PLAIN = (type(None), int, float, str, enum.Enum)


def defaults_of(modules: Iterable[str]) -> Defaults:
    return {place: repr(patch.values[0]) for place, patch in _plain_values(modules)}


def changed_from(defaults: Defaults) -> Iterator[Patch]:
    packages = functools.cache(Package)
    for place, patch in _plain_values({module for module, _, _ in defaults}):
        (module, _, key), (value,) = place, patch.values
        if (default := defaults.get(place)) not in (None, repr(value)):
            package = packages(module.partition(".")[0])
            # A default that was computed may be a handle, which holds only in its own process.
            is_portable = default in package.literals or isinstance(value, bool | enum.Enum)
            if is_portable and not package.assigns(patch.target, key, is_item=patch.is_item):
                yield patch


def _plain_values(modules: Iterable[str]) -> Iterator[tuple[tuple[str, str, str], Patch]]:
    for name in modules:
        module = sys.modules.get(name)
        owned = [(n, v) for n, v in attributes(module) if not issubclass(type(v), type(sys))]
        for holder, target in [("", module), *owned]:
            is_item = type(target) is dict
            items: Any = list(target.items()) if type(target) is dict else attributes(target)
            for key, value in items:
                if type(key) is str and issubclass(type(value), _PLAIN):
                    yield (name, holder, key), Patch(target, key, is_item, (value,))
