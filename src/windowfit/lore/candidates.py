"""A book with its timers in one chat, and the entries that compete for the budgets of one reply."""

from collections.abc import Iterable
from dataclasses import dataclass

from windowfit.lore.active import ActivationSource, Included, Skipped, SkipReason
from windowfit.lore.book import Book
from windowfit.lore.entry import Entry, format_entry_label
from windowfit.lore.fields import BOOK_LABEL_CHARS, escape_for_display
from windowfit.lore.state import BookState

type CandidateId = tuple[int, int]
"""The index of a book in the chat, and the index of an entry in that book."""

# A lower tier is admitted to the budgets first.
_CONSTANT_TIER = 0
_QUESTION_TIER = 1
_MODE_TIER = 2
_DEFAULT_TIER = 3


class ChatBook:
    """A book and its state in one chat. `book_index` is its index in `Lore.books`, where `id` is unique."""

    def __init__(self, book: Book, *, book_index: int, book_id: str, state: BookState, message_count: int) -> None:
        self.book = book
        self.book_index = book_index
        self.id = book_id
        self.index = book.index
        self.label = escape_for_display(book.source or book.name or book_id, BOOK_LABEL_CHARS)
        self._state = state
        self._message_count = message_count
        self.sticky_indexes = self._find_sticky_indexes()

    def _find_sticky_indexes(self) -> set[int]:
        indexes = set()
        for entry_id, remaining_replies in self._state.sticky.items():
            entry_index = self.index.indexes_by_id.get(entry_id)
            if entry_index is None or not remaining_replies:
                continue
            if not self._is_exhausted(self.index.entries[entry_index]):
                indexes.add(entry_index)
        return indexes

    def _is_exhausted(self, entry: Entry) -> bool:
        return 0 < entry.ephemeral <= self._state.uses.get(entry.id, 0)

    def can_activate(self, entry: Entry) -> bool:
        """Return whether the delay, minimum chat length, cooldown and use limit of `entry` allow it to activate."""
        is_delayed = entry.delay > self._state.replies or entry.min_messages > self._message_count
        return not (is_delayed or self._state.cooldown.get(entry.id) or self._is_exhausted(entry))

    def advance_timers(self, activated_entries: Iterable[Entry], *, has_skips: bool) -> BookState:
        """Return the book's state after this reply.

        `activated_entries` are the included entries that were not already sticky. `has_skips` is whether a limit
        rejected an entry of the book. The timers of an entry that is disabled or missing do not advance.
        """
        sticky = dict(self._state.sticky)
        cooldown = dict(self._state.cooldown)
        uses = dict(self._state.uses)
        for entry_id in sticky:
            if entry_id in self.index.indexes_by_id:
                sticky[entry_id] -= 1
        for entry_id in cooldown:
            # A cooldown starts only after the sticky timer has expired.
            if entry_id in self.index.indexes_by_id and entry_id not in sticky:
                cooldown[entry_id] -= 1
        for entry in activated_entries:
            if entry.sticky or entry.cooldown:
                sticky[entry.id] = entry.sticky
                cooldown[entry.id] = entry.cooldown
            if entry.ephemeral:
                uses[entry.id] = uses.get(entry.id, 0) + 1
        return BookState(
            replies=self._state.replies + 1,
            sticky=_drop_expired_timers(sticky),
            cooldown=_drop_expired_timers(cooldown),
            uses=uses,
            losing=self._state.losing + 1 if has_skips else 0,
        )


def _drop_expired_timers(timers: dict[str, int]) -> dict[str, int]:
    return {entry_id: remaining_replies for entry_id, remaining_replies in timers.items() if remaining_replies > 0}


@dataclass(slots=True, eq=False)
class EntryCandidate:
    """A triggered entry that the budgets have yet to admit or reject."""

    chat_book: ChatBook
    entry_index: int
    entry: Entry
    source: ActivationSource
    keys: tuple[str, ...] = ()
    """The primary keys that matched."""
    is_in_question: bool = False
    """Whether a primary key matches the last user message."""
    mode_rank: int = 0
    """The rank in a mode's selection, from 1. It is 0 if no mode selected the entry."""
    text: str = ""
    """The content with its macros expanded."""
    tokens: int = 0

    @property
    def id(self) -> CandidateId:
        return self.chat_book.book_index, self.entry_index

    @property
    def label(self) -> str:
        return f"{self.chat_book.label}, entry {format_entry_label(self.entry.id, self.entry.name)}"

    def get_prompt_order(self) -> float:
        """Return the sort key for the order in the prompt, which is also the order of macro expansion."""
        return self.entry.order

    def get_admission_order(self) -> tuple[int, int, tuple[float, float]]:
        """Return the sort key for admission to the budgets, lowest first."""
        if self.entry.constant:
            tier = _CONSTANT_TIER
        elif self.is_in_question:
            tier = _QUESTION_TIER
        elif self.mode_rank:
            tier = _MODE_TIER
        else:
            tier = _DEFAULT_TIER
        return tier, self.mode_rank, self.entry.budget_rank

    def to_included(self) -> Included:
        entry = self.entry
        return Included(
            id=entry.id,
            name=entry.name,
            book=self.chat_book.id,
            book_name=self.chat_book.book.name,
            source=self.source,
            keys=self.keys,
            tokens=self.tokens,
            text=self.text,
            position=entry.position,
            depth=entry.depth,
            role=entry.role,
            outlet_name=entry.outlet_name.strip(),
        )

    def to_skipped(
        self,
        reason: SkipReason,
        *,
        book_budget: int = 0,
        book_used: int = 0,
        chat_budget: int = 0,
        chat_used: int = 0,
        is_window_limit: bool = False,
    ) -> Skipped:
        return Skipped(
            id=self.entry.id,
            name=self.entry.name,
            book=self.chat_book.id,
            book_name=self.chat_book.book.name,
            source=self.source,
            keys=self.keys,
            tokens=self.tokens,
            reason=reason,
            book_budget=book_budget,
            book_used=book_used,
            chat_budget=chat_budget,
            chat_used=chat_used,
            window=is_window_limit,
        )
