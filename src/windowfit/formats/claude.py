"""The rules of Claude models, which apply in every format that carries their thinking blocks."""

from collections.abc import Callable

from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import Json
from windowfit.messages import Message, Reasoning
from windowfit.model_names import parse_claude_version

MIN_THINKING_TOKENS = 1024
THINKING_BLOCK_TYPES = ("thinking", "redacted_thinking")
THINKING_PLACEHOLDER = "[thinking omitted]"
_PREFILL_TIERS = (None, "opus", "sonnet", "haiku")
_FIRST_VERSION_WITHOUT_PREFILL = (4, 6)
_FIRST_THINKING_BINDING_VERSIONS = {
    "opus": (5, 5),
    "sonnet": (5, 5),
    "haiku": (5, 5),
    "fable": (5, 1),
    "mythos": (5, 1),
}


def supports_prefill(model: str | None) -> bool:
    """Return whether `model` is a Claude that continues a final assistant message when thinking is disabled."""
    version = parse_claude_version(model)
    if version is None or not version.is_canonical:
        return False
    return version.tier in _PREFILL_TIERS and version.number < _FIRST_VERSION_WITHOUT_PREFILL


def remove_bound_thinking(request: ParsedRequest, is_thinking_block: Callable[[Json], bool]) -> ParsedRequest | None:
    """Return `request` without its thinking blocks, or None if it has none that its model binds to their prefix."""
    if not has_thinking_binding(request.model):
        return None
    messages = list(request.raw_messages)
    for index, message in enumerate(request.prompt.messages):
        if _has_reasoning(message):
            blocks = [block for block in messages[index]["content"] if not is_thinking_block(block)]
            placeholder = request.format.build_message("assistant", THINKING_PLACEHOLDER)
            messages[index] = {**messages[index], "content": blocks or placeholder["content"]}
    if messages == list(request.raw_messages):
        return None
    return request.format.parse_request(request.raw_fields | {"messages": messages}, request.model)


def has_thinking_binding(model: str | None) -> bool:
    """Return whether `model` rejects a thinking block once anything before that block has changed."""
    version = parse_claude_version(model)
    if version is None or version.tier not in _FIRST_THINKING_BINDING_VERSIONS:
        return False
    return version.number >= _FIRST_THINKING_BINDING_VERSIONS[version.tier]


def _has_reasoning(message: Message) -> bool:
    return any(isinstance(part, Reasoning) for part in message.parts)


def find_required_thinking(messages: list[Message]) -> int | None:
    """Return the index of the first step of the current tool loop, if it has thinking and a later step has none.

    With a thinking budget, the provider requires the loop to start with thinking, so that step cannot be dropped.
    """
    first_step_index = None
    has_step_without_reasoning = False
    for index in reversed(range(len(messages))):
        message = messages[index]
        if message.role == "user":
            break
        if message.role == "assistant":
            first_step_index = index
            has_step_without_reasoning = has_step_without_reasoning or not _has_reasoning(message)
    if first_step_index is not None and has_step_without_reasoning and _has_reasoning(messages[first_step_index]):
        return first_step_index
    return None
