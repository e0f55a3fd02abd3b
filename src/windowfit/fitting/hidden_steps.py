"""Adds the steps in which a live call answered `expand_context` to a fitted request.

They are added after planning. References, `keep` and the cuts therefore index the caller's messages only.
"""

from collections.abc import Sequence

from windowfit.fitting.conversation.turns import Conversation
from windowfit.fitting.expansion.tool import EXPAND_TOOL_NAME
from windowfit.formats.base import ParsedRequest
from windowfit.formats.edits import Edits, NewMessage
from windowfit.formats.hidden_steps import HiddenStep, HiddenSteps
from windowfit.formats.json_fields import Json

_STEP_ENTRY = NewMessage("tool", "")
_MAX_MOVED_TURNS = 8
"""A step whose reply was cut moves to the next reply that is sent, if that is at most this many turns later."""


def insert_steps(
    hidden: HiddenSteps, request: ParsedRequest, fields: Json, edits: Edits, conversation: Conversation
) -> ParsedRequest:
    """Return `fields`, which is `request` after `edits`, with the steps. Pad `edits.messages` to match."""
    wire_format = request.format
    writer = wire_format.create_step_writer()
    edited = wire_format.parse_request(fields, request.model)
    messages = list(edited.raw_messages)
    entries = edits.messages = list(range(len(request.raw_messages)) if edits.messages is None else edits.messages)
    offset = len(messages) - len(entries)  # New instructions can be a message in front.
    step_end = 0
    for step in hidden.steps:
        position = _find_entry_position(step, entries, conversation, request)
        if position is not None:
            step_end = writer.insert_step(messages, max(position + offset, step_end), step.output, step.results)
            entries[position:position] = [_STEP_ENTRY] * (len(messages) - offset - len(entries))
    fields = fields | {wire_format.messages_key: messages}
    if hidden.is_last_round:
        fields = writer.exclude_function(fields, EXPAND_TOOL_NAME, is_only_tool=len(edited.prompt.tools) == 1)
    return wire_format.parse_request(fields, request.model)


def _find_entry_position(
    step: HiddenStep, entries: Sequence[int | NewMessage], conversation: Conversation, request: ParsedRequest
) -> int | None:
    """Return the index in `entries` in front of which `step` is sent, or None if it is not sent."""
    if step.message_index == len(conversation.messages):
        return len(entries)
    if step.message_index in entries:
        return entries.index(step.message_index)
    if request.prompt.thinking_budget:  # A tool loop must then start with thinking, which was cut with the reply.
        return None
    first_turn = conversation.find_turn(step.message_index) + 1
    for index in conversation.starts[first_turn : conversation.turn_count][:_MAX_MOVED_TURNS]:
        if conversation.messages[index].role == "assistant" and index in entries:
            return entries.index(index)
    return None
