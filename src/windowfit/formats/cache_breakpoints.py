"""Finds and writes the markers that end a cacheable prefix, in the formats that set them on content blocks.

A provider writes cache entries only at breakpoints, and never reads an entry that includes text which has changed.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from windowfit.formats.json_fields import Json

MAX_BREAKPOINTS = 4
_SHORT_TTLS = (None, "5m", "30m")


class CachePlan(NamedTuple):
    """The prefixes of a fitted request that later requests are expected to repeat."""

    includes_instructions: bool
    """Whether the tools and the instructions are one of those prefixes."""
    message_counts: Sequence[int]
    """The number of messages in each of the others."""


@dataclass(frozen=True, slots=True, kw_only=True)
class BreakpointSyntax:
    """How one format writes a breakpoint for one provider."""

    key: str
    default_value: Json
    roles: tuple[str, ...]
    """The roles of the messages, or the types of the items, that can have a breakpoint."""
    text_type: str = "text"
    other_block_types: tuple[str, ...] = ()
    """The types of the blocks, other than text, that can have a breakpoint."""

    def find_breakpoints(self, entries: Iterable[Any]) -> list[Any]:
        """Return the breakpoints of `entries`, which are messages, blocks or tools, and of their nested blocks."""
        breakpoints = []
        for entry in entries:
            if not isinstance(entry, dict):
                continue
            content = entry.get("content") or entry.get("output")
            if isinstance(content, list | tuple):
                breakpoints += self.find_breakpoints(content)
            if entry.get(self.key):
                breakpoints.append(entry[self.key])
        return breakpoints

    def find_message_breakpoints(self, messages: Sequence[Json]) -> list[Any]:
        """Return `find_breakpoints(messages)`, without visiting those that have only a role and a string."""
        return self.find_breakpoints(
            [message for message in messages if len(message) > 2 or type(message.get("content")) is not str]
        )

    def mark_content(self, content: Any, value: Any) -> list[Json] | None:
        """Return `content` as blocks that end in a breakpoint, or None if its last block cannot have one."""
        if isinstance(content, str):
            content = [{"type": self.text_type, "text": content}]
        if not content or not isinstance(content, list | tuple):
            return None
        *blocks, last_block = content
        has_text = last_block.get("type") == self.text_type and str(last_block.get("text") or "").strip()
        if not has_text and last_block.get("type") not in self.other_block_types:
            return None
        return [*blocks, {**last_block, self.key: last_block.get(self.key) or value}]

    def mark_prefix(self, messages: list[Json], end: int, value: Any) -> None:
        """Replace the last of `messages[:end]` that can have a breakpoint with a copy that has one."""
        for index in reversed(range(end)):
            message = messages[index]
            content_key = "content" if "role" in message else "output"
            if message.get("role", message.get("type")) in self.roles:
                blocks = self.mark_content(message.get(content_key), value)
                if blocks:
                    messages[index] = {**message, content_key: blocks}
                    return

    def mark_prefixes(self, messages: Sequence[Json], ends: Iterable[int]) -> list[Json]:
        """Return a copy of `messages` with a default breakpoint for each of `ends`."""
        marked_messages = list(messages)
        for end in ends:
            self.mark_prefix(marked_messages, end, dict(self.default_value))
        return marked_messages

    def copy_breakpoint(self, messages: list[Json], end: int, header: Sequence[Any], automatic_breakpoint: Any) -> None:
        """Copy the first breakpoint after `messages[:end]` to the end of that prefix, if the limit allows another.

        `header` has the tools and blocks that precede the messages. `automatic_breakpoint` is one that the provider
        sets on the last block.
        """
        later_breakpoints = self.find_breakpoints(messages[end:])
        if automatic_breakpoint:
            later_breakpoints.append(automatic_breakpoint)
        earlier_breakpoints = self.find_breakpoints([*header, *messages[:end]])
        if later_breakpoints and len(earlier_breakpoints) + len(later_breakpoints) < MAX_BREAKPOINTS:
            self.mark_prefix(messages, end, later_breakpoints[0])


def has_long_ttl(breakpoints: Iterable[Any]) -> bool:
    """Return whether any of `breakpoints` has a TTL of an hour or more."""
    return any(isinstance(value, dict) and value.get("ttl") not in _SHORT_TTLS for value in breakpoints)
