"""The regions of a request that hold documents, and the edits that write a selection of their text back in place."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from windowfit.budget import ATTACHMENTS, InlineMarker
from windowfit.fitting.inline.files import extract_attachment_text
from windowfit.fitting.inline.markers import TAG, Span, escape_closing_tags, escape_literal, find_marked_spans
from windowfit.fitting.inline.passages import Passage, split_passages, unwrap_span
from windowfit.fitting.text.markup import GAP_MARKER
from windowfit.fitting.text.shortening import OMITTED
from windowfit.formats.base import ParsedRequest
from windowfit.formats.edits import PARAGRAPH_SEPARATOR, Edits
from windowfit.messages import get_texts

_PDF_NOTE = "[This is text from a PDF. Its images and layout are omitted.]"

type KeptTexts = Mapping[int, str]
"""Maps the index of each passage of a region that is sent to its text, or to an excerpt of it."""


@dataclass(frozen=True, eq=False)
class Region(ABC):
    """Passages that are adjacent in a request. It compares by identity."""

    message_index: int | None
    """None for instructions outside the message list."""
    location: str
    """Its name in the report."""
    passages: Sequence[Passage]

    @abstractmethod
    def render_passages(self, kept_texts: KeptTexts, marker: str) -> dict[int, str | None]:
        """Return the new text at each position that the region has in its text or message. `marker` stands for all."""

    def get_location(self, passage_index: int) -> str:
        return f"{self.location}[{passage_index}]" if len(self.passages) > 1 else self.location

    def format_omission(self, kept_texts: KeptTexts) -> str:
        omitted_count = len(self.passages) - len(kept_texts)
        return f"[{omitted_count} of {len(self.passages)} passages omitted]" if omitted_count else ""


@dataclass(frozen=True, eq=False)
class TextRegion(Region):
    """A span of `host_text`. Its only position is the start of `span`."""

    host_text: str
    span: Span
    enclosing_tags: Sequence[str]
    end_literal: str

    def render_passages(self, kept_texts: KeptTexts, marker: str) -> dict[int, str | None]:
        pieces: list[str] = []
        previous_index = -1
        for index in sorted(kept_texts):
            passage = self.passages[index]
            separator = passage.separator or self.passages[0].separator or "\n"
            if index > previous_index + 1 and not passage.prefix:  # It may be a paragraph of a longer text.
                pieces += GAP_MARKER, separator
            text = escape_closing_tags(kept_texts[index], [*self.enclosing_tags, *_list_closing_tags(passage.suffix)])
            pieces += passage.prefix, text, passage.suffix, separator
            previous_index = index
        content = ("".join(pieces) + self.format_omission(kept_texts)).rstrip() if kept_texts else marker
        return {self.span.start: escape_literal(content, self.end_literal)}


@dataclass(frozen=True, eq=False)
class BlockRegion(Region):
    """Blocks of a message, each of which is a passage. The last block that is sent has the marker for the others."""

    block_indexes: Sequence[int]
    is_file: bool = False
    """Whether the text was extracted from a file, which the edit replaces."""
    note: str = ""
    """Tells the model what the extraction left out."""

    def render_passages(self, kept_texts: KeptTexts, marker: str) -> dict[int, str | None]:
        texts = dict(kept_texts) or {0: marker}
        if kept_texts and (omission := self.format_omission(kept_texts) or self.note):
            texts[max(texts)] += PARAGRAPH_SEPARATOR + omission
        return {block_index: texts.get(index) for index, block_index in enumerate(self.block_indexes)}


def find_instruction_regions(request: ParsedRequest, markers: Sequence[InlineMarker]) -> list[Region]:
    """Return the regions of the instructions outside the message list."""
    return list(_iter_text_regions(request.prompt.instructions, markers, None, "instructions"))


def find_message_regions(
    request: ParsedRequest, index: int, markers: Sequence[InlineMarker], *, is_pinned: bool
) -> list[Region]:
    """Return the regions of the message at `index`. Search results need no marker, unless the caller pinned them."""
    message = request.prompt.messages[index]
    if message.role not in ("system", "user"):
        return []
    location = f"{request.format.messages_key}[{index}]"
    regions: list[Region] = list(_iter_text_regions(get_texts(message), markers, index, location))
    search_results = {}
    for block_index, attachment in request.get_attachments(index).items():
        if attachment.is_search_result:
            search_results[block_index] = Passage(str(attachment.content), attachment.title)
        elif ATTACHMENTS in markers and (text := extract_attachment_text(attachment)).strip():
            # Each is a region of its own and is never removed, because a citation refers to a document by its index.
            passages = [Passage(text, attachment.title)]
            content = attachment.content
            is_file = not isinstance(content, str)
            note = _PDF_NOTE if not isinstance(content, str) and content.kind == "pdf" else ""
            regions.append(
                BlockRegion(index, f"{location}.attachment[{block_index}]", passages, [block_index], is_file, note)
            )
    if search_results and not is_pinned:
        passages = list(search_results.values())
        regions.append(BlockRegion(index, f"{location}.search_result", passages, list(search_results)))
    return regions


def build_region_edits(selection: Mapping[Region, KeptTexts], marker: str = OMITTED) -> Edits:
    """Return the edits that leave only the selected texts in each region. The caller sets `Edits.messages`."""
    edits = Edits()
    splices: dict[tuple[int | None, str], list[tuple[Span, str]]] = {}
    for region, kept_texts in selection.items():
        texts = region.render_passages(kept_texts, marker)
        if isinstance(region, TextRegion):
            splice = region.span, texts[region.span.start] or ""
            splices.setdefault((region.message_index, region.host_text), []).append(splice)
        elif region.message_index is not None:
            edits.attachment_texts.setdefault(region.message_index, {}).update(texts)
    for (index, host_text), host_splices in splices.items():
        replacements = (
            edits.instruction_replacements if index is None else edits.text_replacements.setdefault(index, {})
        )
        replacements[host_text] = _splice_text(host_text, host_splices)
    return edits


def _iter_text_regions(
    texts: Sequence[str], markers: Sequence[InlineMarker], message_index: int | None, location: str
) -> Iterator[TextRegion]:
    name_counts: dict[str, int] = {}
    for text in dict.fromkeys(texts):  # A replacement applies to all equal texts of a message.
        for start, stop, marker in find_marked_spans(text, markers):
            span = unwrap_span(text, Span(start, stop))
            closing = f"</{marker}>" if isinstance(marker, str) else marker[1]
            name = marker if isinstance(marker, str) else "region"
            name_counts[name] = name_counts.get(name, 0) + 1
            number = f"#{name_counts[name]}" if name_counts[name] > 1 else ""
            yield TextRegion(
                message_index,
                f"{location}.{name}{number}",
                split_passages(text[span.start : span.stop]),
                host_text=text,
                span=span,
                enclosing_tags=_list_closing_tags(text[span.stop : stop] + closing),
                end_literal=closing,
            )


def _list_closing_tags(text: str) -> list[str]:
    return [tag["name"] for tag in TAG.finditer(text) if tag["slash"]]


def _splice_text(text: str, splices: Sequence[tuple[Span, str]]) -> str:
    pieces: list[str] = []
    offset = 0
    for span, replacement in sorted(splices):
        pieces += text[offset : span.start], replacement
        offset = span.stop
    return "".join([*pieces, text[offset:]])


def remove_region_texts(request: ParsedRequest, regions: Sequence[Region], marker: str = OMITTED) -> ParsedRequest:
    """Return `request` with `marker` in place of the content of each of `regions`."""
    edits = build_region_edits({region: {} for region in regions}, marker)
    edits.messages = range(len(request.raw_messages))
    return request.with_edits(edits)
