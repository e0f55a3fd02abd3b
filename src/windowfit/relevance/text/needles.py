"""Searches normalised text for many strings in one pass."""

from collections.abc import Mapping
from operator import itemgetter

import ahocorasick  # type: ignore[import-not-found]

_get_value = itemgetter(1)  # A match is its last offset and its value.


class NeedleFinder[Value]:
    """Finds the keys of `values_by_needle`. Needles and texts are UTF-8."""

    def __init__(self, values_by_needle: Mapping[bytes, Value]) -> None:
        self._automaton = ahocorasick.Automaton()
        for needle, value in values_by_needle.items():
            self._automaton.add_word(needle.decode(), value)
        self._automaton.make_automaton()
        self._is_empty = not len(self._automaton)

    def find_values(self, text: bytes) -> set[Value]:
        """Return the value of each needle that occurs in `text`."""
        if self._is_empty:  # An empty automaton raises when it is searched.
            return set()
        return set(map(_get_value, self._automaton.iter(text.decode())))
