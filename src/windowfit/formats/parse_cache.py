"""Reuses parsed messages. A client resends the whole conversation on every turn, so most messages are not new."""

import marshal
from collections.abc import Callable
from typing import Any

from windowfit.cache import BoundedCache
from windowfit.formats.json_fields import Json, MalformedField, parse_list
from windowfit.messages import CACHE_BATCH_SIZE, MAX_ITEMS, Message

type MessageParser = Callable[[Json], Message]
type MessageListParser = Callable[[Any, str, MessageParser], list[Message]]
"""A function with the signature and the result of `parse_list`."""
type _BatchKey = tuple[MessageParser, bytes]

_MESSAGE_OVERHEAD_BYTES = 300


def _get_batch_size(key: _BatchKey, messages: list[Message]) -> int:
    # Texts and attachments are held twice: serialized in the key, and as strings in the messages.
    _, serialized_batch = key
    return 2 * len(serialized_batch) + _MESSAGE_OVERHEAD_BYTES * len(messages)


_parsed_batches: BoundedCache[_BatchKey, list[Message]] = BoundedCache(_get_batch_size)


def parse_messages_cached(raw_messages: Any, path: str, parse_message: MessageParser) -> list[Message]:
    """Parse `raw_messages` like `parse_list`, but return the same objects for a batch that was parsed before.

    Other caches are keyed by the identity of those objects.
    """
    if type(raw_messages) is not list or not CACHE_BATCH_SIZE <= len(raw_messages) <= MAX_ITEMS:
        return parse_list(raw_messages, path, parse_message)
    batched_count = len(raw_messages) - len(raw_messages) % CACHE_BATCH_SIZE
    messages: list[Message] = []
    try:
        for start in range(0, batched_count, CACHE_BATCH_SIZE):
            batch = raw_messages[start : start + CACHE_BATCH_SIZE]
            key = parse_message, marshal.dumps(batch)
            parsed_batch = _parsed_batches.get_cached(key)
            if parsed_batch is None:
                parsed_batch = _parsed_batches.put(key, parse_list(batch, path, parse_message))
            messages += parsed_batch
        return messages + parse_list(raw_messages[batched_count:], path, parse_message)
    except ValueError, MalformedField:
        # `marshal` rejects SDK objects, and the path in an error needs an index into the whole list.
        return parse_list(raw_messages, path, parse_message)


def create_reusing_parser(messages_by_id: dict[int, Message]) -> MessageListParser:
    """Return a parser for an edited request. `messages_by_id` maps the `id` of each unchanged message to its result."""

    def parse_messages(raw_messages: Any, path: str, parse_message: MessageParser) -> list[Message]:
        return [messages_by_id.get(id(message)) or parse_message(message) for message in raw_messages]

    return parse_messages
