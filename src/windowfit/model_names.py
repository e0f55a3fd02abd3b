"""Recognises the vendor and the version in a model name."""

import re
from dataclasses import dataclass

_CLAUDE_VERSION = re.compile(
    r"""
    (?=claude|opus|sonnet|haiku|fable|mythos|instant)
    (?P<vendor>claude-)?
    (?:(?P<tier>opus|sonnet|haiku|fable|mythos)-|(?P<instant>instant-))?
    (?<=-)(?P<v>v)?
    (?P<major>\d\d?)(?!\d)                 # More digits are a date.
    (?:[.-](?P<minor>\d\d?)(?![\dbk]))?    # `8b` and `32k` are sizes.
    """,
    re.VERBOSE,
)
# Open models whose name can include that of their teacher model, such as `qwen3-claude-4-distill`.
DISTILLED_PATTERN = r"distill|gguf|qwen|gemma|llama-?\d"
_OPENAI_NAME = re.compile(
    r"(?:(?:openai|azure)/)?(?:ft:)?(?:gpt-(?!oss|j|neo|2)|o[1-9]|chatgpt|chat-latest|codex-mini)"
)
# From gpt-5.6. The aliases without a version refer to such models.
_BREAKPOINT_GPT_NAME = re.compile(r"(?<![a-z])gpt-(?:5[.-](?:[6-9]|[1-9]\d)(?!\d)|[6-9](?![\db])|daybreak)")


@dataclass(frozen=True, slots=True)
class ClaudeVersion:
    """The version that the name of a Claude model states."""

    number: tuple[int, int]
    """The major and minor version. The minor version is 0 if the name has none."""
    tier: str | None
    """The tier that precedes the version: `opus` in `claude-opus-4-5`, but None in `claude-3-opus`."""
    is_canonical: bool
    """Whether the name has the form `claude-[tier-]version`, unlike `sonnet-4`, `claude-v2` and `claude-instant-1`."""


def parse_claude_version(model: str | None) -> ClaudeVersion | None:
    """Return the first Claude version in `model`, or None if it has none. Case, prefixes and suffixes are ignored."""
    match = _CLAUDE_VERSION.search((model or "").lower())
    if match is None:
        return None
    return ClaudeVersion(
        number=(int(match["major"]), int(match["minor"] or 0)),
        tier=match["tier"],
        is_canonical=bool(match["vendor"]) and not match["instant"] and not match["v"],
    )


def is_claude(model: str | None) -> bool:
    """Return whether `model` names one of Anthropic's models, at any host."""
    name = (model or "").lower()
    return ("claude" in name or parse_claude_version(name) is not None) and not re.search(DISTILLED_PATTERN, name)


def is_openai_hosted(model: str | None) -> bool:
    """Return whether `model` is a name that only OpenAI and Azure serve."""
    return _OPENAI_NAME.match((model or "").lower()) is not None


def is_gpt_with_breakpoints(model: str | None) -> bool:
    """Return whether `model` is a GPT that caches only at breakpoints, and not at every prefix."""
    name = (model or "").lower()
    return _BREAKPOINT_GPT_NAME.search(name) is not None and not re.search(DISTILLED_PATTERN, name)
