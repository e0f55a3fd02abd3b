"""Finds the turns before a cut that must stay because a later turn depends on them."""

from windowfit.fitting.conversation.actions import MAX_ACKNOWLEDGEMENT_CHARACTERS
from windowfit.fitting.conversation.arguments import call_shapes
from windowfit.fitting.conversation.turns import Conversation
from windowfit.messages import ToolCall

_FRAMING_BYTES = 32
_MIN_SIZE_RATIO = 4


def find_late_calls(conversation: Conversation, cut_turn: int) -> set[int]:
    """Return the turns with a call whose final result arrives after the cut. The provider needs them."""
    return {
        conversation.find_turn(call_index)
        for result_index, call_index in conversation.late_results
        if conversation.is_sent(result_index, cut_turn) and not conversation.is_sent(call_index, cut_turn)
    }


def find_referenced_reads(conversation: Conversation, first_turn: int) -> dict[int, int]:
    """Map each turn from `first_turn` on that reads a file again, and gets only a short notice, to the earlier read.

    Clients answer a repeated read with "unchanged", which is of no use without the earlier result.
    """
    references = {}
    for turn in range(first_turn, conversation.turn_count):
        result_bytes = _get_result_bytes(conversation, turn)
        if 0 < result_bytes <= MAX_ACKNOWLEDGEMENT_CHARACTERS + _FRAMING_BYTES:
            for call in conversation.get_calls(turn):
                if call_shapes[call.arguments].is_read:
                    earlier_turn = _find_earlier_read(conversation, turn, call, _MIN_SIZE_RATIO * result_bytes)
                    if earlier_turn is not None:
                        references[turn] = earlier_turn
    return references


def _get_result_bytes(conversation: Conversation, turn: int) -> int:
    return sum(conversation.result_sizes.get(index, 0) for index in conversation.get_message_range(turn))


def _find_earlier_read(conversation: Conversation, turn: int, call: ToolCall, min_bytes: int) -> int | None:
    for earlier_turn in reversed(range(turn)):
        if conversation.get_turn_bytes(earlier_turn) > min_bytes:
            calls = [(other.name, other.arguments) for other in conversation.get_calls(earlier_turn)]
            if (call.name, call.arguments) in calls and _get_result_bytes(conversation, earlier_turn) > min_bytes:
                return earlier_turn
    return None
