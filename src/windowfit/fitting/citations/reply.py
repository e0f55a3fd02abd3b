"""Translates the citations of a reply from the fitted request to the caller's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from windowfit.fitting.citations.alignment import ExcerptAlignment
from windowfit.fitting.citations.source_text import SourceText
from windowfit.formats.citations import Citation, CitationSyntax, Source, SourceKind
from windowfit.formats.json_fields import Json

type SourcesByKind = Mapping[SourceKind, Sequence[Source]]


class _ShortenedSource(NamedTuple):
    original: SourceText
    excerpt: SourceText
    alignment: ExcerptAlignment


class ReplyCitationMapper:
    """The caller's request must have been decoded from JSON, so that each source has its own `settings` object.

    Labels and text cannot identify a source: the chunks of one page share their labels, and excerpts can be equal.
    """

    def __init__(self, syntax: CitationSyntax, original_sources: SourcesByKind, sent_sources: SourcesByKind) -> None:
        self._syntax = syntax
        self._original_sources = original_sources
        self._sent_sources = sent_sources
        self._original_indexes = {
            id(source.settings): index
            for sources in original_sources.values()
            for index, source in enumerate(sources)
            if isinstance(source.settings, dict)
        }
        self._shortened_sources: dict[tuple[Source, Source], _ShortenedSource] = {}

    def map_citation(self, fields: Json) -> Json | None:
        """Return the citation `fields` for the caller's request, or None if it cites only a marker."""
        return self._syntax.map_citation(fields, self._map_position)

    def _map_position(self, citation: Citation) -> Citation | None:
        originals = self._original_sources[citation.kind]
        sent_sources = self._sent_sources[citation.kind]
        if citation.source_index >= len(sent_sources):  # A server tool added the source during the reply.
            return citation._replace(source_index=citation.source_index + len(originals) - len(sent_sources))
        sent_source = sent_sources[citation.source_index]
        index = self._original_indexes.get(id(sent_source.settings))
        if index is None:
            return citation
        citation = citation._replace(source_index=index)
        if originals[index] == sent_source:
            return citation
        original, excerpt, alignment = self._get_shortened_source(originals[index], sent_source)
        span = excerpt.get_span(citation)
        if span is None or not original.text:
            return citation
        original_span = alignment.find_original_span(span)
        return original.move_citation(citation, original_span) if original_span else None

    def _get_shortened_source(self, original_source: Source, sent_source: Source) -> _ShortenedSource:
        key = original_source, sent_source
        if key not in self._shortened_sources:
            original = SourceText(original_source)
            excerpt = SourceText(sent_source)
            alignment = ExcerptAlignment(original.text, excerpt.text)
            self._shortened_sources[key] = _ShortenedSource(original, excerpt, alignment)
        return self._shortened_sources[key]
