"""`quantcheck llama`."""

import importlib
import sys
from typing import Any

import click

from quantcheck.harness.cli.common import PATH, count, exam_of, with_questions

_LLAMA = "quantcheck.suites.serving.command"  # it needs the reference, so it is only named here


@click.command()
@click.argument("model")
@click.option(
    "--calibrate",
    required=True,
    type=PATH,
    metavar="FILE",
    help="The text that sets the static scales.",
)
@click.option(
    "--evaluate",
    required=True,
    type=PATH,
    metavar="FILE",
    help="Another text, for the perplexity and the prompts.",
)
@count("--window", 256, 4, "Tokens in each window of text. A prompt is half a window.")
@count("--windows", 16, 1, "How many to take from the start of each text.")
@count("--new-tokens", 32, 2, "How many to decode after each prompt.")
@with_questions
@click.option("--out", type=PATH, metavar="DIR", help="The default is a new folder.")
def llama(**values: Any) -> None:
    """Compare a Llama checkpoint in bfloat16, in FP8, and in FP8 with fused attention.

    MODEL is a name on the Hugging Face hub, or a folder. Exits with 1 if a layer was not fused or
    decoding recompiled, and 2 for bad input.
    """
    exam = exam_of(*(values.pop(name) for name in ("questions", "shots", "answer_tokens")))
    sys.exit(importlib.import_module(_LLAMA).run(exam=exam, **values))
