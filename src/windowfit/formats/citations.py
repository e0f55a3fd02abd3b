"""Citations by index, in a neutral form: the sources of a request, and the ranges of them that a reply refers to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from windowfit.formats.json_fields import Json
from windowfit.formats.sdk_objects import convert_sdk_objects

type SourceKind = Literal["document", "search_result", "web_result"]
"""The provider numbers the sources of each kind separately, across all messages."""
type RangeUnit = Literal["character", "block", "page"]
type CitationEditor = Callable[[Json], Json | None]
"""Takes a citation in the wire format, and returns its replacement, or None to remove it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    """A block that can be cited. Two sources are equal if they have the same labels and content."""

    kind: SourceKind
    title: str = ""
    url: str = ""
    unit: RangeUnit | None = None
    """None if the content cannot be read here."""
    texts: tuple[str, ...] = ()
    """The text of each block. If `unit` is `character`, there is one."""
    data: str | bytes = ""
    """The content, or the reference to it, if it is not text. If `unit` is `page`, it is a PDF."""
    settings: object = field(default=None, compare=False)
    """The block's `citations` object. An edited copy of the block shares it with the original."""


class Citation(NamedTuple):
    """`stop` is exclusive. Pages are numbered from 1, and everything else from 0."""

    kind: SourceKind
    source_index: int
    unit: RangeUnit
    start: int
    stop: int
    cited_text: str
    title: str


class CitationSyntax(ABC):
    """Reads and writes the citations of one wire format. Instances have no state, and ignore malformed values."""

    @abstractmethod
    def iterate_sources(self, content: Any) -> Iterator[Source]:
        """Yield the sources in the `content` of a message, including those in its tool results."""

    @abstractmethod
    def parse_citation(self, fields: Json) -> Citation | None:
        """Return the citation `fields`, or None if it does not refer to its source by an index."""

    @abstractmethod
    def encode_citation(self, fields: Json, citation: Citation) -> Json:
        """Return a copy of `fields` with the index, range and text of `citation`."""

    def map_citation(self, fields: Json, map_position: Callable[[Citation], Citation | None]) -> Json | None:
        """Return the citation `fields` at the result of `map_position`, or None if that is None."""
        citation = self.parse_citation(fields)
        if citation is None or citation.source_index < 0:
            return fields
        mapped = map_position(citation)
        if mapped is None:
            return None
        return fields if mapped == citation else self.encode_citation(fields, mapped)

    def get_web_url(self, fields: Json) -> str | None:
        """Return the URL of the `web_result` that the citation `fields` requires the request to have, if any."""
        return None

    @abstractmethod
    def edit_block(self, block: Any, edit: CitationEditor) -> Any:
        """Return the content `block` of an assistant message with `edit` applied to its citations."""

    @abstractmethod
    def edit_response(self, fields: Json, edit: CitationEditor) -> Json | None:
        """Apply `edit` to the citations of a response body or stream event. Return None if the event is removed."""

    def has_message_citation(self, message: Json) -> bool:
        citations: list[Json] = []
        if isinstance(content := message.get("content"), list | tuple):
            for block in content:
                self.edit_block(block, citations.append)
        return bool(citations)

    def has_response_citation(self, fields: Json) -> bool:
        """Return whether a response body or stream event has a citation."""
        citations: list[Json] = []
        self.edit_response(fields, citations.append)
        return bool(citations)

    def group_sources(self, messages: Sequence[Json]) -> dict[SourceKind, list[Source]]:
        """Return the sources of `messages` by kind, each at the index by which a citation refers to it."""
        sources: dict[SourceKind, list[Source]] = {"document": [], "search_result": [], "web_result": []}
        for message in messages:
            for source in self.iterate_sources(message.get("content")):
                sources[source.kind].append(source)
        return sources


def parse_search_result(result: Json) -> Source:
    """Return the source for a search result, whose fields Anthropic Messages and Converse name alike."""
    return Source(
        kind="search_result",
        title=str(result.get("title") or ""),
        url=str(result.get("source") or ""),
        unit="block",
        texts=get_block_texts(result.get("content")) or (),
        settings=result.get("citations"),
    )


def edit_citations(citations: Sequence[Any], edit: CitationEditor) -> list[Any]:
    """Return `citations` with `edit` applied. An item that `edit` returns unchanged keeps its identity."""
    edited_citations = []
    for citation in citations:
        fields = citation if isinstance(citation, dict) else convert_sdk_objects(citation)
        edited = edit(fields) if isinstance(fields, dict) else fields
        if edited is fields:
            edited_citations.append(citation)
        elif edited is not None:
            edited_citations.append(edited)
    return edited_citations


def get_block_texts(blocks: Any) -> tuple[str, ...] | None:
    """Return the text of each of `blocks`, or None unless that is a list of text blocks."""
    if not isinstance(blocks, list | tuple):
        return None
    if not all(isinstance(block, dict) and isinstance(block.get("text"), str) for block in blocks):
        return None
    return tuple(block["text"] for block in blocks)
