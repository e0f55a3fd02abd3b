"""Distinguishes an Anthropic Messages request from a Chat Completions request. Both have `messages`."""

from collections.abc import Sequence
from typing import Any

from windowfit.formats.json_fields import Json

_CHAT_KEYS = {"max_completion_tokens", "response_format", "functions", "stream_options", "reasoning_effort", "n"}
_ANTHROPIC_KEYS = {"system", "anthropic_version", "stop_sequences", "output_config", "output_format", "betas"}
_ANTHROPIC_BLOCK_TYPES = ("tool_use", "tool_result", "server_tool_use", "redacted_thinking", "compaction")


def is_anthropic_body(fields: Json, model: str) -> bool:
    """Return whether the unvalidated `fields` are in Anthropic's format. `model` decides if they are valid in both."""
    messages = _get_items(fields["messages"])
    tools = _get_items(fields.get("tools"))
    keys = {key for key, value in fields.items() if value}
    if keys & _CHAT_KEYS or any(_get_field(tool, "function") for tool in tools):
        return False
    if keys & _ANTHROPIC_KEYS or any(_get_field(tool, "input_schema") for tool in tools):
        return True
    if messages and _get_field(messages[0], "role") == "system":
        return False
    if model.startswith("gpt-") and "max_tokens" not in keys:  # Messages requires `max_tokens`, on a gateway too.
        return False
    blocks = [
        block
        for message in messages
        if type(message) is not dict or type(message.get("content")) is not str
        for block in _get_items(_get_field(message, "content"))
    ]
    if any(_get_field(block, "type") in _ANTHROPIC_BLOCK_TYPES or _get_field(block, "source") for block in blocks):
        return True
    # Routers serve Claude over Chat Completions, as `anthropic/claude-...`.
    if "claude" not in model.lower() or model.startswith("anthropic/"):
        return False
    if any(_get_field(block, "type") == "image_url" for block in blocks):
        return False
    return not any(
        _get_field(message, "role") in ("tool", "developer") or _get_field(message, "tool_calls")
        for message in messages
    )


def _get_items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _get_field(value: Any, name: str) -> Any:
    """Return a field of a dictionary or of an SDK object, or None."""
    return value.get(name) if isinstance(value, dict) else getattr(value, name, None)
