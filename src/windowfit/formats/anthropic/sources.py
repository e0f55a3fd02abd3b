"""Reads and rewrites the text inside `search_result` and `document` blocks.

In a tool result, consecutive blocks of these types are presented as one JSON object, so that they are ranked together:

    {"0 search_result kb/refunds": {"title": "Refunds", "text": "..."}, "1 document": {"title": "", "text": "..."}}

An excerpt of JSON keeps the key of each value that it keeps, and the key starts with the index of the block.
"""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from windowfit.formats.attachments import replace_block_texts, split_citable_text
from windowfit.formats.content import merge_text_runs
from windowfit.formats.edits import PARAGRAPH_SEPARATOR
from windowfit.formats.json_fields import Json, encode_compact

_GAP_MARKER = "…"


def get_source_text(block: Any) -> str | None:
    """Return the text of a search result or a document. Return None for any other block, or one with media."""
    if not isinstance(block, dict):
        return None
    content = None
    if block.get("type") == "search_result":
        content = block.get("content")
    elif block.get("type") == "document" and isinstance(source := block.get("source"), dict):
        content = source.get("data") if source.get("type") == "text" else source.get("content")
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(map(_is_text_block, content)):
        return PARAGRAPH_SEPARATOR.join(item["text"] for item in content)
    return None


def has_citable_source(content: Any) -> bool:
    """Return whether a block of `content`, or of a tool result in it, enables citations."""
    if isinstance(content, dict):  # The result of `web_fetch`, or the document in it
        content = [content]
    if not isinstance(content, list | tuple):
        return False
    for block in content:
        if isinstance(block, dict):
            citations = block.get("citations")  # In a text block, it is the list of the model's citations.
            if (isinstance(citations, dict) and citations.get("enabled")) or has_citable_source(block.get("content")):
                return True
    return False


def write_source_text(block: Json, text: str) -> Json:
    """Return the search result or document `block` with `text` as its content. All other fields are kept."""
    if block["type"] == "search_result":
        return {**block, "content": _build_text_blocks(text)}
    if block["source"].get("type") == "content":
        return {**block, "source": {**block["source"], "content": _build_text_blocks(text)}}
    return {**block, "source": {"type": "text", "media_type": "text/plain", "data": text}}


def merge_source_blocks[T](blocks: Sequence[Json], items: Sequence[T | str]) -> tuple[T | str, ...]:
    """Return `items`, which are the parsed `blocks`, with one text for each run of search results and documents."""
    merged: list[T | str] = []
    start = 0
    for is_source, group in groupby(blocks, _is_source_block):
        run = list(group)
        merged += [_encode_run(run)] if is_source else merge_text_runs(items[start : start + len(run)])
        start += len(run)
    return tuple(merged)


def replace_source_blocks(blocks: Sequence[Json], replacements: Mapping[str, str]) -> list[Json]:
    """Return `blocks` with each run whose text from `merge_source_blocks` is in `replacements` rewritten."""
    result = []
    for is_source, group in groupby(blocks, _is_source_block):
        run = list(group)
        excerpt = replacements.get(_encode_run(run)) if is_source else None
        result += run if excerpt is None else _decode_run(run, excerpt)
    return result


def _is_text_block(block: Any) -> bool:
    return isinstance(block, dict) and isinstance(block.get("text"), str)


def _is_source_block(block: Any) -> bool:
    return get_source_text(block) is not None


def _build_text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": block_text} for block_text in split_citable_text(text)]


def _build_key(index: int, block: Json) -> str:
    """The key has each field that the model reads besides the title and the text, so that they are counted."""
    fields = [block.get(name) for name in ("type", "source", "context")]
    if block.get("citations"):
        fields.append(f"citations {block['citations']}")
    return " ".join([str(index), *(field for field in fields if isinstance(field, str))])


def _encode_run(blocks: Sequence[Json]) -> str:
    return encode_compact(
        {
            _build_key(index, block): {"title": block.get("title") or "", "text": get_source_text(block)}
            for index, block in enumerate(blocks)
        }
    )


def _decode_run(blocks: Sequence[Json], excerpt: str) -> list[Json]:
    """Return the blocks that have text in `excerpt`.

    The marker for the others ends the last of them, so that search results are not mixed with blocks of another type.
    """
    try:
        members, stop = json.JSONDecoder().raw_decode(excerpt)
    except ValueError:
        members = None
    if not isinstance(members, dict):  # A bare marker or a stub, which belongs to no source.
        texts: dict[int, str | None] = dict.fromkeys(range(len(blocks))) | {0: excerpt}
        return replace_block_texts(blocks, texts, _build_marker_block)

    texts = {}
    for index, block in enumerate(blocks):
        member = members.get(_build_key(index, block))
        text = member.get("text") if isinstance(member, dict) else None
        texts[index] = text if isinstance(text, str) and text.strip() else None
    kept_indexes = [index for index, text in texts.items() if text]
    omitted_count = len(blocks) - len(kept_indexes)
    last_index = max(kept_indexes, default=0)
    paragraphs = [texts[last_index] or _GAP_MARKER]
    if omitted_count:
        paragraphs.append(f"[{omitted_count} of {len(blocks)} results omitted]")
    paragraphs.append(excerpt[stop:].strip())
    texts[last_index] = PARAGRAPH_SEPARATOR.join(filter(None, paragraphs))
    return replace_block_texts(blocks, texts, write_source_text)


def _build_marker_block(block: Json, text: str) -> Json:
    cache_fields = {"cache_control": block["cache_control"]} if block.get("cache_control") else {}
    return {"type": "text", "text": text, **cache_fields}
