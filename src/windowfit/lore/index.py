"""An Aho-Corasick prefilter that finds the entries that a text can trigger, in time independent of the book's size."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import TYPE_CHECKING

import ahocorasick  # type: ignore[import-not-found]

from windowfit.lore.entry import Entry
from windowfit.lore.keys import Key, ScanText, fold_width, get_required_literals, parse_keys

if TYPE_CHECKING:
    from windowfit.relevance import bm25

# Only a prefix of a long key is indexed. That bounds the memory, and the number of keys that end at one offset.
_MAX_NEEDLE_CHARS = 32
# The name and the keys of an entry state its topic, so they are repeated in its passage.
_TOPIC_REPETITIONS = 2


def _make_needle(literal: str) -> str:
    # Unlike `lower`, `casefold` maps a letter independently of its position in a word, so no match is missed.
    return fold_width(literal)[:_MAX_NEEDLE_CHARS].lower().casefold()


@dataclass(slots=True)
class PrefilterResult:
    """The result of one pass of the automaton over a text."""

    entry_indexes: set[int]
    """A superset of the entries that have a primary key in the text."""
    end_offsets: dict[str, int]
    """The offset of the last character of the first occurrence of each needle."""
    aligned_text: ScanText | None
    """The text, or None if case folding changed its length, so that `end_offsets` do not apply to it."""

    def find_search_start(self, entry: Entry, key: Key, text: ScanText) -> int | None:
        """Return the offset in `text` from which to search for the primary `key`, or None if it cannot match.

        `text` is the prefiltered text or a part of it.
        """
        literals = get_required_literals(entry, key)
        for needle in map(_make_needle, literals):
            end_offset = self.end_offsets.get(needle)
            if end_offset is not None:
                return end_offset + 1 - len(needle) if text is self.aligned_text and isinstance(key, str) else 0
        return None if literals else 0


class EntryIndex:
    """The enabled entries of a book, with their parsed keys. An entry index is an index into `entries`."""

    def __init__(self, entries: tuple[Entry, ...], scan_depth: int) -> None:
        self.entries = entries
        self.indexes_by_id = {entry.id: index for index, entry in enumerate(entries)}
        self.primary_keys = [parse_keys(entry, entry.keys) for entry in entries]
        self.constant_indexes = [index for index, entry in enumerate(entries) if entry.constant]
        self.scan_depths = [scan_depth if entry.scan_depth is None else entry.scan_depth for entry in entries]
        # A depth of 0 scans all messages, so it is the greatest.
        self.max_scan_depth = max(set(self.scan_depths), key=lambda depth: depth or inf, default=1)
        self._secondary_keys: dict[int, list[Key]] = {}

        self._unfiltered_indexes: list[int] = []
        self._indexes_by_needle: dict[str, list[int]] = {}
        for index, entry in enumerate(entries):
            for key in filter(None, self.primary_keys[index]):
                literals = get_required_literals(entry, key)
                if not literals:
                    self._unfiltered_indexes.append(index)
                for literal in literals:
                    self._indexes_by_needle.setdefault(_make_needle(literal), []).append(index)
        self._automaton = ahocorasick.Automaton()
        for needle in self._indexes_by_needle:
            self._automaton.add_word(needle, needle)
        self._automaton.make_automaton()

    def prefilter_entries(self, text: ScanText) -> PrefilterResult:
        """Return the entries whose primary keys can match `text`."""
        folded_text = text.lowercase.casefold()
        end_offsets: dict[str, int] = {}
        if self._indexes_by_needle:  # An empty automaton cannot be searched.
            for end_offset, needle in self._automaton.iter(folded_text):
                if needle not in end_offsets:
                    end_offsets[needle] = end_offset
        entry_indexes = {index for needle in end_offsets for index in self._indexes_by_needle[needle]}
        entry_indexes.update(self._unfiltered_indexes)
        aligned_text = text if len(folded_text) == len(text.folded) else None
        return PrefilterResult(entry_indexes, end_offsets, aligned_text)

    def get_secondary_keys(self, entry_index: int) -> list[Key]:
        """Return the secondary keys of an entry. They are parsed on first use."""
        if entry_index not in self._secondary_keys:
            entry = self.entries[entry_index]
            self._secondary_keys[entry_index] = parse_keys(entry, entry.secondary_keys)
        return self._secondary_keys[entry_index]

    @cached_property
    def passages(self) -> list[str]:
        """The text by which a mode ranks each entry."""
        return [
            f"{' '.join([entry.name, *entry.keys] * _TOPIC_REPETITIONS)}\n{entry.description}\n{entry.content}"
            for entry in self.entries
        ]

    @cached_property
    def bm25_index(self) -> bm25.Bm25Index:
        from windowfit.relevance import bm25

        return bm25.Bm25Index(self.passages)
