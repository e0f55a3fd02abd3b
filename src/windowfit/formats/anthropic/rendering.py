"""Adjusts parsed messages to what the server shows the model, which depends on the other messages and on the tools.

Each function replaces entries of `messages` in place. Applying it to its own result changes nothing.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from windowfit.cache import BoundedCache, get_deep_size
from windowfit.formats.json_fields import Json, encode_compact, select_fields
from windowfit.messages import Media, Message, Opaque, Part, Role, Tool, ToolCall, ToolResult

_REFERENCED_TOOL_NAME = re.compile(r'"(?:tool_)?name":"([^"]+)"')
_DEFINITION_KEYS = ("name", "description", "input_schema", "input_examples")
_ROLES: tuple[Role, ...] = ("system", "user", "assistant", "tool")
_COMPACTED_MESSAGES = {role: Message(role, (), is_rendered=False) for role in _ROLES}
# A system message would be kept as an instruction. As the start of the reply that follows it, it goes with that reply.
_CLEARED_MESSAGE = Message("assistant", (Opaque("cleared_system_message", ""),), is_rendered=False)
_MAX_TURN_MESSAGES = 8
"""A call and its last result are kept or dropped together if at most this many messages separate them."""


def _get_entry_size(key: tuple[Message, str, tuple[str, ...]], message: Message) -> int:
    return get_deep_size(key) + 2 * len(repr(message))


# Other caches are keyed by the identity of messages, so the same adjustment must give the same object.
_adjusted_messages: BoundedCache[tuple[Message, str, tuple[str, ...]], Message] = BoundedCache(_get_entry_size)


def iterate_opaque_blocks(messages: Sequence[Message]) -> Iterator[tuple[int, Opaque]]:
    """Yield each opaque block, including those in tool results, with the index of its message."""
    for index, message in enumerate(messages):
        for part in message.parts:
            if isinstance(part, ToolResult):
                yield from ((index, block) for block in part.content if isinstance(block, Opaque))
            elif isinstance(part, Opaque):
                yield index, part


def list_referenced_tools(block: Opaque) -> list[str]:
    """Return the names in the `tool_reference` objects of `block`."""
    return _REFERENCED_TOOL_NAME.findall(block.text) if "tool_reference" in block.text else []


def hide_compacted_messages(messages: list[Message], compaction_index: int) -> None:
    """The server ignores everything before a compaction block."""
    for index in range(compaction_index):
        messages[index] = _COMPACTED_MESSAGES[messages[index].role]


def hide_cleared_messages(messages: list[Message], raw_messages: Sequence[Json]) -> None:
    """The server omits a system message with `clear_at` once a user message follows it."""
    last_user_index = next((i for i in reversed(range(len(messages))) if raw_messages[i]["role"] == "user"), 0)
    for index in [index for index in range(last_user_index) if messages[index].role == "system"]:
        raw_message = raw_messages[index]
        if raw_message.get("clear_at") == "next_user_message":
            has_only_text = all(isinstance(part, str) for part in messages[index].parts)
            if has_only_text and not raw_message.get("output_config"):
                messages[index] = _CLEARED_MESSAGE


def expand_tool_references(messages: list[Message], indexes: Sequence[int], tools: Sequence[Tool]) -> None:
    """The server replaces each reference to a deferred tool in `messages[index]` with the tool's definition."""
    deferred_tools = {tool.name: tool for tool in tools if tool.is_deferred}

    def list_definitions(block: Opaque) -> tuple[str, ...]:
        names = () if block.kind == "tool_removal" else list_referenced_tools(block)
        sources = [dict(deferred_tools[name].source) for name in names if name in deferred_tools]
        return tuple(encode_compact(select_fields(source, _DEFINITION_KEYS)) for source in sources)

    def expand_block[T](block: T) -> T | Opaque:
        if not isinstance(block, Opaque):
            return block
        attachments = [part for part in block.embedded_parts if isinstance(part, Media)]
        return replace(block, embedded_parts=(*attachments, *list_definitions(block)))

    def expand_part(part: Part) -> Part:
        if isinstance(part, ToolResult):
            return replace(part, content=tuple(map(expand_block, part.content)))
        return expand_block(part)

    for index in indexes:
        message = messages[index]
        definitions = [text for _, block in iterate_opaque_blocks([message]) for text in list_definitions(block)]
        if definitions:
            key = message, "definitions", tuple(definitions)
            messages[index] = _adjusted_messages.get_cached(key) or _adjusted_messages.put(
                key, replace(message, parts=tuple(map(expand_part, message.parts)))
            )


@dataclass(slots=True)
class _AsyncCall:
    """A call whose first result has the status `running`."""

    result_indexes: list[int]
    is_running: bool = True


def detach_async_results(messages: list[Message], raw_messages: Sequence[Json]) -> list[int]:
    """Unlink the later results of long-running calls, and return the indexes of the messages to pin instead.

    A call and its results form one turn with all the messages between them, and no part of a turn can be dropped.
    """
    pinned_indexes = []
    for call_id, call in _find_async_calls(raw_messages).items():
        first_index, *later_indexes = call.result_indexes
        last_index = call.result_indexes[-1]
        if not call.is_running and last_index - first_index <= _MAX_TURN_MESSAGES:
            continue
        pinned_indexes += [first_index, last_index]
        parts = messages[first_index - 1].parts
        name = next((part.name for part in parts if isinstance(part, ToolCall) and part.id == call_id), None)
        for index in later_indexes:
            messages[index] = _detach_result(messages[index], call_id, name)
    return pinned_indexes


def _find_async_calls(raw_messages: Sequence[Json]) -> dict[str, _AsyncCall]:
    calls: dict[str, _AsyncCall] = {}
    for index, message in enumerate(raw_messages):
        content = message.get("content")
        for block in () if isinstance(content, str) else content or ():
            if block.get("type") != "tool_result":
                continue
            call_id = block.get("tool_use_id") or ""
            is_running = block.get("status") == "running"
            if call_id in calls:
                calls[call_id].result_indexes.append(index)
                calls[call_id].is_running = is_running
            elif is_running:
                calls[call_id] = _AsyncCall([index])
    return calls


def _detach_result(message: Message, call_id: str, tool_name: str | None) -> Message:
    key = message, "detached", (call_id, tool_name or "")
    parts = tuple(
        ToolResult(None, tool_name, part.content) if isinstance(part, ToolResult) and part.call_id == call_id else part
        for part in message.parts
    )
    return _adjusted_messages.get_cached(key) or _adjusted_messages.put(key, replace(message, parts=parts))
