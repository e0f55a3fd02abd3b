"""Finds the tools that an agent needs whatever the question says: its client's own, and those that it has called.

"Fix the leak" matches no word in the description of a shell or an editor, so relevance alone would drop them.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, takewhile

from windowfit.messages import Message, Tool, ToolCall

_NAME_SEPARATOR = re.compile(r"[_\-./:]")
_NAMESPACE_SEPARATOR = "__"
"""Clients join the name of an MCP server and that of its tool with this."""
_MIN_FAMILY_SIZE = 5
"""This many tools with the same first word in their names were added together."""
_MIN_BULK_TOOLS = 20
_MAX_OWN_TOOLS = 40


def find_own_tools(tools: Sequence[Tool]) -> list[int]:
    """Return the indexes of the few tools outside any family, if most tools are in one. Otherwise return none."""
    prefixes = [_NAME_SEPARATOR.split(tool.name, maxsplit=1)[0].lower() for tool in tools]
    family_sizes = Counter(prefixes)
    own_indexes = [
        index
        for index, (tool, prefix) in enumerate(zip(tools, prefixes, strict=True))
        if family_sizes[prefix] < _MIN_FAMILY_SIZE and _NAMESPACE_SEPARATOR not in tool.name
    ]
    bulk_count = len(tools) - len(own_indexes)
    is_distinct = len(own_indexes) <= _MAX_OWN_TOOLS and bulk_count >= max(len(own_indexes), _MIN_BULK_TOOLS)
    return own_indexes if is_distinct else []


def find_leading_tools(token_counts: Sequence[int], max_tokens: int) -> list[int]:
    """Return the indexes of the first tools, up to `max_tokens`. Clients list their own tools before added ones."""
    totals = takewhile(lambda total: total <= max_tokens, accumulate(token_counts[:_MAX_OWN_TOOLS]))
    return [index for index, _ in enumerate(totals)]


def find_called_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
    """Return the indexes of the `tools` that `messages` call, the most recently called first."""
    names = dict.fromkeys(
        part.name for message in reversed(messages) for part in message.parts if type(part) is ToolCall
    )
    indexes_by_name = {tool.name: index for index, tool in enumerate(tools)}
    return [indexes_by_name[name] for name in names if name in indexes_by_name]
