"""Parses the content blocks of Converse. A block is an object with one key, which names its type."""

from collections.abc import Collection, Sequence
from itertools import groupby

from windowfit.formats.attachments import Attachment, split_citable_text
from windowfit.formats.content import merge_text_runs
from windowfit.formats.edits import PARAGRAPH_SEPARATOR
from windowfit.formats.json_fields import (
    Json,
    build_media,
    build_opaque,
    encode_compact,
    get_choice,
    get_object,
    get_string,
    get_text,
    parse_list,
    parse_object,
)
from windowfit.formats.media_blocks import Markers
from windowfit.messages import Media, Message, Opaque, Part, Reasoning, Role, ToolCall, ToolResult

type Content = str | Media | Opaque

_ROLES: dict[str, Role] = {"user": "user", "assistant": "assistant", "system": "system"}
_MEDIA_TYPES = ("image", "video", "audio")
_DOCUMENT_MIME_TYPES = {
    "pdf": "application/pdf",
    "csv": "text/csv",
    "html": "text/html",
    "md": "text/markdown",
    "txt": "text/plain",
    "docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
}


def parse_message(message: Json) -> Message:
    role = get_choice(message, "role", _ROLES)
    parts = [part for group in parse_list(message.get("content"), "content", _parse_block) for part in group]
    has_only_results = role == "user" and parts and all(isinstance(part, ToolResult) for part in parts)
    has_citable_source = any(map(_has_citable_source, message.get("content") or ()))
    return Message("tool" if has_only_results else role, tuple(parts), has_citable_source=has_citable_source)


def _has_citable_source(block: Json) -> bool:
    match block:
        case {"toolResult": {"content": [*nested_blocks]}}:
            return any(map(_has_citable_source, nested_blocks))
        case {"document": {"citations": {"enabled": True}}} | {"searchResult": {"citations": {"enabled": True}}}:
            return True
    return False


def _parse_block(block: Json) -> Sequence[Part]:
    if "toolUse" in block:
        return (parse_object(block, "toolUse", _parse_tool_use),)
    if "toolResult" in block:
        return (parse_object(block, "toolResult", _parse_tool_result),)
    if "reasoningContent" in block:
        return (parse_object(block, "reasoningContent", _parse_reasoning),)
    return parse_content_block(block)


def parse_content_block(block: Json) -> Sequence[Content]:
    """Return what the model reads of `block`, which is nothing for a cache point."""
    if "text" in block:
        return (get_text(block),)
    if "cachePoint" in block:
        return ()
    if "guardContent" in block:
        return parse_object(block, "guardContent", _parse_guard_content)
    if "citationsContent" in block:
        return parse_object(block, "citationsContent", _parse_text_list)
    if isinstance(block.get("json"), dict):
        return (encode_compact(block["json"]),)
    return (_parse_media(block) or build_opaque(block, str(next(iter(block), ""))),)


def _parse_guard_content(content: Json) -> Sequence[Content]:
    return (parse_object(content, "text", get_text),) if "text" in content else parse_content_block(content)


def _parse_text_list(parent: Json) -> Sequence[str]:
    return merge_text_runs(parse_list(parent.get("content"), "content", get_text))


def _parse_media(block: Json) -> Media | None:
    for media_type in _MEDIA_TYPES:
        if media := get_object(block, media_type):
            return build_media(get_object(media, "source").get("bytes"), f"{media_type}/{get_string(media, 'format')}")
    document = get_object(block, "document")
    source = get_object(document, "source")
    if "bytes" in source or "s3Location" in source:
        file = build_media(source.get("bytes"), _DOCUMENT_MIME_TYPES.get(get_string(document, "format"), ""))
        file.caption = "\n".join(filter(None, (get_string(document, "name"), get_string(document, "context"))))
        return file
    return None


def _parse_tool_use(call: Json) -> ToolCall:
    return ToolCall(get_string(call, "toolUseId"), get_string(call, "name"), encode_compact(call.get("input") or {}))


