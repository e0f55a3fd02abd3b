"""Translates the citations in earlier assistant messages from the caller's request to the fitted one.

Anthropic rejects a request in which a citation has no source, with "Invalid document index in document citation" or
"Could not find search result for citation index". A citation is therefore removed if its text was cut. The result for a
message depends only on the sources up to that message, so a cached prefix keeps its bytes.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from windowfit.fitting.citations.source_text import SourceText, TextSpan
from windowfit.formats.base import ParsedRequest
from windowfit.formats.citations import Citation, CitationSyntax, Source, SourceKind
from windowfit.formats.json_fields import Json


def update_history_citations(original: ParsedRequest, edited_fields: Json) -> Json:
    """Return `edited_fields`, an edited copy of `original`, with citations that are valid for its own sources."""
    syntax = original.create_citation_syntax()
    if syntax is None:
        return edited_fields
    messages_key = original.format.messages_key
    messages = edited_fields[messages_key]
    if not any(syntax.has_message_citation(message) for message in messages if message.get("role") == "assistant"):
        return edited_fields
    mapper = _HistoryCitationMapper(syntax, original.raw_messages)
    updated_messages = [mapper.update_message(message) for message in messages]
    return edited_fields if updated_messages == messages else edited_fields | {messages_key: updated_messages}


class _HistoryCitationMapper:
    """Pass each message of the fitted request to `update_message`, in order.

    Sources are matched by their content, since those of a caller of `fit` may share their `settings` object.
    """

    def __init__(self, syntax: CitationSyntax, original_messages: Sequence[Json]) -> None:
        self._syntax = syntax
        self._original_messages = original_messages
        self._sent_sources: dict[SourceKind, list[Source]] = defaultdict(list)
        self._sent_indexes: dict[Source, int] = {}
        self._texts: dict[Source, SourceText] = {}

    def update_message(self, message: Json) -> Json:
        content = message.get("content")
        if not isinstance(content, list | tuple):
            return message
        for source in self._syntax.iterate_sources(content):
            self._sent_indexes[source] = len(self._sent_sources[source.kind])
            self._sent_sources[source.kind].append(source)
        if message.get("role") != "assistant":
            return message
        blocks = [self._syntax.edit_block(block, self._map_citation) for block in content]
        return message if blocks == list(content) else message | {"content": blocks}

    @cached_property
    def _original_sources(self) -> dict[SourceKind, list[Source]]:
        return self._syntax.group_sources(self._original_messages)

    @cached_property
    def _unedited_sources(self) -> frozenset[Source]:
        return frozenset(source for sources in self._original_sources.values() for source in sources)

    @cached_property
    def _first_web_results(self) -> dict[str, Source]:
        return {source.url: source for source in reversed(self._original_sources["web_result"])}

    def _map_citation(self, fields: Json) -> Json | None:
        if url := self._syntax.get_web_url(fields):
            # The index is encrypted, so it may refer to any result with this URL. The oldest is the first to be cut.
            result = self._first_web_results.get(url)
            return fields if result is None or result in self._sent_indexes else None
        return self._syntax.map_citation(fields, self._map_position)

    def _map_position(self, citation: Citation) -> Citation | None:
        index = citation.source_index
        originals = self._original_sources[citation.kind]
        if index >= len(originals):
            return None
        source = originals[index]
        if self._sent_sources[citation.kind][index : index + 1] == [source]:
            return citation
        # A caller of `fit` may send back a citation that refers to an earlier fitted request, and not to its own.
        if citation.title and source.title and citation.title != source.title:
            return None
        passage = self._get_cited_passage(source, citation) if source.texts else None
        if source.texts and not passage:
            return None
        if source in self._sent_indexes:
            return citation._replace(source_index=self._sent_indexes[source])
        return self._find_in_excerpts(source, citation, passage) if passage else None

    def _get_cited_passage(self, source: Source, citation: Citation) -> str | None:
        """Return the text in the range of `citation`, or None if that does not contain its `cited_text`."""
        source_text = self._get_source_text(source)
        span = source_text.get_span(citation)
        passage = source_text.text[span.start : span.stop].strip() if span else ""
        return passage if "".join(citation.cited_text.split()) in "".join(passage.split()) else None

    def _find_in_excerpts(self, source: Source, citation: Citation, passage: str) -> Citation | None:
        """Return `citation` moved to a shortened source that has the labels of `source` and all of `passage`."""
        for index, excerpt in enumerate(self._sent_sources[source.kind]):
            if (excerpt.title, excerpt.url) != (source.title, source.url) or excerpt in self._unedited_sources:
                continue
            excerpt_text = self._get_source_text(excerpt)
            if (start := excerpt_text.text.find(passage)) >= 0:
                span = TextSpan(start, start + len(passage))
                return excerpt_text.move_citation(citation._replace(source_index=index), span)
        return None

    def _get_source_text(self, source: Source) -> SourceText:
        if source not in self._texts:
            self._texts[source] = SourceText(source)
        return self._texts[source]
