"""Imports and exports Marinara's format, whose field names are those of `Book` and `Entry` in camel case."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic.alias_generators import to_camel

from windowfit.lore.book import DEFAULT_TOKEN_BUDGET, Book
from windowfit.lore.entry import Entry
from windowfit.lore.importers.common import (
    ImportNotes,
    build_book,
    coerce_integer,
    drop_empty_fields,
    enumerate_entries,
    normalize_entry,
    require_object,
)

DOCUMENT_TYPE = "marinara_lorebook"

_POSITION_CODES = {0: "before", 1: "after", 2: "depth", 7: "outlet"}
_CODES_BY_POSITION = {position: code for code, position in _POSITION_CODES.items()}
_TIMER_FIELDS = ("sticky", "cooldown", "delay", "ephemeral")

# The fields that Marinara lacks are saved in one object under this key, unless they have their default value.
_EXTENSION_KEY = "windowfit"
_EXTENSION_DEFAULTS = {"priority": None, "tavern_keys": False, "min_messages": 0, "ignore_budget": False}
_ENTRY_FIELDS = {
    to_camel(field.name): field.name
    for field in dataclasses.fields(Entry)
    if field.name not in ("extra", *_EXTENSION_DEFAULTS)
}
_BOOK_LIMITS = ("scan_depth", "token_budget", "entry_limit", "recursive_scanning", "max_recursion_depth")
_BOOK_FIELDS = {to_camel(name): name for name in ("id", "name", "enabled", *_BOOK_LIMITS)}


def import_book(document: Mapping[str, Any], path: str) -> Book:
    """Return the book in the Marinara export `document`, which was read from `path`."""
    data = require_object(document.get("data"), "data")
    raw_settings = require_object(data.get("lorebook") or {}, "data.lorebook")
    notes = ImportNotes()
    entries = [
        _import_entry(raw_entry, index, notes)
        for index, raw_entry in enumerate_entries(data.get("entries"), "data.entries")
    ]
    settings, unknown_fields = _partition_fields(raw_settings, _BOOK_FIELDS)
    extension = require_object(unknown_fields.pop(_EXTENSION_KEY, {}), f"data.lorebook.{_EXTENSION_KEY}")
    unknown_data = {name: value for name, value in data.items() if name not in ("lorebook", "entries", "folders")}
    settings.setdefault("token_budget", DEFAULT_TOKEN_BUDGET)
    settings |= {
        "character": extension.get("character"),
        "folders": data.get("folders"),
        "extra": unknown_fields,
        "envelope": {**document, "data": unknown_data},
    }
    return build_book(entries, settings, path, notes)


def _import_entry(raw_entry: Mapping[str, Any], index: int, notes: ImportNotes) -> dict[str, Any]:
    entry, unknown_fields = _partition_fields(raw_entry, _ENTRY_FIELDS)
    if _EXTENSION_KEY in unknown_fields:
        extension = require_object(unknown_fields.pop(_EXTENSION_KEY), f"data.entries[{index}].{_EXTENSION_KEY}")
        entry |= {name: extension[name] for name in _EXTENSION_DEFAULTS if name in extension}
    normalize_entry(entry, index, unknown_fields, _POSITION_CODES)
    notes.add_unsupported_fields(entry, unknown_fields)
    return entry


def _partition_fields(
    raw_fields: Mapping[str, Any], field_names: Mapping[str, str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the non-empty fields that `field_names` maps, renamed, and the fields that it does not map."""
    known_fields = {field_names[name]: value for name, value in raw_fields.items() if name in field_names}
    unknown_fields = {name: value for name, value in raw_fields.items() if name not in field_names}
    return drop_empty_fields(known_fields), unknown_fields


def to_marinara(book: Book) -> dict[str, Any]:
    """Return `book` as the JSON value of a Marinara export, including the unknown fields that it was loaded with."""
    settings = {**book.extra, **{raw_name: getattr(book, name) for raw_name, name in _BOOK_FIELDS.items()}}
    settings.pop(_EXTENSION_KEY, None)
    if book.character:
        settings[_EXTENSION_KEY] = {"character": book.character}
    data = {
        **book.envelope.get("data", {}),
        "lorebook": settings,
        "entries": [_export_entry(entry) for entry in book.entries],
        "folders": list(book.folders),
    }
    return {"version": 1, **book.envelope, "type": DOCUMENT_TYPE, "data": data}


def _export_entry(entry: Entry) -> dict[str, Any]:
    raw_entry = {raw_name: _export_value(getattr(entry, name)) for raw_name, name in _ENTRY_FIELDS.items()}
    raw_entry["position"] = _CODES_BY_POSITION[entry.position]
    for name in _TIMER_FIELDS:
        raw_entry[name] = raw_entry[name] or None
    extension = {
        name: getattr(entry, name) for name, default in _EXTENSION_DEFAULTS.items() if getattr(entry, name) != default
    }
    if extension:
        raw_entry[_EXTENSION_KEY] = extension
    for name, value in entry.extra.items():
        if name != _EXTENSION_KEY:
            raw_entry.setdefault(name, value)
    return raw_entry


def _export_value(value: object) -> object:
    if isinstance(value, float):
        return coerce_integer(value)
    return list(value) if isinstance(value, tuple) else value
