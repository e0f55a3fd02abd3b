"""The definition of the tool. It never changes, so it does not disturb the cached prefix."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from windowfit.budget import Budget
from windowfit.formats.base import ParsedRequest
from windowfit.messages import Prompt

EXPAND_TOOL_NAME = "expand_context"

_DESCRIPTION = (
    "Read text that was omitted from this request to save space. Give the ref that a marker shows, or a query. "
    "The refs `documents` and `tools` list the omitted ones. Use it only if you need something that is missing."
)
_PARAMETERS = {
    "type": "object",
    "properties": {
        "ref": {"type": "string", "description": "Such as m12 or m3-40."},
        "query": {"type": "string", "description": "Exact text or keywords."},
        "page": {"type": "integer"},
    },
}


@dataclass(frozen=True, slots=True)
class ExpansionSource:
    """What a fit was given, and so all that the tool can reach."""

    request: ParsedRequest
    budget: Budget
    documents: Iterable[Any]
    is_tool_added: bool


def has_expand_tool(prompt: Prompt) -> bool:
    """Return whether `prompt` has this tool, and not merely one of the caller's with the same name."""
    return any(tool.name == EXPAND_TOOL_NAME and tool.description == _DESCRIPTION for tool in prompt.tools)


def add_expand_tool(request: ParsedRequest) -> ParsedRequest | None:
    """Return `request` with the tool, or None if the request has a tool of that name or could not call it."""
    if any(tool.name == EXPAND_TOOL_NAME for tool in request.prompt.tools):
        return None
    return request.with_function(EXPAND_TOOL_NAME, _DESCRIPTION, _PARAMETERS)
