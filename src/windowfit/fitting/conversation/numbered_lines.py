"""Reads the output of a tool that numbers the lines of a file."""

import re

from windowfit.cache import MemoizingCache
from windowfit.fitting.text.markup import GAP_MARKER

_NUMBERED_LINE = re.compile(r"^ *(\d{1,9})(?:\t|→|[:|] ?| \| ?)(.*)$", re.MULTILINE)
_MIN_NUMBERED_SHARE = 0.6


def remove_line_numbers(result: str) -> tuple[str, int] | None:
    """Return the lines without their numbers, and the first number, or None if `result` does not number its lines."""
    return _unnumbered_texts[result]


def _parse_lines(result: str) -> tuple[str, int] | None:
    matches = _NUMBERED_LINE.findall(result)
    if len(matches) < max(_MIN_NUMBERED_SHARE * result.count("\n"), 2):
        return None
    numbers = [int(number) for number, _ in matches]
    if numbers != sorted(set(numbers)):
        return None
    lines = []
    for position, (_, line) in enumerate(matches):
        if position and numbers[position] > numbers[position - 1] + 1:
            lines.append(GAP_MARKER)
        lines.append(line)
    return "\n".join(lines), numbers[0]


_unnumbered_texts = MemoizingCache(_parse_lines)
