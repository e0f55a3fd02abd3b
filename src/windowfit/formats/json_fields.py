"""JSON encoding, and typed access to request fields. An error names the field's path, such as `messages[3].content`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from windowfit.errors import InvalidInput
from windowfit.messages import MAX_ITEMS, Media, Opaque, get_decoded_size

type Json = dict[str, Any]

_MAX_URL_SCHEME_LENGTH = 16
_DATA_URL_PREFIX = "data:"
_PCM_MIME_PREFIXES = ("audio/pcm", "audio/l16")
_DEFAULT_PCM_SAMPLE_RATE = 16_000
_PCM_BYTES_PER_SAMPLE = 2
_MEDIA_KEYS = ('"source":', '"image_url":', '"audio_url":', '"file_data":', '"inlineData":', '"inline_data":')
"""A block whose JSON text has none of these has no nested attachment."""
_FREE_FORM_KEYS = ("input", "args", "arguments", "response", "parameters", "input_schema", "input_examples")
"""The model reads the values of these keys as text, whatever their structure."""


class MalformedField(Exception):
    """A field with a wrong type or value. `path` is built while the error propagates, so valid input costs nothing."""

    def __init__(self, path: str, problem: str) -> None:
        self.path = path
        self.problem = problem

    def with_parent(self, parent_path: str) -> MalformedField:
        return MalformedField(f"{parent_path}.{self.path}" if self.path else parent_path, self.problem)


def build_type_error(path: str, value: object, expected: str) -> MalformedField:
    actual = "missing" if value is None else f"of type {type(value).__name__}"
    return MalformedField(path, f"should be {expected}, and is {actual}")


def get_string(parent: Json, key: str) -> str:
    """Return a string field, or an empty string if it is missing."""
    value = parent.get(key)
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise build_type_error(key, value, "a string")


def get_text(block: Json) -> str:
    return get_string(block, "text")


def get_integer(parent: Json, key: str) -> int | None:
    """Return an integer field, or None if it is missing. A float without a fraction is accepted."""
    value = parent.get(key)
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 != 0:
        raise build_type_error(key, value, "a whole number")
    return int(value)


def get_object(parent: Json, key: str) -> Json:
    """Return an object field, or an empty object if it is missing."""
    value = parent.get(key)
    if isinstance(value, dict):
        return value
    if value is None:
        return {}
    raise build_type_error(key, value, "an object")


def get_choice[T](parent: Json, key: str, choices: Mapping[Any, T]) -> T:
    """Return the entry of `choices` for the value of a field. The key None stands for a missing field."""
    value = parent.get(key)
    if isinstance(value, str | None) and value in choices:
        return choices[value]
    actual = "missing" if value is None else repr(value)[:40]
    raise MalformedField(key, f"should be one of {', '.join(filter(None, choices))}, and is {actual}")


def select_fields(parent: Json, keys: Sequence[str]) -> Json:
    """Return the fields of `parent` that `keys` lists, in the order of `keys`."""
    return {key: parent[key] for key in keys if key in parent}


def omit_fields(parent: Json, *keys: str) -> Json:
    """Return a copy of `parent` without `keys`."""
    return {key: value for key, value in parent.items() if key not in keys}


def parse_object[T](parent: Json, key: str, parse: Callable[[Json], T]) -> T:
    """Return the result of `parse` for an object field, adding `key` to the path of any error."""
    value = get_object(parent, key)
    try:
        return parse(value)
    except MalformedField as error:
        raise error.with_parent(key) from None


def parse_list[T](values: object, path: str, parse_item: Callable[[Json], T]) -> list[T]:
    """Return the result of `parse_item` for each object in `values`. None counts as an empty list."""
    if values is None:
        return []
    if not isinstance(values, list | tuple):
        raise build_type_error(path, values, "a list")
    if len(values) > MAX_ITEMS:
        raise InvalidInput(f"`{path}` is past the limit of {MAX_ITEMS:,} entries. Send fewer.")
    items: list[T] = []
    try:
        for value in values:
            if not isinstance(value, dict):
                raise build_type_error("", value, "an object")
            items.append(parse_item(value))
    except MalformedField as error:
        raise error.with_parent(f"{path}[{len(items)}]") from None
    return items


def parse_blocks[T](parent: Json, key: str, parse_block: Callable[[Json], T]) -> Sequence[T | str]:
    """Parse a field that is either a string or a list of blocks."""
    value = parent.get(key)
    if isinstance(value, str):
        return (value,)
    if value is not None and not isinstance(value, list | tuple):
        raise build_type_error(key, value, "a string or a list of blocks")
    return parse_list(value, key, parse_block)


def _encode_bytes(value: object) -> str:
    if isinstance(value, bytes):  # The Gemini SDK stores binary fields as bytes, and sends them as base64.
        import base64

        return base64.b64encode(value).decode()
    raise MalformedField("", f"should hold only JSON values, and holds one of type {type(value).__name__}")


encode_compact: Callable[[object], str] = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=_encode_bytes
).encode
"""Return a value as JSON text without whitespace."""


def encode_json(value: object) -> bytes:
    """Return `value` as a compact UTF-8 JSON body."""
    # A lone surrogate has no UTF-8 encoding. `backslashreplace` restores the JSON escape that it was parsed from.
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")


def parse_json_object(data: bytes | str) -> Json | None:
    """Return the JSON object in `data`, or None if `data` is invalid JSON or another type of value."""
    try:
        value = json.loads(data)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


def build_opaque(block: Json, kind: str | None = None) -> Opaque:
    """Return the part for a block that windowfit does not interpret, apart from the attachments nested in it."""
    kind = get_string(block, "type") if kind is None else kind
    text = encode_compact(block)
    if not any(key in text for key in _MEDIA_KEYS):
        return Opaque(kind, text)
    attachments: list[Media] = []
    text = encode_compact(_extract_attachments(block, attachments))
    return Opaque(kind, text, tuple(attachments))


def _extract_attachments(value: Any, attachments: list[Media]) -> Any:
    """Return a copy of `value` without its attachments, and append those to `attachments`."""
    if isinstance(value, list | tuple):
        return [_extract_attachments(item, attachments) for item in value]
    if not isinstance(value, dict):
        return value
    remainder = {}
    for key, item in value.items():
        if key in _FREE_FORM_KEYS:
            remainder[key] = item
        elif media := parse_media_field(value, key):
            attachments.append(media)
        elif not _is_skill_archive(item):
            remainder[key] = _extract_attachments(item, attachments)
    return remainder


def _is_skill_archive(value: Any) -> bool:
    """Return whether `value` is the source of an inline skill, which goes to a container and not to the model."""
    return isinstance(value, dict) and value.get("type") == "base64" and value.get("media_type") == "application/zip"


def parse_media_field(block: Json, key: str) -> Media | None:
    """Return the attachment in `block[key]`, or None if that field is not one in any provider's notation."""
    match key, block.get(key):
        case "source", {"type": "text" | "content"}:
            return None
        case "source", dict(source) if block.get("type") in ("image", "document"):
            default_mime_type = "image" if block["type"] == "image" else "application/pdf"
            return build_media(source.get("data"), get_string(source, "media_type") or default_mime_type)
        case "image_url", str(url):
            return build_media(url, "image", get_string(block, "detail"))
        case "audio_url", str(url):
            audio_format = block.get("format")
            sample_rate = get_integer(audio_format, "sample_rate") if isinstance(audio_format, dict) else None
            return build_media(url, "audio", sample_rate=sample_rate)
        case "file_data", str(data):
            return build_media(data)
        case "inlineData" | "inline_data", dict(blob):
            return build_media(blob.get("data"), get_string(blob, "mimeType") or get_string(blob, "mime_type"))
    return None


