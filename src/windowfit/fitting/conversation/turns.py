"""A request's messages as turns. A turn is kept or dropped whole: a call with its results, reasoning with its reply."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from copy import copy
from functools import cached_property
from math import ceil
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from windowfit.cache import BoundedCache
from windowfit.counting import TokenCounter
from windowfit.errors import InvalidInput
from windowfit.fitting.conversation.index import index_messages
from windowfit.fitting.conversation.transcript import Transcript, build_transcript
from windowfit.fitting.expansion.tool import has_expand_tool
from windowfit.formats.base import ParsedRequest
from windowfit.messages import MAX_TEXT_BYTES, Message, Part, ToolCall, ToolResult, get_texts

if TYPE_CHECKING:
    from windowfit.relevance.scorer import Scorer

type Replacements = Mapping[int, Mapping[str, str]]
"""For a message index, each of its texts that is replaced, with the replacement."""

BYTES_PER_TOKEN = 4
"""Accurate enough in any script to space the cuts by, so that only what is kept needs tokenising."""
_MIN_STRIDE_DIVISOR = 8
_AGENT_RESULT_SHARE = 0.3


class _CachedTranscript(NamedTuple):
    transcript: Transcript
    retained_bytes: int


_dropped_transcripts: BoundedCache[tuple[tuple[Message, ...], tuple[range, ...]], _CachedTranscript] = BoundedCache(
    lambda _, value: value.retained_bytes
)


class Conversation:
    """Turn `t` is `messages[starts[t] : starts[t + 1]]`, and `offsets[t]` bytes of text precede it."""

    def __init__(
        self,
        request: ParsedRequest,
        kept_indexes: Collection[int],
        cuts_late_instructions: bool,
        counter: TokenCounter,
        excerpt_scorer: Scorer | None = None,
    ) -> None:
        """With `cuts_late_instructions`, a system message in mid-conversation is history like any other message."""
        self.messages_key = request.format.messages_key
        self.counter = counter
        self.excerpt_scorer = excerpt_scorer
        self.has_references = has_expand_tool(request.prompt)
        """Whether markers carry a reference, because the model has a tool that resolves them."""
        self.messages = messages = request.prompt.messages
        message_count = len(messages)
        self.history_start = next((i for i, message in enumerate(messages) if message.role != "system"), message_count)
        """The index of the first message after the leading instructions."""
        self.first_user_index = next((i for i, message in enumerate(messages) if message.role == "user"), None)
        self._last_user_index = next((i for i in reversed(range(message_count)) if messages[i].role == "user"), None)
        self.question_index = _find_last_request(messages, message_count)
        """The last thing that the user asked. Text that a client adds beside a tool result does not replace it."""
        if self.question_index is None:
            self.question_index = self._last_user_index
        self.question = "" if self.question_index is None else "\n".join(get_texts(messages[self.question_index]))

        index = index_messages(messages)
        if index.offsets[-1] > MAX_TEXT_BYTES:
            raise InvalidInput(
                f"`{self.messages_key}` is past the limit of {MAX_TEXT_BYTES:,} bytes of text. Send less."
            )
        self.result_sizes = index.result_sizes
        self.late_results = index.late_results
        self.block_indexes = index.block_indexes
        self._retained_bytes = index.retained_bytes
        history_stop = message_count
        while history_stop and messages[history_stop - 1].role == "system":
            history_stop -= 1
        starts = index.turn_starts
        self.instruction_indexes = index.system_indexes
        if cuts_late_instructions:
            late_indexes = {i for i in index.system_indexes if self.history_start < i < history_stop}
            starts = [i for i in starts if i not in late_indexes or i - 1 == self.question_index]
            self.instruction_indexes = [i for i in index.system_indexes if i not in late_indexes]
        self.turn_count = len(starts)
        self.starts = [*starts, message_count]
        self.offsets = [index.offsets[i] for i in self.starts] if len(starts) < message_count else index.offsets

        last_role = messages[history_stop - 1].role if history_stop else None
        self.protected_indexes = {*self.instruction_indexes, *kept_indexes}
        """The messages of which no text may be shortened."""
        if last_role == "assistant":  # A prefill.
            self.protected_indexes.add(history_stop - 1)
        self._pinned_turns = set(map(self.find_turn, (*self.protected_indexes, *request.prompt.pinned_indexes)))
        self.question_turn = self.turn_count
        if self.question_index is not None and self._last_user_index is not None:
            self.question_turn = self.find_turn(self.question_index)
            self._pinned_turns |= {self.question_turn, self.find_turn(self._last_user_index)}
        self.pinned_turns = sorted(self._pinned_turns)
        """The turns that are never dropped."""
        ends_with_results = last_role in ("tool", "user") and history_stop - 1 in self.result_sizes
        self.newest_step = self.find_turn(history_stop - 1) if ends_with_results else None
        """The turn of a tool loop whose results the model is about to read."""

        self._transcripts: dict[tuple[range, ...], Transcript] = {}
        self._counted_from = message_count
        self._suffix_tokens = [0.0] * (message_count + 1)
        """From `_counted_from` on, `_suffix_tokens[i]` is the upper bound for `messages[i:]`."""

    @cached_property
    def is_agent_run(self) -> bool:
        """Whether tool results make up much of the conversation."""
        return sum(self.result_sizes.values()) > _AGENT_RESULT_SHARE * self.offsets[-1]

    def find_turn(self, message_index: int) -> int:
        return bisect_right(self.starts, message_index) - 1

    def get_message_range(self, turn: int) -> range:
        return range(self.starts[turn], self.starts[turn + 1])

    def get_turn_bytes(self, turn: int) -> int:
        return self.offsets[turn + 1] - self.offsets[turn]

    def get_calls(self, turn: int) -> list[ToolCall]:
        messages = self.messages[self.starts[turn] : self.starts[turn + 1]]
        return [part for message in messages for part in message.parts if type(part) is ToolCall]

    def is_pinned(self, turn: int) -> bool:
        return turn in self._pinned_turns

    def iter_unpinned_runs(self, first_turn: int, stop_turn: int) -> Iterator[tuple[int, int]]:
        """Yield (first, stop) for each run of turns in `first_turn:stop_turn` that are not pinned."""
        pinned = self.pinned_turns
        for boundary in [*pinned[bisect_left(pinned, first_turn) : bisect_left(pinned, stop_turn)], stop_turn]:
            if first_turn < boundary:
                yield first_turn, boundary
            first_turn = boundary + 1

    def is_sent(self, message_index: int, cut_turn: int) -> bool:
        return message_index >= self.starts[cut_turn] or self.find_turn(message_index) in self._pinned_turns

    def get_dropped_ranges(self, cut_turn: int) -> list[range]:
        """Return the indexes of the messages that a cut at `cut_turn` drops."""
        return [range(self.starts[first], self.starts[stop]) for first, stop in self.iter_unpinned_runs(0, cut_turn)]

    def get_dropped_transcript(self, cut_turn: int, other_indexes: Sequence[int] = ()) -> Transcript:
        """Return the texts of the messages that a cut at `cut_turn` drops, and of those at `other_indexes`."""
        all_ranges = self.get_dropped_ranges(cut_turn) + [range(index, index + 1) for index in other_indexes]
        return self.get_transcript(all_ranges)

    def get_transcript(self, index_ranges: Sequence[range]) -> Transcript:
        ranges = tuple(sorted(index_ranges, key=attrgetter("start")))
        if ranges not in self._transcripts:
            key = tuple(self.messages[: ranges[-1].stop if ranges else 0]), ranges
            entry = _dropped_transcripts.get_cached(key)
            if entry is None:
                entry = _CachedTranscript(build_transcript(self.messages, ranges), self._retained_bytes)
                _dropped_transcripts.put(key, entry)
            self._transcripts[ranges] = entry.transcript
        return self._transcripts[ranges]

    def pin_turns(self, turns: Set[int]) -> Conversation:
        """Return a view of this conversation in which `turns` are pinned too."""
        if turns <= self._pinned_turns:
            return self
        view = copy(self)
        view._pinned_turns = self._pinned_turns | turns
        view.pinned_turns = sorted(view._pinned_turns)
        return view

    def find_request(self, turn: int) -> int | None:
        """Return the index of the last message that the user wrote in or before `turn`."""
        if self.question_index is not None and self.starts[min(turn + 1, self.turn_count)] > self.question_index:
            return self.question_index
        return _find_last_request(self.messages, self.starts[min(turn + 1, self.turn_count)])

    def find_interrupted_request(self, cut_turn: int) -> int | None:
        """Return the index of the request before `cut_turn`, unless that turn opens with a request of its own."""
        if cut_turn < self.turn_count and _is_request(self.messages[self.starts[cut_turn]]):
            return None
        return self.find_request(cut_turn - 1)

    def count_turns(self, first_turn: int, stop_turn: int, replacements: Replacements | None = None) -> int:
        """Return the upper bound for the turns `first_turn:stop_turn`, with `replacements` applied."""
        start, stop = self.starts[first_turn], self.starts[stop_turn]
        total = 0.0
        if replacements:
            candidates = replacements if len(replacements) < stop - start else range(start, stop)
            edited_turns = {self.find_turn(i) for i in candidates if i in replacements and start <= i < stop}
            for turn in sorted(edited_turns):
                indexes = self.get_message_range(turn)
                messages = [replace_texts(self.messages[i], replacements.get(i)) for i in indexes]
                total += self._count_range(start, indexes.start) + self._count_running(messages, indexes.start)[-1]
                start = indexes.stop
        return ceil(total + self._count_range(start, stop))

    def count_up_to(self, limit: int) -> int:
        """Return the upper bound for all turns, or some number above `limit`. Older turns are then not tokenised."""
        turn = self.find_turn(self._counted_from)
        while turn and self._suffix_tokens[self._counted_from] <= limit:
            total = self._suffix_tokens[self._counted_from]
            stride_bytes = max((limit - total) * (BYTES_PER_TOKEN - 1), limit // _MIN_STRIDE_DIVISOR)
            turn = min(bisect_left(self.offsets, self.offsets[turn] - stride_bytes), turn - 1)
            start, stop = self.starts[turn], self._counted_from
            running_totals = self._count_running(self.messages[start:stop], start)
            total += running_totals[-1]
            self._suffix_tokens[start:stop] = [total - preceding for preceding in running_totals[:-1]]
            self._counted_from = start
        return ceil(self._suffix_tokens[self._counted_from]) + self.offsets[turn] // BYTES_PER_TOKEN

    def _count_range(self, start: int, stop: int) -> float:
        if start >= self._counted_from or start == stop:
            return self._suffix_tokens[start] - self._suffix_tokens[stop]
        middle = min(stop, self._counted_from)
        return self._count_running(self.messages[start:middle], start)[-1] + self._count_range(middle, stop)

    def _count_running(self, messages: Sequence[Message], start: int) -> list[float]:
        """Return the running totals of `messages`, whose first has the index `start`.

        Messages after the question are counted apart, since providers keep their reasoning.
        """
        older_count = 0 if self._last_user_index is None else max(self._last_user_index + 1 - start, 0)
        if not 0 < older_count < len(messages):
            return self.counter.count_running_totals(messages, not older_count)
        *older_totals, question_total = self.counter.count_running_totals(messages[:older_count], False)
        current_totals = self.counter.count_running_totals(messages[older_count:], True)
        return older_totals + [question_total + total for total in current_totals]


def _is_request(message: Message) -> bool:
    return message.role == "user" and ToolResult not in map(type, message.parts)


def _find_last_request(messages: Sequence[Message], stop: int) -> int | None:
    return next((index for index in reversed(range(stop)) if _is_request(messages[index])), None)


def iter_result_texts(messages: Sequence[Message]) -> Iterator[str]:
    """Yield each text of each tool result in `messages`."""
    for message in messages:
        for part in message.parts:
            if isinstance(part, ToolResult):
                yield from (text for text in part.content if isinstance(text, str))


def replace_texts(message: Message, replacements: Mapping[str, str] | None) -> Message:
    """Return `message` with each text that is a key of `replacements` replaced."""
    if not replacements:
        return message

    def replace_part(part: Part) -> Part:
        if isinstance(part, ToolResult):
            content = [replacements.get(item, item) if isinstance(item, str) else item for item in part.content]
            return ToolResult(part.call_id, part.name, tuple(content))
        if isinstance(part, ToolCall):
            return ToolCall(part.id, part.name, replacements.get(part.arguments, part.arguments), part.is_stored)
        return replacements.get(part, part) if isinstance(part, str) else part

    return Message(message.role, tuple(map(replace_part, message.parts)), message.name)
