"""Finds the entries that a text triggers."""

from collections.abc import Iterator
from random import Random

from windowfit.lore.candidates import CandidateId, ChatBook, EntryCandidate
from windowfit.lore.conversation import ScanConversation
from windowfit.lore.entry import MAX_PROBABILITY_PERCENT
from windowfit.lore.index import PrefilterResult
from windowfit.lore.keys import Key, KeyMatcher, ScanText, get_key_text


class EntryScanner:
    """Scans the books for one reply. Each random value is seeded by its purpose, so a repeated scan is identical."""

    def __init__(self, conversation: ScanConversation, matcher: KeyMatcher, seed: int | str) -> None:
        self._conversation = conversation
        self._matcher = matcher
        self._seed = seed
        self.pattern_timeouts: dict[CandidateId, tuple[EntryCandidate, str]] = {}

    def create_rng(self, *purpose: str) -> Random:
        """Return a generator that depends only on the seed, the conversation and `purpose`."""
        return Random(ascii((self._seed, self._conversation.fingerprint, purpose)))

    def roll_probability(self, candidate: EntryCandidate) -> bool:
        """Return whether `candidate` passes the `probability` of its entry in this reply."""
        probability = candidate.entry.probability
        if probability is None or probability == MAX_PROBABILITY_PERCENT:
            return True
        rng = self.create_rng("probability", candidate.chat_book.id, candidate.entry.id)
        return MAX_PROBABILITY_PERCENT * rng.random() < probability

    def draw_group_member(self, members: list[EntryCandidate]) -> EntryCandidate:
        """Return one of `members`, drawn by `group_weight`. Return the first if no weight is positive."""
        weighted = [member for member in members if member.entry.group_weight > 0]
        if not weighted:
            return members[0]
        if len(weighted) == 1:
            return weighted[0]
        # Normalised, so that the sum of very large weights stays finite.
        max_weight = max(member.entry.group_weight for member in weighted)
        weights = [member.entry.group_weight / max_weight for member in weighted]
        return self.create_rng("group", members[0].entry.group).choices(weighted, weights)[0]

    def scan_conversation(
        self, chat_book: ChatBook, mode_selection: list[EntryCandidate] | None
    ) -> Iterator[EntryCandidate]:
        """Yield the candidates that the conversation triggers. `mode_selection`, unless None, replaces key matching."""
        index = chat_book.index
        question = self._conversation.question
        selected = {candidate.entry_index: candidate for candidate in mode_selection or ()}
        if mode_selection is None:
            prefilter = index.prefilter_entries(self._conversation.get_recent_text(index.max_scan_depth))
            entry_indexes = prefilter.entry_indexes
        else:
            prefilter = index.prefilter_entries(ScanText(""))
            entry_indexes = set(selected)
        for entry_index in sorted({*entry_indexes, *index.constant_indexes, *chat_book.sticky_indexes}):
            if index.entries[entry_index].delay_until_recursion:
                continue
            text = self._conversation.get_recent_text(index.scan_depths[entry_index])
            if candidate := self._match_entry(chat_book, entry_index, text, prefilter, selected.get(entry_index)):
                if candidate.source == "keys" and question:
                    question_keys = self._find_matching_keys(candidate, index.primary_keys[entry_index], question)
                    candidate.is_in_question = bool(question_keys)
                yield candidate

    def scan_entry_text(
        self, chat_book: ChatBook, text: ScanText, submitted_ids: set[CandidateId]
    ) -> Iterator[EntryCandidate]:
        """Yield the candidates that `text`, the content of admitted entries, triggers, except for `submitted_ids`."""
        index = chat_book.index
        prefilter = index.prefilter_entries(text)
        for entry_index in sorted({*prefilter.entry_indexes, *index.constant_indexes, *chat_book.sticky_indexes}):
            if (chat_book.book_index, entry_index) in submitted_ids or index.entries[entry_index].exclude_recursion:
                continue
            if candidate := self._match_entry(chat_book, entry_index, text, prefilter):
                if candidate.source == "keys":
                    candidate.source = "recursion"
                yield candidate

    def _match_entry(
        self,
        chat_book: ChatBook,
        entry_index: int,
        text: ScanText,
        prefilter: PrefilterResult,
        mode_candidate: EntryCandidate | None = None,
    ) -> EntryCandidate | None:
        """Return the candidate for an entry, or None if its timers, keys or probability reject it."""
        entry = chat_book.index.entries[entry_index]
        if entry_index in chat_book.sticky_indexes:
            return EntryCandidate(chat_book, entry_index, entry, "sticky")
        if not chat_book.can_activate(entry):
            return None
        candidate = mode_candidate or EntryCandidate(
            chat_book, entry_index, entry, "constant" if entry.constant else "keys"
        )
        if candidate.source == "keys":
            primary_keys = chat_book.index.primary_keys[entry_index]
            candidate.keys = self._find_matching_keys(candidate, primary_keys, text, prefilter)
            if not (candidate.keys and self._match_secondary_keys(candidate, text)):
                return None
        return candidate if self.roll_probability(candidate) else None

    def _match_secondary_keys(self, candidate: EntryCandidate, text: ScanText) -> bool:
        """Return whether `text` satisfies the `selective_logic` of the candidate's entry."""
        entry = candidate.entry
        if not (entry.selective and entry.secondary_keys):
            return True
        keys = candidate.chat_book.index.get_secondary_keys(candidate.entry_index)
        match_count = len(self._find_matching_keys(candidate, keys, text))
        required_count = len(keys) if entry.selective_logic.endswith("_all") else 1
        if entry.selective_logic.startswith("not"):
            return match_count < required_count
        return match_count >= required_count

    def _find_matching_keys(
        self, candidate: EntryCandidate, keys: list[Key], text: ScanText, prefilter: PrefilterResult | None = None
    ) -> tuple[str, ...]:
        """Return the texts of the `keys` that match `text`, and record the patterns that time out."""
        matching_keys = []
        for key in keys:
            start = prefilter.find_search_start(candidate.entry, key, text) if prefilter else 0
            if start is None:
                continue
            if self._matcher.match_key(candidate.entry, key, text, start):
                matching_keys.append(get_key_text(key))
            elif key in self._matcher.timed_out_keys:
                self.pattern_timeouts[candidate.id] = (candidate, get_key_text(key))
        return tuple(matching_keys)
