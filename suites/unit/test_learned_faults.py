"""Generated faults that once survived, each of which stands for its kind."""

import json
import subprocess
import sys

import pytest

from suites.unit.helpers import ROOT

# A campaign must be prepared before torch is imported.
PROGRAM = """
import json, sys
from linecache import getline
from quantcheck.suites.mutants.generated.command import _campaign

name, file, line, before, after = sys.argv[1:]
with _campaign((), [name.split("/")[1]], None, 1, seeks_witnesses=True) as campaign:
    place = next(p for p in campaign.hosts.places(quick=True) if str(p) == name)
    campaign.survey([place])
    *_, change = (
        c for c in campaign.reached(place)
        if c.file.endswith(file) and (c.before, c.after) == (before, after)
        and line in getline(c.path, c.line)
    )
    (fault,) = campaign.fates({change: place})
print(json.dumps([fault.fate, fault.failure]))
"""
FAULTS = {
    "a cache through float16": (
        "reference/paged_attention/w8a8_int8/eager/static/none/base",
        ("kernels/rows_triton.py", "return tl.where(inside, values", "tl.float32", "tl.float16"),
        ("caught", "[tiny]"),
    ),
    "rotary frequencies in bfloat16": (
        "reference/train_step/fp8_rowwise/eager/static/none/base on sm90",
        ("llama/model.py", "pairs = ", "torch.float32", "torch.bfloat16"),
        ("caught", "[576 tokens in a sequence]"),
    ),
    "a query's amax through float16": (
        "reference/attention/fp8_static/eager/static/none/base on sm90",
        ("kernels/attention_triton.py", "tl.max(tl.abs(q)", "tl.float32", "tl.float16"),
        ("caught", "[huge]"),
    ),
    "an activation's input through float16": (
        "reference/layernorm_mlp/bf16/eager/static/none/base",
        ("activations.py", "slope(inp.float())", "inp.float", "inp.half"),
        ("caught", "[huge_weight]"),
    ),
    "no floor on amax": (
        "reference_step/train_step/fp8_current/eager/static/none/base on sm90",
        ("float8_utils.py", "res = ", "torch.clamp(amax, min=EPS)", "amax"),
        ("caught", "[zero_weight_and_gradient]"),
    ),
    "a last tile that is left out, in a recipe that the ragged variant does not name": (
        "reference/layernorm_mlp/fp8_static/eager/static/none/base on sm90",
        ("kernels/quantize_triton.py", "grid = ", "triton.cdiv(rows, tile)", "(rows // tile)"),
        ("caught", "numerics"),
    ),
    "an exponent that is read as a signed byte": (
        "reference/moe/w4a16_mxfp4/eager/static/none/base",
        ("quantizers/serving.py", "decode = from_e8m0", "torch.uint8", "torch.int8"),
        ("caught", "[large_weight]"),
    ),
    "other random numbers, which are no fault": (
        "reference/grouped_linear/nvfp4/eager/static/none/base",
        (
            *("grouped/module.py", "on_device = "),
            *("(splits.tensor.device == inp.device)", "(splits.tensor.device != inp.device)"),
        ),
        ("no witness", ""),
    ),
    "spare rows that are never written, which is no fault": (
        "reference/train_step/mxfp8/eager/static/none/experts on sm90",
        (
            *("llama/feed_forward.py", "return places"),
            *("torch.where(expert == self.experts - 1, capacity, ends)", "ends"),
        ),
        ("no witness", ""),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_its_fate(name):
    place, change, (fate, words) = FAULTS[name]
    command = [sys.executable, "-c", PROGRAM, place, *change]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got, failure = json.loads(done.stdout.splitlines()[-1])
    assert (got, words in failure) == (fate, True), failure
