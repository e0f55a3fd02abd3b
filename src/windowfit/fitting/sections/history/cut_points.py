"""The turns at which the history may be cut. They depend only on earlier turns, so each request finds the same."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from windowfit.fitting.conversation.turns import Conversation


class ReplaySizes(NamedTuple):
    """The budget in bytes, since a replay must not tokenise the turns that it drops."""

    capacity: int
    digest: int
    latest: int
    """The latest turns that each cut keeps."""
    max_turn: int
    shortened_turn: int
    """A step above `max_turn` takes this much once another turn follows it."""


def replay_cuts(conversation: Conversation, sizes: ReplaySizes) -> dict[int, int]:
    """Return the cuts of a fitter that keeps only the latest turns whenever the conversation outgrows its capacity.

    Such cuts are as deep and as rare as possible. Each maps to the number of turns at the time of that cut.
    """
    offsets = conversation.offsets
    large_turns = []
    if max(conversation.result_sizes.values(), default=0) > sizes.max_turn:
        turn_sizes = list(map(conversation.get_turn_bytes, range(conversation.turn_count)))
        offsets = [0, *accumulate(sizes.shortened_turn if size > sizes.max_turn else size for size in turn_sizes)]
        large_turns = [turn for turn, size in enumerate(turn_sizes) if sizes.max_turn < size <= sizes.capacity]
    stop_turns = {0: 0}
    stop_turn = 0
    limit = offsets[conversation.find_turn(conversation.history_start)] + sizes.capacity
    while True:
        previous_stop, stop_turn = stop_turn, max(bisect_right(offsets, limit), stop_turn + 1)
        for turn in large_turns[bisect_left(large_turns, previous_stop) : bisect_left(large_turns, stop_turn)]:
            if offsets[turn] + conversation.get_turn_bytes(turn) > limit:  # It is sent whole while it is the newest.
                stop_turn = turn + 1
                break
        if stop_turn > conversation.turn_count:
            return stop_turns
        cut_turn = min(bisect_left(offsets, offsets[stop_turn] - sizes.latest), stop_turn - 1)
        stop_turns.setdefault(cut_turn, stop_turn)
        limit = offsets[cut_turn] + sizes.capacity - sizes.digest


def iter_grid_cuts(conversation: Conversation, step_bytes: int, last_turn: int) -> Iterator[int]:
    """Yield the first turn after each multiple of `step_bytes`, from `last_turn` back to 0."""
    offsets = conversation.offsets
    offset = offsets[last_turn] // step_bytes * step_bytes
    while True:
        turn = bisect_left(offsets, offset)
        cut_turn = _align_cut(conversation, turn)
        if cut_turn <= last_turn:
            yield cut_turn
        elif cut_turn == conversation.question_turn:  # The reply that the question follows stays.
            yield turn
        if not turn:
            return
        offset = offsets[turn - 1] // step_bytes * step_bytes


def _align_cut(conversation: Conversation, turn: int) -> int:
    """Move a cut at a reply to the user's turn after it, which needs no placeholder."""
    messages, starts = conversation.messages, conversation.starts
    is_reply = 0 < turn < conversation.turn_count - 1 and messages[starts[turn + 1] - 1].role == "assistant"
    return turn + 1 if is_reply and messages[starts[turn + 1]].role == "user" else turn
