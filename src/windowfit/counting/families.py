"""Maps a model name to its family, which determines how requests are counted.

Patterns are searched for in the name, so prefixes, regions, dates and fine-tuning suffixes need no parsing. A version
newer than any listed is counted like the newest. Unlike a context window, a count has a conservative default for an
unrecognised name.
"""

import re
from dataclasses import dataclass
from typing import Literal

from windowfit.counting import media_rates, overheads
from windowfit.counting.media_rates import MediaRates
from windowfit.counting.overheads import Overheads
from windowfit.messages import Api
from windowfit.model_names import DISTILLED_PATTERN, parse_claude_version


@dataclass(frozen=True, slots=True)
class ModelFamily:
    """The counting parameters that a group of models shares."""

    vocabulary: str
    """The name of a packaged vocabulary or cost table."""
    overheads: Overheads
    media_rates: MediaRates
    tool_layout: Literal["json", "outline", "gpt-4", "gpt-5"] = "json"
    """How tool definitions are rendered for the model."""
    is_verified: bool = False
    """Whether plain text messages are known to be counted exactly."""


_UNKNOWN_FAMILY = ModelFamily("unknown", overheads.OPEN_MODEL, media_rates.UNKNOWN)
# Mistral's models with the Tekken tokenizer. Its earlier models have a small vocabulary, which `unknown` covers.
_TEKKEN_PATTERN = (
    "(?:mistral-(?:small|medium|large|nemo)|(?:mini|magi|dev|code)stral|pixtral)(?!.*-(?:2312|240[2579]|2411))"
)
_FAMILIES_BY_PATTERN = {
    "gpt-oss": ModelFamily("o200k_base", overheads.GPT_OSS, media_rates.UNKNOWN),
    "gemma": ModelFamily("gemini", overheads.OPEN_MODEL, media_rates.UNKNOWN),
    "qwen|qwq": ModelFamily("qwen", overheads.OPEN_MODEL, media_rates.QWEN),
    r"(?<!o)llama-?v?[3-9](?![\db])": ModelFamily("llama", overheads.LLAMA, media_rates.UNKNOWN),
    "deepseek(?!-coder|-llm)": ModelFamily("deepseek", overheads.DEEPSEEK, media_rates.UNKNOWN),
    _TEKKEN_PATTERN: ModelFamily("mistral", overheads.MISTRAL, media_rates.UNKNOWN),
    "grok": ModelFamily("unknown", overheads.GROK, media_rates.UNKNOWN),
}
# OpenAI models whose framing differs, or has not been observed.
_UNVERIFIED_PATTERN = "o1-[mp]|search|audio|realtime|computer|instruct|0301"
_O_SERIES_PATTERN = r"(?:^|[/:.])(?:o[134]|codex-mini)(?![a-z\d])"
_GPT_PATTERN = r"(?<![a-z])(?:chat)?gpt-(?:[3-9](?![\db])|audio|realtime)|computer-use"
_VERSION_PATTERN = r"(?P<major>\d)(?:[.-](?P<minor>\d\d?)(?![\dbk]))?"
_NEWEST_VERSION = (99, 0)
# The version by which `gpt-audio`, `gpt-realtime` and `computer-use` are counted.
_UNNUMBERED_GPT_VERSION = (4, 1)


def resolve_family(model: str | None, api: Api) -> ModelFamily:
    """Return the family of `model`. Without a name, the `anthropic` and `gemini` formats imply their newest model."""
    name = (model or "").lower()
    if not re.search(DISTILLED_PATTERN, name):
        if re.search("claude|fable|mythos", name) or (not name and api == "anthropic"):
            return _resolve_claude_family(name)
        if "gemini" in name or (not name and api == "gemini"):
            return _resolve_gemini_family(name)
        if family := _resolve_openai_family(name, api):
            return family
    for pattern, family in _FAMILIES_BY_PATTERN.items():
        if re.search(pattern, name):
            return family
    return _UNKNOWN_FAMILY


def _parse_version(name: str, prefix: str, default: tuple[int, int]) -> tuple[int, int]:
    """Return the major and minor version that follows `prefix` in `name`, or `default`."""
    match = re.search(prefix + _VERSION_PATTERN, name)
    return (int(match["major"]), int(match["minor"] or 0)) if match else default


def _resolve_claude_family(name: str) -> ModelFamily:
    claude_version = parse_claude_version(name)
    version = claude_version.number if claude_version else _NEWEST_VERSION
    if version >= (4, 7):
        return ModelFamily("claude-4.7", overheads.CLAUDE_4_7, media_rates.CLAUDE_4_7)
    if version >= (4, 5):
        model_overheads = overheads.CLAUDE_4_6 if version == (4, 6) or "opus" in name else overheads.CLAUDE_4_5
    elif version >= (3, 7) or (version == (3, 5) and "sonnet" in name):
        model_overheads = overheads.CLAUDE_4
    else:
        model_overheads = overheads.CLAUDE_3_OPUS if "opus" in name else overheads.CLAUDE_3
    return ModelFamily("claude-3", model_overheads, media_rates.CLAUDE)


def _resolve_gemini_family(name: str) -> ModelFamily:
    version = _parse_version(name, "gemini-", default=_NEWEST_VERSION)
    if version >= (3, 5):
        return ModelFamily("gemini", overheads.GEMINI_3_5, media_rates.GEMINI_3, tool_layout="outline")
    if version >= (3, 0):
        return ModelFamily("gemini", overheads.GEMINI_3, media_rates.GEMINI_3, tool_layout="outline")
    if version >= (2, 5):
        return ModelFamily("gemini", overheads.GEMINI_2_5, media_rates.GEMINI_2_5, tool_layout="outline")
    return ModelFamily("gemini", overheads.GEMINI_2, media_rates.GEMINI_2, tool_layout="outline")


def _resolve_openai_family(name: str, api: Api) -> ModelFamily | None:
    """Return the family of an OpenAI model, or None if `name` is not one."""
    name = name.replace("gpt-35", "gpt-3.5")  # Azure's spelling.
    is_responses = api == "openai-responses"
    is_verified = api.startswith("openai") and not re.search(_UNVERIFIED_PATTERN, name)
    if re.search(_O_SERIES_PATTERN, name):
        return ModelFamily(
            vocabulary="o200k_base",
            overheads=overheads.O_SERIES_RESPONSES if is_responses else overheads.O_SERIES,
            media_rates=media_rates.get_openai_rates(name, version=(4, 0)),
            tool_layout="gpt-4",
            is_verified=is_verified,
        )
    if not re.search(_GPT_PATTERN, name):
        return None
    version = _parse_version(name, "gpt-", default=_UNNUMBERED_GPT_VERSION)
    return ModelFamily(
        vocabulary="o200k_base" if version > (4, 0) or "gpt-4o" in name else "cl100k_base",
        overheads=_get_gpt_overheads(version, is_responses),
        media_rates=media_rates.get_openai_rates(name, version),
        tool_layout="gpt-5" if version >= (5, 0) else "gpt-4",
        is_verified=is_verified and version <= (5, 6),
    )


def _get_gpt_overheads(version: tuple[int, int], is_responses: bool) -> Overheads:
    if not is_responses:
        return overheads.GPT_5 if version >= (5, 0) else overheads.GPT_4
    if version >= (5, 6):
        return overheads.GPT_5_6_RESPONSES
    if version >= (5, 4):
        return overheads.GPT_5_4_RESPONSES
    if version >= (5, 0):
        return overheads.GPT_5_RESPONSES
    return overheads.GPT_4_RESPONSES
