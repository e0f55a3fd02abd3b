"""Reads the configuration files of clients."""

import io
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml
from dotenv import dotenv_values

from windowfit.errors import InvalidSetting


def read_config(path: Path, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Return the table that `parse` reads from `path`, or an empty one if there is no such file.

    Raise `InvalidSetting` if it is invalid. The message omits the parser's own, which may quote a key.
    """
    if not path.is_file():
        return {}
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content), errors="replace")
        table = parse(text) if text.strip() else None
    except ValueError, RecursionError, yaml.YAMLError, LookupError, AttributeError:  # The last two: a bad YAML tag.
        raise InvalidSetting(f"{path} has a syntax error, so the upstream is unknown. Correct it.") from None
    return table if isinstance(table, dict) else {}


def read_dotenv(path: Path) -> dict[str, str]:
    """Return the non-empty variables in the `.env` file at `path`."""
    values = read_config(path, lambda text: dotenv_values(stream=io.StringIO(text)))
    return {name: value for name, value in values.items() if value}


def get_text(table: object, *keys: str) -> str | None:
    """Return the non-empty string at the path `keys` in the nested `table`, or None."""
    value = table
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value if isinstance(value, str) and value else None


def list_project_directories() -> list[Path]:
    """Return the working directory and its ancestors, nearest first."""
    return [Path.cwd(), *Path.cwd().parents]


def find_repository_root() -> Path:
    """Return the root of the Git repository that contains the working directory, or else the working directory."""
    return next((directory for directory in list_project_directories() if (directory / ".git").exists()), Path.cwd())
