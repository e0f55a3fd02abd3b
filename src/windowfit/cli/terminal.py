"""Terminal output that escapes any control sequence in a request, a file or a server's response."""

import re
from typing import Any

import click

# Control characters except tab and line feed, line and paragraph separators, bidirectional controls, and surrogates.
_UNSAFE_CHARACTER_PATTERN = "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def escape_control_characters(text: str) -> str:
    """Return `text` with CRLF replaced by LF, and each unsafe character replaced by its Python escape sequence."""
    return re.sub(_UNSAFE_CHARACTER_PATTERN, lambda match: ascii(match[0]).strip("'"), text.replace("\r\n", "\n"))


def format_single_line(text: str) -> str:
    """Return `text` with whitespace collapsed and control characters escaped."""
    return escape_control_characters(" ".join(text.split()))


def format_json(value: Any, indent: int | None = None) -> str:
    """Return `value` as JSON, with unsafe characters as JSON escapes. A `Decimal` is encoded as a number."""
    import json

    text = json.dumps(value, ensure_ascii=False, indent=indent, default=float)
    return re.sub(_UNSAFE_CHARACTER_PATTERN, lambda match: f"\\u{ord(match[0]):04x}", text)


def print_text(text: object = "", *, to_stderr: bool = False) -> None:
    """Print `text` with control characters escaped, as UTF-8 in any locale."""
    click.echo(escape_control_characters(str(text)).encode(), err=to_stderr)


def print_warning(message: str) -> None:
    """Print `message` to standard error, prefixed with the program's name."""
    print_text(f"windowfit: {message}", to_stderr=True)


def print_json(value: Any, indent: int | None = 2, *, to_stderr: bool = False) -> None:
    click.echo(format_json(value, indent).encode(), err=to_stderr)
