"""Conversions that the importers share. An importer renames and converts fields; `Book` validates them."""

import re
from collections.abc import Iterable, Mapping
from math import inf
from pathlib import PurePath
from typing import Any

from windowfit.errors import InvalidInput
from windowfit.lore.book import MAX_ENTRY_LIMIT, MAX_RECURSION_DEPTH, Book
from windowfit.lore.entry import DEFAULT_ORDER, MAX_PROBABILITY_PERCENT
from windowfit.lore.fields import escape_for_display

_MAX_ENTRIES = 500_000
_MAX_IDS_PER_NOTE = 5
_KEY_FIELDS = ("keys", "secondary_keys")
_ROLE_CODES = {0: "system", 1: "user", 2: "assistant"}
_SELECTIVE_LOGIC_CODES = {0: "and", 1: "not_all", 2: "not", 3: "and_all"}
_FIELD_RANGES = {
    "probability": (0, MAX_PROBABILITY_PERCENT),
    "entry_limit": (1, MAX_ENTRY_LIMIT),
    "max_recursion_depth": (1, MAX_RECURSION_DEPTH),
} | dict.fromkeys(("sticky", "cooldown", "delay", "ephemeral", "depth"), (0, inf))

_INTEGER = re.compile(r"\s*-?[0-9]{1,15}\s*")
_KEY_LIST_ITEM = re.compile(r"\s*(/(?:\\.|[^/\\])+/[a-z]*(?=\s*(?:,|$))|[^,]+)")
# Fields that would change the activation or the position of an entry, and that are not implemented.
_UNSUPPORTED_FIELD = re.compile(
    r"activationConditions|schedule|triggers|vectorized|keyRelative|\w*[fF]ilter(?:s|Ids)?|additionalMatchingSources"
    r"|automation_?[iI]d|ignore_?[bB]udget|group_?[oO]verride|use_?[gG]roup_?[sS]coring"
    r"|match_?(?i:persona|character|scenario|creator)\w*"
)


class ImportNotes:
    """Collects the unsupported features of a file. All entries that use the same feature share one note."""

    def __init__(self) -> None:
        self._entry_ids_by_note: dict[str, list[str]] = {}
        self._is_unsupported: dict[str, bool] = {}

    def add_note(self, entry: Mapping[str, Any], note: str) -> None:
        self._entry_ids_by_note.setdefault(note, []).append(str(entry["id"]))

    def add_unsupported_fields(self, entry: Mapping[str, Any], raw_fields: Mapping[str, Any]) -> None:
        """Add a note on `entry` for each unsupported field that is set in `raw_fields`."""
        for name, value in raw_fields.items():
            if name not in self._is_unsupported:
                self._is_unsupported[name] = bool(_UNSUPPORTED_FIELD.fullmatch(str(name)))
            if self._is_unsupported[name]:
                is_set = any(value.values()) if isinstance(value, Mapping) else bool(value)
                if is_set:
                    self.add_note(entry, f"`{escape_for_display(name)}` is ignored")

    def format_lines(self) -> list[str]:
        lines = []
        for note, entry_ids in self._entry_ids_by_note.items():
            id_list = ", ".join(map(escape_for_display, entry_ids[:_MAX_IDS_PER_NOTE]))
            if len(entry_ids) > _MAX_IDS_PER_NOTE:
                id_list += f" and {len(entry_ids) - _MAX_IDS_PER_NOTE:,} more"
            noun = "entry" if len(entry_ids) == 1 else "entries"
            lines.append(f"{note}, in {noun} {id_list}.")
        return lines


def require_object(value: object, json_path: str) -> Mapping[str, Any]:
    """Return `value`. Raise an `InvalidInput` that names `json_path` if it is not a JSON object."""
    if not isinstance(value, Mapping):
        raise InvalidInput(f"`{json_path}` must be a JSON object. Export the book again.")
    return value


def enumerate_entries(entries: object, json_path: str) -> Iterable[tuple[int, Mapping[str, Any]]]:
    """Return the index and the fields of each of `entries`: a list, an object whose values are entries, or None."""
    if entries is None:
        return ()
    if isinstance(entries, Mapping):
        entries = list(entries.values())
    if not isinstance(entries, list | tuple):
        raise InvalidInput(f"`{json_path}` must be a list of entries. Export the book again.")
    if len(entries) > _MAX_ENTRIES:
        raise InvalidInput(f"`{json_path}` has {len(entries):,} entries; the limit is {_MAX_ENTRIES:,}. Split it.")
    return ((index, require_object(entry, f"{json_path}[{index}]")) for index, entry in enumerate(entries))