def build_media(source: object, mime_type: str = "", detail: str = "", sample_rate: int | None = None) -> Media:
    """Return the attachment for `source`: base64, bytes or a `data:` URL. Any other URL is never fetched.

    `sample_rate` applies to raw PCM audio, which has no header.
    """
    data = source if isinstance(source, str | bytes) and source else None
    if isinstance(data, str) and ":" in data[:_MAX_URL_SCHEME_LENGTH]:
        header, _, payload = data.partition(",")
        if header[: len(_DATA_URL_PREFIX)].lower() == _DATA_URL_PREFIX:
            mime_type = header[len(_DATA_URL_PREFIX) :].partition(";")[0] or mime_type
            data = payload
        else:
            data = None
    mime_type = mime_type.lower()
    if data and mime_type.startswith(_PCM_MIME_PREFIXES):
        return Media("audio", data, mime_type, duration_seconds=_compute_pcm_seconds(data, mime_type, sample_rate))
    for kind in ("image", "audio", "video", "pdf"):
        if kind in mime_type.split("/"):
            return Media(kind, data, mime_type, detail or None)
    return Media("file", data, mime_type or None, detail or None)


def _compute_pcm_seconds(data: str | bytes, mime_type: str, sample_rate: int | None) -> float:
    """Return the duration of 16-bit mono audio. Gemini states the sample rate as in `audio/pcm;rate=24000`."""
    if rate_parameter := re.search(r"rate=(\d{4,6})\b", mime_type):
        sample_rate = int(rate_parameter[1])
    if sample_rate is None or sample_rate <= 0:
        sample_rate = _DEFAULT_PCM_SAMPLE_RATE
    return get_decoded_size(data) / (_PCM_BYTES_PER_SAMPLE * sample_rate)
