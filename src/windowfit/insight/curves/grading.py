"""Matches evidence in a request, and answers and citations in a reply.

Texts are compared as sequences of words. Letter case, whitespace and punctuation are ignored, and 4 does not match 14
or 4.5.
"""

import re
from collections.abc import Callable, Collection, Iterator

import regex

from windowfit.insight.curves.cases import Case
from windowfit.messages import Prompt, ToolCall, ToolResult
from windowfit.relevance.text.terms import UNSPACED_RUN, WORD, normalize_text

type Grader = Callable[[Case, str], float]
"""Takes a case and the text of its reply. Returns a boolean, or a grade from 0 to 1."""

# A number with separators, one character of a script without spaces, a word, or an underscore.
_WORD_PATTERN = regex.compile(
    rf"(?V1)\d+(?:[.,]\d+)+|{UNSPACED_RUN.pattern.removesuffix('+')}|{WORD.pattern.removeprefix('(?V1)')}|_"
)
_THOUSANDS_SEPARATOR_PATTERN = re.compile(r"(?<=\d),(?=\d{3}\b)")
_BRACKETED_PATTERN = re.compile(r"[\[【]([^\[\]【】\n]{1,500})[\]】]")


def normalize_words(text: str) -> str:
    """Return the words of `text` with a space on both sides of each, so that `in` matches only whole words.

    An identifier such as `get_user` is one word.
    """
    folded = normalize_text(text)
    words = " ".join(_WORD_PATTERN.findall(_THOUSANDS_SEPARATOR_PATTERN.sub("", folded))) or folded.strip()
    return f" {words.replace(' _ ', '_')} "


def normalize_prompt(prompt: Prompt) -> str:
    """Return all text that the model reads in `prompt`, normalized, with one line for each part."""
    return "\n".join(map(normalize_words, _iter_prompt_texts(prompt)))


def _iter_prompt_texts(prompt: Prompt) -> Iterator[str]:
    yield from prompt.instructions
    for tool in prompt.tools:
        yield from (tool.name, tool.description)
    for message in prompt.messages:
        for part in message.parts:
            if isinstance(part, str):
                yield part
            elif isinstance(part, ToolCall):
                yield part.arguments
            elif isinstance(part, ToolResult):
                yield from (item for item in part.content if isinstance(item, str))


def has_answer(case: Case, reply: str) -> bool:
    """Return whether `reply` contains one of the case's answers outside its citations. This is the default grader."""
    document_ids = [str(document.id) for document in case.documents]

    def remove_citation(match: re.Match[str]) -> str:
        return " " if has_citation(match.group(), document_ids) else match.group()

    normalized_reply = normalize_words(_BRACKETED_PATTERN.sub(remove_citation, reply))
    return any(normalize_words(answer) in normalized_reply for answer in case.answers)


def has_citation(reply: str, document_ids: Collection[str]) -> bool:
    """Return whether `reply` has one of `document_ids` in square brackets, alone or in a list."""
    folded_ids = set(map(normalize_text, document_ids))
    return any(
        candidate.strip() in folded_ids
        for bracketed_text in _BRACKETED_PATTERN.findall(normalize_text(reply))
        for candidate in (bracketed_text, *re.split("[,;]", bracketed_text))
    )
