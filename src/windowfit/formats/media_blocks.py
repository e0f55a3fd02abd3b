"""Replaces attachments in raw messages with text markers, and measures the size of a request body."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from windowfit.formats.json_fields import Json
from windowfit.messages import Media

type Markers = Iterator[str | None]
"""One entry for each attachment of a message, in order: the text that replaces it, or None to keep it."""

_CACHE_BREAKPOINT_KEYS = ("cache_control", "prompt_cache_breakpoint")


def replace_media_blocks(
    content: Any, markers: Markers, parse_block: Callable[[Json], object], build_text_block: Callable[[str], Json]
) -> Any:
    """Return `content` with text blocks in place of attachments. A text block inherits a cache breakpoint."""
    if not isinstance(content, list | tuple):
        return content
    blocks = []
    for block in content:
        if isinstance(parse_block(block), Media) and (marker := next(markers, None)):
            blocks.append(
                build_text_block(marker) | {key: block[key] for key in _CACHE_BREAKPOINT_KEYS if key in block}
            )
        else:
            blocks.append(block)
    return blocks


def get_encoded_size(data: str | bytes | None) -> int:
    """Return the length of an attachment's `data` in base64. A string already is base64."""
    return (len(data) + 2) // 3 * 4 if isinstance(data, bytes) else len(data or "")


def measure_body_bytes(fields: Json) -> int:
    """Return the size of `fields` as compact JSON in UTF-8. A class or function for the SDK counts as empty."""
    binary_bytes = 0

    def encode_other_value(value: object) -> str:
        nonlocal binary_bytes
        if isinstance(value, bytes):
            binary_bytes += get_encoded_size(value)
        return ""

    text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), skipkeys=True, default=encode_other_value)
    return binary_bytes + (len(text) if text.isascii() else len(text.encode(errors="backslashreplace")))
