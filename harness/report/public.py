"""Pages and exports are made to be published, so they name nobody's home folder."""

import os
import re
import shlex
from collections.abc import Iterable
from typing import Any

from quantcheck.harness.history.model import History
from quantcheck.harness.results.records import Manifest

# For a run that did not record its own.
_USUAL_HOMES = r"(?:/[\w.-]+)*?/(?:home|Users)/[^/\s'\"]+|/root"
# A path also begins after a compiler's flag, such as -I, and after a terminal's colour code.
_START = r"(?:(?<![\w.~-])|(?<=-[A-Za-z])|(?<=[\d\[]m)|(?<=\[K)|(?<=-isystem))"


class Homes:
    def __init__(self, manifests: Iterable[Manifest]) -> None:
        recorded = {each.home for each in manifests}
        known = {os.path.expanduser("~"), *filter(None, recorded)}  # noqa: PTH111
        known |= {os.path.realpath(home) for home in known if home.isprintable()}
        homes = sorted(filter(None, (home.rstrip("/") for home in known)), key=len, reverse=True)
        either = "|".join([*map(re.escape, homes), *[_USUAL_HOMES] * (None in recorded)])
        self._pattern = re.compile(rf"{_START}(?:{either or '(?!)'})(?![\w.-])")

    @classmethod
    def of(cls, history: History) -> "Homes":
        return cls(source.manifest for source in history.sources)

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
