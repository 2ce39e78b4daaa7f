"""The assertions cover the state that running code names, in whatever file."""

import functools
import importlib
import sys
import uuid

import pytest
import torch
from torch import nn

from quantcheck import assert_capturable, assert_compiles_like_eager, assert_no_recompiles
from suites.unit.helpers import DEVICE, write

like_eager = functools.partial(assert_compiles_like_eager, mode="aot_eager")
no_recompiles = functools.partial(assert_no_recompiles, mode="aot_eager")

LIBRARY = """
import functools, logging, time, warnings, torch
from torch.compiler import is_compiling

SCALES, TABLES, REGISTRY, HISTORY = {}, {}, {}, []
WARNED = DEFINED = WORKSPACE = None
LOG, SECONDS, EAGER_CALLS = logging.getLogger(__name__), 0.0, 0

class Quantizer:
    amax, steps = torch.zeros((), device=DEVICE), 0

    def observe(self, x, gain):
        self.amax.copy_(x.amax() * gain)

def item(x, gain): SCALES["x"] = x.amax() * gain
def attribute(x, gain): Quantizer().observe(x, gain)
def appended(x, gain): HISTORY.append(x.amax() * gain)
def counted(x, gain): Quantizer.steps += gain
def first_call(x, gain): SCALES.setdefault("first", x.amax() * gain)
def number(x, gain): SCALES["number"] = SCALES.get("number", 1.0) / (2 * gain)
def made(x, gain):
    global MADE
    MADE = x.amax() * gain

def lazy_cache(x):
    if is_compiling():
        return x * torch.ones_like(x)
    return x * TABLES.setdefault("ones", torch.ones_like(x))

def last_size(x):
    if not is_compiling() and len(TABLES.get("last", ())) != len(x):
        TABLES["last"] = torch.ones_like(x)
    return x * (1 if is_compiling() else TABLES["last"])

def untraceable_once(x):
    global WARNED
    if not WARNED:
        WARNED = True
        warnings.warn("once")
        TABLES["gain"] = torch.tensor(float(torch.ones(()).item()))
    return x * TABLES["gain"]

def logged(x):
    global SECONDS, EAGER_CALLS
    if not is_compiling():
        SECONDS, EAGER_CALLS = time.perf_counter(), EAGER_CALLS + 1
        LOG.info("called")
    return x

def registered(x):
    global DEFINED
    if DEFINED is None:
        DEFINED = torch.library.Library(__name__, "DEF")
    return x

@functools.cache
def fill():
    REGISTRY["filled"] = 2

def behind_a_cache(x):
    if not is_compiling():
        fill()
    return x * REGISTRY.get("filled", 1)

def lazy_import(x):
    if "plugin" not in REGISTRY:
        __import__(f"{__name__}_plugin")
    return x * REGISTRY["plugin"]

@torch.library.custom_op(f"{__name__}_ops::scratch", mutates_args=())
def scratch(x: torch.Tensor) -> torch.Tensor:
    global WORKSPACE
    if WORKSPACE is None:
        WORKSPACE = torch.empty(64, 8, device=x.device)
    return WORKSPACE[: len(x)].copy_(x).clone()

scratch.register_fake(torch.empty_like)
"""
UPDATES = {
    "item": r"SCALES\['x'\]",
    "attribute": r"Quantizer\.amax",
    "appended": r"HISTORY\[\d\]",
    "number": r"SCALES\['number'\]",
    "made": "MADE",
    "counted": r"Quantizer\.steps",
    "first_call": r"SCALES\['first'\]",
}
HARMLESS = (
    *("lazy_cache", "untraceable_once", "logged", "registered", "behind_a_cache"),
    *("lazy_import", "scratch"),
)


@pytest.fixture
def library(tmp_path, monkeypatch):
    name = f"library_{uuid.uuid4().hex}"
    write(tmp_path / f"{name}.py", f"DEVICE = {str(DEVICE)!r}{LIBRARY}")
    write(tmp_path / f"{name}_plugin.py", f"import {name}; {name}.REGISTRY['plugin'] = 3")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    for each in (name, f"{name}_plugin"):
        sys.modules.pop(each, None)


def rows():
    return (torch.rand(4, 8, device=DEVICE) + 1,)


def updating(update, compiled_gain, before=lambda x: x):
    def call(x):
        x = before(x)
        if gain := compiled_gain if torch.compiler.is_compiling() else 1:
            update(x, gain)
        return x + 1

    return call


@pytest.mark.parametrize(("name", "path"), UPDATES.items())
def test_state_in_another_file(name, path, library):
    if name == "counted" and torch.__version__ < "2.12":
        pytest.skip("this Dynamo cannot trace a write to a class's attribute")
    update = getattr(library, name)
    like_eager(updating(update, 1), rows())
    # To leave out a statistic, or a cache that is filled once, is no fault.
    for gain in (2,) if name in ("counted", "first_call") else (2, 0):
        with pytest.raises(AssertionError, match=rf"library_\w+\.{path} after the call"):
            like_eager(updating(update, gain), rows())
    assert (library.SCALES, library.HISTORY, hasattr(library, "MADE")) == ({}, [], False)
    assert (library.Quantizer.amax, library.Quantizer.steps) == (0, 0)


@pytest.mark.parametrize("check", [like_eager, no_recompiles])
def test_the_state_is_put_back(check, library):
    check(updating(library.attribute, 1), rows())
    assert library.Quantizer.amax == 0


@pytest.mark.filterwarnings("ignore:once")
@pytest.mark.parametrize("name", HARMLESS)
def test_what_a_library_does_once_raises_no_alarm_and_hides_no_fault(name, library):
    harmless, (x,) = getattr(library, name), rows()
    like_eager(updating(library.item, 1, harmless), (x,))
    with pytest.raises(AssertionError, match=r"SCALES\['x'\] after the call is missing"):
        like_eager(updating(library.item, 0, harmless), (x,))
    assert_capturable(updating(library.item, 1, harmless), (x,))
    assert torch.equal(harmless(x), x * {"behind_a_cache": 2, "lazy_import": 3}.get(name, 1))


def test_a_cache_of_one_entry_may_be_left_alone(library):
    like_eager(updating(library.item, 1, library.last_size), rows(), (rows()[0][:2],))


def test_a_cache_that_knows_a_module_by_its_id(library):
    class Layer(nn.Linear):
        def forward(self, x):
            library.SCALES[id(self)] = x.amax()
            return super().forward(x)

    like_eager(Layer(8, 8, device=DEVICE), rows())
    assert library.SCALES == {}
