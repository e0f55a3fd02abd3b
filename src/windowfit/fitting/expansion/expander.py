"""Answers a call of the tool from the request that was fitted."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from windowfit.counting import TokenCounter
from windowfit.documents import parse_documents
from windowfit.fitting.cuts import Cut
from windowfit.fitting.expansion.lookup import Lookup, Span
from windowfit.fitting.expansion.search import OmittedText, locate_words, search_texts
from windowfit.fitting.expansion.tool import ExpansionSource
from windowfit.fitting.references import MESSAGE_REFERENCE, format_message_reference, list_message_texts
from windowfit.fitting.targets import resolve_targets
from windowfit.fitting.text.chunking import split_text
from windowfit.fitting.text.markup import GAP_MARKER, format_label

_PAGE_SHARE = 0.2
_PAGE_SHARE_OF_TURNS = 0.3
"""Of the tokens that the tools and the instructions leave."""
_MIN_PAGE_TOKENS = 50
_MAX_PAGE_TOKENS = 8000
_MAX_QUERY_CHARACTERS = 2000
_MAX_PAGE = 10_000
_MAX_ECHO_CHARACTERS = 60
_USAGE = 'Pass {"ref": "..."} with a ref from a marker, or {"query": "..."}, and "page" for a further page.'


class FitReport(Protocol):
    """The part of `Report` that is needed here. Its module imports this one."""

    @property
    def input_budget(self) -> int: ...

    @property
    def sections(self) -> Mapping[str, int]: ...

    @property
    def cuts(self) -> Sequence[Cut]: ...


class FailedLookup(Exception):
    """The arguments of a call resolve to no text. The message is the tool's result, since the model wrote them."""


