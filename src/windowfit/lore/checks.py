"""Static checks of a book: entries that can never fit or never activate, rejected patterns and oversized macros."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Literal

from windowfit.lore.book import Book
from windowfit.lore.config import CountTokens, Lore, get_default_count_function
from windowfit.lore.entry import MAX_PROBABILITY_PERCENT, Entry, format_entry_label
from windowfit.lore.fields import BOOK_LABEL_CHARS, escape_for_display
from windowfit.lore.keys import REGEX_LITERAL, Key, KeyMatcher, PatternKey, ScanText, get_key_text
from windowfit.lore.macros import MacroExpander, MacroLimitError

type ProblemKind = Literal["never_fits", "never_fires", "bad_pattern", "bad_macro", "ignored"]


@dataclass(frozen=True, slots=True)
class Problem:
    """One finding of `check`."""

    kind: ProblemKind
    book: str
    """The path of the book's file, or its id if it has no file."""
    entry: str | None
    """The id of the entry, or None if the problem concerns the whole book."""
    name: str
    """The name of the entry."""
    message: str

    def __str__(self) -> str:
        entry_label = "" if self.entry is None else f", entry {format_entry_label(self.entry, self.name)}"
        return f"{escape_for_display(self.book, BOOK_LABEL_CHARS)}{entry_label}: {self.message}"


def check(lore: Lore | Book, count: CountTokens | None = None) -> list[Problem]:
    """Return the problems of the enabled entries of `lore`, and the unsupported features that its files use."""
    if not isinstance(lore, Lore):
        lore = Lore([lore])
    checker = _BookChecker(lore, count or get_default_count_function())
    return [problem for book in lore.books for problem in checker.check_book(book)]


def _create_problem(kind: ProblemKind, book: Book, entry: Entry | None, message: str) -> Problem:
    return Problem(
        kind=kind,
        book=book.source or book.id,
        entry=entry.id if entry else None,
        name=entry.name if entry else "",
        message=message,
    )


