"""Converts LangChain's messages to Chat Completions and back. A message that fitting leaves unchanged is reused."""

from collections.abc import Sequence
from typing import Any, cast

from langchain_core.messages import AIMessage, AnyMessage, convert_to_messages, convert_to_openai_messages

from windowfit.formats import claude, parse_request
from windowfit.formats.json_fields import Json

_INDEX_KEY = "langchain_index"
"""Identifies the original of an entry. `fit` keeps the fields that it does not know."""


class EncodedMessages:
    """`entries` are the `messages` in the form of Chat Completions."""

    def __init__(self, messages: Sequence[AnyMessage]) -> None:
        self._messages = messages
        self.entries: list[Json] = []
        self._entries_by_index: dict[int, Json] = {}
        for index, message in enumerate(messages):
            entries = convert_to_openai_messages([_drop_thinking_blocks(message)])
            if len(entries) == 1:  # Otherwise the message has blocks of tool results, which become messages.
                [entry] = entries
                entry[_INDEX_KEY] = index
                if blocks := _list_thinking_blocks(message):
                    entry["reasoning_details"] = [block | {"text": block.get("thinking")} for block in blocks]
                self._entries_by_index[index] = entry
            self.entries += entries

    def find_required_indexes(self) -> list[int]:
        """Return the indexes of the entries whose thinking Claude requires."""
        prompt = parse_request({"messages": self.entries}, "openai-chat").prompt
        index = claude.find_required_thinking(prompt.messages)
        return [] if index is None else [index]

    def decode_entries(self, entries: Sequence[Json]) -> list[AnyMessage]:
        """Return the messages for the fitted `entries`."""
        return [self._decode_entry(entry) for entry in entries]

    def _decode_entry(self, entry: Json) -> AnyMessage:
        index = entry.get(_INDEX_KEY)
        if index is not None and entry == self._entries_by_index[index]:
            return self._messages[index]
        [edited] = convert_to_messages([entry])
        if index is None:
            return cast("AnyMessage", edited)
        original = self._messages[index]
        updates: Json = {"content": edited.content}
        if thinking_blocks := _list_thinking_blocks(original):
            text_blocks = [{"type": "text", "text": edited.text}] if edited.text else []
            updates["content"] = thinking_blocks + (edited.content if isinstance(edited.content, list) else text_blocks)
        if isinstance(edited, AIMessage):
            updates["tool_calls"] = edited.tool_calls
        return original.model_copy(update=updates)


def remove_thinking(message: AnyMessage) -> AnyMessage:
    """Return `message` without Claude's thinking blocks, and with a placeholder if it has nothing else."""
    remainder = _drop_thinking_blocks(message)
    if remainder is message or remainder.content:
        return remainder
    return remainder.model_copy(update={"content": claude.THINKING_PLACEHOLDER})


def _is_thinking_block(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") in claude.THINKING_BLOCK_TYPES


def _list_thinking_blocks(message: AnyMessage) -> list[Any]:
    return list(filter(_is_thinking_block, message.content)) if isinstance(message.content, list) else []


def _drop_thinking_blocks(message: AnyMessage) -> AnyMessage:
    if not _list_thinking_blocks(message):
        return message
    return message.model_copy(update={"content": [block for block in message.content if not _is_thinking_block(block)]})