def _parse_tool_result(result: Json) -> ToolResult:
    blocks = parse_list(result.get("content"), "content", dict)
    content: list[Content] = []
    # Only consecutive `text` blocks are merged, since `replace_texts` finds no other run.
    for is_text, run in groupby(blocks, lambda block: "text" in block):
        items = [item for block in run for item in _parse_result_block(block)]
        content += merge_text_runs(items) if is_text else items
    return ToolResult(get_string(result, "toolUseId"), None, tuple(content))


def _parse_result_block(block: Json) -> Sequence[Content]:
    """The texts of a search result are separate parts, so that they can be shortened."""
    if search_result := get_object(block, "searchResult"):
        header = build_opaque(search_result | {"content": []}, "searchResult")
        return (header, *parse_object(block, "searchResult", _parse_text_list))
    return parse_content_block(block)


def _parse_reasoning(content: Json) -> Reasoning:
    if redacted := content.get("redactedContent"):
        return Reasoning("", encode_compact(redacted).strip('"'))  # boto3 takes bytes, and sends base64.
    reasoning = get_object(content, "reasoningText")
    return Reasoning(get_text(reasoning), get_string(reasoning, "signature"))


def parse_attachment(block: Json) -> Attachment | None:
    """Return the content of a `document` or `searchResult` block."""
    match block:
        case {"searchResult": {"content": list(chunks)} as result}:
            return Attachment(str(result.get("title") or ""), _join_chunks(chunks), is_search_result=True)
        case {"document": {"source": dict(source)} as document}:
            content = _parse_media(block) or source.get("text") or _join_chunks(source.get("content"))
            return Attachment(str(document.get("name") or ""), content) if isinstance(content, str | Media) else None
    return None


def _join_chunks(chunks: object) -> str:
    if not isinstance(chunks, list | tuple):
        return ""
    return PARAGRAPH_SEPARATOR.join(str(chunk.get("text") or "") for chunk in chunks if isinstance(chunk, dict))


def write_source_text(block: Json, text: str) -> Json | None:
    """Return `block` with `text` as its content, so that it can still be cited, or None if it holds a file."""
    match block:
        case {"searchResult": result}:
            return {"searchResult": result | {"content": _build_chunks(block, text)}}
        case {"document": {"source": {"text": _}} as document}:
            return {"document": document | {"source": {"text": text}}}
        case {"document": {"source": {"content": _}} as document}:
            return {"document": document | {"source": {"content": _build_chunks(block, text)}}}
    return None


def _build_chunks(block: Json, text: str) -> list[Json]:
    texts = split_citable_text(text) if _has_citable_source(block) else [text]
    return [{"text": chunk_text} for chunk_text in texts]


def split_result_excerpts(block: Json, excerpts: Collection[str]) -> Json:
    """Return `block` with each of `excerpts` split into chunks, where it is a text of a search result."""
    match block:
        case {"toolResult": {"content": [*items]} as result}:
            return {"toolResult": result | {"content": [split_result_excerpts(item, excerpts) for item in items]}}
        case {"searchResult": {"content": [*chunks]} as result}:
            split_chunks: list[Json] = []
            for chunk in chunks:
                split_chunks += _build_chunks(block, chunk["text"]) if chunk.get("text") in excerpts else [chunk]
            return {"searchResult": result | {"content": split_chunks}}
    return block


def replace_media(blocks: Sequence[Json], markers: Markers) -> list[Json]:
    """Return `blocks` with a text block in place of each attachment that has a marker, in tool results too."""
    edited_blocks = []
    for block in blocks:
        if result := block.get("toolResult"):
            content = replace_media(result.get("content") or (), markers)
            edited_blocks.append({"toolResult": result | {"content": content}})
        elif any(isinstance(item, Media) for item in parse_content_block(block)) and (marker := next(markers, None)):
            edited_blocks.append({"text": marker})
        else:
            edited_blocks.append(block)
    return edited_blocks
