"""The entries that have been chosen for a digest so far."""

from collections.abc import Iterator
from contextlib import contextmanager

from windowfit.counting import TokenCounter, count_lower_bound
from windowfit.fitting.conversation.actions import Action, describe_outcome, find_actions, find_boilerplate
from windowfit.fitting.conversation.transcript import Transcript
from windowfit.fitting.sections.history.transcript_index import transcript_indexes

_MAX_REJECTIONS = 6
"""After this many entries have not fitted, a tier is full. Trying more would tokenise text that is not sent."""


class DigestDraft:
    """Entries by transcript row, within `max_tokens`. Each tier adds entries inside `open_tier`."""

    def __init__(
        self,
        transcript: Transcript,
        following: Transcript | None,
        max_tokens: int,
        counter: TokenCounter,
        has_references: bool,
    ) -> None:
        self.transcript = transcript
        self.index = transcript_indexes[transcript]
        self.counter = counter
        self.has_references = has_references
        self.actions = find_actions(transcript)
        self.following = following or Transcript()
        self.following_actions = find_actions(self.following)
        self.boilerplate = find_boilerplate(self.actions)
        self.entries: dict[int, str] = {}
        """In order of priority."""
        self.whole_rows: set[int] = set()
        """The rows whose entry quotes their whole text."""
        self._outcomes: dict[int, str] = {}
        self._sizes: dict[int, int] = {}
        self._max_tokens = max_tokens
        self._used_tokens = 0
        self._tier_limit = max_tokens
        self._rejected_count = 0

    @property
    def available_tokens(self) -> int:
        """What the current tier may still add."""
        return self._tier_limit - self._used_tokens

    @property
    def is_tier_full(self) -> bool:
        return self._rejected_count >= _MAX_REJECTIONS or self.available_tokens <= 0

    @contextmanager
    def open_tier(self, max_tokens: float) -> Iterator[None]:
        outer_limit = self._tier_limit
        self._tier_limit = min(self._used_tokens + int(max_tokens), outer_limit)
        self._rejected_count = 0
        yield
        self._tier_limit = outer_limit
        self._rejected_count = 0

    def describe_outcome(self, action: Action) -> str:
        if action.row not in self._outcomes:
            self._outcomes[action.row] = describe_outcome(action, self.boilerplate)
        return self._outcomes[action.row]

    def count_entry(self, text: str) -> int:
        return self.counter.count_upper_bound(text + "\n")

    def add_entry(self, row: int, text: str, is_whole: bool = False) -> bool:
        """Set the entry of `row`, in place of any that it has. Return False, and change nothing, if it does not fit."""
        available_tokens = self.available_tokens + self._sizes.get(row, 0)
        if count_lower_bound(text) > available_tokens or (size := self.count_entry(text)) > available_tokens:
            self._rejected_count += 1
            return False
        self._used_tokens += size - self._sizes.get(row, 0)
        self._sizes[row] = size
        self.entries[row] = text
        if is_whole:
            self.whole_rows.add(row)
        return True

    def remove_entry(self, row: int) -> None:
        self._used_tokens -= self._sizes.pop(row)
        self.whole_rows.discard(row)
        del self.entries[row]
