"""State that a call reaches through a global or a class, in whatever file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from quantcheck.harness.compat import objects
from quantcheck.harness.execution.module.contents import Item, Kind, walk
from quantcheck.harness.execution.module.saved_state import Variable


@dataclass(frozen=True)
class Outside:
    """All that the variables hold is put back. The other fields are paths into that."""

    roots: Mapping[str, Variable] = field(default_factory=dict)
    required: frozenset[str] = frozenset()  # of the tensors and floats that both sides must have
    # Of what either side may leave alone, with its value at the start.
    optional: Mapping[str, object] = field(default_factory=dict)
    counters: Mapping[str, object] = field(default_factory=dict)

    @property
    def variables(self) -> list[Variable]:
        return list(self.roots.values())

    def items(self) -> Iterator[Item]:
        for path, variable in self.roots.items():
            yield from (i for i in walk({path: variable.read()}) if not objects.is_fake(i.value))

    def state(self) -> list[Item]:
        return [item for item in self._values() if item.path in self.required]

    def caches(self) -> list[Item]:
        """Those that this side has filled."""
        items = self._values()
        return [i for i in items if self.optional.get(i.path, i.value) is not i.value]

    def counting(self) -> Self:
        """With its whole numbers compared too."""
        return replace(self, optional={**self.optional, **self.counters})

    def _values(self) -> Iterator[Item]:
        return (item for item in self.items() if item.kind in (Kind.TENSOR, Kind.PLAIN))
