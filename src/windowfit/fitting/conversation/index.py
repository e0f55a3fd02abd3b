"""One pass over the messages, for their byte offsets and their grouping into turns. The next request extends it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from windowfit.cache import MemoizingCache
from windowfit.messages import CACHE_BATCH_SIZE, Media, Message, Opaque, Part, Reasoning, ToolCall, ToolResult

_FRAMING_BYTES = 16
_ATTACHMENT_TEXT_BYTES = 3000
"""An attachment counts as this much text when cuts are spaced."""
_MESSAGE_OBJECT_BYTES = 300


@dataclass(slots=True)
class MessageIndex:
    """Positions and sizes of a list of messages."""

    offsets: list[int] = field(default_factory=lambda: [0])
    """The bytes of text before each message, followed by the total."""
    turn_starts: list[int] = field(default_factory=list)
    system_indexes: list[int] = field(default_factory=list)
    result_sizes: dict[int, int] = field(default_factory=dict)
    """The size in bytes of each message that holds tool results."""
    call_indexes: dict[str | None, int] = field(default_factory=dict)
    """For each call id, the latest message that has it."""
    answered_ids: set[str] = field(default_factory=set)
    """The ids whose latest call has a result."""
    late_results: list[tuple[int, int]] = field(default_factory=list)
    """(message, message of the call) for each further result of a call that was still running at its first."""
    block_indexes: list[int] = field(default_factory=list)
    """The messages that hold an attachment or an opaque block, directly or in a tool result."""
    continuation_index: int = -1
    """The message that continues the current turn if it is an assistant message too."""
    binary_bytes: int = 0
    """Attachments and encrypted reasoning, which `offsets` does not measure."""

    @property
    def retained_bytes(self) -> int:
        """The memory that a reference to the indexed messages keeps alive."""
        return self.offsets[-1] + self.binary_bytes + _MESSAGE_OBJECT_BYTES * len(self.offsets)


def index_messages(messages: Sequence[Message]) -> MessageIndex:
    """Return a new index of `messages`. The index of their whole batches comes from the cache."""
    cached_count = len(messages) - len(messages) % CACHE_BATCH_SIZE
    return _extend_index(_indexes[tuple(messages[:cached_count])], messages)


def get_byte_size(part: Part) -> int:
    """Return the approximate size of `part` in bytes of UTF-8 text."""
    if isinstance(part, str):
        return len(part) if part.isascii() else len(part.encode("utf-8", "replace"))
    if type(part) is ToolResult:
        return get_byte_size(part.content[0]) if len(part.content) == 1 else sum(map(get_byte_size, part.content))
    if type(part) is ToolCall:
        return len(part.name) + get_byte_size(part.arguments)
    return get_byte_size(part.text) if isinstance(part, Opaque | Reasoning) else _ATTACHMENT_TEXT_BYTES


def _get_binary_size(part: Part) -> int:
    if type(part) is ToolResult:
        return sum([_get_binary_size(item) for item in part.content if type(item) is not str])
    if type(part) is Opaque:
        return sum([len(item.data or "") for item in part.embedded_parts if type(item) is Media])
    if type(part) is Media:
        return len(part.data or "")
    return len(part.encrypted_content) if type(part) is Reasoning else 0


def _has_block(part: Part) -> bool:
    if type(part) is ToolResult:
        return any(type(item) is not str for item in part.content)
    return isinstance(part, Media | Opaque)


def _extend_index(earlier: MessageIndex, messages: Sequence[Message]) -> MessageIndex:
    """Return a copy of `earlier`, which indexes a prefix of `messages`, extended to all of them."""
    index = MessageIndex(
        earlier.offsets.copy(),
        earlier.turn_starts.copy(),
        earlier.system_indexes.copy(),
        earlier.result_sizes.copy(),
        earlier.call_indexes.copy(),
        earlier.answered_ids.copy(),
        earlier.late_results.copy(),
        earlier.block_indexes.copy(),
        earlier.continuation_index,
        earlier.binary_bytes,
    )
    offsets, turn_starts = index.offsets, index.turn_starts
    total_bytes = offsets[-1]
    indexed_count = len(offsets) - 1
    for position, message in enumerate(messages[indexed_count:], indexed_count):
        parts = message.parts
        turn_starts.append(position)
        is_plain = len(parts) == 1 and position != index.continuation_index and message.role != "system"
        if is_plain and type(text := parts[0]) is str:
            total_bytes += _FRAMING_BYTES + (len(text) if text.isascii() else get_byte_size(text))
        else:
            total_bytes += _index_message(index, messages, position)
        offsets.append(total_bytes)
    return index


def _index_message(index: MessageIndex, messages: Sequence[Message], position: int) -> int:
    """Join `messages[position]` to the turn that it belongs to, and return its size in bytes."""
    message, turn_starts = messages[position], index.turn_starts
    if message.role == "system":
        index.system_indexes.append(position)
    elif message.role == "assistant" and position == index.continuation_index:
        turn_starts.pop()
    size = _FRAMING_BYTES
    is_text_only = True
    for part in message.parts:
        size += get_byte_size(part)
        if type(part) is str:
            continue
        is_text_only = False
        if type(part) is ToolCall:
            index.call_indexes[part.id] = position
            index.answered_ids.discard(part.id or "")
            continue
        index.binary_bytes += _get_binary_size(part)
        if _has_block(part) and index.block_indexes[-1:] != [position]:
            index.block_indexes.append(position)
        if type(part) is ToolResult:
            call_position = _find_call(index, messages, position, part)
            if part.call_id in index.answered_ids and call_position is not None:
                index.late_results.append((position, call_position))
                call_position = _find_preceding_step(messages, position)
            elif part.call_id:
                index.answered_ids.add(part.call_id)
            while call_position is not None and turn_starts[-1] > call_position:
                turn_starts.pop()
            index.result_sizes[position] = size
    if message.role == "assistant" and (not is_text_only or turn_starts[-1] != position):
        index.continuation_index = position + 1
    return size


def _find_call(index: MessageIndex, messages: Sequence[Message], position: int, result: ToolResult) -> int | None:
    """Ids are reused and may be absent, so a result belongs to the nearest message that can hold its call."""
    if result.call_id and result.call_id in index.call_indexes:
        return index.call_indexes[result.call_id]
    return _find_preceding_step(messages, position)


def _find_preceding_step(messages: Sequence[Message], position: int) -> int | None:
    if position and messages[position].role != "assistant" and messages[position - 1].role in ("assistant", "tool"):
        return position - 1
    return None


def _build_index(messages: tuple[Message, ...]) -> MessageIndex:
    return _extend_index(_indexes.get_cached(messages[:-CACHE_BATCH_SIZE]) or MessageIndex(), messages)


_indexes: MemoizingCache[tuple[Message, ...], MessageIndex] = MemoizingCache(
    _build_index, lambda _, index: index.retained_bytes
)
