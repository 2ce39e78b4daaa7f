"""TransformerEngine's Python modules on a CPU, over a stand-in for its compiled extension.

These cells check its control flow. None of its kernels runs, so they say nothing of a GPU.
"""

import quantcheck
from quantcheck.suites.subjects import transformer_engine
from quantcheck.suites.subjects.te_modules import register_modules
from quantcheck.suites.subjects.te_stand_in.loading import load

subject = quantcheck.Subject(
    "transformer_engine_stand_in",
    requires=["transformer_engine"],
    expectations=transformer_engine.subject.expectations,
)


def module(case: quantcheck.Case) -> quantcheck.Hooked:
    # A row for a GPU, even a simulated one, would pass for a verdict on the library's kernels.
    if case.generation != "cpu":
        raise quantcheck.Unsupported("the stand-in says nothing of a GPU, and runs only on a CPU")
    return transformer_engine.built(case, load())


register_modules(
    subject, module, recipes=["bf16", "fp8_current", "fp8_delayed"], lacks=transformer_engine.LACKS
)
