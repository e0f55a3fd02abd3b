"""The `@@` decorator lines at the start of an entry's content, as the Character Card V3 specification defines them."""

import re
from typing import Any

from windowfit.lore.fields import SHORT_NAME_CHARS, escape_for_display
from windowfit.lore.importers.common import ImportNotes, coerce_integer

_DECORATOR_LINE = re.compile(r"\s*(@@@?)([A-Za-z_]+)[ \t]*([^\r\n]*)")
_FALLBACK_MARKER = "@@@"
_UNLIMITED_REPLIES = 10**9
_FLAG_DECORATORS: dict[str, dict[str, Any]] = {
    "activate": {"constant": True},
    "dont_activate": {"enabled": False},
    "keep_activate_after_match": {"sticky": _UNLIMITED_REPLIES},
    "dont_activate_after_match": {"ephemeral": 1},
}
# If an entry has both decorators, the key overrides the value.
_OVERRIDDEN_DECORATORS = {"position": "depth", "activate": "dont_activate", "additional_keys": "exclude_keys"}


def apply_decorators(entry: dict[str, Any], notes: ImportNotes) -> None:
    """Remove the decorators from the content of `entry`, and set the fields that they specify.

    An `@@@` line is a fallback: it applies only if the decorator before it is unsupported.
    """
    content = entry.get("content")
    if not isinstance(content, str):
        return
    offset = 0
    fields_by_decorator: dict[str, dict[str, Any]] = {}
    is_previous_supported = False
    while match := _DECORATOR_LINE.match(content, offset):
        offset = match.end()
        marker, name, argument = match.groups()
        if marker == _FALLBACK_MARKER and is_previous_supported:
            continue
        fields = _convert_decorator(name, argument.strip(), entry)
        is_previous_supported = fields is not None
        if fields is None:
            notes.add_note(entry, f"`@@{escape_for_display(name, SHORT_NAME_CHARS)}` is ignored")
        else:
            fields_by_decorator.setdefault(name, fields)
    for name, overridden_name in _OVERRIDDEN_DECORATORS.items():
        if name in fields_by_decorator and overridden_name in fields_by_decorator:
            del fields_by_decorator[overridden_name]
            notes.add_note(entry, f"`@@{overridden_name}` gives way to `@@{name}`")
    for fields in fields_by_decorator.values():
        entry.update(fields)
    if offset:
        entry["content"] = content[offset:].lstrip("\r\n")


def _convert_decorator(name: str, argument: str, entry: dict[str, Any]) -> dict[str, Any] | None:
    """Return the `Entry` fields that `@@name argument` sets, or None if it is unsupported for `entry`."""
    count = coerce_integer(argument)
    if isinstance(count, int):
        count = max(count, 0)
        if name == "depth":
            return {"position": "depth", "depth": count}
        if name == "scan_depth":
            return {"scan_depth": count}
        if name == "activate_only_after":
            # The argument counts assistant messages, which are every second message.
            return {"min_messages": 2 * count}
    if name == "role" and argument in ("system", "user", "assistant"):
        return {"role": argument}
    if name == "position" and argument in ("before_desc", "after_desc"):
        return {"position": argument.removesuffix("_desc")}
    if name in ("additional_keys", "exclude_keys") and not (entry.get("selective") and entry.get("secondary_keys")):
        logic = "and" if name == "additional_keys" else "not"
        return {"selective": True, "selective_logic": logic, "secondary_keys": argument.split(",")}
    return _FLAG_DECORATORS.get(name)
