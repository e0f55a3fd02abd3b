"""Finds the spans of a text that `Budget.inline_documents` marks, and escapes what would end such a span early."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from windowfit.budget import ATTACHMENTS, InlineMarker

_MIN_SPAN_CHARACTERS = 40
"""A shorter span is too small to cut, and is often an instruction that mentions its own markers."""
_ATTRIBUTES = r"(?:\s[^<>]{0,2000})?(?<!/)"
TAG = re.compile(rf"<(?P<slash>/?)(?P<name>[^\W\d][\w:.-]{{0,63}})(?P<attributes>{_ATTRIBUTES})>")
"""An opening or a closing tag."""


class Span(NamedTuple):
    start: int
    stop: int


class MarkedSpan(NamedTuple):
    start: int
    stop: int
    marker: InlineMarker


def find_marked_spans(text: str, markers: Sequence[InlineMarker]) -> list[MarkedSpan]:
    """Return the spans between `markers` in order, without surrounding whitespace or nested spans."""
    candidates = []
    for marker in markers:
        if marker != ATTACHMENTS:
            found = _iter_tag_spans(text, marker) if isinstance(marker, str) else _iter_literal_spans(text, *marker)
            candidates += [MarkedSpan(*strip_span(text, span), marker) for span in found]
    spans: list[MarkedSpan] = []
    for span in sorted(candidates, key=lambda span: (span.start, -span.stop)):
        if span.stop - span.start >= _MIN_SPAN_CHARACTERS and (not spans or span.start >= spans[-1].stop):
            spans.append(span)
    return spans


def strip_span(text: str, span: Span) -> Span:
    content = text[span.start : span.stop]
    start = span.stop - len(content.lstrip())
    return Span(start, start + len(content.strip()))


def measure_tags(text: str) -> dict[str, int]:
    """Return the number of characters that each tag name encloses in `text`."""
    sizes: dict[str, int] = {}
    content_starts = {}
    for tag in TAG.finditer(text):
        name = tag["name"]
        if not tag["slash"]:
            content_starts[name] = tag.end()
        elif name in content_starts:
            sizes[name] = sizes.get(name, 0) + tag.start() - content_starts.pop(name)
    return sizes


def escape_closing_tags(text: str, names: Sequence[str]) -> str:
    """Return `text` without anything that reads as the closing tag of one of `names`."""
    if not names or "<" not in text:
        return text
    alternatives = "|".join(map(re.escape, names))
    return re.sub(rf"(?i)<(?=\s{{0,16}}/\s{{0,16}}(?:{alternatives})(?![\w:.-]))", "&lt;", text)


def escape_literal(text: str, literal: str) -> str:
    """Return `text` with the first visible character of each `literal` as an XML character reference."""
    visible = literal.lstrip()
    if not visible or literal not in text:
        return text
    before = re.escape(literal.removesuffix(visible))
    return re.sub(rf"(?<={before}){re.escape(visible[0])}(?={re.escape(visible[1:])})", f"&#{ord(visible[0])};", text)


def _iter_tag_spans(text: str, name: str) -> Iterator[Span]:
    """A closing tag pairs with the nearest opening tag, because instructions mention the tag: "Use the <context>"."""
    start = None
    for tag in re.finditer(rf"(?i)<(/?){re.escape(name)}{_ATTRIBUTES}>", text):
        if not tag.group(1):
            start = tag.end()
        elif start is not None:
            yield Span(start, tag.start())
            start = None


def _iter_literal_spans(text: str, opening: str, closing: str) -> Iterator[Span]:
    """An empty `opening` is the start of `text`, and an empty `closing` is its end."""
    offset = 0
    while (opening_offset := text.find(opening, offset)) >= 0:
        start = opening_offset + len(opening)
        stop = text.find(closing, start) if closing else len(text)
        if stop < 0:
            return
        yield Span(start, stop)
        if not opening:
            return
        offset = stop + len(closing)
