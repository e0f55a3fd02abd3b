"""Keeps inserted content behind a compaction block. The server ignores or rejects whatever precedes that block."""

from collections.abc import Sequence
from dataclasses import replace

from windowfit.formats.edits import PARAGRAPH_SEPARATOR, Edits, NewMessage
from windowfit.formats.json_fields import Json
from windowfit.messages import Message, ToolResult


def move_attached_texts(edits: Edits, compaction_index: int, raw_messages: Sequence[Json]) -> Edits:
    """Return `edits` with the texts for compacted messages attached to the first user message that the model reads."""
    sent_indexes = [entry for entry in edits.messages or () if isinstance(entry, int) and entry >= compaction_index]
    host_index = next((index for index in sent_indexes if raw_messages[index]["role"] == "user"), None)
    hidden_indexes = sorted(index for index in {*edits.text_before, *edits.text_after} if index < compaction_index)
    if host_index is None or not hidden_indexes:
        return edits
    text_before = dict(edits.text_before)
    text_after = dict(edits.text_after)
    texts = [attached.pop(index, "") for index in hidden_indexes for attached in (text_before, text_after)]
    text_before[host_index] = PARAGRAPH_SEPARATOR.join(filter(None, [*texts, text_before.get(host_index)]))
    return replace(edits, text_before=text_before, text_after=text_after)


def move_new_messages(
    edited_messages: list[Json],
    entries: Sequence[int | NewMessage],
    compaction_index: int,
    originals: Sequence[Message],
) -> list[Json]:
    """Return `edited_messages`, which `entries` describe, with the new ones moved behind the compaction block.

    They go before the next question. Without one they stay, unless the block is in a user message that can be split.
    """
    position = entries.index(compaction_index)
    earlier = list(zip(entries[:position], edited_messages, strict=False))
    new_messages = [message for entry, message in earlier if isinstance(entry, NewMessage)]
    if not new_messages:
        return edited_messages
    compacted = [message for entry, message in earlier if isinstance(entry, int)]
    for question_position, entry in enumerate(entries[position + 1 :], position + 1):
        if isinstance(entry, int) and _is_question(originals[entry]):
            rendered = edited_messages[position:question_position]
            return [*compacted, *rendered, *new_messages, *edited_messages[question_position:]]
    message, *later_messages = edited_messages[position:]
    first_block, *other_blocks = message["content"]
    if message["role"] != "user" or first_block.get("type") != "compaction":
        return edited_messages
    remainder = [{**message, "content": other_blocks}] if other_blocks else []
    if not remainder and not later_messages:  # The request must not end in an example's reply.
        return edited_messages
    return [*compacted, {**message, "content": [first_block]}, *new_messages, *remainder, *later_messages]


def _is_question(message: Message) -> bool:
    return message.role == "user" and not any(isinstance(part, ToolResult) for part in message.parts)
