"""Admission of candidates to the token budgets. A rejected entry has no side effects."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from windowfit.lore.active import Skipped, SkipReason
from windowfit.lore.candidates import ChatBook, EntryCandidate
from windowfit.lore.macros import MacroLimitError

SEPARATOR_TOKENS = 1


@dataclass(frozen=True, slots=True)
class LoreConstraints:
    """The constraints that a request puts on its lore."""

    available_tokens: int | None = None
    """The tokens of the window that are available for lore, or None for no limit."""
    wrapper_tokens: int = 0
    """The number of available tokens that are reserved for wrappers."""
    outlets: frozenset[str] | None = None
    """The names of the outlets in the instructions, or None if they are unknown."""


@dataclass(slots=True)
class _BudgetUsage:
    tokens: int = 0
    entry_count: int = 0
    by_book: dict[ChatBook, tuple[int, int]] = field(default_factory=dict)
    """The token count and the entry count of each book."""


class BudgetLedger:
    """Admits batches of candidates in sequence. A later batch never displaces an earlier one."""

    def __init__(
        self,
        *,
        chat_budget: int,
        constraints: LoreConstraints,
        variables: dict[str, str],
        expand_content: Callable[[EntryCandidate, dict[str, str]], str],
        count_tokens: Callable[[str], int],
    ) -> None:
        self._chat_budget = chat_budget
        self._constraints = constraints
        self._expand_content = expand_content
        self._count_tokens = count_tokens
        self._usage = _BudgetUsage()
        self.variables = variables
        self.admitted: list[EntryCandidate] = []
        self.skipped: list[Skipped] = []
        self.macro_failures: list[tuple[EntryCandidate, str]] = []

    def admit_batch(self, batch: list[EntryCandidate]) -> list[EntryCandidate]:
        """Return the candidates of `batch` that fit the budgets, in prompt order.

        After a rejection the other candidates are expanded again, without the variable writes of the rejected ones.
        """
        skips: dict[EntryCandidate, Skipped] = {}
        while True:
            variables = dict(self.variables)
            batch = self._expand_batch(batch, variables)
            usage = replace(self._usage, by_book=dict(self._usage.by_book))
            admitted = []
            previous_skip_count = len(skips)
            for candidate in sorted(batch, key=EntryCandidate.get_admission_order):
                if not candidate.text:
                    continue
                if skip := self._charge_candidate(candidate, usage):
                    skips[candidate] = skip
                else:
                    admitted.append(candidate)
            if len(skips) == previous_skip_count:
                break
            # A candidate without text is not listed, but it stays in the batch for its variable writes.
            batch = admitted + [candidate for candidate in batch if not candidate.text]
        self.variables = variables
        self._usage = usage
        self.skipped += [skips[candidate] for candidate in sorted(skips, key=EntryCandidate.get_prompt_order)]
        admitted.sort(key=EntryCandidate.get_prompt_order)
        self.admitted += admitted
        return admitted

    def _expand_batch(self, batch: list[EntryCandidate], variables: dict[str, str]) -> list[EntryCandidate]:
        """Set `text` and `tokens` of each candidate, in prompt order. Return those that exceed no macro limit."""
        expanded = []
        for candidate in sorted(batch, key=EntryCandidate.get_prompt_order):
            try:
                text = self._expand_content(candidate, variables)
            except MacroLimitError as error:
                self.macro_failures.append((candidate, str(error)))
                continue
            if text != candidate.text:
                candidate.text = text
                candidate.tokens = self._count_tokens(text)
            expanded.append(candidate)
        return expanded

    def _charge_candidate(self, candidate: EntryCandidate, usage: _BudgetUsage) -> Skipped | None:
        """Add `candidate` to `usage` and return None, or return the skip if it exceeds a limit."""
        book = candidate.chat_book.book
        book_tokens, book_entry_count = usage.by_book.get(candidate.chat_book, (0, 0))
        total_tokens = usage.tokens + candidate.tokens
        overhead_tokens = (usage.entry_count + 1) * SEPARATOR_TOKENS + self._constraints.wrapper_tokens
        available_tokens = self._constraints.available_tokens

        is_at_entry_limit = book_entry_count >= book.entry_limit
        is_budgeted = not candidate.entry.ignore_budget
        is_over_book = is_budgeted and 0 < book.token_budget < book_tokens + candidate.tokens
        is_over_chat = is_budgeted and 0 < self._chat_budget < total_tokens
        is_over_window = available_tokens is not None and total_tokens + overhead_tokens > available_tokens
        if not (is_at_entry_limit or is_over_book or is_over_chat or is_over_window):
            usage.by_book[candidate.chat_book] = (book_tokens + candidate.tokens, book_entry_count + 1)
            usage.tokens = total_tokens
            usage.entry_count += 1
            return None

        reason: SkipReason
        is_window_limit = False
        window_tokens = available_tokens or 0
        if is_at_entry_limit:
            reason = "entry_limit"
        elif is_over_chat or is_over_window:
            reason = "both" if is_over_book else "chat"
            is_window_limit = is_over_window and (not is_over_chat or window_tokens < self._chat_budget)
        else:
            reason = "lorebook"
        return candidate.to_skipped(
            reason,
            book_budget=book.token_budget,
            book_used=book_tokens,
            chat_budget=window_tokens if is_window_limit else self._chat_budget,
            chat_used=usage.tokens,
            is_window_limit=is_window_limit,
        )