class _BookChecker:
    def __init__(self, lore: Lore, count_tokens: CountTokens) -> None:
        self._lore = lore
        self._count_tokens = count_tokens
        self._macros = lore.build_constant_macros()
        self._matcher = KeyMatcher(self._macros["user"], self._macros["char"])
        self._location_ids = {_get_location_entry_id(reference) for reference in lore.location}
        self._has_recursion_source = any(
            not entry.prevent_recursion
            for book in lore.books
            if book.enabled and book.recursive_scanning
            for entry in book.index.entries
        )

    def check_book(self, book: Book) -> Iterator[Problem]:
        if not book.enabled:
            yield _create_problem("never_fires", book, None, "The book is turned off. Set its `enabled`.")
            return
        for note in book.notes:
            yield _create_problem("ignored", book, None, note)
        unconditional_tokens: dict[Entry, int] = {}
        for entry_index, entry in enumerate(book.index.entries):
            primary_keys = book.index.primary_keys[entry_index]
            secondary_keys = book.index.get_secondary_keys(entry_index) if entry.selective else []
            inactive_reason = self._find_inactive_reason(book, entry, primary_keys, secondary_keys)
            if inactive_reason:
                yield _create_problem("never_fires", book, entry, f"It never fires: {inactive_reason}.")
            for key in primary_keys + secondary_keys:
                if message := _describe_key_problem(entry, key):
                    yield _create_problem("bad_pattern", book, entry, message)
            try:
                tokens = self._count_tokens(self._expand_content(entry))
            except MacroLimitError as error:
                yield _create_problem("bad_macro", book, entry, f"Its macros {error}, so it is left out. Shorten them.")
                continue
            if limit := self._describe_exceeded_budget(book, entry, tokens):
                message = f"It has {tokens:,} tokens, and {limit}. Shorten it, or raise that."
                yield _create_problem("never_fits", book, entry, message)
            elif tokens and not inactive_reason and _is_unconditional(entry):
                unconditional_tokens[entry] = tokens
        yield from self._check_unconditional_entries(book, unconditional_tokens)

    def _check_unconditional_entries(self, book: Book, token_counts: dict[Entry, int]) -> Iterator[Problem]:
        """Report the entries that fit alone, but never after the unconditional entries that are admitted first."""
        used_tokens = 0
        admitted_count = 0
        for entry in sorted(token_counts, key=lambda entry: entry.budget_rank):
            tokens = token_counts[entry]
            limit = self._describe_exceeded_budget(book, entry, used_tokens + tokens)
            if admitted_count == book.entry_limit:
                limit = f"the book's `entry_limit` is {book.entry_limit:,}"
            if limit:
                message = (
                    f"It has {tokens:,} tokens, {admitted_count:,} constant entries before it take {used_tokens:,}, "
                    f"and {limit}. Shorten them, or raise that."
                )
                yield _create_problem("never_fits", book, entry, message)
            else:
                used_tokens += tokens
                admitted_count += 1

    def _expand_content(self, entry: Entry) -> str:
        variables = dict(self._lore.state.variables) if self._lore.state else {}
        return MacroExpander(self._macros).expand(entry.content, variables, lambda: Random(0))

    def _describe_exceeded_budget(self, book: Book, entry: Entry, tokens: int) -> str | None:
        if entry.ignore_budget:
            return None
        if 0 < book.token_budget < tokens:
            return f"the book's `token_budget` is {book.token_budget:,}"
        if 0 < self._lore.chat_budget < tokens:
            return f"`chat_budget` is {self._lore.chat_budget:,}"
        return None

    def _find_inactive_reason(
        self, book: Book, entry: Entry, primary_keys: list[Key], secondary_keys: list[Key]
    ) -> str | None:
        """Return why `entry` can never activate, or None if it can."""
        if not entry.content.strip():
            return "it has no content"
        if entry.probability == 0:
            return "its probability is 0"
        if entry.position == "outlet" and not entry.outlet_name.strip():
            return "it goes to an outlet, but names none"
        if entry.id in self._location_ids:
            return None
        if entry.delay_until_recursion and entry.exclude_recursion:
            return "it waits for recursion, and is excluded from recursion"
        if entry.delay_until_recursion and not (book.recursive_scanning and self._has_recursion_source):
            return "it waits for recursion, which its book has off or no entry feeds"
        if entry.constant:
            return None
        if not any(primary_keys):
            return "it has no keys and is not constant, so only a location or a mode can bring it in"
        if secondary_keys and self._has_contradictory_keys(entry, primary_keys, secondary_keys):
            return "its secondary keys rule out every match"
        return None

    def _has_contradictory_keys(self, entry: Entry, primary_keys: list[Key], secondary_keys: list[Key]) -> bool:
        """Return whether `secondary_keys` provably reject every text that a primary key matches."""
        combine = all if entry.selective_logic.endswith("_all") else any
        if not entry.selective_logic.startswith("not"):
            return not combine(secondary_keys)  # An empty key never matches.
        if any(isinstance(key, PatternKey) for key in primary_keys + secondary_keys):
            return False
        texts = [ScanText(get_key_text(key)) for key in primary_keys if key]
        return all(combine(self._matcher.match_key(entry, key, text) for key in secondary_keys) for text in texts)


def _get_location_entry_id(reference: str | tuple[str, str]) -> str:
    if isinstance(reference, str):
        return reference
    _, entry_id = reference
    return entry_id


def _is_unconditional(entry: Entry) -> bool:
    """Return whether `entry` is a candidate in every reply."""
    if entry.cooldown or entry.delay or entry.ephemeral or entry.min_messages or entry.delay_until_recursion:
        return False
    return entry.constant and not entry.group and entry.probability in (None, MAX_PROBABILITY_PERCENT)


def _describe_key_problem(entry: Entry, key: Key) -> str | None:
    key_text = get_key_text(key)
    if isinstance(key, PatternKey) and key.error:
        return f"The pattern {escape_for_display(key_text)} {key.error}, so it is tested as plain text. Rewrite it."
    if not entry.tavern_keys and REGEX_LITERAL.fullmatch(key_text):
        key_text = escape_for_display(key_text)
        return f"The slashes of {key_text} are matched as they stand. Remove them, and set `use_regex`."
    return None
