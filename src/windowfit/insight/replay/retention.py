"""Measures what a fitted request keeps. Texts are compared without whitespace or backslashes, which quoting changes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from windowfit.cache import MemoizingCache
from windowfit.insight.replay.results import Retention
from windowfit.messages import Message, Part, Prompt, ToolCall, ToolResult, get_texts

_MIN_LINE_CHARACTERS = 20
"""A shorter line, such as a closing bracket, recurs by chance."""
_MAX_LINES_PER_CALL = 100
_MAX_USER_TEXTS_PER_CALL = 200


class RetentionProbe:
    """The texts of one call that a fitted request should keep.

    They are the user's newest texts, and the lines that the reply's tool calls repeat from the history, such as the
    text that an edit replaces.
    """

    def __init__(self, prompt: Prompt, reply_messages: Sequence[Message]) -> None:
        user_texts = [text for message in prompt.messages if message.role == "user" for text in get_texts(message)]
        self._user_texts = [_normalized_texts[text] for text in user_texts[-_MAX_USER_TEXTS_PER_CALL:]]
        history_text = _join_texts(prompt)
        lines = islice(_list_argument_lines(reply_messages), _MAX_LINES_PER_CALL)
        self._reused_lines = [line for line in lines if line in history_text]

    def measure_retention(self, fitted_prompt: Prompt) -> tuple[Retention, Retention]:
        """Return the retention of the user's texts, and that of the reused lines."""
        fitted_text = _join_texts(fitted_prompt)
        return _count_kept(self._user_texts, fitted_text), _count_kept(self._reused_lines, fitted_text)


def _count_kept(texts: Sequence[str], fitted_text: str) -> Retention:
    return Retention(sum(text in fitted_text for text in texts), len(texts))


def _list_argument_lines(messages: Iterable[Message]) -> list[str]:
    calls = [part for message in messages for part in message.parts if isinstance(part, ToolCall)]
    lines = [_normalize_text(line) for text in _iter_texts(calls) for line in text.splitlines()]
    return [line for line in dict.fromkeys(lines) if len(line) >= _MIN_LINE_CHARACTERS]


def _join_texts(prompt: Prompt) -> str:
    parts = [*prompt.instructions, *(part for message in prompt.messages for part in message.parts)]
    return "".join([_normalized_texts[text] for text in _iter_texts(parts)])


def _iter_texts(parts: Iterable[Part]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, str):
            yield part
        elif isinstance(part, ToolResult):
            yield from _iter_texts(part.content)
        elif isinstance(part, ToolCall):
            yield _argument_texts[part.arguments]


def _decode_arguments(arguments: str) -> str:
    """Return the strings in the JSON `arguments`, one after another, or `arguments` itself if it is free text."""
    try:
        return "\n".join(_iter_strings(json.loads(arguments)))
    except ValueError, RecursionError:
        return arguments


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _normalize_text(text: str) -> str:
    return "".join(text.replace("\\", "").split())


_argument_texts = MemoizingCache(_decode_arguments)
_normalized_texts = MemoizingCache(_normalize_text)
