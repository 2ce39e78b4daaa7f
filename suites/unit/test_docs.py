"""What `nox -s docs` cannot see: that the manual is whole, and agrees with the code."""

import inspect
import re
from typing import Protocol

import pytest

import quantcheck
from docs import catalogue
from quantcheck.harness.judge.checks import CHECK_NAMES
from quantcheck.harness.ops import OPS
from quantcheck.harness.runner.plan.tiers import axis_values
from quantcheck.harness.spec.axes import MODES, SHAPES
from quantcheck.harness.spec.fallbacks import FALLBACKS
from suites.unit.helpers import ROOT

DOCS = ROOT / "docs"
PUBLIC = [name for name in quantcheck.__all__ if name != "__version__"]


def test_the_catalogue_is_up_to_date():
    assert catalogue.PAGE.read_text("utf-8") == catalogue.page(), "run python -m docs.catalogue"


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("reference/ops.md", OPS),
        ("reference/variants.md", (*axis_values([])["variant"], *FALLBACKS)),
        ("concepts/checks.md", CHECK_NAMES),
        ("concepts/overview.md", (*MODES, *SHAPES)),
    ],
)
def test_each_declared_name_is_explained(page, names):
    text = (DOCS / page).read_text("utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_its_arguments_and_an_example_in_the_reference(name):
    public = getattr(quantcheck, name)
    text = inspect.getdoc(public)
    is_not_called = {Exception, Protocol} & set(getattr(public, "__mro__", ()))
    arguments = () if is_not_called else inspect.signature(public).parameters
    assert [each for each in arguments if not re.search(rf"(?m)^ +\**{each}:", text)] == []
    assert "```python" in text
    assert f"::: quantcheck.{name}\n" in (DOCS / "reference/api.md").read_text("utf-8")


def test_the_code_names_only_pages_that_exist():
    folders = "harness", "reference_impl", "suites", "examples", "benchmarks"
    files = [path for each in folders for path in (ROOT / each).rglob("*") if path.is_file()]
    sources = [path for path in files if path.suffix in (".py", ".toml", ".jinja", ".js")]
    named = {
        page
        for path in sources
        for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))
    }
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
