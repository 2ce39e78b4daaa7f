"""The entry point. It imports torch only once a command runs, so that `--help` is quick."""

import io
import sys
from pathlib import Path
from typing import Any

import click

from quantcheck.harness import __version__
from quantcheck.harness.cli.audit import audit
from quantcheck.harness.cli.bench import bench
from quantcheck.harness.cli.compare import compare
from quantcheck.harness.cli.expect import expect
from quantcheck.harness.cli.export import export
from quantcheck.harness.cli.init import init
from quantcheck.harness.cli.list import list_cells
from quantcheck.harness.cli.llama import llama
from quantcheck.harness.cli.mutants import mutants
from quantcheck.harness.cli.report import report
from quantcheck.harness.cli.repro import repro
from quantcheck.harness.cli.run import run
from quantcheck.harness.cli.submit import submit
from quantcheck.harness.results.cache import FULL, cache_root, use_own_caches
from quantcheck.harness.spec.errors import UsageError

_COMMANDS = [
    *(run, list_cells, submit, bench, mutants, audit, llama),
    *(init, expect, repro, report, compare, export),
]


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except UsageError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2)
        except OSError as error:
            in_cache = Path(str(error.filename)).is_relative_to(cache_root())
            if not in_cache and error.errno not in FULL:
                raise
            hint = ". Set QUANTCHECK_CACHE_DIR to another folder" * in_cache
            place = f" to {error.filename}" if error.filename else ""
            click.echo(f"Error: cannot write{place}: {error.strerror}{hint}", err=True)
            ctx.exit(2)
        except KeyboardInterrupt:
            ctx.exit(130)


@click.group(
    cls=_Commands,
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="quantcheck")
def main() -> None:
    """Conformance and benchmarks for FP8, MXFP8 and NVFP4 code under torch.compile."""
    use_own_caches()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a reason may outgrow the locale
