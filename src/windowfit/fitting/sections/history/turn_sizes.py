"""The sizes of the turns that may be kept, once those that are too large have been shortened."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate

from windowfit.fitting.conversation.index import get_byte_size
from windowfit.fitting.conversation.turns import BYTES_PER_TOKEN, Conversation, iter_result_texts, replace_texts
from windowfit.fitting.references import MAX_REFERENCE_TOKENS
from windowfit.fitting.sections.history import retention
from windowfit.fitting.sections.history.budget import HistoryBudget
from windowfit.fitting.sections.history.digest.build import MARKER
from windowfit.fitting.sections.history.shortening import ShortenedTexts, iter_results, shorten_turns

# Shares of the stable budget.
MAX_STEP_TURN_SHARE = 0.5
_MAX_TEXT_TURN_SHARE = 0.7
SHORTENED_TURN_SHARE = 0.4

JUNCTION_TOKENS = 6
"""A placeholder message, or the framing of a digest that is a message of its own."""
_RESULT_STEP_SHARE = 0.44
"""Under a `max` for tool results, old ones are removed in steps of this share of it."""
_LARGE_STEP_TOKENS = 4000
"""An excerpt of a newest step that is larger than this is still useful, so it leaves space for the user's messages."""
_MAX_BYTES_PER_TOKEN = 16
_MIN_REDUCTION_DIVISOR = 32


def count_protected_tokens(conversation: Conversation) -> int:
    """Return about what the turns take when everything that may be cut is cut."""
    pinned_turns = conversation.pinned_turns
    replacements = shorten_turns(conversation, _filter_steps(conversation, pinned_turns), 0)
    marker_tokens = _count_marker(conversation) if len(pinned_turns) < conversation.turn_count else 0
    return marker_tokens + sum(conversation.count_turns(turn, turn + 1, replacements) for turn in pinned_turns)


def count_results(
    conversation: Conversation, cut_turn: int, replacements: ShortenedTexts, turns: list[int] | None = None
) -> int:
    indexes = (
        conversation.result_sizes
        if turns is None
        else [i for turn in turns for i in conversation.get_message_range(turn)]
    )
    messages = [
        replace_texts(conversation.messages[index], replacements.get(index))
        for index in indexes
        if conversation.is_sent(index, cut_turn)
    ]
    return sum(map(conversation.counter.count_upper_bound, iter_result_texts(messages)))


def _count_marker(conversation: Conversation) -> int:
    reference_tokens = MAX_REFERENCE_TOKENS if conversation.has_references else 0
    return conversation.counter.count_upper_bound(MARKER) + reference_tokens + 2 * JUNCTION_TOKENS


def _filter_steps(conversation: Conversation, turns: list[int]) -> list[int]:
    """Return those of `turns` that hold tool results."""
    result_sizes = conversation.result_sizes
    return [turn for turn in turns if any(index in result_sizes for index in conversation.get_message_range(turn))]


