"""Takes the texts to read in stages out of a request, and splits them into chunks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from windowfit.budget import InlineMarker
from windowfit.counting import TokenCounter
from windowfit.documents import Document, parse_documents
from windowfit.fitting.conversation.turns import iter_result_texts
from windowfit.fitting.inline.regions import Region, find_instruction_regions, find_message_regions, remove_region_texts
from windowfit.fitting.text.chunking import get_text_ends, split_text
from windowfit.fitting.text.markup import escape_markup, format_label
from windowfit.fitting.text.shortening.kinds.table import find_table_layout
from windowfit.formats.base import ParsedRequest
from windowfit.formats.edits import Edits
from windowfit.messages import get_texts
from windowfit.options import FitOptions

_OMISSION_MARKER = "[A long text stood here. It was read in parts, and the notes on it are among the documents.]"
# Each end that a pasted text keeps gets a twelfth of the input budget, up to the maximum.
_END_BUDGET_DIVISOR = 12
_MAX_END_TOKENS = 1000
# Marked regions stay in place if they take at most a quarter of the input budget.
_REGION_BUDGET_DIVISOR = 4
# A table's header is repeated if it takes at most half of a chunk.
_HEADER_BUDGET_DIVISOR = 2
_MAX_LABEL_CHARACTERS = 100
_DOCUMENT_FRAMING_TOKENS = 8
_SPAN_SEPARATOR_TOKENS = 2


class SourceText(NamedTuple):
    section: str
    location: str
    """Its name in the report."""
    label: str
    """Its name for the model."""
    text: str


class SourceSpan(NamedTuple):
    source: SourceText
    start: int
    stop: int
    tokens: int
    header: str = ""
    """The header of the table that this span continues."""

    def format_text(self) -> str:
        return format_labelled_text(self.source.label, self.header + self.source.text[self.start : self.stop])


class Extraction(NamedTuple):
    """The texts to read, and the request and options without them."""

    sources: list[SourceText]
    request: ParsedRequest
    options: FitOptions


class _MessageText(NamedTuple):
    message_index: int
    source: SourceText
    tokens: int


def extract_sources(
    request: ParsedRequest,
    options: FitOptions,
    counter: TokenCounter,
    input_budget: int,
    max_document_tokens: int | None,
    markers: Sequence[InlineMarker],
) -> Extraction:
    """Take out regions, optional documents and the longest texts, until a third of `input_budget` is left.

    A pasted text keeps its two ends, since that is where people write their question.
    """
    regions = _find_regions(request, options, markers)
    region_sources = [source for region in regions for source in _convert_region(region)]
    region_tokens = sum(counter.count_upper_bound(source.text) for source in region_sources)
    if regions and (max_document_tokens is not None or region_tokens > input_budget // _REGION_BUDGET_DIVISOR):
        request = remove_region_texts(request, regions, _OMISSION_MARKER)
    else:
        region_sources = []

    documents = parse_documents(options.documents)
    optional_documents = [document for document in documents if not document.required]
    required_documents = [document for document in documents if document.required]
    optional_tokens = _count_documents(optional_documents, counter)
    request_tokens = counter.count_prompt(request.prompt).upper + _count_documents(required_documents, counter)
    target_tokens = input_budget * 2 // 3
    end_tokens = min(input_budget // _END_BUDGET_DIVISOR, _MAX_END_TOKENS)
    long_texts = [text for text in _iterate_message_texts(request, options, counter) if text.tokens > 3 * end_tokens]
    long_texts.sort(key=lambda text: text.tokens, reverse=True)

    longest_text_tokens = long_texts[0].tokens if long_texts else 0
    removable_tokens = sum(text.tokens - 2 * end_tokens for text in long_texts)
    should_read_documents = bool(optional_documents) and (
        (max_document_tokens is not None and optional_tokens > max_document_tokens)
        or optional_tokens > longest_text_tokens
        or request_tokens + optional_tokens - removable_tokens > target_tokens
    )
    if not should_read_documents:
        request_tokens += optional_tokens

    extracted_texts = []
    replacements: dict[int, dict[str, str]] = {}
    for text in long_texts:
        if request_tokens <= target_tokens:
            break
        placeholder = _build_placeholder(text.source, end_tokens, counter)
        replacements.setdefault(text.message_index, {})[text.source.text] = placeholder
        extracted_texts.append(text)
        request_tokens -= text.tokens - counter.count_upper_bound(placeholder)

    sources = region_sources + [text.source for text in sorted(extracted_texts, key=lambda text: text.message_index)]
    if replacements:
        request = request.with_edits(Edits(range(len(request.raw_messages)), text_replacements=replacements))
    if should_read_documents:
        sources += map(_convert_document, optional_documents)
        documents = required_documents
    return Extraction(sources, request, replace(options, documents=documents))


def _find_regions(request: ParsedRequest, options: FitOptions, markers: Sequence[InlineMarker]) -> list[Region]:
    pinned_indexes = _get_pinned_indexes(request, options)
    regions = find_instruction_regions(request, markers)
    for index in range(len(request.raw_messages)):
        regions += find_message_regions(request, index, markers, is_pinned=index in pinned_indexes)
    return regions


def _convert_region(region: Region) -> list[SourceText]:
    """Passages with titles are separate sources, so that each chunk of one names it."""
    passages = region.passages
    if not any(passage.title for passage in passages):
        text = "".join(passage.text + (passage.separator or "\n") for passage in passages)
        return [SourceText("documents", region.location, "context", text)]
    return [
        SourceText(
            "documents",
            region.get_location(index),
            passage.title[:_MAX_LABEL_CHARACTERS] or "context",
            passage.prefix + passage.text + passage.suffix,
        )
        for index, passage in enumerate(passages)
    ]


def _count_documents(documents: Sequence[Document], counter: TokenCounter) -> int:
    return sum(counter.count_upper_bound(document.text) + _DOCUMENT_FRAMING_TOKENS for document in documents)


def _convert_document(document: Document) -> SourceText:
    label = ": ".join(filter(None, (document.id, document.title)))[:_MAX_LABEL_CHARACTERS]
    return SourceText(section="documents", location=str(document.id), label=label, text=document.text)


def _build_placeholder(source: SourceText, end_tokens: int, counter: TokenCounter) -> str:
    if source.section == "tool_results":
        return _OMISSION_MARKER
    head, tail = get_text_ends(source.text, end_tokens, counter.count_upper_bound)
    return f"{head}\n\n{_OMISSION_MARKER}\n\n{tail}"


def _iterate_message_texts(
    request: ParsedRequest, options: FitOptions, counter: TokenCounter
) -> Iterator[_MessageText]:
    """Yield the user's texts and the tool results of the messages that are not pinned."""
    messages = request.prompt.messages
    pinned_indexes = _get_pinned_indexes(request, options)
    question_index = max((index for index, message in enumerate(messages) if message.role == "user"), default=None)
    for message_index, message in enumerate(messages):
        if message_index in pinned_indexes:
            continue
        user_texts = get_texts(message) if message.role == "user" else []
        section_by_text = dict.fromkeys(user_texts, "question" if message_index == question_index else "history")
        section_by_text |= dict.fromkeys(iter_result_texts([message]), "tool_results")
        for text_index, (text, section) in enumerate(section_by_text.items()):
            location = f"{request.format.messages_key}[{message_index}]"
            if len(section_by_text) > 1:
                location += f".text[{text_index}]"
            label = "tool result" if section == "tool_results" else "user's text"
            source = SourceText(section=section, location=location, label=label, text=text)
            yield _MessageText(message_index, source, counter.count_upper_bound(text))


