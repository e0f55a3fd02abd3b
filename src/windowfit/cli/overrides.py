"""Applies NAME=VALUE assignments from the command line to nested settings."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from windowfit.errors import InvalidSetting

if TYPE_CHECKING:
    from windowfit.budget import Budget

_GROUPED_INTEGER = re.compile(r"\d{1,3}(,\d{3})+")

type KeyPath = tuple[str, ...]


class Assignment(NamedTuple):
    path: KeyPath
    value: Any


def parse_integer_or_text(text: str) -> int | str:
    """Return `text` as an integer, allowing thousands separators. Return other text as is, for `Budget` to validate."""
    digits = text.replace(",", "") if _GROUPED_INTEGER.fullmatch(text) else text
    try:
        return int(digits)
    except ValueError:
        return text


def parse_assignment(text: str) -> Assignment:
    """Parse NAME=VALUE, where NAME is a TOML key and VALUE is a TOML value or an unquoted string."""
    import tomllib

    name, separator, value_text = text.partition("=")
    try:
        [path] = _iter_leaf_paths(tomllib.loads(f"{name} = 0" if separator else ""))
    except ValueError:
        raise InvalidSetting(f"Expected NAME=VALUE, as in sections.documents.max=2600; got {text!r}.") from None
    try:
        return Assignment(path, tomllib.loads(f"value = {value_text}")["value"])
    except ValueError, RecursionError:
        return Assignment(path, parse_integer_or_text(value_text.strip()))


def apply_assignments(table: Mapping[str, Any], assignments: Iterable[Assignment]) -> dict[str, Any]:
    """Return a copy of the nested `table` with each of `assignments` applied in order."""
    result = dict(table)
    for path, value in assignments:
        result = _replace_value(result, path, value)
    return result


def load_budget(config_path: str | None, assignments: Iterable[Assignment]) -> Budget:
    """Return the budget in `config_path`, or the default budget, with `assignments` applied."""
    from windowfit.budget import Budget

    budget = Budget.load(config_path) if config_path else Budget()
    settings = _copy_to_dict(budget)
    for (option_name, *subkeys), value in assignments:
        field_name = option_name.replace("-", "_")
        settings = _replace_value(settings, (field_name, *subkeys), value)
        if field_name != "models":  # The command line also overrides the file's per-model tables.
            for model in budget.models:
                settings = _replace_value(settings, ("models", model, field_name, *subkeys), value)
    return Budget.parse(settings)


def _iter_leaf_paths(table: Mapping[str, Any]) -> Iterator[KeyPath]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from ((key, *path) for path in _iter_leaf_paths(value))
        else:
            yield (key,)


def _copy_to_dict(value: Any) -> dict[str, Any]:
    """Return a shallow copy of a dataclass instance or a mapping, or an empty dict for any other `value`."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if isinstance(value, Mapping) else {}


def _replace_value(settings: Any, path: KeyPath, value: Any) -> Any:
    """Return a copy of the nested `settings` with `value` at `path`. Existing keys match case-insensitively."""
    if not path:
        return value
    table = _copy_to_dict(settings)
    key = next((key for key in table if key.lower() == path[0].lower()), path[0])
    return table | {key: _replace_value(table.get(key), path[1:], value)}
