"""An activation with which a layer ends. Its product is judged before that."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

_NAMES = frozenset(
    {
        *("relu", "relu6", "leaky_relu", "elu", "selu", "gelu", "silu", "mish", "softplus"),
        *("hardswish", "hardsigmoid", "sigmoid", "tanh"),
    }
)


class Activated(NamedTuple):
    input: Tensor
    output: Tensor
    again: Callable[[Tensor], Tensor]


class Activations:
    """Keeps the last one that a layer has called."""

    def __init__(self) -> None:
        self._last: Activated | None = None

    def run(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name.removesuffix("_") not in _NAMES or not args:
            return func(*args, **kwargs)
        x = args[0].clone() if name.endswith("_") or kwargs.get("inplace") else args[0]
        y = func(*args, **kwargs)
        self._last = Activated(x, y, lambda other: func(other.clone(), *args[1:], **kwargs))
        return y

    def that_gave(self, output: object) -> Activated | None:
        return self._last if self._last and self._last.output is output else None
