"""The tokens that providers add around the text. They are inferred from billed requests; see docs/counting.md."""

from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True, slots=True)
class Overheads:
    """The overheads of one model family, in tokens unless the name gives another unit.

    The estimate is linear in the fields from `base` to `encrypted_rate`, which lets scripts/check_counts.py refit them.
    The upper bound is the estimate times `error_factor`, plus each margin that applies.
    """

    base: float = 0
    """Once per request: the opening of the reply, and any hidden instructions."""
    system: float = 0
    """Per system message. `user` and `assistant` are the same for the other roles."""
    user: float = 0
    assistant: float = 0
    thinking: float = 0
    """Once, if thinking is enabled."""
    preamble: float = 0
    """Once, if the request has tools."""
    forced_call: float = 0
    """Once, if `tool_choice` requires a call."""
    definition: float = 0
    """Per tool definition."""
    schema_property: float = 0
    """Per property of a definition in the outline layout."""
    nested_object: float = 0
    """Per nested object of a definition in the outline layout."""
    call: float = 0
    """Per tool call."""
    stored_call: float = 0
    """Per tool call that carries the server's item id, in addition to `call`."""
    argument: float = 0
    """Per argument of a tool call."""
    result: float = 0
    """Per tool result."""
    parallel_call: float = 0
    """Per tool call after the first of its message."""
    schema: float = 0
    """Once, if the request has a response schema."""
    schema_scale: float = 1
    """The factor by which the text of the response schema is billed."""
    encrypted_rate: float = 0
    """Per character of encrypted reasoning after the first `envelope_characters`."""
    envelope_characters: int = 0
    reasoning_billing: Literal["free", "reasoning", "text"] = "reasoning"
    """How the readable part of reasoning is billed. As `text`, it is billed in every turn."""
    old_reasoning: Literal["dropped", "kept", "unknown"] = "dropped"
    """Whether the provider keeps the reasoning that precedes the question."""
    citations: float = 0
    """Once, if a source enables citations."""
    task_budget: float = 0
    """Once, if the request has a task budget."""

    error_factor: float = 1
    base_margin: float = 0
    """Once per request."""
    tools_margin: float = 0
    """Once, if the request has tools."""
    definition_margin_ratio: float = 0
    """A fraction of the tokens of each definition."""
    extra_tool_margin: float = 0
    """Per definition after the first few. The only recorded request with many tools was billed that much more."""
    call_margin: float = 0
    """Per tool call."""
    schema_margin_ratio: float = 0
    """A fraction of the tokens of the response schema."""
    max_encrypted_rate: float = 0.2
    """The upper bound of `encrypted_rate`."""


GPT_4 = Overheads(
    base=3,
    system=4,
    user=4,
    assistant=4,
    preamble=-1,
    forced_call=5,
    call=8,
    result=4,
    parallel_call=20,
    encrypted_rate=0.15,
    envelope_characters=950,
    reasoning_billing="free",
    tools_margin=4,
    definition_margin_ratio=0.03,
    call_margin=1,
    schema_margin_ratio=0.1,
    max_encrypted_rate=0.22,
)
# This API's preamble has changed before: in March 2025 it was 216 tokens longer.
GPT_4_RESPONSES = replace(
    GPT_4, preamble=-3, forced_call=0, call=6, stored_call=3, parallel_call=0, schema=1, tools_margin=16
)
O_SERIES = replace(GPT_4, base=2, preamble=0)
O_SERIES_RESPONSES = replace(GPT_4_RESPONSES, base=2, preamble=-2)
GPT_5 = replace(GPT_4, base=2, assistant=6, preamble=85, forced_call=0, call=14, parallel_call=26, tools_margin=8)
GPT_5_RESPONSES = replace(GPT_5, preamble=3, call=12, stored_call=3, parallel_call=0)
GPT_5_4_RESPONSES = replace(GPT_5_RESPONSES, call=15, stored_call=0)
GPT_5_6_RESPONSES = replace(GPT_5_4_RESPONSES, old_reasoning="kept")

CLAUDE_3 = Overheads(
    base=4,
    system=1,
    user=3,
    assistant=3,
    thinking=29,
    preamble=264,
    forced_call=96,
    definition=9,
    call=30,
    argument=13,
    result=13,
    parallel_call=12,
    schema=120,
    encrypted_rate=0.17,
    envelope_characters=300,
    citations=540,
    task_budget=40,
    error_factor=1.07,
    base_margin=4,
    tools_margin=10,
    definition_margin_ratio=0.03,
    extra_tool_margin=20,
    call_margin=4,
    schema_margin_ratio=0.5,
    max_encrypted_rate=0.22,
)
CLAUDE_3_OPUS = replace(CLAUDE_3, preamble=530, forced_call=-249)
CLAUDE_4 = replace(CLAUDE_3, preamble=312, forced_call=0)
CLAUDE_4_5 = replace(CLAUDE_3, preamble=495)
CLAUDE_4_6 = replace(CLAUDE_4_5, old_reasoning="kept")
CLAUDE_4_7 = replace(CLAUDE_4_6, preamble=290, thinking=0, encrypted_rate=0.22, max_encrypted_rate=0.3)

GEMINI_2 = Overheads(
    call=3,
    result=3,
    schema_scale=0,
    reasoning_billing="text",
    error_factor=1.04,
    base_margin=4,
    tools_margin=15,
    definition_margin_ratio=0.1,
    call_margin=8,
    schema_margin_ratio=0.5,
)
GEMINI_2_5 = replace(
    GEMINI_2,
    system=1,
    user=1,
    assistant=1,
    definition=18,
    schema_property=8,
    nested_object=45,
    call=9,
    result=8,
    schema_margin_ratio=0,
)
# Response schemas are free on the Gemini API, but billed on Vertex.
GEMINI_3 = replace(
    GEMINI_2_5,
    definition=13,
    schema_property=20,
    nested_object=10,
    call=3,
    result=3,
    encrypted_rate=0.205,
    max_encrypted_rate=0.215,
    schema_margin_ratio=1.5,
)
GEMINI_3_5 = replace(GEMINI_3, old_reasoning="kept")

# Open models. Each host renders the template differently, so the margins are wide.
OPEN_MODEL = Overheads(
    base=4,
    system=5,
    user=5,
    assistant=5,
    preamble=100,
    definition=8,
    call=15,
    result=10,
    schema_scale=0,
    old_reasoning="unknown",
    error_factor=1.05,
    base_margin=40,
    tools_margin=150,
    call_margin=10,
    schema_margin_ratio=1,
)
GPT_OSS = replace(OPEN_MODEL, base=64, preamble=30, tools_margin=50)
DEEPSEEK = replace(OPEN_MODEL, base=0, user=4, assistant=4, preamble=220, call=40, base_margin=90, tools_margin=50)
GROK = replace(OPEN_MODEL, base=180, base_margin=100, tools_margin=100)
LLAMA = replace(OPEN_MODEL, base=30, tools_margin=550)
MISTRAL = replace(OPEN_MODEL, base=1, system=2, user=2, assistant=2, preamble=4, call=8, result=6, tools_margin=30)