class TurnSizes:
    """Counts turns from the end of the conversation, so that older ones are neither tokenised nor shortened."""

    def __init__(self, conversation: Conversation, budget: HistoryBudget) -> None:
        self._conversation = conversation
        self._budget = budget
        self.replacements: ShortenedTexts = {}
        self.last_cut = conversation.turn_count
        """The furthest that the cut may go."""
        self._checked_from = conversation.turn_count
        """From this turn on, oversized turns have been shortened."""
        self._tail_tokens = {conversation.turn_count: 0}
        self._tail_turns = [conversation.turn_count]

    def count_turn(self, turn: int) -> int:
        return self._conversation.count_turns(turn, turn + 1, self.replacements)

    def is_turn_within(self, turn: int, max_tokens: float) -> bool:
        is_plausible = self._conversation.get_turn_bytes(turn) <= _MAX_BYTES_PER_TOKEN * max_tokens
        return is_plausible and self.count_turn(turn) <= max_tokens

    def limit_results(self) -> None:
        """Bring the tool results under their section's `max`: the newest get most of it, and older ones a marker."""
        conversation, max_tokens = self._conversation, self._budget.max_result_tokens
        if max_tokens is None:
            return
        steps = sorted({conversation.find_turn(index) for index in conversation.result_sizes})
        sizes = [sum(get_byte_size(text) for _, text in iter_results(conversation, turn)) for turn in steps]
        offsets = [0, *accumulate(sizes)]
        step_bytes = max(int(_RESULT_STEP_SHARE * BYTES_PER_TOKEN * max_tokens), 1) if self._budget.uses_cache else 1
        excess_bytes = offsets[-1] - (1 - _RESULT_STEP_SHARE / 2) * BYTES_PER_TOKEN * max_tokens
        old_count = min(bisect_left(offsets, excess_bytes + -excess_bytes % step_bytes), max(len(steps) - 1, 0))
        self.replacements = shorten_turns(conversation, steps[:old_count], 0, is_results_only=True)
        marker_tokens = min(count_results(conversation, 0, self.replacements, steps[:old_count]), max_tokens // 2)
        self.replacements |= shorten_turns(conversation, steps[old_count:], max_tokens - marker_tokens, True)

    def keep_newest_turn(self, count_essential_digest: Callable[[], int]) -> None:
        """Keep the newest step, or the reply that the question follows, ahead of all older turns."""
        conversation, budget = self._conversation, self._budget
        newest_turn = conversation.newest_step
        kept_turns = set(conversation.pinned_turns)
        if newest_turn is not None:
            kept_turns |= {newest_turn, *retention.find_late_calls(conversation, newest_turn)}
            self.last_cut = newest_turn
        steps = _filter_steps(conversation, sorted(kept_turns))
        older_bytes = conversation.offsets[-1] - sum(map(conversation.get_turn_bytes, kept_turns))
        free_tokens = budget.max_tokens - sum(map(self.count_turn, kept_turns.difference(steps)))
        if older_bytes:
            free_tokens -= _count_marker(conversation) + 2 * JUNCTION_TOKENS
        if steps:
            self._fit_steps(steps, free_tokens, older_bytes, count_essential_digest)
        if newest_turn is None and self.reply_turn is not None:
            free_tokens -= sum(map(self.count_turn, steps))
            if self.is_turn_within(self.reply_turn, free_tokens):
                self.last_cut = self.reply_turn

    @cached_property
    def reply_turn(self) -> int | None:
        """The reply that the question follows."""
        conversation = self._conversation
        turn = conversation.question_turn - 1
        if turn < 0 or conversation.messages[conversation.starts[turn + 1] - 1].role != "assistant":
            return None
        return None if conversation.is_pinned(turn) else turn

    def _fit_steps(
        self, steps: list[int], free_tokens: int, older_bytes: int, count_essential_digest: Callable[[], int]
    ) -> None:
        """The steps that must stay are sent whole if they fit. If not, they leave some space for what led to them."""
        conversation = self._conversation
        is_huge = sum(map(conversation.get_turn_bytes, steps)) > _MAX_BYTES_PER_TOKEN * max(
            free_tokens, _LARGE_STEP_TOKENS
        )
        step_tokens = 2 * free_tokens if is_huge and not self.replacements else sum(map(self.count_turn, steps))
        if step_tokens <= free_tokens:
            is_crowding = step_tokens > max(_LARGE_STEP_TOKENS, free_tokens - self._budget.stable_budget // 2)
            if not is_crowding or step_tokens <= free_tokens - count_essential_digest():
                return
        # At this size the excerpt keeps its bytes when later steps follow it.
        lasting_tokens = min(int(SHORTENED_TURN_SHARE * self._budget.stable_budget), free_tokens)
        max_tokens = max(free_tokens - older_bytes // 2, lasting_tokens)
        while True:  # The excerpts can take a few more tokens inside their messages than alone.
            self.replacements |= shorten_turns(conversation, steps, max_tokens)
            excess_tokens = sum(map(self.count_turn, steps)) - free_tokens
            if excess_tokens <= 0:
                return
            if max_tokens <= 0:
                break
            max_tokens -= max(2 * excess_tokens, max_tokens // _MIN_REDUCTION_DIVISOR)
        if self.last_cut < conversation.turn_count and not conversation.is_pinned(self.last_cut):
            self.last_cut = conversation.turn_count  # Its arguments or images are too large, so the digest reports it.
            self.replacements |= shorten_turns(
                conversation, _filter_steps(conversation, conversation.pinned_turns), free_tokens
            )

    def _shorten_oversized(self, first_turn: int) -> None:
        """One huge turn must not displace all that came before it."""
        conversation, stable_budget = self._conversation, self._budget.stable_budget
        offsets, max_bytes = conversation.offsets, stable_budget * MAX_STEP_TURN_SHARE
        turns = reversed(range(first_turn, self._checked_from))
        self._checked_from = min(first_turn, self._checked_from)
        for turn in turns:
            if offsets[turn + 1] - offsets[turn] <= max_bytes:
                continue
            if turn != conversation.newest_step and not conversation.is_pinned(turn):
                share = MAX_STEP_TURN_SHARE if _filter_steps(conversation, [turn]) else _MAX_TEXT_TURN_SHARE
                if not self.is_turn_within(turn, share * stable_budget):
                    max_tokens = int(SHORTENED_TURN_SHARE * stable_budget)
                    self.replacements = shorten_turns(conversation, [turn], max_tokens) | self.replacements

    def count_tail(self, cut_turn: int) -> int:
        """Return the tokens of the turns from `cut_turn` on."""
        if cut_turn not in self._tail_tokens:
            self._shorten_oversized(cut_turn)
            position = bisect_left(self._tail_turns, cut_turn)
            counted_turn = self._tail_turns[position]
            self._tail_turns.insert(position, cut_turn)
            new_tokens = self._conversation.count_turns(cut_turn, counted_turn, self.replacements)
            self._tail_tokens[cut_turn] = new_tokens + self._tail_tokens[counted_turn]
        return self._tail_tokens[cut_turn]

    @cached_property
    def _pinned_totals(self) -> list[int]:
        return [0, *accumulate(map(self.count_turn, self._conversation.pinned_turns))]

    def count_sent(self, cut_turn: int) -> int:
        """Return the tokens of the turns that a cut leaves, with the placeholders between them."""
        pinned_count = bisect_left(self._conversation.pinned_turns, cut_turn)
        junction_count = 2 * max(pinned_count - self._conversation.history_start, 0) + 1 if cut_turn else 0
        return self.count_tail(cut_turn) + self._pinned_totals[pinned_count] + JUNCTION_TOKENS * junction_count

    @cached_property
    def latest_turn(self) -> int:
        """The first of the latest turns, which stay verbatim."""
        conversation = self._conversation
        turn = self.last_cut
        unpinned_turns = (later for later in range(turn, conversation.turn_count) if not conversation.is_pinned(later))
        token_count = sum(map(self.count_turn, unpinned_turns))
        while turn:
            self._shorten_oversized(turn - 1)
            if not conversation.is_pinned(turn - 1):
                token_count += self.count_turn(turn - 1)
                if token_count > self._budget.latest_tokens:
                    break
            turn -= 1
        return turn
