"""Pages and exports are made to be published, so they name nobody's home folder."""

import os
import re
import shlex
from collections.abc import Iterable
from typing import Any

from quantcheck.harness.results.records import Manifest

# For a run that did not record its own.
_USUAL_HOMES = r"(?:/[\w.-]+)*?/(?:home|Users)/[^/\s'\"]+|/root"


class Homes:
    def __init__(self, manifests: Iterable[Manifest]) -> None:
        known = {os.path.expanduser("~"), *(each.home or "" for each in manifests)}  # noqa: PTH111
        known |= {os.path.realpath(home) for home in known if home.isprintable() and home}
        homes = sorted(filter(None, (home.rstrip("/") for home in known)), key=len, reverse=True)
        either = "|".join([*map(re.escape, homes), _USUAL_HOMES])
        self._pattern = re.compile(rf"(?<![\w.~-])(?:{either})(?![\w.-])")

    def hidden(self, value: Any) -> Any:
        """In a text, or in every text of plain lists and dictionaries."""
        if isinstance(value, dict):
            return {key: self.hidden(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.hidden(each) for each in value]
        return self._pattern.sub("~", value) if type(value) is str and "/" in value else value

    def quoted(self, word: str) -> str:
        """For a shell, which expands no tilde between quotes."""
        home = self._pattern.match(word)
        rest = word[home.end() + 1 :] if home else ""
        return f"~/{shlex.quote(rest)}" if rest else shlex.quote(word)
