"""Imports Risu lorebooks."""

from collections.abc import Mapping
from typing import Any

from windowfit.lore.book import Book
from windowfit.lore.importers.common import ImportNotes, build_book, convert_entry, enumerate_entries
from windowfit.lore.importers.decorators import apply_decorators

_ENTRY_FIELDS = {
    "key": "keys",
    "secondkey": "secondary_keys",
    "content": "content",
    "comment": "name",
    "insertorder": "order",
    "alwaysActive": "constant",
    "selective": "selective",
    "activationPercent": "probability",
}


def import_book(document: Mapping[str, Any], path: str) -> Book:
    """Return the book in the Risu export `document`, which was read from `path`."""
    notes = ImportNotes()
    entries = [
        convert_entry(raw_entry, _ENTRY_FIELDS, index, notes)
        for index, raw_entry in enumerate_entries(document.get("data"), "data")
    ]
    for entry in entries:
        apply_decorators(entry, notes)
    return build_book(entries, {}, path, notes)
