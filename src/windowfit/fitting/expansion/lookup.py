"""What a call of the tool resolved to. It holds positions in the request and no text, so it may be stored."""

from typing import Any, NamedTuple


class Span(NamedTuple):
    """A range of characters in the searchable form of the text that `reference` names."""

    reference: str
    start: int
    stop: int


class Lookup(NamedTuple):
    reference: str
    """The argument `ref`, which names a text of the request, or an empty string."""
    hits: tuple[Span, ...]
    """The passages that the query found. Empty without a query."""
    query_words: tuple[Span, ...]
    """Where the words of the query occur in `hits`."""
    page: int | None
    page_tokens: int

    @classmethod
    def from_json(cls, value: Any) -> Lookup:
        """Return the lookup that was stored as the JSON array `value`."""
        lookup = cls(*value)
        return lookup._replace(
            hits=tuple(Span(*span) for span in lookup.hits),
            query_words=tuple(Span(*span) for span in lookup.query_words),
        )
