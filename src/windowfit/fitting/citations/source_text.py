"""Converts between the range of a citation and character offsets in the text of its source."""

from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from windowfit.formats.citations import Citation, Source
from windowfit.formats.edits import PARAGRAPH_SEPARATOR


class TextSpan(NamedTuple):
    start: int
    stop: int


class SourceText:
    """The blocks or pages of a source, joined. `text` is empty if the source cannot be read here."""

    def __init__(self, source: Source) -> None:
        self._unit = source.unit
        self._texts = source.texts
        if source.unit == "page":
            from windowfit.counting.media_metadata import read_pdf_pages

            self._texts = read_pdf_pages(source.data)
        self.text = PARAGRAPH_SEPARATOR.join(self._texts)
        self._offsets = [0, *accumulate(len(text) + len(PARAGRAPH_SEPARATOR) for text in self._texts)]
        self._first_number = 1 if source.unit == "page" else 0

    def get_span(self, citation: Citation) -> TextSpan | None:
        """Return the characters that `citation` covers, or None if its range is not one of this source."""
        if citation.unit != self._unit:
            return None
        if self._unit == "character":
            is_valid = 0 <= citation.start < min(citation.stop, len(self.text))
            return TextSpan(citation.start, min(citation.stop, len(self.text))) if is_valid else None
        start = citation.start - self._first_number
        stop = max(citation.stop - self._first_number, start + 1)  # An inclusive end can equal the start.
        if start < 0 or stop > len(self._texts):
            return None
        return TextSpan(self._offsets[start], self._offsets[stop] - len(PARAGRAPH_SEPARATOR))

    def move_citation(self, citation: Citation, span: TextSpan) -> Citation:
        """Return `citation` with the smallest range of this source that covers `span`, and with that range's text."""
        cited_text = self.text[span.start : span.stop]
        if self._unit not in ("block", "page"):
            return citation._replace(unit="character", start=span.start, stop=span.stop, cited_text=cited_text)
        start = bisect_right(self._offsets, span.start) - 1
        stop = max(bisect_right(self._offsets, span.stop - 1), start + 1)
        if self._unit == "block":  # A block is cited whole, and a page by the sentence.
            cited_text = "".join(self._texts[start:stop])
        return citation._replace(
            unit=self._unit, start=start + self._first_number, stop=stop + self._first_number, cited_text=cited_text
        )
