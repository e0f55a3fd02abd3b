"""Detects the kind of a text, and passes it to the module of that kind. A module is imported when its kind is met."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from windowfit.fitting.text.shortening.fragments import is_prose
from windowfit.fitting.text.shortening.lines import LONG_LINE_CHARACTERS, LinePart, Lines, parse_lines
from windowfit.fitting.text.shortening.structure import Part, Structure

_SAMPLE_LINES = 120
_SAMPLE_LINE_CHARACTERS = 300
_HEAD_CHARACTERS = 2000
_MIN_TAGS = 8
_MIN_DEFINITIONS = 3
_MAX_PLAIN_SYMBOL_SHARE = 0.002
"""Text with fewer symbols is not code, even if its lines end with semicolons as the clauses of a contract do."""

_CODE_SUFFIX_LIST = """
    .bash .c .cc .cjs .clj .cpp .cs .css .cxx .dart .erl .ex .exs .go .groovy .h .hpp .hs .htm .html .java .jl .js
    .jsx .kt .kts .less .lua .m .mjs .ml .php .pl .proto .ps1 .py .pyi .r .rb .rs .scala .scss .sh .sql .svelte
    .swift .tf .toml .ts .tsx .vue .zig .zsh
"""
_CODE_SUFFIXES = frozenset(_CODE_SUFFIX_LIST.split())
_NESTED_SUFFIXES = frozenset((".json", ".yaml", ".yml", ".xml"))
_PROSE_SUFFIXES = frozenset((".adoc", ".markdown", ".md", ".mdx", ".rst"))

_HTML = re.compile(r"(?im)(?:^|>)\s{0,20}<(?:!doctype html|html|body|div|p|table|section|article|h1|ul)[\s>]")
_MARKUP_START = re.compile(r"(?m)^[ \t]*+(?:1[\t→])?<[?!\w]")
_TAG = re.compile(r"</[\w:.-]+>|/>")
_HUNK_HEADER = re.compile(r"(?m)^@@+ -\d[^\n]*\n[-+ \n]")
_DIFF_LINE = re.compile(r"[-+ ]|@@|diff |index ")
_MATCH_LINE = re.compile(
    r"(?:[A-Za-z]:)?(?=[^\s:]*[A-Za-z])(?:[^\s:]*[./][^\s:]*(?::\d+:|-\d+-)|[\w./\\-]+\.\w{1,4}:(?!:))"
)
_CODE_LINE = re.compile(
    r"\s*(?:(?:def|class|import|from|return|func|fn|function|const|let|var|package|use|pub|export|elif|end|#include)\b"
    r"|(?:if|for|while|try|else|with|except)\b.*:\s*$|[\w.\[\]]+ [-+:|]?= |[\w.]+\(.*[(),]\s*$|//|/\*|.*[;{}]\s*$)"
)
_KEY_LINE = re.compile(r"""\s*(?:- )?(?:["'][^"']+["']|[A-Za-z_][\w./-]*):(?:\s|$)|\s*- \S+\s*$|\s*[\[\]{}],?\s*$""")
_LOG_LINE = re.compile(
    r"\W{0,2}(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d|[A-Z][a-z]{2} [ \d]\d \d\d:|(?:INFO|WARN|DEBUG|ERROR)|E   )"
    r"|.*(?:\bPASSED\b|\bFAILED\b|\.\.\. ok$|:\d+:\d+|\(\d+,\d+\):|\", line \d)|\s*(?:ok \d|[✓✔✗✕])"
)
_DEFINITION_LINE = re.compile(
    r"(?m)^(?:[ \t]{0,8}(?:(?:async |pub |export )?(?:def|fn|func|function) \w+\(|class \w+(?:\(|:$))"
    r"|from [\w.]+ import |#(?:include [<\"]|define \w))"
)
_MARKDOWN_LINE = re.compile(r"#{2,6} \S|```")

# The share of the sampled lines that must match the pattern of a kind.
_MIN_DIFF_SHARE = 0.5
_MIN_MATCH_SHARE = 0.7
_MIN_KEY_SHARE = 0.7
_MIN_CODE_SHARE = 0.25
_MIN_LOG_SHARE = 0.15
_MIN_MARKDOWN_SHARE = 0.04


def split_by_kind(structure: Structure, text: str, source_name: str = "") -> Part:
    """Add the pieces of `text`, which is not empty, to `structure`. Return the part that renders them."""
    text = text.removeprefix("\ufeff") or text
    head = text[:_HEAD_CHARACTERS]
    if "{" in head or "[" in head or head.lstrip().startswith('"') or head.isspace():
        from windowfit.fitting.text.shortening.kinds.json import split_json

        if json_part := split_json(structure, text, split_by_kind):
            return json_part

    suffix = "" if "://" in source_name else PurePosixPath(source_name).suffix.lower()
    lines = parse_lines(text)
    is_minified = len(text) > LONG_LINE_CHARACTERS * len(lines.printed)
    # The markup of a source file is kept, because an edit must be able to quote it.
    is_source_file = lines.numbers is not None or (suffix in _CODE_SUFFIXES and not is_minified)
    if not is_source_file and suffix not in _PROSE_SUFFIXES and _is_markup(text):
        return _split_markup(structure, text)
    if is_minified and not is_prose(text):
        from windowfit.fitting.text.shortening.kinds.nested import split_inline_records

        if records_part := split_inline_records(structure, text):
            return records_part

    part = _split_lines(structure, lines, suffix)
    if part is None:
        from windowfit.fitting.text.shortening.kinds.prose import split_prose

        return split_prose(structure, text)
    part.add_status_lines()
    return part


def _is_markup(text: str) -> bool:
    """Return whether `text` is HTML or XML, as opposed to other output that a tool wrapped in a few tags."""
    start = _MARKUP_START.search(text, 0, _HEAD_CHARACTERS)
    if start is None or text.count("\n", 0, start.start()) > _MIN_TAGS:
        return False
    if (
        text[start.start() : start.start() + _HEAD_CHARACTERS]
        .lstrip()
        .lower()
        .startswith(("<!doctype", "<html", "<?xml"))
    ):
        return True
    return len(_TAG.findall(text)) >= max(_MIN_TAGS, text.count("\n") // _MIN_TAGS)


def _split_markup(structure: Structure, text: str) -> Part:
    if _HTML.search(text, 0, _HEAD_CHARACTERS) and not text.lstrip().startswith("<?xml"):
        from windowfit.fitting.text.shortening.kinds.html import split_html

        if html_part := split_html(structure, text):
            return html_part

    from windowfit.fitting.text.shortening.kinds.xml import split_xml

    return split_xml(structure, text)


def _split_lines(structure: Structure, lines: Lines, suffix: str) -> LinePart | None:
    """Split `lines` by their kind. Return None for prose without line numbers, whose pieces are sentences."""
    sample = _sample_lines(lines.contents)
    if _measure_share(_DIFF_LINE, sample) >= _MIN_DIFF_SHARE and _HUNK_HEADER.search("".join(lines.contents)):
        from windowfit.fitting.text.shortening.kinds.diff import split_diff

        return split_diff(structure, lines)
    if _measure_share(_MATCH_LINE, sample) >= _MIN_MATCH_SHARE:
        from windowfit.fitting.text.shortening.kinds.matches import split_matches

        return split_matches(structure, lines)
    if suffix not in _CODE_SUFFIXES:
        from windowfit.fitting.text.shortening.kinds.table import split_table

        if table_part := split_table(structure, lines):
            return table_part
        # What looks like line numbers may be the first column.
        if lines.numbers and (table_part := split_table(structure, Lines(lines.printed, lines.printed))):
            return table_part

    match _classify_lines(lines, sample, suffix):
        case "code":
            from windowfit.fitting.text.shortening.kinds.code import split_code

            return split_code(structure, lines)
        case "nested":
            from windowfit.fitting.text.shortening.kinds.nested import split_indented_records

            return split_indented_records(structure, lines)
        case "prose":
            from windowfit.fitting.text.shortening.kinds.prose import split_numbered_prose

            return split_numbered_prose(structure, lines) if lines.numbers else None
        case _:
            from windowfit.fitting.text.shortening.kinds.log import split_log

            return split_log(structure, lines)


def _classify_lines(lines: Lines, sample: Sequence[str], suffix: str) -> str:
    if suffix in _PROSE_SUFFIXES:
        return "prose"
    if suffix in _NESTED_SUFFIXES:
        return "nested"
    if suffix in _CODE_SUFFIXES and lines.numbers:
        return "code"
    if _measure_share(_LOG_LINE, sample) >= _MIN_LOG_SHARE or _has_test_report(lines):
        return "log"
    text = "".join(lines.contents)
    if len(_DEFINITION_LINE.findall(text)) >= _MIN_DEFINITIONS and "\n```" not in text:
        return "code"  # Most of its lines may be documentation or data.
    if _measure_share(_KEY_LINE, sample) >= _MIN_KEY_SHARE and any(line[0] in " \t-" for line in sample):
        return "nested"
    if suffix in _CODE_SUFFIXES:
        return "code"
    if _measure_share(_MARKDOWN_LINE, sample) >= _MIN_MARKDOWN_SHARE:
        return "prose"
    if _measure_share(_CODE_LINE, sample) >= _MIN_CODE_SHARE and not is_prose(text, _MAX_PLAIN_SYMBOL_SHARE):
        return "code"
    return "prose" if is_prose(text) else "log"


def _has_test_report(lines: Lines) -> bool:
    """Return whether the lines have a traceback or a failed assertion. Such output can consist mostly of code."""
    return any(line.startswith(("Traceback (most", "E   ")) for line in lines.contents)


def _sample_lines(lines: Sequence[str]) -> list[str]:
    """Return the start of evenly spaced lines that are not blank."""
    filled = list(filter(str.strip, lines))
    count = min(len(filled), _SAMPLE_LINES)
    # The offset keeps the sample from always hitting the same line of records that have a fixed length.
    indexes = [(position * len(filled) // count + position * position % 7) % len(filled) for position in range(count)]
    return [filled[index][:_SAMPLE_LINE_CHARACTERS] for index in (indexes if count < len(filled) else range(count))]


def _measure_share(pattern: re.Pattern[str], sample: Sequence[str]) -> float:
    return len(list(filter(pattern.match, sample))) / max(len(sample), 1)
