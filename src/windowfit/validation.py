"""Reads a settings file, and validates single settings.

A validator returns the normalised `value`, or raises `InvalidSetting` with a message that starts with `path`, the
dotted name of the setting. Names are matched without regard to letter case, and with `-` equal to `_`.
"""

import os
from collections.abc import Collection, Mapping
from decimal import Decimal, InvalidOperation
from typing import Any

from windowfit.errors import InvalidSetting, suggest_name

MAX_TOKENS = 10**9
_MAX_FILE_CHARACTERS = 1 << 20
_MONEY_LIMIT = 10**15


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the content of the TOML file at `path`. Raise `InvalidSetting` if it is unreadable or invalid."""
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_CHARACTERS + 1)
        if len(text) > _MAX_FILE_CHARACTERS:
            raise InvalidSetting(f"{path} is above 1 MB, the size limit of a settings file.")
        return tomllib.loads(text)
    except OSError as error:
        raise InvalidSetting(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InvalidSetting(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidSetting(f"{path} is not valid TOML: {error}.") from None


def validate_table(path: str, value: object, valid_names: Collection[str]) -> dict[str, Any]:
    """Return the mapping `value` with normalised keys, each in `valid_names`. `path` is empty at the top level."""
    if not isinstance(value, Mapping):
        raise InvalidSetting(f"{path or 'The settings'} must be a table of names and values; got {value!r}.")
    table: dict[str, Any] = {}
    for key, item in value.items():
        name = normalize_name(key)
        key_path = f"{path}.{key}" if path else key
        if name not in valid_names:
            raise InvalidSetting(f"{key_path} is unknown. {suggest_name(name, valid_names)}")
        if name in table:
            raise InvalidSetting(f"{key_path} is a duplicate of {name} in another spelling. Remove one of them.")
        table[name] = item
    return table


def validate_choice(path: str, value: object, choices: Collection[str]) -> str:
    """Return the normalised `value`, which must be in `choices`."""
    name = normalize_name(value)
    if name not in choices:
        raise InvalidSetting(f"{path} cannot be {value!r}. {suggest_name(value, choices)}")
    return name


def validate_tokens(path: str, value: object, minimum: int = 1) -> int:
    """Return `value`, which must be an integer from `minimum` to `MAX_TOKENS`."""
    if not isinstance(value, int) or isinstance(value, bool) or not minimum <= value <= MAX_TOKENS:
        raise InvalidSetting(
            f"{path} must be a whole number of tokens from {minimum} to {MAX_TOKENS:,}; got {value!r}."
        )
    return value


def validate_boolean(path: str, value: object) -> bool:
    """Return `value`, which must be a `bool`."""
    if not isinstance(value, bool):
        raise InvalidSetting(f"{path} must be true or false; got {value!r}.")
    return value


def validate_money(path: str, value: object) -> Decimal:
    """Return `value` as a `Decimal`, which must be positive."""
    amount = parse_decimal(value)
    if amount is None or not 0 < amount < _MONEY_LIMIT:
        raise InvalidSetting(f"{path} must be an amount of money above 0, such as 0.05; got {value!r}.")
    return amount


def validate_names(path: str, value: object) -> tuple[str, ...]:
    """Return `value`, which must be a non-empty string or a list of them, as a tuple."""
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(name and isinstance(name, str) for name in names):
        raise InvalidSetting(f"{path} must be a list of names; got {value!r}.")
    return tuple(names)


def parse_decimal(value: object) -> Decimal | None:
    """Return `value` as a `Decimal`, or None if it is not a finite number. The float 0.1 gives exactly one tenth."""
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        return None
    return number if number.is_finite() else None


def normalize_name(name: object) -> str:
    return str(name).strip().lower().replace("-", "_")
