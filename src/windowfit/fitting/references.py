"""References to texts of the request, which markers carry: `m12`, `m12.1` for its second text, and `m3-40`.

A reference names a position in the caller's request and not in the fitted one, so it stays valid as the history grows.
"""

import json
import re
from typing import NamedTuple

from windowfit.fitting.text.markup import GAP_MARKER
from windowfit.messages import Message, Opaque, ToolCall, ToolResult

MESSAGE_REFERENCE = re.compile(r"m(?P<first>\d{1,9})(?:\.(?P<part>\d{1,9})|-m?(?P<last>\d{1,9}))?")
MAX_REFERENCE_TOKENS = 16
"""What `attach_reference` adds to an excerpt."""


class MessageText(NamedTuple):
    origin: str
    text: str


def list_message_texts(message: Message) -> list[MessageText]:
    """Return what the speaker wrote, the arguments of each call and each text of each result, in order."""
    texts = []
    for part in message.parts:
        if isinstance(part, ToolCall):
            texts.append(MessageText(f"call to {part.name}", part.arguments))
        is_result = isinstance(part, ToolResult)
        for item in part.content if isinstance(part, ToolResult) else [part]:
            if isinstance(item, str | Opaque):
                texts.append(
                    MessageText(
                        "tool result" if is_result else message.role, item if isinstance(item, str) else item.text
                    )
                )
    return texts


def format_message_reference(message_index: int, position: int = 0, text_count: int = 1) -> str:
    """Return the reference to a message, or to the text at `position` among its `text_count` texts."""
    return f"m{message_index}" if text_count == 1 else f"m{message_index}.{position}"


def format_range_reference(first_index: int, last_index: int) -> str:
    return format_message_reference(first_index) if first_index == last_index else f"m{first_index}-{last_index}"


def format_text_reference(message: Message, message_index: int, text: str) -> str:
    """Return the reference to `text`, which is one of the texts of `message`."""
    texts = [entry.text for entry in list_message_texts(message)]
    position = 0 if len(texts) == 1 else texts.index(text)
    return format_message_reference(message_index, position, len(texts))


def format_reference_note(reference: str) -> str:
    return f"full text: ref {reference}"


def attach_reference(excerpt: str, reference: str) -> str:
    """Return `excerpt` with a marker that holds `reference`. JSON stays valid."""
    note = format_reference_note(reference)
    try:
        value = json.loads(excerpt) if excerpt.startswith(("{", "[", '"')) else None
    except ValueError, RecursionError:
        value = None
    opening, closing = excerpt.rstrip()[:-1], excerpt.rstrip()[-1:]
    separator = "," if value else ""
    match value:
        case dict():
            return f'{opening}{separator}"{GAP_MARKER}ref":"{note}"{closing}'
        case list():
            return f'{opening}{separator}"{GAP_MARKER} {note}"{closing}'
        case str():
            return f"{opening} [{note}]{closing}"
    return f"{excerpt}\n[{note}]"
