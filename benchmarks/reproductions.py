"""Whether the findings still stand.

    python benchmarks/reproductions.py [WORDS]...

It runs each reproduction of docs/evidence/findings.md whose title or code has one of the words,
and prints its output below the comments that say what it gave when it was written.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

_PAGE = Path(__file__).parents[1] / "docs/evidence/findings.md"
_CODE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def reproductions() -> Iterator[tuple[str, str]]:
    """By title. Code above a section's first finding comes before each of them."""
    for section in _PAGE.read_text("utf-8").split("\n## "):
        opening, *findings = section.split("\n### ")
        for finding in findings:
            for code in _CODE.findall(finding):
                yield finding.partition("\n")[0], "".join(_CODE.findall(opening)) + code


@click.command()
@click.argument("words", nargs=-1)
def main(words: tuple[str, ...]) -> None:
    for title, code in reproductions():
        if words and not any(word in title + code for word in words):
            continue
        with tempfile.TemporaryDirectory() as folder:
            (script := Path(folder, "reproduction.py")).write_text(code, "utf-8")
            done = subprocess.run([sys.executable, script], capture_output=True, text=True)
        errors = re.findall(r"^[\w.]*(?:Error|Unsupported)\b.*", done.stderr, re.MULTILINE)
        click.echo(f"\n{title}")
        for comment in re.findall(r"# (.*)", code):
            click.echo(f"  then: {comment}")
        for line in (*done.stdout.splitlines(), *errors[-1:]):
            click.echo(f"  now:  {line:.160}")
        if done.returncode and not errors:
            click.echo(f"  now:  exit status {done.returncode}")


if __name__ == "__main__":
    main()
