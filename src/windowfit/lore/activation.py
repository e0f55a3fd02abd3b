"""Activation for one reply: scan, resolve groups, add the location, apply the budgets, recurse, advance the timers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from windowfit.lore.active import Active, Skipped
from windowfit.lore.budgets import BudgetLedger, LoreConstraints
from windowfit.lore.candidates import CandidateId, ChatBook, EntryCandidate
from windowfit.lore.entry import Entry
from windowfit.lore.fields import escape_for_display
from windowfit.lore.keys import ScanText
from windowfit.lore.macros import MacroExpander
from windowfit.lore.scan import EntryScanner
from windowfit.lore.state import BookState, State

# A note recommends a mode for a book of at least `_LARGE_BOOK_ENTRIES` that has `_MODE_HINT_SKIPS` skips in one reply,
# or skips in that many consecutive replies.
_LARGE_BOOK_ENTRIES = 30
_MODE_HINT_SKIPS = 3
_MAX_FAILURE_NOTES = 10
MODE_ADVICE = (
    "Try `mode=Retrieval()`, which ranks them against the conversation, or `mode=Router(model)`, in which a model "
    "picks them."
)
"""Ends that note. An interface that is not Python replaces it with its own remedy."""


@dataclass(slots=True)
class PreparedLore:
    """The inputs of an activation that do not depend on the available tokens."""

    chat_books: list[ChatBook]
    """The enabled books."""
    scanner: EntryScanner
    state: State
    fingerprint: str
    macros: Mapping[str, str]
    count_tokens: Callable[[str], int]
    chat_budget: int
    location: Sequence[tuple[ChatBook, int]]
    """The book and the entry index of each entry of the current location."""
    location_budget: int
    mode_selections: dict[ChatBook, list[EntryCandidate]]
    """The candidates that a mode selected. For the books in it, they replace key matching."""
    notes: list[str]

    def activate_entries(self, constraints: LoreConstraints) -> Active:
        """Return the lore that fits `constraints`. It calls no model, and can be called repeatedly."""
        active = _Activation(self, constraints).run()
        # A summary is the only content that its mode adds, so a book whose summary is skipped falls back to keys.
        fallback_ids = {skip.book for skip in active.skipped if skip.source == "summary"}
        if not fallback_ids:
            return active
        mode_selections = {
            chat_book: selection
            for chat_book, selection in self.mode_selections.items()
            if chat_book.id not in fallback_ids
        }
        notes = [
            f"{chat_book.label}: the summary did not fit, so keys were used."
            for chat_book in self.chat_books
            if chat_book.id in fallback_ids
        ]
        return replace(self, mode_selections=mode_selections, notes=self.notes + notes).activate_entries(constraints)

    def expand_entry(
        self, expander: MacroExpander, chat_book: ChatBook, entry: Entry, variables: dict[str, str]
    ) -> str:
        """Return the content of `entry` with its macros expanded, using this reply's random values for that entry."""
        return expander.expand(
            entry.content, variables, lambda: self.scanner.create_rng("macros", chat_book.id, entry.id)
        )


