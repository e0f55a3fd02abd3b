"""Edits of raw messages and tool definitions. Each function returns a copy, and shares the unchanged values."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

from windowfit.formats.edits import PARAGRAPH_SEPARATOR
from windowfit.formats.json_fields import Json, encode_compact, omit_fields
from windowfit.messages import Tool

_MIN_MERGED_BLOCKS = 5
"""This many consecutive texts of a tool result are one text, since an equal share of tokens would suit none of them."""


def merge_text_runs[T](items: Sequence[T | str]) -> tuple[T | str, ...]:
    """Return the content of a tool result with each long run of texts joined, as `replace_texts` expects it."""
    if len(items) < _MIN_MERGED_BLOCKS:
        return tuple(items)
    merged: list[T | str] = []
    for is_text, group in groupby(items, lambda item: isinstance(item, str)):
        run = list(group)
        merged += [PARAGRAPH_SEPARATOR.join(map(str, run))] if is_text and len(run) >= _MIN_MERGED_BLOCKS else run
    return tuple(merged)


def surround_content(
    content: Any,
    text_before: str,
    text_after: str,
    build_text_block: Callable[[str], Json],
    is_leading_block: Callable[[Json], bool],
) -> Any:
    """Return `content` (a string, blocks or None) between two texts. `text_before` follows the last leading block."""
    if content is None or isinstance(content, str):
        return PARAGRAPH_SEPARATOR.join(filter(None, (text_before, content, text_after)))
    blocks = [content] if isinstance(content, dict) else list(content)
    start = max((index + 1 for index, block in enumerate(blocks) if is_leading_block(block)), default=0)
    # Some providers concatenate blocks without a separator.
    if text_before:
        blocks.insert(start, build_text_block(text_before + PARAGRAPH_SEPARATOR))
    if text_after:
        blocks.append(build_text_block(PARAGRAPH_SEPARATOR + text_after))
    return blocks


def replace_texts(
    value: Any,
    replacements: Mapping[str, str],
    text_keys: frozenset[str],
    object_keys: frozenset[str],
    parent_key: str = "",
) -> Any:
    """Return `value` with `replacements` applied to the strings that are reachable through `text_keys`.

    An object under one of `object_keys` is looked up by its compact JSON text.
    """
    if isinstance(value, str):
        return replacements.get(value, value)
    if isinstance(value, list | tuple):
        items = _replace_text_runs(value, replacements) if len(value) >= _MIN_MERGED_BLOCKS else value
        return [replace_texts(item, replacements, text_keys, object_keys) for item in items]
    if not isinstance(value, dict):
        return value
    if parent_key in object_keys:
        text = replacements.get(encode_compact(value))
        return value if text is None else _decode_object(text)
    return {
        key: replace_texts(item, replacements, text_keys, object_keys, key) if key in text_keys else item
        for key, item in value.items()
    }


def _replace_text_runs(blocks: Sequence[Any], replacements: Mapping[str, str]) -> list[Any]:
    """Return `blocks` with one block for each run that `merge_text_runs` joined and `replacements` replaces."""
    result = []
    for is_text, group in groupby(blocks, lambda block: isinstance(block, dict) and isinstance(block.get("text"), str)):
        run = list(group)
        if is_text and len(run) >= _MIN_MERGED_BLOCKS:
            text = replacements.get(PARAGRAPH_SEPARATOR.join(block["text"] for block in run))
            if text is not None:
                breakpoints = [block for block in run if block.get("cache_control")]
                run = [{**(breakpoints or run)[-1], "text": text}]
        result += run
    return result


def _decode_object(text: str) -> Json:
    """Return the object that stands for `text`: an excerpt of an object, which a marker may follow, or a marker."""
    try:
        value, stop = json.JSONDecoder().raw_decode(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        return {"omitted": text}
    marker = text[stop:].strip()
    return {"excerpt": value, "omitted": marker} if marker else value


def fill_outlets(content: Any, outlets: Mapping[str, str]) -> Any:
    """Return `content` (a string, blocks or None) with each placeholder in `outlets` replaced by its text."""
    if isinstance(content, list | tuple):
        return [
            {**block, "text": fill_outlets(block["text"], outlets)} if "text" in block else block for block in content
        ]
    if content:
        for placeholder, text in outlets.items():
            content = content.replace(placeholder, text)
    return content


def update_tool_definition(definition: Json, tool: Tool, parameters_key: str) -> Json:
    """Return `definition` with the description and parameters of `tool`, and deferred if `tool` is."""
    if tool.is_deferred and not definition.get("defer_loading"):
        # A deferred tool is outside the cached prefix, and cannot hold a breakpoint.
        definition = omit_fields(definition, "cache_control") | {"defer_loading": True}
    updates = {"description": tool.description, parameters_key: tool.parameters}
    return {key: updates.get(key) or value for key, value in definition.items()}
