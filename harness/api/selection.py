"""The keywords that choose cells, as the flags of `quantcheck run` do."""

import os
from collections.abc import Iterable
from typing import TypedDict

from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.user_ops import OpDeclaration

_Names = str | Iterable[str]
_Path = str | os.PathLike[str]


class Selection(TypedDict, total=False):
    op: str | OpDeclaration | Iterable[str | OpDeclaration]
    recipe: str | Recipe | Iterable[str | Recipe]
    mode: _Names
    shapes: _Names
    fallback: _Names
    variant: _Names
    tier: str
    expect: _Path | Iterable[_Path]
    target: _Names
    seed: int
    shape: _Names
    ranks: int