class Expander:
    """Reaches only the texts of its own request."""

    def __init__(self, source: ExpansionSource, report: FitReport) -> None:
        self.source = source
        self._report = report
        self._texts_by_reference: dict[str, OmittedText] = {}

    @cached_property
    def counter(self) -> TokenCounter:
        return resolve_targets([self.source.request], self.source.budget, False).counter

    @property
    def page_tokens(self) -> int:
        report = self._report
        turn_tokens = report.input_budget - sum(report.sections.get(name, 0) for name in ("tools", "instructions"))
        tokens = int(min(_PAGE_SHARE * report.input_budget, _PAGE_SHARE_OF_TURNS * turn_tokens))
        return min(max(tokens, _MIN_PAGE_TOKENS), _MAX_PAGE_TOKENS)

    def expand(self, arguments: object) -> str:
        """Return the tool's result. Wrong `arguments` give a result that says so."""
        try:
            return self.format_result(self.resolve_arguments(arguments))
        except FailedLookup as error:
            return str(error)

    def resolve_arguments(self, arguments: object) -> Lookup:
        """Return the positions that `arguments` ask for, or raise `FailedLookup`."""
        reference, query, page = _parse_arguments(arguments)
        texts = self._require_reference(reference) if reference else list(self._iter_omitted_texts())
        hits = search_texts(texts, query) if query else {}
        if query and not hits:
            raise FailedLookup("No omitted text matches the query.")
        return Lookup(reference, tuple(hits.values()), tuple(locate_words(query, hits)), page, self.page_tokens)

    def format_result(self, lookup: Lookup) -> str:
        """Return the tool's result for `lookup`. Raise `FailedLookup` if the request has no such text or page."""
        if lookup.hits:
            passages = [self._find_text(span).format_passage(span) for span in lookup.hits]
            return self._format_page("matches", "\n".join(passages), lookup)
        texts = self._require_reference(lookup.reference)
        if len(texts) == 1:
            return self._format_page(f"{texts[0].origin}, ref {texts[0].reference}", texts[0].text, lookup)
        entries = "\n".join(omitted.format_entry(omitted.text) for omitted in texts)
        return self._format_page(f"ref {lookup.reference}", entries, lookup)

    def rebuild_arguments(self, lookup: Lookup) -> dict[str, Any]:
        """Return the arguments of `lookup`. The query has only those of its words that the request has."""
        words = [self._find_text(span).searchable_text[span.start : span.stop] for span in lookup.query_words]
        query = " ".join(words) or (GAP_MARKER if lookup.hits else "")
        arguments = {"ref": lookup.reference, "query": query, "page": lookup.page}
        return {name: value for name, value in arguments.items() if value}

    def _find_text(self, span: Span) -> OmittedText:
        if span.reference not in self._texts_by_reference:
            self._texts_by_reference[span.reference] = self._require_reference(span.reference)[0]
        return self._texts_by_reference[span.reference]

    def _require_reference(self, reference: str) -> list[OmittedText]:
        if texts := self._resolve_reference(reference):
            return texts
        raise FailedLookup(f"No text has the ref {reference[:_MAX_ECHO_CHARACTERS]!r}. {_USAGE}")

    def _format_page(self, title: str, text: str, lookup: Lookup) -> str:
        """Return a heading line, followed by the page's part of `text`. The parts of all pages add up to `text`."""
        page = lookup.page or 1
        ranges = list(islice(split_text(text, lookup.page_tokens, self.counter.count_upper_bound), page)) or [range(0)]
        if len(ranges) < page:
            raise FailedLookup(f"There is no page {page}. The last page is {len(ranges)}.")
        span = ranges[-1]
        if span.stop < len(text):
            title += f", page {page}; more on page {page + 1}"
        elif page > 1:
            title += f", page {page}, the last"
        return f"{format_label(title)}\n{text[span.start : span.stop]}"

    def _resolve_reference(self, reference: str) -> list[OmittedText]:
        if match := MESSAGE_REFERENCE.fullmatch(reference):
            first_index = int(match["first"])
            stop_index = min(int(match["last"] or first_index) + 1, len(self.source.request.prompt.messages))
            texts = list(self._iter_message_texts(range(first_index, stop_index)))
            if match["part"] is not None:
                texts = texts[int(match["part"]) :][:1]
            if texts:
                return texts
        if reference in self._named_texts:
            return self._named_texts[reference]
        # A model may give a document's id or a tool's name by itself.
        candidates = (reference, f"document:{reference}", f"tool:{reference}")
        return [omitted for texts in self._named_texts.values() for omitted in texts if omitted.reference in candidates]

    def _iter_message_texts(self, indexes: Iterable[int]) -> Iterator[OmittedText]:
        for index in indexes:
            texts = list_message_texts(self.source.request.prompt.messages[index])
            for position, (origin, text) in enumerate(texts):
                yield OmittedText(format_message_reference(index, position, len(texts)), origin, text)

    def _iter_omitted_texts(self) -> Iterator[OmittedText]:
        for texts in self._named_texts.values():
            yield from texts
        yield from self._iter_message_texts(sorted({index for cut in self._report.cuts for index in cut.messages}))

    @cached_property
    def _named_texts(self) -> dict[str, list[OmittedText]]:
        """What was cut outside the messages, by the reference that lists it."""
        cuts = self._report.cuts
        places = {(cut.section, cut.place) for cut in cuts}
        documents = [
            OmittedText(f"document:{document.id}", f"document {document.title or ''}", document.text)
            for document in parse_documents(self.source.documents)
            if ("documents", document.id) in places
        ]
        tools = [
            OmittedText(
                f"tool:{tool.name}", "tool definition", json.dumps(tool.source, ensure_ascii=False, default=str)
            )
            for tool in self.source.request.prompt.tools
            if ("tools", tool.name) in places
        ]
        # A cut that has neither a message nor a known place is a marked region of the instructions.
        known_places = {omitted.reference.partition(":")[2] for omitted in documents}
        has_inline_cuts = any(
            cut.section == "documents" and not cut.messages and cut.place not in known_places for cut in cuts
        )
        instructions = [
            OmittedText("instructions", "instructions", "\n\n".join(self.source.request.prompt.instructions))
        ]
        return {"documents": documents + (instructions if has_inline_cuts else []), "tools": tools}


def _parse_arguments(arguments: object) -> tuple[str, str, int | None]:
    """Return `ref`, `query` and `page`, or raise `FailedLookup`."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError, RecursionError:
            raise FailedLookup(f"The arguments are not valid JSON. {_USAGE}") from None
    if not isinstance(arguments, Mapping):
        raise FailedLookup(f"The arguments are not an object. {_USAGE}")
    reference, query, page = (arguments.get(key) for key in ("ref", "query", "page"))
    if page is not None and (type(page) not in (int, float) or page not in range(1, _MAX_PAGE)):
        raise FailedLookup(f"`page` must be a whole number from 1. {_USAGE}")
    if not isinstance(reference, str | None) or not isinstance(query, str | None):
        raise FailedLookup(f"`ref` and `query` must be strings. {_USAGE}")
    reference = (reference or "").strip().removeprefix("ref ")
    query = (query or "").strip()[:_MAX_QUERY_CHARACTERS]
    if not (reference or query):
        raise FailedLookup(f"Neither `ref` nor `query` is given. {_USAGE}")
    return reference, query, page and int(page)
