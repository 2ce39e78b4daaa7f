"""A file of questions and answers."""

import pytest

from quantcheck import UsageError
from quantcheck.harness.audit.questions import Exam, is_right

CLEAN = (
    '{"question": "2 + 2?", "answer": "2 + 2 = 4\\n#### 4"}\n{"question": "Où?", "answer": 1.50}\n'
)


@pytest.mark.parametrize(
    ("reply", "answer", "expected"),
    [
        (" 9 * 2 = 18 dollars.", "She makes 9 * 2 = 18.\n#### 18", True),
        ("It is $1,250.00\n\nQuestion: and 7?", "#### 1250", True),
        ("#### 18\nor 19", "18", True),
        ("18, or rather 19", "18", False),
        ("10-18", "18", True),
        ("-18", "18", False),
        ("180", "18", False),
        ("", "0", False),
        (" The capital is PARIS.\nRome", "Paris", True),
        ("Rome\nParis", "Paris", False),
        ("Parisian", "Paris", False),
    ],
)
def test_a_reply(reply, answer, expected):
    assert is_right(reply, answer) == expected


class Letters:
    bos_token_id, eos_token_id = None, 0

    def __call__(self, text, **options):
        return {"input_ids": list(map(ord, text))}

    def decode(self, tokens, **options):
        return "".join(map(chr, tokens))


def test_the_first_questions_are_shown_and_the_others_scored(tmp_path):
    (path := tmp_path / "q.jsonl").write_text(CLEAN + '{"question": "3?", "answer": "3"}', "utf-8")
    prompts = []

    def generate(prompt, most, has_ended):
        prompts.append(Letters().decode(prompt))
        assert has_ended([0])
        return Letters()("1.5")["input_ids"]

    assert Exam.read(path, 1, 8).accuracy(Letters(), generate) == 0.5
    assert prompts[0] == "Question: 2 + 2?\nAnswer: 2 + 2 = 4\n#### 4\n\nQuestion: Où?\nAnswer:"


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + CLEAN, CLEAN.replace("\n{", "\r\n\r\n {"), CLEAN.replace("\n{", "\r{").strip()],
)
def test_as_editors_save_it(saved, tmp_path):
    for name, text in {"clean": CLEAN, "saved": saved}.items():
        (tmp_path / name).write_bytes(text.encode())
    assert Exam.read(tmp_path / "saved", 0, 8) == Exam.read(tmp_path / "clean", 0, 8)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (b"\n", "has no question"),
        (b"question,answer\n", "line 1: .* one JSON object"),
        (CLEAN.encode() + b'{"question": "?"}', 'line 3: it needs the key "answer"'),
        (b'{"question": "?", "answer": "1"}', "--shots takes 1"),
    ],
)
def test_a_bad_file(content, words, tmp_path):
    (tmp_path / "q").write_bytes(content)
    with pytest.raises(UsageError, match=words):
        Exam.read(tmp_path / "q", 1, 8)
