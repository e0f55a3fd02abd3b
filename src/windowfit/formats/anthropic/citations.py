"""Citations in Anthropic Messages."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from windowfit.formats.citations import (
    Citation,
    CitationEditor,
    CitationSyntax,
    RangeUnit,
    Source,
    SourceKind,
    edit_citations,
    get_block_texts,
    parse_search_result,
)
from windowfit.formats.json_fields import Json, omit_fields


class _LocationType(NamedTuple):
    kind: SourceKind
    unit: RangeUnit
    index_key: str
    start_key: str
    stop_key: str


_BLOCK_RANGE_KEYS = ("start_block_index", "end_block_index")
_LOCATION_TYPES = {
    "char_location": _LocationType("document", "character", "document_index", "start_char_index", "end_char_index"),
    "page_location": _LocationType("document", "page", "document_index", "start_page_number", "end_page_number"),
    "content_block_location": _LocationType("document", "block", "document_index", *_BLOCK_RANGE_KEYS),
    "search_result_location": _LocationType("search_result", "block", "search_result_index", *_BLOCK_RANGE_KEYS),
}
_TYPE_NAMES = {(location.kind, location.unit): name for name, location in _LOCATION_TYPES.items()}


class AnthropicCitationSyntax(CitationSyntax):
    def iterate_sources(self, content: Any) -> Iterator[Source]:
        match content:
            case [*blocks]:
                for block in blocks:
                    yield from self.iterate_sources(block)
            case {"type": "document"}:
                yield _parse_document(content)
            case {"type": "search_result"}:
                yield parse_search_result(content)
            case {"type": "web_search_result"}:
                yield Source(kind="web_result", url=str(content.get("url")), data=str(content.get("encrypted_content")))
            case {"content": nested_content}:  # A tool result. That of `web_fetch` holds a document.
                yield from self.iterate_sources(nested_content)

    def parse_citation(self, fields: Json) -> Citation | None:
        location = _LOCATION_TYPES.get(str(fields.get("type")))
        if location is None:
            return None
        match [fields.get(key) for key in (location.index_key, location.start_key, location.stop_key)]:
            case [int(index), int(start), int(stop)]:
                title = str(fields.get("document_title") or fields.get("title") or "")
                cited_text = str(fields.get("cited_text") or "")
                return Citation(location.kind, index, location.unit, start, stop, cited_text, title)
        return None

    def encode_citation(self, fields: Json, citation: Citation) -> Json:
        type_name = _TYPE_NAMES[citation.kind, citation.unit]
        old_location = _LOCATION_TYPES[fields["type"]]
        location = _LOCATION_TYPES[type_name]
        old_keys = (old_location.start_key, old_location.stop_key)
        return omit_fields(fields, *old_keys) | {
            "type": type_name,
            "cited_text": citation.cited_text,
            location.index_key: citation.source_index,
            location.start_key: citation.start,
            location.stop_key: citation.stop,
        }

    def get_web_url(self, fields: Json) -> str | None:
        return str(fields.get("url")) if fields.get("type") == "web_search_result_location" else None

    def edit_block(self, block: Any, edit: CitationEditor) -> Any:
        match block:
            case {"citations": [_, *_] as citations, **other_fields}:
                edited_citations = edit_citations(citations, edit)
                return block | {"citations": edited_citations} if edited_citations else other_fields
        return block

    def edit_response(self, fields: Json, edit: CitationEditor) -> Json | None:
        match fields:
            case {"delta": {"citation": dict(citation)} as delta}:
                edited = edit(citation)
                return None if edited is None else fields | {"delta": delta | {"citation": edited}}
            case {"content_block": block}:
                return fields | {"content_block": self.edit_block(block, edit)}
            case {"content": list(blocks)}:
                return fields | {"content": [self.edit_block(block, edit) for block in blocks]}
        return fields


def _parse_document(block: Json) -> Source:
    build_source = partial(
        Source, kind="document", title=str(block.get("title") or ""), settings=block.get("citations")
    )
    match source := block.get("source"):
        case {"type": "text", "data": str(text)}:
            return build_source(unit="character", texts=(text,))
        case {"type": "base64", "data": str(data)}:
            return build_source(unit="page", data=data)
        case {"content": str(text)}:
            return build_source(unit="block", texts=(text,))
        case {"content": blocks} if texts := get_block_texts(blocks):
            return build_source(unit="block", texts=texts)
    return build_source(data=repr(source))