def drop_empty_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return `fields` without the values None and "", so that those fields take their defaults."""
    return {name: value for name, value in fields.items() if value is not None and value != ""}


def coerce_integer(value: object) -> Any:
    """Return an integer that an editor saved as "2" or 2.0 as an `int`, and any other `value` unchanged."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and _INTEGER.fullmatch(value):
        return int(value)
    return value


def apply_tavern_conventions(entry: dict[str, Any]) -> None:
    """Apply the conventions of SillyTavern, which NovelAI, Agnai and Risu share, to `entry` in place.

    A key can be a `/pattern/`. A string of keys is separated by commas, except inside a pattern. The highest `order`
    is admitted to the budget first.
    """
    for name in _KEY_FIELDS:
        if isinstance(keys := entry.get(name), str):
            entry[name] = [key.strip() for key in _KEY_LIST_ITEM.findall(keys) if key.strip()]
    entry["tavern_keys"] = True
    entry.setdefault("priority", entry.get("order", DEFAULT_ORDER))


def normalize_entry(
    entry: dict[str, Any], index: int, unknown_fields: Mapping[str, Any], position_codes: Mapping[int, str]
) -> None:
    """Normalise `entry` in place: default its id to `index`, replace codes with names, and clamp its numbers."""
    entry.setdefault("id", str(index))
    if isinstance(entry["id"], float):
        entry["id"] = coerce_integer(entry["id"])
    entry["extra"] = unknown_fields
    for name, codes in (
        ("position", position_codes),
        ("role", _ROLE_CODES),
        ("selective_logic", _SELECTIVE_LOGIC_CODES),
    ):
        if name in entry:
            entry[name] = _decode_enum(entry[name], codes)
    for name in _KEY_FIELDS:
        keys = entry.get(name)
        if isinstance(keys, str):
            entry[name] = [keys]
        elif isinstance(keys, list) and None in keys:
            entry[name] = [key for key in keys if key is not None]
    _clamp_fields(entry)


def _decode_enum(value: object, codes: Mapping[int, str]) -> object:
    value = coerce_integer(value)
    if isinstance(value, int):
        return codes.get(value, value)
    return value.lower() if isinstance(value, str) else value


def _clamp_fields(fields: dict[str, Any]) -> None:
    for name in _FIELD_RANGES.keys() & fields.keys():
        value = coerce_integer(fields[name])
        if isinstance(value, int | float):
            minimum, maximum = _FIELD_RANGES[name]
            fields[name] = min(max(value, minimum), maximum)


def convert_entry(
    raw_entry: Mapping[str, Any], field_names: Mapping[str, str], index: int, notes: ImportNotes
) -> dict[str, Any]:
    """Return the `Entry` fields of a NovelAI, Agnai or Risu entry. `field_names` maps the file's names to `Entry`'s."""
    field_names = {"id": "id", "enabled": "enabled", **field_names}
    entry = drop_empty_fields({name: raw_entry.get(raw_name) for raw_name, name in field_names.items()})
    apply_tavern_conventions(entry)
    unknown_fields = {name: value for name, value in raw_entry.items() if name not in field_names}
    normalize_entry(entry, index, unknown_fields, position_codes={})
    notes.add_unsupported_fields(entry, raw_entry)
    return entry


def build_book(entries: list[Any], settings: Mapping[str, Any], path: str, notes: ImportNotes) -> Book:
    """Return the validated book. `settings` are `Book` fields, and `name` defaults to the stem of `path`.

    Without a `token_budget`, the book has no limit of its own.
    """
    fields: dict[str, Any] = {"name": PurePath(path).stem, "token_budget": 0} | drop_empty_fields(settings)
    _clamp_fields(fields)
    for name in ("id", "name"):
        if isinstance(fields.get(name), int):
            fields[name] = str(fields[name])
    return Book(entries, **fields, source=path, notes=notes.format_lines())
