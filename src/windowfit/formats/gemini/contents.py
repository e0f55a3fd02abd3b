"""Parses Gemini's `contents`, including the short forms that the SDK accepts."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import Any

from windowfit.formats.gemini.fields import ensure_list, get_field, get_object_field, resolve_key
from windowfit.formats.json_fields import (
    Json,
    MalformedField,
    build_media,
    build_opaque,
    build_type_error,
    encode_compact,
    get_choice,
    get_string,
    parse_list,
)
from windowfit.formats.sdk_objects import convert_sdk_objects
from windowfit.messages import Media, Message, Opaque, Part, Reasoning, Role, ToolCall, ToolResult

_ROLES: dict[str | None, Role] = {
    None: "user",
    "": "user",
    "user": "user",
    "model": "assistant",
    "function": "user",
    "tool": "user",
}
_MAX_FRAMES_PER_SECOND = 24


def normalize_contents(value: Any, path: str) -> list[Json]:
    """Return `value` as a list of contents. Like the SDK, group consecutive bare parts into one content."""
    contents: list[Json] = []
    for role, items in groupby(ensure_list(value), _get_bare_part_role):
        if role:
            contents.append(_build_content(role, items, path))
        else:
            contents += [item if isinstance(item, dict) else _build_content("user", item, path) for item in items]
    return contents


def _get_bare_part_role(item: Any) -> str | None:
    """Return the role of a part that is outside any content, or None if `item` is a content or a list of parts."""
    if isinstance(item, dict):
        if "parts" in item or "role" in item:
            return None
        return "model" if get_field(item, "functionCall") else "user"
    return None if isinstance(item, list | tuple) else "user"


def _build_content(role: str, parts: Iterable[Any], path: str) -> Json:
    return {"role": role, "parts": [_normalize_part(part, path) for part in parts]}


def _normalize_part(value: Any, path: str) -> Json:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, dict):
        return value
    if type(value).__name__ != "File" and not type(value).__module__.startswith("PIL."):
        raise build_type_error(path, value, "text, parts or contents")
    from google.genai.types import Part as SdkPart

    part: Json = convert_sdk_objects(SdkPart(value))
    return part


def parse_content(content: Json) -> Message:
    role = get_choice(content, "role", _ROLES)
    if "content" in content:
        raise MalformedField("content", "should be `parts`, a list such as [{'text': '...'}]")
    part_groups = parse_list(ensure_list(content.get("parts")), "parts", _parse_part)
    parts = [part for group in part_groups for part in group]
    has_only_results = role == "user" and parts and all(isinstance(part, ToolResult) for part in parts)
    return Message("tool" if has_only_results else role, tuple(parts))


def _parse_part(part: Json) -> tuple[Part, ...]:
    """Return the neutral parts for `part`. A thought signature on a part that is no thought becomes its own part."""
    if len(part) == 1 and type(text := part.get("text")) is str:
        return (text,)
    signature = get_field(part, "thoughtSignature") or ""
    if not isinstance(signature, str):
        signature = encode_compact(signature).strip('"')
    if part.get("thought"):
        return (Reasoning(get_string(part, "text"), signature),)
    return (Reasoning("", signature), _parse_payload(part)) if signature else (_parse_payload(part),)


def _parse_payload(part: Json) -> Part:
    if call := get_object_field(part, "functionCall"):
        call_id = get_string(call, "id") or None
        return ToolCall(call_id, get_string(call, "name"), encode_compact(call.get("args") or {}))
    if response := get_object_field(part, "functionResponse"):
        text = encode_compact(response.get("response") or {})
        media = parse_list(response.get("parts"), "parts", _parse_media)
        return ToolResult(get_string(response, "id") or None, get_string(response, "name"), (text, *media))
    return get_string(part, "text") if part.get("text") is not None else _parse_media(part)


def _parse_media(part: Json) -> Media | Opaque:
    blob = get_object_field(part, "inlineData") or get_object_field(part, "fileData")
    if not blob:
        first_key = next(iter(part), "")
        return build_opaque(part, str(first_key))
    detail = parse_media_resolution(get_object_field(part, "mediaResolution").get("level"))
    media = build_media(blob.get("data"), get_string(blob, resolve_key(blob, "mimeType")), detail)
    video_metadata = get_object_field(part, "videoMetadata")
    return _apply_video_metadata(media, video_metadata) if video_metadata else media


def _apply_video_metadata(media: Media, metadata: Json) -> Media:
    """Return `media` as a video with the frame rate and the clip of `metadata`. A YouTube URL has no MIME type."""
    media = replace(media, kind="video")
    frames_per_second = metadata.get("fps")
    if isinstance(frames_per_second, int | float) and frames_per_second > 0:
        media.frames_per_second = min(frames_per_second, _MAX_FRAMES_PER_SECOND)
    start_seconds = _parse_seconds(get_field(metadata, "startOffset"))
    end_seconds = _parse_seconds(get_field(metadata, "endOffset"))
    if end_seconds > start_seconds:
        media.duration_seconds = end_seconds - start_seconds
    return media


def _parse_seconds(duration: object) -> float:
    """Return the value of a protobuf duration such as `12.5s`, or 0 for any other `duration`."""
    match = re.fullmatch(r"(?P<seconds>\d{1,9}(?:\.\d{1,9})?)s", str(duration))
    return float(match["seconds"]) if match else 0


def parse_media_resolution(level: object) -> str:
    """Return `low` for `MEDIA_RESOLUTION_LOW` and so on, or an empty string if `level` is unspecified."""
    _, _, name = str(level or "").lower().rpartition("resolution_")
    return name.removesuffix("unspecified")
