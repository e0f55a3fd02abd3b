"""A model of a provider's prompt cache: any prefix of whole messages that was sent earlier is a hit."""

from collections.abc import Hashable
from dataclasses import replace

from windowfit.counting import TokenCounter
from windowfit.messages import Media, Opaque, Part, Prompt, Reasoning, ToolCall, ToolResult

_MIN_CACHED_TOKENS = 1024
"""OpenAI and Anthropic cache no shorter prefix."""


class PromptCache:
    """The prefixes of one transcript's requests. No entry expires.

    Each request starts with `unlogged_tokens` that never change.
    """

    def __init__(self, unlogged_tokens: int) -> None:
        self._unlogged_tokens = unlogged_tokens
        self._prefix_hashes: set[int] = set()

    def add_prompt(self, prompt: Prompt, model: str | None, counter: TokenCounter) -> int:
        """Add the prefixes of `prompt`, and return the tokens of the longest one that was already present."""
        tools = tuple((tool.name, tool.description) for tool in prompt.tools)
        segments: list[Hashable] = [model, tools, prompt.instructions]
        header_count = len(segments)
        segments += [(message.role, *map(_get_part_key, message.parts)) for message in prompt.messages]

        hit_count = 0
        prefix_hash = 0
        for segment in segments:
            prefix_hash = hash((prefix_hash, segment))
            if prefix_hash in self._prefix_hashes:
                hit_count += 1
            self._prefix_hashes.add(prefix_hash)
        if not hit_count:
            return 0

        cached_tokens = self._unlogged_tokens
        if hit_count >= header_count - 1:
            prefix = replace(
                prompt,
                instructions=prompt.instructions if hit_count >= header_count else (),
                messages=prompt.messages[: max(hit_count - header_count, 0)],
            )
            cached_tokens += counter.count_prompt(prefix).tokens
        return cached_tokens if cached_tokens >= _MIN_CACHED_TOKENS else 0


def _get_part_key(part: Part) -> Hashable:
    match part:
        case ToolCall():
            return part.id, part.name, part.arguments
        case ToolResult():
            return part.call_id, *map(_get_part_key, part.content)
        case Media():
            return part.kind, part.data
        case Opaque() | Reasoning():
            return part.text
    return part
