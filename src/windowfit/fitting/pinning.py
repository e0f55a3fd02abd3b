"""Resolves what `keep`, `keep_results` and `keep_tools` pin."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from windowfit.errors import InvalidInput
from windowfit.formats.base import ParsedRequest
from windowfit.messages import Message, ToolCall, ToolResult
from windowfit.options import FitOptions


def match_tool_names(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    """Return the `names` that equal one of `patterns` or match it as a glob pattern, in any letter case."""
    patterns = [pattern.lower() for pattern in patterns]
    return {
        name
        for name in set(names)
        if any(name.lower() == pattern or fnmatchcase(name.lower(), pattern) for pattern in patterns)
    }


def find_kept_results(messages: Sequence[Message], patterns: Sequence[str]) -> list[int]:
    """Return the indexes of the messages that hold a result of a tool whose name matches `patterns`."""
    if not patterns:
        return []
    names_by_call_id: dict[str | None, str] = {}
    results: list[tuple[int, str]] = []
    for index, message in enumerate(messages):
        for part in message.parts:
            if isinstance(part, ToolCall):
                names_by_call_id[part.id] = part.name
            elif isinstance(part, ToolResult) and (name := part.name or names_by_call_id.get(part.call_id)):
                results.append((index, name))
    kept_names = match_tool_names((name for _, name in results), patterns)
    return list(dict.fromkeys(index for index, name in results if name in kept_names))


def resolve_kept_indexes(request: ParsedRequest, options: FitOptions) -> list[int]:
    """Return the indexes of the messages that `keep` pins."""
    if callable(options.keep):
        return [index for index, message in enumerate(request.raw_messages) if options.keep(message)]
    message_count = len(request.raw_messages)
    indexes = [options.keep] if isinstance(options.keep, int | str) else list(options.keep)
    for position, index in enumerate(indexes):
        if type(index) is not int or not -message_count <= index < message_count:
            raise InvalidInput(
                f"keep[{position}] is {index!r:.40}, which is not an index into the {message_count} entries of "
                f"`{request.format.messages_key}`."
            )
    return [int(index) % message_count for index in indexes]