class _Activation:
    """The working state of one call of `activate`."""

    def __init__(self, prepared: PreparedLore, constraints: LoreConstraints) -> None:
        self._prepared = prepared
        self._outlets = constraints.outlets
        self._scanner = prepared.scanner
        self._expander = MacroExpander(prepared.macros)
        self._ledger = BudgetLedger(
            chat_budget=prepared.chat_budget,
            constraints=constraints,
            variables=dict(prepared.state.variables),
            expand_content=self._expand_content,
            count_tokens=prepared.count_tokens,
        )
        self._submitted_ids: set[CandidateId] = set()
        # Constant entries that exceed the location budget. The scan must not add them again.
        self._excluded_ids: set[CandidateId] = set()
        self._location_skips: dict[CandidateId, Skipped] = {}
        self._group_members: dict[CandidateId, EntryCandidate] = {}
        self._missing_outlet_candidates: dict[CandidateId, EntryCandidate] = {}

    def run(self) -> Active:
        location_candidates = self._select_location_candidates()
        batch = self._resolve_groups(self._scan_conversation())
        batch_ids = {candidate.id for candidate in batch}
        batch += [candidate for candidate in location_candidates if candidate.id not in batch_ids]
        self._run_recursion(self._admit_batch(batch))
        return self._build_result()

    def _scan_conversation(self) -> list[EntryCandidate]:
        candidates: list[EntryCandidate] = []
        for chat_book in self._prepared.chat_books:
            selected_entries = None
            if chat_book in self._prepared.mode_selections:
                # The ledger mutates candidates, and the selection is shared between activations.
                selection = [replace(candidate) for candidate in self._prepared.mode_selections[chat_book]]
                candidates += [candidate for candidate in selection if candidate.source == "summary"]
                selected_entries = [candidate for candidate in selection if candidate.source != "summary"]
            candidates += self._scanner.scan_conversation(chat_book, selected_entries)
        return candidates

    def _run_recursion(self, admitted: list[EntryCandidate]) -> None:
        """Admit the entries that the text of `admitted` triggers, and repeat with those up to the maximum depth."""
        chat_books = [chat_book for chat_book in self._prepared.chat_books if chat_book.book.recursive_scanning]
        max_depth = max((chat_book.book.max_recursion_depth for chat_book in chat_books), default=0)
        for _ in range(max_depth):
            texts = [
                candidate.text
                for candidate in admitted
                if candidate.chat_book.book.recursive_scanning and not candidate.entry.prevent_recursion
            ]
            if not texts:
                return
            text = ScanText("\n".join(texts))
            candidates: list[EntryCandidate] = []
            for chat_book in chat_books:
                candidates += self._scanner.scan_entry_text(chat_book, text, self._submitted_ids)
            admitted = self._admit_batch(self._resolve_groups(candidates))

    def _admit_batch(self, batch: list[EntryCandidate]) -> list[EntryCandidate]:
        self._submitted_ids.update([candidate.id for candidate in batch])
        return self._ledger.admit_batch(batch)

    def _expand_content(self, candidate: EntryCandidate, variables: dict[str, str]) -> str:
        if candidate.source == "summary":  # Model output must not run macros.
            return candidate.entry.content
        return self._prepared.expand_entry(self._expander, candidate.chat_book, candidate.entry, variables)

    def _check_outlet(self, candidate: EntryCandidate) -> bool:
        """Return False, and record `candidate` for a note, if the instructions lack the outlet that it names."""
        entry = candidate.entry
        if entry.position == "outlet" and self._outlets is not None and entry.outlet_name.strip() not in self._outlets:
            self._missing_outlet_candidates[candidate.id] = candidate
            return False
        return True

    def _select_location_candidates(self) -> list[EntryCandidate]:
        """Return the entries of the location that fit its budget. They are counted before macro expansion."""
        budget = self._prepared.location_budget
        candidates = [
            EntryCandidate(chat_book, entry_index, chat_book.index.entries[entry_index], "location")
            for chat_book, entry_index in self._prepared.location
        ]
        used_tokens = 0
        selected = []
        for candidate in sorted(candidates, key=EntryCandidate.get_admission_order):
            entry = candidate.entry
            if not (candidate.chat_book.can_activate(entry) and self._scanner.roll_probability(candidate)):
                continue
            if not (self._check_outlet(candidate) and entry.content.strip()):
                continue
            candidate.tokens = self._prepared.count_tokens(entry.content)
            if 0 < budget < used_tokens + candidate.tokens:
                skip = candidate.to_skipped("location", chat_budget=budget, chat_used=used_tokens)
                self._location_skips[candidate.id] = skip
                if entry.constant:
                    self._excluded_ids.add(candidate.id)
            else:
                used_tokens += candidate.tokens
                selected.append(candidate)
        return selected

    def _resolve_groups(self, candidates: Iterable[EntryCandidate]) -> list[EntryCandidate]:
        """Return the eligible candidates without a group, and one of each group that has no admitted member yet."""
        batch: list[EntryCandidate] = []
        groups: dict[str, list[EntryCandidate]] = {}
        for candidate in sorted(candidates, key=EntryCandidate.get_prompt_order):
            if candidate.id in self._excluded_ids or not self._check_outlet(candidate):
                continue
            if candidate.entry.group:
                groups.setdefault(candidate.entry.group, []).append(candidate)
            else:
                batch.append(candidate)
        if not groups:
            return batch
        admitted_groups = {candidate.entry.group for candidate in self._ledger.admitted}
        for group_name, members in groups.items():
            if group_name not in admitted_groups:
                batch.append(self._scanner.draw_group_member(members))
            for member in members:
                self._group_members.setdefault(member.id, member)
        return batch

    def _build_result(self) -> Active:
        prepared = self._prepared
        admitted = sorted(self._ledger.admitted, key=EntryCandidate.get_prompt_order)
        book_states = {}
        mode_hints = []
        for chat_book in prepared.chat_books:
            skip_count = sum(skip.book == chat_book.id for skip in self._ledger.skipped)
            activated_entries = [
                candidate.entry
                for candidate in admitted
                if candidate.chat_book is chat_book and candidate.source != "sticky"
            ]
            book_state = chat_book.advance_timers(activated_entries, has_skips=skip_count > 0)
            book_states[chat_book.id] = book_state
            if self._is_mode_recommended(chat_book, book_state, skip_count):
                mode_hints.append(f"{chat_book.label} is large and keeps losing entries. {MODE_ADVICE}")
        return Active(
            included=[candidate.to_included() for candidate in admitted],
            skipped=self._collect_skips(),
            state=prepared.state.build_next_state(prepared.fingerprint, self._ledger.variables, book_states),
            notes=prepared.notes + self._build_failure_notes() + mode_hints,
        )

    def _is_mode_recommended(self, chat_book: ChatBook, book_state: BookState, skip_count: int) -> bool:
        if chat_book in self._prepared.mode_selections or len(chat_book.index.entries) < _LARGE_BOOK_ENTRIES:
            return False
        return max(skip_count, book_state.losing) >= _MODE_HINT_SKIPS

    def _collect_skips(self) -> list[Skipped]:
        skips = []
        if self._location_skips:
            # An entry that exceeds the location budget can still be admitted through its keys.
            admitted_ids = {candidate.id for candidate in self._ledger.admitted}
            skips += [skip for candidate_id, skip in self._location_skips.items() if candidate_id not in admitted_ids]
        skips += self._ledger.skipped
        for candidate_id, member in self._group_members.items():
            if candidate_id not in self._submitted_ids:
                member.tokens = self._prepared.count_tokens(member.entry.content)
                skips.append(member.to_skipped("group"))
        return skips

    def _build_failure_notes(self) -> list[str]:
        notes = [
            f"{candidate.label} was left out: its macros {reason}." for candidate, reason in self._ledger.macro_failures
        ]
        for candidate in self._missing_outlet_candidates.values():
            outlet = "{{outlet::" + escape_for_display(candidate.entry.outlet_name) + "}}"
            notes.append(f"{candidate.label} was left out: the instructions have no {outlet}.")
        for candidate, key in self._scanner.pattern_timeouts.values():
            notes.append(
                f"{candidate.label}: the pattern {escape_for_display(key)} ran out of time, and counted as a miss."
            )
        omitted_count = len(notes) - _MAX_FAILURE_NOTES
        if omitted_count > 0:
            return [*notes[:_MAX_FAILURE_NOTES], f"{omitted_count:,} more entries had such trouble."]
        return notes