def _get_pinned_indexes(request: ParsedRequest, options: FitOptions) -> set[int]:
    keep = options.keep
    if callable(keep):
        return {index for index, raw_message in enumerate(request.raw_messages) if keep(raw_message)}
    indexes = [keep] if isinstance(keep, int) else keep
    return {index % len(request.prompt.messages) for index in indexes}


def split_into_chunks(sources: Sequence[SourceText], max_tokens: int, counter: TokenCounter) -> list[list[SourceSpan]]:
    """Return chunks of at most `max_tokens` that hold each character once, in order. Short sources share a chunk.

    A table is split between its records, and each of its later spans repeats the header.
    """
    chunks: list[list[SourceSpan]] = []
    remaining_tokens = 0
    for source in sources:
        for span in _split_source(source, max_tokens, counter):
            if span.tokens > remaining_tokens:
                chunks.append([])
                remaining_tokens = max_tokens
            chunks[-1].append(span)
            remaining_tokens -= span.tokens
    return chunks


def _split_source(source: SourceText, max_tokens: int, counter: TokenCounter) -> Iterator[SourceSpan]:
    header, record_offsets = find_table_layout(source.text) or ("", [])
    if counter.count_upper_bound(header) > max_tokens // _HEADER_BUDGET_DIVISOR:
        header = ""
    count_tokens = partial(_count_span, counter, source.label, header)
    for text_range in split_text(source.text, max_tokens, count_tokens, record_offsets):
        text = source.text[text_range.start : text_range.stop]
        span_header = header if header and text_range.start >= record_offsets[0] else ""
        tokens = _count_span(counter, source.label, span_header, text)
        yield SourceSpan(source, text_range.start, text_range.stop, tokens, span_header)


def _count_span(counter: TokenCounter, label: str, header: str, text: str) -> int:
    return counter.count_upper_bound(format_labelled_text(label, header + text)) + _SPAN_SEPARATOR_TOKENS


def format_labelled_text(label: str, text: str) -> str:
    return f"{format_label(label)}\n{escape_markup(text)}"
