"""Imports NovelAI lorebooks."""

from collections.abc import Mapping
from typing import Any

from windowfit.lore.book import Book
from windowfit.lore.importers.common import ImportNotes, build_book, convert_entry, enumerate_entries

_ENTRY_FIELDS = {
    "keys": "keys",
    "text": "content",
    "displayName": "name",
    "forceActivation": "constant",
    "category": "folder_id",
    "order": "order",  # Copied from `contextConfig.budgetPriority`.
}


def import_book(document: Mapping[str, Any], path: str) -> Book:
    """Return the book in the NovelAI export `document`, which was read from `path`."""
    notes = ImportNotes()
    entries = []
    for index, raw_entry in enumerate_entries(document.get("entries"), "entries"):
        context_config = raw_entry.get("contextConfig")
        order = context_config.get("budgetPriority") if isinstance(context_config, Mapping) else None
        entry = convert_entry({**raw_entry, "order": order}, _ENTRY_FIELDS, index, notes)
        keys = entry.get("keys")
        if isinstance(keys, list) and any(" & " in str(key) for key in keys):
            notes.add_note(entry, "A key with `&` is read as plain text")
        entries.append(entry)
    return build_book(entries, {"folders": document.get("categories")}, path, notes)
