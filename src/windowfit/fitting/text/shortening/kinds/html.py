"""HTML pages. The markup is removed, and the text is shortened as Markdown."""

import re
from html.parser import HTMLParser

from windowfit.fitting.text.shortening.kinds.prose import split_prose
from windowfit.fitting.text.shortening.structure import JoinedParts, Part, PieceSelection, Structure

_HIDDEN_TAGS = frozenset(("script", "style", "template", "svg", "noscript", "nav"))
_PARAGRAPH_TAG_LIST = """
    address article aside blockquote body caption details div dl fieldset figcaption figure footer form header hr
    main ol p section summary table ul
"""
_PARAGRAPH_TAGS = frozenset(_PARAGRAPH_TAG_LIST.split())
_LINE_TAGS = frozenset(("br", "dd", "dt", "option"))
_HEADING_LEVELS = {"title": 1} | {f"h{level}": level for level in range(1, 7)}
_WHITESPACE = re.compile(r"\s(?:\s+|(?<! ))")  # A single space needs no replacement.
_MAX_LINK_CHARACTERS = 200
_MAX_LIST_START_DIGITS = 9
_OVERLONG_REFERENCE = re.compile(r"&#\d{20,};?")
"""`HTMLParser` passes the digits of a character reference to `int`, which raises if there are thousands."""


class _MarkdownWriter(HTMLParser):
    """Collects the visible text of a page, with its headings, lists, tables, code and absolute links."""

    def __init__(self) -> None:
        super().__init__()
        self.output: list[str] = []
        self._pending_break = ""
        self._pending_prefix = ""
        self._hidden_tag = ""
        self._is_preformatted = False
        self._cell_count = 0
        self._row_count = 0
        self._item_numbers: list[int | None] = []
        """The last item number of each open list. It is None for an unordered list."""
        self._link = ""

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._hidden_tag:
            return
        if tag in _HIDDEN_TAGS:
            self._hidden_tag = tag
        elif tag in _HEADING_LEVELS:
            self._request_break("\n\n")
            self._pending_prefix = "#" * _HEADING_LEVELS[tag] + " "
        elif tag == "li":
            self._start_item()
        elif tag == "tr":
            self._finish_row()
        elif tag in ("td", "th"):
            self._write_text(" | " if self._cell_count else "| ")
            self._cell_count += 1
        elif tag == "pre":
            self._request_break("\n\n")
            self._write_text("```\n")
            self._is_preformatted = True
        elif tag == "a":
            self._link = dict(attrs).get("href") or ""
        elif tag in _LINE_TAGS:
            self._request_break("\n")
        elif tag in _PARAGRAPH_TAGS:
            self._request_break("\n\n")
            if tag in ("ol", "ul"):
                self._item_numbers.append(_parse_list_start(attrs) - 1 if tag == "ol" else None)

    def handle_endtag(self, tag: str) -> None:
        if self._hidden_tag:
            if tag == self._hidden_tag:
                self._hidden_tag = ""
        elif tag == "a":
            if self._link.startswith("http") and len(self._link) <= _MAX_LINK_CHARACTERS and not self._pending_break:
                self._write_text(f" ({self._link})")
            self._link = ""
        elif tag == "pre" and self._is_preformatted:
            self._is_preformatted = False
            self._write_text("\n```")
            self._request_break("\n\n")
        elif tag == "table":
            self._finish_row()
            self._row_count = 0
            self._request_break("\n\n")
        elif tag in _PARAGRAPH_TAGS or tag in _HEADING_LEVELS:
            self._pending_prefix = ""
            self._request_break("\n\n")
            if tag in ("ol", "ul") and self._item_numbers:
                self._item_numbers.pop()

    def handle_data(self, data: str) -> None:
        if self._hidden_tag:
            return
        if not self._is_preformatted:
            data = _WHITESPACE.sub(" ", data)
            if self._pending_break or not self.output or self.output[-1].endswith(" "):
                data = data.lstrip()
        if data:
            self._write_text(data)

    def _start_item(self) -> None:
        self._request_break("\n")
        number = self._item_numbers[-1] if self._item_numbers else None
        if number is None:
            self._pending_prefix = "- "
        else:
            self._item_numbers[-1] = number + 1
            self._pending_prefix = f"{number + 1}. "

    def _finish_row(self) -> None:
        if self._cell_count:
            self.output.append(" |")
            if not self._row_count:
                self.output.append("\n|" + "---|" * self._cell_count)
            self._row_count += 1
        self._cell_count = 0
        self._request_break("\n")

    def _request_break(self, line_break: str) -> None:
        if self._cell_count:  # A row stays on one line.
            self.handle_data(" ")
        else:
            self._pending_break = max(self._pending_break, line_break)

    def _write_text(self, text: str) -> None:
        self.output.append(self._pending_break + self._pending_prefix + text)
        self._pending_break = ""
        self._pending_prefix = ""


def _parse_list_start(attributes: list[tuple[str, str | None]]) -> int:
    start = (dict(attributes).get("start") or "").strip()
    return int(start) if start.isdecimal() and len(start) <= _MAX_LIST_START_DIGITS else 1


class _MarkupNotice:
    def render_excerpt(self, selection: PieceSelection) -> str:
        return self.condense_text()

    def condense_text(self) -> str:
        return "[… HTML markup and navigation omitted]"


def convert_to_markdown(html: str) -> str:
    """Return the visible text of `html` as Markdown, without scripts, styles and navigation."""
    writer = _MarkdownWriter()
    writer.feed(_OVERLONG_REFERENCE.sub("\N{REPLACEMENT CHARACTER}", html))
    writer.close()
    return "".join(writer.output).strip()


def split_html(structure: Structure, text: str) -> Part | None:
    """Split the visible text of a page. Return None if it has none."""
    markdown = convert_to_markdown(text)
    return JoinedParts([_MarkupNotice(), split_prose(structure, markdown)]) if markdown else None
