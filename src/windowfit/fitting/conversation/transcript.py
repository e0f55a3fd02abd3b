"""The texts of some messages in columns. The digest and recall read it, and use it as their cache key."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from windowfit.cache import MemoizingCache
from windowfit.messages import Media, Message, Opaque, ToolCall, ToolResult

_SINGLE_STRING_START = re.compile(r'\{"(?:output|result|content|text)": ?"')
_COLUMN_COUNT = 5
_ROW_OVERHEAD_BYTES = 300


@dataclass(frozen=True, eq=False)
class Transcript:
    """One row for each text, call and result. Equal rows give the same object for as long as it is cached."""

    texts: tuple[str, ...] = ()
    authors: tuple[str, ...] = ()
    """The message's role, or `call` for arguments, or `tool` for a result."""
    names: tuple[str | None, ...] = ()
    """The name of the speaker or the tool."""
    indexes: tuple[int, ...] = ()
    """The index of the message that holds the row."""
    call_rows: tuple[int | None, ...] = ()
    """For a result, the row of its call."""

    @cached_property
    def size_bytes(self) -> int:
        return sum(map(len, self.texts)) + _ROW_OVERHEAD_BYTES * len(self.texts)


def build_transcript(messages: Sequence[Message], ranges: Sequence[range]) -> Transcript:
    """Return the transcript of the `messages` whose indexes lie in `ranges`. Reasoning is omitted."""
    cells: list[Any] = []
    calls_by_id: dict[str, tuple[int, str]] = {}
    calls_without_id: list[tuple[int, str]] = []
    for index in chain.from_iterable(ranges):
        message = messages[index]
        for part in message.parts:
            if type(part) is str:
                if part:
                    cells += part, message.role, message.name, index, None
            elif type(part) is ToolCall:
                call = len(cells) // _COLUMN_COUNT, part.name
                if part.id:
                    calls_by_id[part.id] = call
                else:
                    calls_without_id.append(call)
                cells += part.arguments or "{}", "call", part.name, index, None
            elif type(part) is ToolResult:
                call_row, name = calls_by_id.get(part.call_id or "") or _pop_call(calls_without_id, part.name)
                cells += get_result_text(part), "tool", name, index, call_row
    return _transcripts[tuple([tuple(cells[column::_COLUMN_COUNT]) for column in range(_COLUMN_COUNT)])]


def get_result_text(result: ToolResult) -> str:
    """Return the text of `result`, or else the kinds of its attachments."""
    texts = [item.text if isinstance(item, Opaque) else item for item in result.content if not isinstance(item, Media)]
    if not any(texts):
        return " ".join(f"({item.kind} omitted)" for item in result.content if isinstance(item, Media))
    text = "\n".join(texts)
    return _unwrapped_texts[text] if _SINGLE_STRING_START.match(text) and text.endswith('"}') else text


def _unwrap_text(text: str) -> str:
    """Return the string in an object that has no other member. Some formats accept only an object as a result."""
    try:
        (value,) = json.loads(text).values()
    except ValueError, RecursionError:
        return text
    return str(value)


_unwrapped_texts = MemoizingCache(_unwrap_text)


def _pop_call(calls: list[tuple[int, str]], name: str | None) -> tuple[int | None, str | None]:
    """Results without an id answer the calls of their name in order."""
    for position, (_, call_name) in enumerate(calls):
        if name in (None, call_name):
            return calls.pop(position)
    return None, name


_transcripts: MemoizingCache[tuple[Any, ...], Transcript] = MemoizingCache(
    lambda columns: Transcript(*columns), lambda *_: 0, lambda _, transcript: transcript
)
