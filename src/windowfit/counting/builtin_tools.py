"""The hidden instructions that a provider adds for each kind of tool that it defines."""

import re
from typing import NamedTuple


class HiddenInstructions(NamedTuple):
    tokens: float
    margin_tokens: float
    """What the upper bound adds to `tokens`."""
    note: str = ""
    """A template for the report's note. `{kind}` stands for the kind of the tool."""


_ASSUMED_SIZE_NOTE = "The provider adds hidden instructions for the tool {kind!r}, of unknown size."
_SINGLE_FUNCTION = HiddenInstructions(300, 500, _ASSUMED_SIZE_NOTE)
"""A tool that amounts to one function. The published sizes of such tools are 245 and 700 tokens."""
_TOOLSET = HiddenInstructions(500, 4000, _ASSUMED_SIZE_NOTE)
"""A tool that has many commands, or rules for its use."""
_UNKNOWN = _TOOLSET._replace(note="The tool type {kind!r} has no counting rule, so its size is assumed.")

# Only Anthropic publishes sizes, and only for these tools.
_PUBLISHED_CLAUDE_TOKENS = {"bash": 245, "text_editor": 700, "computer": 1235}
_SINGLE_FUNCTION_KINDS = (
    "advisor",
    "apply_patch",
    "bash",
    "clock",
    "local_shell",
    "shell",
    "text_editor",
    "tool_search",
    "tool_search_tool_bm25",
    "tool_search_tool_regex",
    "video_read",
    "wait",
    "web_fetch",
)
_TOOLSET_KINDS = (
    "browser_toolset",
    "code_execution",
    "code_interpreter",
    "computer",
    "computer_toolset",
    "computer_use_preview",
    "file_search",
    "image_generation",
    "mcp",
    "mcp_toolset",
    "memory",
    "programmatic_tool_calling",
    "web_search",
    "web_search_preview",
)
_INSTRUCTIONS_BY_KIND = {
    "custom": HiddenInstructions(0, 0),
    **dict.fromkeys(_SINGLE_FUNCTION_KINDS, _SINGLE_FUNCTION),
    **dict.fromkeys(_TOOLSET_KINDS, _TOOLSET),
}
_DATE_SUFFIX = re.compile(r"_\d{4}_?\d\d_?\d\d$")


def get_hidden_instructions(kind: str, is_claude: bool) -> HiddenInstructions:
    """Return the size of the instructions for a tool of `kind`, which may end in a version date."""
    undated_kind = _DATE_SUFFIX.sub("", kind)
    if is_claude and (tokens := _PUBLISHED_CLAUDE_TOKENS.get(undated_kind)):
        return HiddenInstructions(tokens, tokens / 2)
    return _INSTRUCTIONS_BY_KIND.get(undated_kind, _UNKNOWN)
