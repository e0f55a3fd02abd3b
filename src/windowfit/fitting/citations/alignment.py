"""Finds the part of a text that a span of its excerpt was taken from."""

import re
from functools import cached_property
from itertools import takewhile

from windowfit.fitting.citations.source_text import TextSpan
from windowfit.fitting.text.markup import GAP_MARKER

_FRAGMENT = re.compile(rf"[^\s{GAP_MARKER}](?:[^\n{GAP_MARKER}]*[^\s{GAP_MARKER}])?")
"""The text between line breaks and gap markers."""
_MARKER = re.compile(r"\[[^\[\]]*\]")
_WORD = re.compile(r"\w+")
# Of the occurrences of a repeated text, this many are compared, each by this much text on either side.
_MAX_OCCURRENCES = 1000
_CONTEXT_CHARACTERS = 300
_MAX_FRAGMENTS = 20
"""Each search reads the whole original, so only this many fragments are tried at each end of a span."""


class ExcerptAlignment:
    """`excerpt` has parts of `original` in their order, and markers. Structured text may also be reformatted."""

    def __init__(self, original: str, excerpt: str) -> None:
        self._original = original
        self._excerpt = excerpt

    def find_original_span(self, span: TextSpan) -> TextSpan | None:
        """Return the span of `original` that covers `span` of `excerpt`, or None if that holds only markers.

        Text that cannot be found, such as the summary of a table, stands for all of `original`.
        """
        fragments = [TextSpan(*match.span()) for match in _FRAGMENT.finditer(self._excerpt, span.start, span.stop)]
        fragments = [fragment for fragment in fragments if not self._is_marker(fragment)]
        if not fragments:
            return None
        if found := self._find_verbatim(span) or self._find_verbatim(TextSpan(fragments[0].start, fragments[-1].stop)):
            return found
        first = next(filter(None, map(self._find_fragment, fragments[:_MAX_FRAGMENTS])), None)
        last = next(filter(None, map(self._find_fragment, reversed(fragments[-_MAX_FRAGMENTS:]))), None)
        if not (first and last):
            return TextSpan(0, len(self._original))
        return TextSpan(min(first.start, last.start), max(first.stop, last.stop))

    def _is_marker(self, fragment: TextSpan) -> bool:
        text = self._excerpt[fragment.start : fragment.stop]
        return bool(_MARKER.fullmatch(text)) and text not in self._original

    def _find_fragment(self, fragment: TextSpan) -> TextSpan | None:
        return self._find_verbatim(fragment) or self._find_by_unique_words(fragment)

    def _find_verbatim(self, span: TextSpan) -> TextSpan | None:
        """Of several occurrences, return the one whose neighbouring text agrees best with that of `span`."""
        text = self._excerpt[span.start : span.stop]
        occurrences: list[TextSpan] = []
        start = self._original.find(text)
        while start >= 0 and len(occurrences) < _MAX_OCCURRENCES:
            occurrences.append(TextSpan(start, start + len(text)))
            start = self._original.find(text, start + len(text))
        context = _get_context(self._excerpt, span)

        def count_common_characters(occurrence: TextSpan) -> int:
            return sum(map(_count_common_prefix, context, _get_context(self._original, occurrence), strict=True))

        return max(occurrences, key=count_common_characters, default=None)

    def _find_by_unique_words(self, fragment: TextSpan) -> TextSpan | None:
        """Return the lines from the first to the last of the words of `fragment` that occur once in `original`."""
        words = _WORD.findall(self._excerpt, fragment.start, fragment.stop)
        offsets = [offset for word in words if (offset := self._word_offsets.get(word)) is not None]
        if not offsets:
            return None
        stop = self._original.find("\n", max(offsets))
        return TextSpan(self._original.rfind("\n", 0, min(offsets)) + 1, len(self._original) if stop < 0 else stop)

    @cached_property
    def _word_offsets(self) -> dict[str, int | None]:
        """The offset of each word of `original`, or None if it occurs more than once."""
        offsets: dict[str, int | None] = {}
        for match in _WORD.finditer(self._original):
            offsets[match.group()] = None if match.group() in offsets else match.start()
        return offsets


def _count_common_prefix(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second, strict=False)))


def _get_context(text: str, span: TextSpan) -> tuple[str, str]:
    """Return the text before `span` in reverse, and the text after it."""
    text_before = text[max(span.start - _CONTEXT_CHARACTERS, 0) : span.start]
    return text_before[::-1], text[span.stop : span.stop + _CONTEXT_CHARACTERS]
