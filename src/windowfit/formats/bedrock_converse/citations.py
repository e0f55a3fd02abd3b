"""Citations in Converse."""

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
from windowfit.formats.json_fields import Json


class _LocationType(NamedTuple):
    kind: SourceKind
    unit: RangeUnit
    index_key: str


_LOCATION_TYPES = {
    "documentChar": _LocationType("document", "character", "documentIndex"),
    "documentPage": _LocationType("document", "page", "documentIndex"),
    "documentChunk": _LocationType("document", "block", "documentIndex"),
    "searchResultLocation": _LocationType("search_result", "block", "searchResultIndex"),
}
_TYPE_NAMES = {(location.kind, location.unit): name for name, location in _LOCATION_TYPES.items()}


class ConverseCitationSyntax(CitationSyntax):
    def iterate_sources(self, content: Any) -> Iterator[Source]:
        match content:
            case [*blocks]:
                for block in blocks:
                    yield from self.iterate_sources(block)
            case {"document": dict(document)}:
                yield _parse_document(document)
            case {"searchResult": dict(result)}:
                yield parse_search_result(result)
            case {"toolResult": {"content": nested_content}}:
                yield from self.iterate_sources(nested_content)

    def parse_citation(self, fields: Json) -> Citation | None:
        locations = fields.get("location")
        for name, location in _LOCATION_TYPES.items() if isinstance(locations, dict) else ():
            match fields["location"].get(name):
                case {location.index_key: int(index), "start": int(start), "end": int(stop)}:
                    cited_text = "".join(get_block_texts(fields.get("sourceContent")) or ())
                    title = str(fields.get("title") or "")
                    return Citation(location.kind, index, location.unit, start, stop, cited_text, title)
        return None

    def encode_citation(self, fields: Json, citation: Citation) -> Json:
        name = _TYPE_NAMES[citation.kind, citation.unit]
        location = {_LOCATION_TYPES[name].index_key: citation.source_index, "start": citation.start}
        edited = fields | {"location": {name: location | {"end": citation.stop}}}
        texts = get_block_texts(fields.get("sourceContent"))
        if texts and "".join(texts) != citation.cited_text:
            edited["sourceContent"] = [{"text": citation.cited_text}]
        return edited

    def edit_block(self, block: Any, edit: CitationEditor) -> Any:
        match block:
            case {"citationsContent": {"citations": [_, *_] as citations} as content}:
                if edited_citations := edit_citations(citations, edit):
                    return {"citationsContent": content | {"citations": edited_citations}}
                return {"text": "".join(get_block_texts(content.get("content")) or ())}
        return block

    def edit_response(self, fields: Json, edit: CitationEditor) -> Json | None:
        match fields:
            case {"contentBlockDelta": {"delta": {"citation": dict(citation)}} as payload}:
                edited = edit(citation)
                return None if edited is None else {"contentBlockDelta": payload | {"delta": {"citation": edited}}}
            case {"output": {"message": {"content": list(blocks)} as message}}:
                content = [self.edit_block(block, edit) for block in blocks]
                return fields | {"output": {"message": message | {"content": content}}}
        return fields


def _parse_document(document: Json) -> Source:
    build_source = partial(
        Source, kind="document", title=str(document.get("name") or ""), settings=document.get("citations")
    )
    match source := document.get("source"):
        case {"text": str(text)}:
            return build_source(unit="character", texts=(text,))
        case {"content": blocks} if texts := get_block_texts(blocks):
            return build_source(unit="block", texts=texts)
        case {"bytes": str() | bytes() as data}:  # A file is sent whole, or is replaced by a block that is no source.
            return build_source(data=data)
    return build_source(data=repr(source))
