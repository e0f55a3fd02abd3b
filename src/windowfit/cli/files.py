"""Reads and writes the files that commands take as arguments. The path `-` is standard input."""

import sys
from pathlib import Path
from typing import Any

import click

from windowfit.cache import MEGABYTE
from windowfit.cli.errors import create_usage_error
from windowfit.cli.terminal import format_json
from windowfit.errors import InvalidInput
from windowfit.json_text import decode_text, parse_json_list, parse_json_value

STDIO_PATH = "-"
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
OWNER_ONLY_MODE = 0o600

_MAX_FILE_BYTES = 1024 * MEGABYTE


def get_display_name(path: str) -> str:
    return "standard input" if path == STDIO_PATH else path


def read_text(path: str) -> str:
    """Return the content of `path`. Raise InvalidInput if it is unreadable, too large or not Unicode text."""
    return decode_text(read_bytes(path), get_display_name(path))


def read_bytes(path: str) -> bytes:
    """Return the content of `path`. Raise InvalidInput if it is unreadable or too large."""
    if path == STDIO_PATH and sys.stdin.isatty():
        raise create_usage_error("Pass a file, or pipe the input to standard input.")
    try:
        with click.open_file(path, "rb") as file:
            content: bytes = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be read ({error.strerror}). Check the path.") from None
    if len(content) > _MAX_FILE_BYTES:
        raise InvalidInput(f"{get_display_name(path)} is larger than {_MAX_FILE_BYTES // MEGABYTE:,} MB. Split it.")
    return content


def read_json(path: str) -> Any:
    """Return the JSON value in `path`. Raise InvalidInput unless there is exactly one."""
    return parse_json_value(read_text(path), get_display_name(path))


def read_json_list(path: str) -> list[Any]:
    """Return the items of the JSON array or the JSON Lines in `path`."""
    return parse_json_list(read_text(path), get_display_name(path))


def is_special_file(path: Path) -> bool:
    """Return whether `path` exists but is not a regular file. A pipe or a device cannot be replaced by a rename."""
    return path.exists() and not path.is_file()


def write_json(path: str, value: Any) -> None:
    """Replace `path` atomically with a file that only its owner can read. Raise InvalidInput on failure.

    A pipe or a device, as in `>(jq .)`, is written directly.
    """
    import tempfile

    content = format_json(value).encode() + b"\n"
    target = Path(path)
    try:
        if is_special_file(target):
            target.write_bytes(content)
            return
        target = target.resolve()
        with tempfile.TemporaryDirectory(dir=target.parent) as directory:
            temporary_path = Path(directory, target.name)
            temporary_path.touch(OWNER_ONLY_MODE)
            temporary_path.write_bytes(content)
            temporary_path.replace(target)
    except OSError as error:
        raise InvalidInput(f"{path} cannot be written ({error.strerror}). Check the path.") from None
