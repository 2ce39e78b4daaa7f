"""A file of questions and answers, and the share of them that a model gets right."""

import json
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from quantcheck.harness.audit.texts import opening_of, tokens_of
from quantcheck.harness.results.limits import read_at_most
from quantcheck.harness.spec.errors import UsageError

_MOST_BYTES = 2**26
_NEXT, _FINAL = "Question:", "####"  # GSM8K puts the second before its final answer
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")

# It is given a prompt's tokens, the most to add, and a test of those so far that ends it.
Generate = Callable[[list[int], int, Callable[[list[int]], bool]], list[int]]


class Question(NamedTuple):
    question: str
    answer: str


@dataclass(frozen=True)
class Exam:
    """The file's first questions are shown with their answers, and the others are asked."""

    examples: Sequence[Question]
    asked: Sequence[Question]
    answer_tokens: int

    @classmethod
    def read(cls, path: Path, shots: int, answer_tokens: int) -> "Exam":
        questions = _read(path)
        if len(questions) <= shots:
            raise UsageError(f"{path} has {len(questions)} questions, and --shots takes {shots}")
        return cls(questions[:shots], questions[shots:], answer_tokens)

    def prompts(self, tokenizer: Any) -> list[list[int]]:
        shown = "".join(f"{_NEXT} {q}\nAnswer: {a}\n\n" for q, a in self.examples)
        texts = (f"{shown}{_NEXT} {each.question}\nAnswer:" for each in self.asked)
        return [opening_of(tokenizer) + tokens_of(tokenizer, text) for text in texts]

    def positions(self, tokenizer: Any) -> int:
        """That the longest question and its answer need."""
        return max(map(len, self.prompts(tokenizer))) + self.answer_tokens

    def accuracy(
        self, tokenizer: Any, generate: Generate, advance: Callable[[int], None] = lambda done: None
    ) -> float:
        def reply(tokens: list[int]) -> str:
            return str(tokenizer.decode(tokens, skip_special_tokens=True))

        def has_ended(tokens: list[int]) -> bool:
            return tokens[-1] == tokenizer.eos_token_id or _NEXT in reply(tokens[-8:])

        right = 0
        for done, (prompt, each) in enumerate(
            zip(self.prompts(tokenizer), self.asked, strict=True)
        ):
            right += is_right(reply(generate(prompt, self.answer_tokens, has_ended)), each.answer)
            advance(done + 1)
        return right / len(self.asked)


def is_right(reply: str, answer: str) -> bool:
    """A number must be the reply's last. Words must be in its first line."""
    reply, answer = reply.partition(_NEXT)[0].strip(), answer.rpartition(_FINAL)[2].strip()
    _, is_marked, final = reply.partition(_FINAL)
    if _NUMBER.fullmatch(wanted := answer.strip("$.")):
        numbers = _NUMBER.findall(final)[:1] if is_marked else _NUMBER.findall(reply)[-1:]
        return [Decimal(n.replace(",", "")) for n in numbers] == [Decimal(wanted.replace(",", ""))]
    line = (final.strip() or reply).partition("\n")[0]
    return _words(answer) in _words(line) if _words(answer).strip() else answer in line


def _words(text: str) -> str:
    return " ".join(["", *re.findall(r"\w+", unicodedata.normalize("NFKC", text).casefold()), ""])


def _read(path: Path) -> list[Question]:
    try:
        text = read_at_most(path, _MOST_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    lines = enumerate(re.split(r"\r\n?|\n", text), start=1)
    found = [_question(line, f"{path}, line {number}") for number, line in lines if line.strip()]
    if not found:
        raise UsageError(f"{path} has no question")
    return found


def _question(line: str, place: str) -> Question:
    form = 'each line must be one JSON object, as in {"question": "2 + 2?", "answer": "4"}'
    try:
        record = json.loads(line.strip().lstrip("\ufeff"), parse_float=str, parse_int=str)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{place}: {getattr(error, 'msg', 'it is nested too deeply')}: {form}"
        ) from None
    if not isinstance(record, dict):
        raise UsageError(f"{place}: {form}")
    for key in Question._fields:
        if not isinstance(record.get(key), str) or not record[key].rpartition(_FINAL)[2].strip():
            raise UsageError(f'{place}: it needs the key "{key}", with a text or a number')
    return Question(*(record[key].strip() for key in Question._fields))
