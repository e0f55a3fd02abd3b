"""Formats a report as plain text, and as HTML for a notebook. Names from the request are escaped in both."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from html import escape
from typing import Any, NamedTuple

_MAX_CUTS_PER_SECTION = 12
_MAX_PLACE_LENGTH = 60


class _Table(NamedTuple):
    rows: list[tuple[str, ...]]
    """The first row is the header."""
    numeric_columns: tuple[int, ...]


type Block = str | _Table


class LoreText(NamedTuple):
    text: str
    has_skipped_entries: bool


def format_text(blocks: Sequence[Block]) -> str:
    return "\n\n".join(block if isinstance(block, str) else _format_text_table(block) for block in blocks)


def format_html(blocks: Sequence[Block]) -> str:
    return "\n".join(
        f'<p style="white-space:pre-wrap">{escape(block)}</p>' if isinstance(block, str) else _format_html_table(block)
        for block in blocks
    )


def build_blocks(report: Mapping[str, Any], lore: LoreText | None) -> list[Block]:
    """Return the paragraphs and tables for `report`, which is the value of `Report.to_dict`."""
    blocks: list[Block] = [_format_heading(report), _build_section_table(report)]
    if lore:
        blocks.insert(0 if lore.has_skipped_entries else len(blocks), lore.text)
    blocks.append(_build_cut_table(report["cuts"]) if report["cuts"] else "Nothing was cut.")
    return [*blocks, *map(_escape_unprintable, report["notes"])]


def _format_heading(report: Mapping[str, Any]) -> str:
    token_count = f"{report['input_tokens']:,}"
    if report["upper"] != report["input_tokens"]:
        token_count += f" (at most {report['upper']:,})"
    details = [f"{report['output_reserve']:,} reserved for output"]
    if report["window_use"] is not None:
        details.append(f"{report['window_use']:.0%} of a window of {report['window']:,}")
    if report["cost"] is not None and report["currency"]:
        details.append(f"costs at most {Decimal(report['cost']):.4f} {report['currency']}")
    else:
        details.append("cost unknown")
    model = _escape_unprintable(report["model"] or report["api"])
    lines = [f"{model}: {token_count} of {report['input_budget']:,} input tokens", ", ".join(details)]
    if report["expected_cost"] != report["uncut_cost"]:
        expected_cost, uncut_cost = Decimal(report["expected_cost"]), Decimal(report["uncut_cost"])
        lines.append(f"expected input cost {expected_cost:.4f} {report['currency']}, uncut {uncut_cost:.4f}")
    return "\n".join(lines)


def _build_section_table(report: Mapping[str, Any]) -> _Table:
    rows: list[tuple[str, ...]] = [("Section", "Before", "After")]
    for name, size in report["sections"].items():
        rows.append((name.replace("_", " "), f"{size['before']:,}", f"{size['after']:,}"))
    rows.append(("total", f"{report['input_tokens_before']:,}", f"{report['input_tokens']:,}"))
    return _Table(rows, numeric_columns=(1, 2))


def _build_cut_table(all_cuts: Sequence[Mapping[str, Any]]) -> _Table:
    rows: list[tuple[str, ...]] = [("Cut", "Place", "Before", "After", "Why")]
    for section in dict.fromkeys(cut["section"] for cut in all_cuts):
        cuts = [cut for cut in all_cuts if cut["section"] == section]
        listed_count = len(cuts) if len(cuts) <= _MAX_CUTS_PER_SECTION else _MAX_CUTS_PER_SECTION - 1
        name = section.replace("_", " ")
        for cut in cuts[:listed_count]:
            place = _escape_unprintable(cut["place"])[:_MAX_PLACE_LENGTH]
            reason = _escape_unprintable(cut["reason"])
            rows.append((f"{name} {cut['action']}", place, f"{cut['before']:,}", f"{cut['after']:,}", reason))
        if unlisted := cuts[listed_count:]:
            before = sum(cut["before"] for cut in unlisted)
            after = sum(cut["after"] for cut in unlisted)
            rows.append((name, f"{len(unlisted):,} more", f"{before:,}", f"{after:,}", "all are in the JSON report"))
    return _Table(rows, numeric_columns=(2, 3))


def _format_text_table(table: _Table) -> str:
    from rich.cells import cell_len

    widths = [max(map(cell_len, column)) for column in zip(*table.rows, strict=True)]
    lines = []
    for row in table.rows:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - cell_len(cell))
            cells.append(padding + cell if column in table.numeric_columns else cell + padding)
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)


def _format_html_table(table: _Table) -> str:
    lines = []
    for row_index, row in enumerate(table.rows):
        tag = "td" if row_index else "th"
        cells = []
        for column, cell in enumerate(row):
            alignment = "right" if column in table.numeric_columns else "left"
            cells.append(f'<{tag} style="text-align:{alignment}">{escape(cell)}</{tag}>')
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return "\n".join(["<table>", *lines, "</table>"])


def _escape_unprintable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
