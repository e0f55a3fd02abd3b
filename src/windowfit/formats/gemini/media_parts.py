"""Replaces the attachments in a Gemini content with text markers."""

from typing import Any

from windowfit.formats.gemini.fields import ensure_list, get_object_field, resolve_key
from windowfit.formats.json_fields import Json, omit_fields
from windowfit.formats.media_blocks import Markers


def replace_media_parts(content: Json, markers: Markers) -> Json:
    """Return a copy of `content` with `markers` applied."""
    return {**content, "parts": [_replace_part(part, markers) for part in ensure_list(content.get("parts"))]}


def _has_attachment(part: Json) -> bool:
    return bool(get_object_field(part, "inlineData") or get_object_field(part, "fileData"))


def _replace_part(part: Json, markers: Markers) -> Json:
    if response := get_object_field(part, "functionResponse"):
        return {**part, resolve_key(part, "functionResponse"): _replace_response_parts(response, markers)}
    if _has_attachment(part) and (marker := next(markers, None)):
        return {"text": marker}
    return part


def _replace_response_parts(response: Json, markers: Markers) -> Json:
    """The `parts` of a function response cannot hold text, so the markers go into its `response` object."""
    kept_parts = []
    used_markers = []
    removed_names = []
    for part in response.get("parts") or ():
        if _has_attachment(part) and (marker := next(markers, None)):
            blob = get_object_field(part, "inlineData") or get_object_field(part, "fileData")
            removed_names.append(blob.get(resolve_key(blob, "displayName")))
            used_markers.append(marker)
        else:
            kept_parts.append(part)
    if not used_markers:
        return response
    value = _remove_references(response.get("response") or {}, removed_names)
    if not isinstance(value, dict):
        value = {"output": value}
    edited = omit_fields(response, "parts")
    edited["response"] = value | {"omitted_attachments": used_markers}
    return edited | {"parts": kept_parts} if kept_parts else edited


def _remove_references(value: Any, names: list[Any]) -> Any:
    """Return `value` with the plain name in place of each `{"$ref": name}`, which must refer to an existing part."""
    if isinstance(value, list):
        return [_remove_references(item, names) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get("$ref") and value["$ref"] in names:
        return value["$ref"]
    return {key: _remove_references(item, names) for key, item in value.items()}
