"""A question with its alternative contexts, and how an answer to it is graded."""

import re
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

MIN_CORRECT_F1 = 0.5


def extract_words(text):
    return [word for word in re.findall(r"\w+", text.lower()) if word not in ("a", "an", "the")]


def has_matching_words(answer, expected_answer):
    """Return whether the word-level F1 of `answer` (SQuAD's metric) is at least `MIN_CORRECT_F1`."""
    actual = Counter(extract_words(answer))
    expected = Counter(extract_words(expected_answer))
    word_count = actual.total() + expected.total()
    return word_count > 0 and 2 * (actual & expected).total() / word_count >= MIN_CORRECT_F1


def has_exact_value(answer, expected_answer):
    """Return whether `answer` contains `expected_answer`, other than as part of a longer number."""
    return re.search(rf"(?<!\d){re.escape(expected_answer)}(?!\d)", answer) is not None


class Case(NamedTuple):
    group: str
    question: str
    expected_answer: str
    contexts: dict[str, str]
    """The text that the model reads, by the method that produced it. One method is "windowfit"."""
    is_correct: Callable[[str, str], bool] = has_matching_words
