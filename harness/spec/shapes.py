"""The sizes that a user asks to have judged, as `--shape` spells them."""

import math
import re
from typing import NamedTuple

from quantcheck.harness.spec.axes import SHAPES
from quantcheck.harness.spec.errors import UsageError

MOST_ELEMENTS = 2**31
_SIZE = r"[1-9]\d{0,9}"


class Shape(NamedTuple):
    sizes: tuple[int, ...]
    names: tuple[str, ...] = ()  # without them, it has the sizes of an op's first dimensions

    @property
    def text(self) -> str:
        named = ",".join(f"{n}={size}" for n, size in zip(self.names, self.sizes, strict=False))
        return named or "x".join(map(str, self.sizes))

    @property
    def title(self) -> str:
        """Where a cell was not judged at it, `numerics` has a skipped result of this name."""
        return f"shape {self.text}"


def parse_shape(text: str) -> Shape:
    compact = re.sub(r"\s", "", text)
    if re.fullmatch(r"\d{1,3}(,\d{3})+", compact):
        raise UsageError(f"--shape {text} may be one size or several: join sizes with an x")
    if re.fullmatch(rf"{_SIZE}([xX×]{_SIZE})*|{_SIZE}(,{_SIZE})*", compact):
        shape = Shape(tuple(map(int, re.findall(r"\d+", compact))))
    elif re.fullmatch(rf"(\w+={_SIZE},)*\w+={_SIZE},?", compact):
        names, sizes = zip(*re.findall(r"(\w+)=(\d+)", compact), strict=True)
        if len(set(names)) < len(names):
            raise UsageError(f"--shape {text} names a dimension twice")
        shape = Shape(tuple(map(int, sizes)), names)
    else:
        hint = f". Did you mean --shapes {compact}?" * (compact in SHAPES)
        raise UsageError(
            "--shape takes sizes from 1 on, as in 4096x7168x2048 or tokens=512,heads=32, "
            f"and not {text!r}{hint}"
        )
    if math.prod(sorted(shape.sizes)[-2:]) > MOST_ELEMENTS:
        raise UsageError(f"--shape {text} has a matrix of more than 2³¹ elements")
    return shape
