"""Imports Agnai memory books."""

from collections.abc import Mapping
from typing import Any

from windowfit.lore.book import Book
from windowfit.lore.importers.common import ImportNotes, build_book, convert_entry, enumerate_entries

_ENTRY_FIELDS = {"keywords": "keys", "entry": "content", "name": "name", "weight": "order", "priority": "priority"}


def import_book(document: Mapping[str, Any], path: str) -> Book:
    """Return the book in the Agnai export `document`, which was read from `path`."""
    notes = ImportNotes()
    entries = [
        convert_entry(raw_entry, _ENTRY_FIELDS, index, notes)
        for index, raw_entry in enumerate_entries(document.get("entries"), "entries")
    ]
    return build_book(entries, {"name": document.get("name")}, path, notes)
