"""Splits a marked span into the passages that the application joined, each with the label that belongs to it."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from windowfit.fitting.inline.markers import TAG, Span, strip_span
from windowfit.fitting.text.shortening import is_structured
from windowfit.relevance.text.dependencies import find_dependencies

_MAX_PASSAGES = 5000
"""A span with more is one document."""
_MAX_WRAPPER_DEPTH = 4
_MAX_WRAPPER_CHARACTERS = 600
"""Tags and metadata around a text are kept with it, up to this size."""
_MAX_TITLE_CHARACTERS = 120
_MIN_WRAPPED_LINE_CHARACTERS = 55
"""A line of at least this length, before a line of a similar length, is hard-wrapped prose and not a title."""
_MAX_WRAPPED_LINE_RATIO = 1.5
_MAX_METADATA_CHARACTERS = 1000

_NEXT_TAG = re.compile(rf"\s*+{TAG.pattern}")
_PARAGRAPH_BREAK = re.compile(r"[\r\n](?:(?<=\r)\n|(?<=\n))(?:(?:[ \t]*+\r?\n)++|(?=\[\d{1,4}\]))")
_LINE_BREAK = re.compile(r"\r?\n")
_METADATA = re.compile(r"(?:[^\W\d][\w -]{0,30}: [^\n]{0,300}(?<![.!?。])(?:\n|\Z))+\s*")
_LABEL = re.compile(r"\[[^\[\]\n]{1,80}\](?!\():?\s*|(?:[^\W\d]\w{0,15} )\d{1,4}:\s+")
_LIST_ITEM = re.compile(r"\s*(?:[-*•|]|\d{1,2}[.)])\s")
_SENTENCE_ENDS = (".", "!", "?", ",", ";", "。", "！", "？", "，", "।")
_TITLE_NOISE = re.compile(r"^(?:[a-z_]+|Title|Source): |(?<=\w)\.[a-z]{2,4}$")
"""The key of a metadata line, and the extension of a file name."""
_ATTRIBUTE_VALUE = re.compile(r"""["']([^"']*)["']""")


class Passage(NamedTuple):
    """A part of a region. `prefix` and `suffix` are sent unchanged if any of `text` is."""

    text: str
    title: str = ""
    prefix: str = ""
    suffix: str = ""
    separator: str = ""
    """The whitespace before the next passage."""


class _Element(NamedTuple):
    name: str
    outer: Span
    inner: Span


def unwrap_span(text: str, span: Span) -> Span:
    """Return the content of `span` inside any enclosing tags, and without short sibling elements such as a title."""
    for _ in range(_MAX_WRAPPER_DEPTH):
        elements = _parse_elements(text, span)
        if not elements or _is_list(elements):
            break
        inner = max((element.inner for element in elements), key=_get_length)
        if _get_length(span) - _get_length(inner) > _MAX_WRAPPER_CHARACTERS:
            break
        span = strip_span(text, inner)
    return span


def split_passages(text: str) -> list[Passage]:
    """Return the passages of `text`, which has no surrounding whitespace. Joined, they give `text` again."""
    elements = _parse_elements(text, Span(0, len(text)))
    if _is_list(elements):
        spans = [(element.outer, unwrap_span(text, strip_span(text, element.inner))) for element in elements]
    else:
        spans = _split_paragraphs(text)
    if not 0 < len(spans) <= _MAX_PASSAGES:
        return [Passage(text)]
    next_starts = [outer.start for outer, _ in spans[1:]] + [len(text)]
    return [
        Passage(
            text[inner.start : inner.stop],
            title=_extract_title(text[outer.start : inner.start]),
            prefix=text[outer.start : inner.start],
            suffix=text[inner.stop : outer.stop],
            separator=text[outer.stop : next_start],
        )
        for (outer, inner), next_start in zip(spans, next_starts, strict=True)
    ]


def _get_length(span: Span) -> int:
    return span.stop - span.start


def _is_list(elements: Sequence[_Element]) -> bool:
    return len(elements) > 1 and len({element.name for element in elements}) == 1


def _parse_elements(text: str, span: Span) -> list[_Element]:
    """Return the elements of `span` if it has nothing else. Their content is not escaped, so it is not XML."""
    elements = []
    offset = span.start
    while offset < span.stop:
        tag = _NEXT_TAG.match(text, offset, span.stop)
        if tag is None or tag["slash"]:
            return []
        closing_tag = f"</{tag['name']}>"
        content_stop = text.find(closing_tag, tag.end(), span.stop)
        if content_stop < 0:
            return []
        offset = content_stop + len(closing_tag)
        elements.append(_Element(tag["name"], Span(tag.start("slash") - 1, offset), Span(tag.end(), content_stop)))
    return elements


def _split_paragraphs(text: str) -> list[tuple[Span, Span]]:
    """Return the span of each passage with and without its header, or nothing if `text` is code or data.

    After a header, only another header starts a passage, so that no paragraph appears under the wrong one.
    """
    breaks = list(_PARAGRAPH_BREAK.finditer(text))
    if not breaks and all(line.rstrip().rstrip("\"')”").endswith(_SENTENCE_ENDS) for line in text.split("\n")):
        breaks = list(_LINE_BREAK.finditer(text))
    boundaries = [0, *(offset for match in breaks for offset in match.span()), len(text)]
    paragraphs = [Span(*pair) for pair in list(pairwise(boundaries))[::2]]
    spans: list[tuple[Span, Span]] = []
    for paragraph in paragraphs:
        content = text[paragraph.start : paragraph.stop]
        header_length = _measure_header(content)
        if spans and _continues_passage(text, *spans[-1], content, has_header=header_length > 0):
            outer, inner = spans.pop()
            content_start = inner.start if _get_length(inner) else paragraph.start
            spans.append((Span(outer.start, paragraph.stop), Span(content_start, paragraph.stop)))
        else:
            spans.append((paragraph, Span(paragraph.start + header_length, paragraph.stop)))
    is_labelled = all(inner.start > outer.start for outer, inner in spans)
    return spans if is_labelled or not is_structured(text) else []


def _continues_passage(text: str, outer: Span, inner: Span, paragraph: str, *, has_header: bool) -> bool:
    if not _get_length(inner) or text.endswith((":", "："), 0, outer.stop) or _LIST_ITEM.match(paragraph):
        return True
    is_qualifier = 0 in find_dependencies(["", paragraph.partition("\n")[0]])  # An exception or a warning.
    return is_qualifier or (inner.start > outer.start and not has_header)


def _measure_header(paragraph: str) -> int:
    """Return the length of what opens `paragraph` and names its source: metadata lines, a label or a title line."""
    if metadata := _METADATA.match(paragraph[:_MAX_METADATA_CHARACTERS]):
        return metadata.end()
    first_line, line_break, remainder = paragraph.partition("\n")
    next_line, _, _ = remainder.partition("\n")
    is_wrapped = len(first_line) >= _MIN_WRAPPED_LINE_CHARACTERS and (
        len(next_line) < _MAX_WRAPPED_LINE_RATIO * len(first_line)
    )
    is_sentence = first_line.rstrip().endswith(_SENTENCE_ENDS) or is_wrapped or next_line[:1].islower()
    can_be_title = len(first_line) <= _MAX_TITLE_CHARACTERS and first_line[:1].isalnum() and bool(line_break)
    if first_line.startswith(("# ", "## ")) or (can_be_title and not is_sentence and not _LIST_ITEM.match(first_line)):
        return len(first_line) + len(line_break)
    label = _LABEL.match(paragraph)
    return label.end() if label else 0


def _extract_title(prefix: str) -> str:
    """Return the names in `prefix`: its text and the values of its attributes and metadata, without bare numbers."""
    text = TAG.sub(lambda tag: "\n".join(["", *_ATTRIBUTE_VALUE.findall(tag["attributes"]), ""]), prefix)
    values = [_TITLE_NOISE.sub("", line.strip()) for line in text.splitlines()]
    return " ".join(value.strip() for value in values if any(map(str.isalpha, value)))
