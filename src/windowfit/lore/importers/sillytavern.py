"""Imports SillyTavern books and the books of character cards. Real files mix the field names of the two formats."""

from collections.abc import Mapping
from typing import Any

from windowfit.lore.book import Book
from windowfit.lore.importers.common import (
    ImportNotes,
    apply_tavern_conventions,
    build_book,
    coerce_integer,
    drop_empty_fields,
    enumerate_entries,
    normalize_entry,
    require_object,
)
from windowfit.lore.importers.decorators import apply_decorators

_POSITION_CODES = {0: "before", 2: "before", 5: "before", 1: "after", 3: "after", 6: "after", 4: "depth", 7: "outlet"}
_CARD_POSITIONS = {"before_char": 0, "after_char": 1}

# The names in a file for each `Entry` field, by preference. Each is looked up in the entry, then in its `extensions`.
_FIELD_ALIASES: dict[str, tuple[str, ...]] = {
    "id": ("uid", "id"),
    "name": ("comment", "name"),
    "keys": ("key", "keys"),
    "secondary_keys": ("keysecondary", "secondary_keys"),
    "order": ("order", "insertion_order"),
    "selective_logic": ("selectiveLogic",),
    "case_sensitive": ("caseSensitive", "case_sensitive"),
    "match_whole_words": ("matchWholeWords", "match_whole_words"),
    "scan_depth": ("scanDepth", "scan_depth"),
    "group_weight": ("groupWeight", "group_weight"),
    "outlet_name": ("outletName", "outlet_name"),
    "prevent_recursion": ("preventRecursion", "prevent_recursion"),
    "exclude_recursion": ("excludeRecursion", "exclude_recursion"),
    "delay_until_recursion": ("delayUntilRecursion", "delay_until_recursion"),
    "ignore_budget": ("ignoreBudget", "ignore_budget"),
    "min_messages": ("delay",),
    "content": ("content",),
    "enabled": ("enabled",),
    "constant": ("constant",),
    "selective": ("selective",),
    "priority": ("priority",),
    "position": ("position",),
    "depth": ("depth",),
    "role": ("role",),
    "probability": ("probability",),
    "group": ("group",),
    "sticky": ("sticky",),
    "cooldown": ("cooldown",),
}
_KNOWN_FIELDS = {"disable", "useProbability", "use_regex"}.union(*_FIELD_ALIASES.values())
_BOOK_FIELDS = ("id", "name", "scan_depth", "token_budget", "recursive_scanning")


def import_card(document: Mapping[str, Any], path: str) -> Book:
    """Return the book of the character card `document`. It is empty if the card has none."""
    card = require_object(document.get("data", document), "data")  # A V1 card has no `data`.
    raw_book = require_object(card.get("character_book") or {}, "data.character_book")
    return import_book(raw_book, path, character=card.get("nickname") or card.get("name"))


def import_book(raw_book: Mapping[str, Any], path: str, character: object = None) -> Book:
    """Return the book `raw_book`, which was read from `path`. `character` is the name on its card, if it has one."""
    notes = ImportNotes()
    settings = drop_empty_fields({name: raw_book.get(name) for name in _BOOK_FIELDS})
    book_scan_depth = coerce_integer(settings.get("scan_depth"))
    if book_scan_depth == 0:  # `_convert_scan_depth` applies it to each entry instead.
        del settings["scan_depth"]
    entries = [
        _import_entry(raw_entry, index, book_scan_depth, notes)
        for index, raw_entry in enumerate_entries(raw_book.get("entries"), "entries")
    ]
    settings.setdefault("name", character)
    settings["character"] = character
    settings["extra"] = {name: value for name, value in raw_book.items() if name not in (*_BOOK_FIELDS, "entries")}
    return build_book(entries, settings, path, notes)


def _import_entry(
    raw_entry: Mapping[str, Any], index: int, book_scan_depth: object, notes: ImportNotes
) -> dict[str, Any]:
    top_level = drop_empty_fields(raw_entry)
    raw_extensions = top_level.get("extensions")
    extensions = drop_empty_fields(raw_extensions) if isinstance(raw_extensions, Mapping) else {}
    all_fields = extensions | top_level
    entry = _resolve_aliases(all_fields)

    position = str(entry.get("position")).lower()
    if position in _CARD_POSITIONS:
        entry["position"] = _CARD_POSITIONS[position]
    if "position" in extensions and ("uid" not in top_level or position in _CARD_POSITIONS):
        entry["position"] = extensions["position"]
    if _is_true(top_level.get("disable")):
        entry["enabled"] = False
    if not _is_true(all_fields.get("useProbability", True)):
        entry.pop("probability", None)
    # SillyTavern sets `use_regex` on every entry that it writes to a card, but treats only `/.../` keys as patterns.
    is_from_sillytavern = "uid" in top_level or "position" in extensions or "display_index" in extensions
    entry["use_regex"] = _is_true(top_level.get("use_regex")) and not is_from_sillytavern
    entry.setdefault("prevent_recursion", False)

    apply_tavern_conventions(entry)
    unknown_fields = {name: value for name, value in raw_entry.items() if name not in _KNOWN_FIELDS}
    normalize_entry(entry, index, unknown_fields, _POSITION_CODES)
    _convert_timers(entry)
    _simplify_unsupported_values(entry, notes)
    apply_decorators(entry, notes)
    _convert_scan_depth(entry, book_scan_depth)
    notes.add_unsupported_fields(entry, {name: all_fields[name] for name in all_fields if name not in _KNOWN_FIELDS})
    return entry


def _resolve_aliases(raw_fields: Mapping[str, Any]) -> dict[str, Any]:
    entry = {}
    for name, aliases in _FIELD_ALIASES.items():
        for alias in aliases:
            if alias in raw_fields:
                entry[name] = raw_fields[alias]
                break
    return entry


def _is_true(value: object) -> bool:
    return str(coerce_integer(value)).lower() in ("true", "1")


def _convert_timers(entry: dict[str, Any]) -> None:
    """Convert the timers from messages to replies, rounding up. Each reply adds two messages."""
    for name in ("sticky", "cooldown"):
        message_count = entry.get(name)
        if isinstance(message_count, int):
            entry[name] = (message_count + 1) // 2


def _simplify_unsupported_values(entry: dict[str, Any], notes: ImportNotes) -> None:
    """Reduce a numbered recursion level and a list of groups to their first item, with a note."""
    recursion_level = coerce_integer(entry.get("delay_until_recursion"))
    if isinstance(recursion_level, int) and recursion_level > 1:
        entry["delay_until_recursion"] = True
        notes.add_note(entry, "A numbered recursion level is read as the first")
    groups = entry.get("group")
    if isinstance(groups, str):
        first_group, _, other_groups = groups.partition(",")
        entry["group"] = first_group.strip()
        if other_groups.strip():
            notes.add_note(entry, "Only the first of several groups is used")


def _convert_scan_depth(entry: dict[str, Any], book_scan_depth: object) -> None:
    """Convert a scan depth of 0. It scans all messages here, but none in SillyTavern, where only recursion applies."""
    if coerce_integer(entry.get("scan_depth", book_scan_depth)) == 0:
        entry["scan_depth"] = None
        if not _is_true(entry.get("constant")):
            entry["delay_until_recursion"] = True
