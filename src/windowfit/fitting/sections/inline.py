"""Fills the documents section of a request that has documents in its own messages. They are fitted where they stand.

The other policies see the request with its regions emptied, so the regions take only the share of this section.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from windowfit.counting import Size
from windowfit.documents import Document
from windowfit.fitting.allocation import Allocation, Demand, SectionBounds
from windowfit.fitting.cuts import Cut
from windowfit.fitting.inline.regions import BlockRegion, Region, build_region_edits
from windowfit.fitting.sections.base import FitContext, SectionPolicy
from windowfit.fitting.sections.documents.policy import DocumentsPolicy, create_selector
from windowfit.fitting.sections.documents.selector import DocumentSelector, PackedDocuments
from windowfit.fitting.selection import AddedText, Selection
from windowfit.fitting.text.shortening import OMITTED
from windowfit.formats.edits import Edits

_HOST_SECTIONS = ("instructions", "history", "question")
_MAX_REFINEMENTS = 3
_FULL_SHARE = 0.97
_MAX_QUERY_CHARACTERS = 400
_QUESTION_MARK = re.compile(r"\?(?!\w)|[？؟]")


class _PassageRef(NamedTuple):
    region: Region
    passage_index: int


class InlineDocumentsPolicy(SectionPolicy):
    def __init__(self, context: FitContext) -> None:
        super().__init__(context)
        self._option_policy = DocumentsPolicy(context) if context.options.documents else None
        self._option_demand = Demand()
        self._request = context.full_request or context.request
        self._passage_refs = {
            region.get_location(index): _PassageRef(region, index)
            for region in context.regions
            for index in range(len(region.passages))
        }
        host_indexes = {region.message_index for region in context.regions} | {context.conversation.question_index}
        self._host_indexes = sorted(index for index in host_indexes if index is not None)
        self._empty_size = self._count_hosts(build_region_edits({region: {} for region in context.regions}))
        self._full_size = self._count_hosts(Edits())
        self._full_tokens = max(self._full_size.upper - self._empty_size.upper, 0)

    def measure_demands(self, available_tokens: int, bounds: Mapping[str, SectionBounds]) -> dict[str, Demand]:
        if self._option_policy:
            self._option_demand = self._option_policy.measure_demands(available_tokens, bounds)["documents"]
        demand = self._option_demand
        return {"documents": replace(demand, requested_tokens=demand.requested_tokens + self._full_tokens)}

    def select_content(self, allocation: Allocation) -> Selection:
        """With `documents=` too, each kind may take half of the share, and whatever the other does not request."""
        share = allocation.shares["documents"]
        option_tokens = max(min(self._option_demand.requested_tokens, share // 2), self._option_demand.required_tokens)
        inline = self._select_passages(share - option_tokens)
        if self._option_policy is None:
            return inline
        shares = {**allocation.shares, "documents": share - inline.token_count}
        supplied = self._option_policy.select_content(replace(allocation, shares=shares))
        return replace(
            inline,
            token_count=inline.token_count + supplied.token_count,
            get_cuts=lambda: [*inline.get_cuts(), *supplied.get_cuts()],
            blocks=supplied.blocks,
        )

    def count_offered_tokens(self) -> dict[str, int]:
        """The regions count as documents, and not as part of the sections that hold them."""
        context = self.context
        sizes = self._option_policy.count_offered_tokens() if self._option_policy else {"documents": 0}
        original_sizes = context.counter.count_prompt(self._request.prompt).sections
        for added in self._attribute_tokens(self._full_size):
            sizes["documents"] += added.token_count
            sizes[added.host_section] = original_sizes[added.host_section] - added.token_count
        return sizes

    @cached_property
    def _selector(self) -> DocumentSelector:
        documents = []
        for passage_id, (region, index) in self._passage_refs.items():
            passage = region.passages[index]
            documents.append(Document(passage.text, id=passage_id, title=passage.title or None))
        return create_selector(self.context, documents, self._extract_query())

    def _extract_query(self) -> str:
        """Return the question without the template that an application put around it and its regions."""
        conversation = self.context.conversation
        if all(region.message_index != conversation.question_index for region in self.context.regions):
            return conversation.question
        paragraphs = [
            "\n".join(filter(_has_words, paragraph.splitlines()))
            for paragraph in conversation.question.replace(OMITTED, "\n\n").split("\n\n")
        ]
        questions = [paragraph for paragraph in paragraphs if _QUESTION_MARK.search(paragraph)]
        if questions:
            return "\n".join(questions)
        text = "\n".join(filter(None, paragraphs))
        # A long template is mostly rules, and ends with what the user wrote.
        return text if len(text) <= _MAX_QUERY_CHARACTERS else next(filter(None, reversed(paragraphs)))

    def _select_passages(self, max_tokens: int) -> Selection:
        """The selector counts its own labels and not those of the regions, so its budget is corrected by trial."""
        if self._full_tokens <= max(max_tokens, 0):
            return Selection(self._full_tokens, added_texts=self._attribute_tokens(self._full_size))
        best = None
        selector_tokens = max_tokens
        attempt_count = 0
        while True:
            selection = self._build_selection(self._selector.pack_documents(selector_tokens))
            attempt_count += 1
            unused_tokens = max(max_tokens, 0) - selection.token_count
            if unused_tokens >= 0 and (best is None or selection.token_count > best.token_count):
                best = selection
            if best and (attempt_count > _MAX_REFINEMENTS or best.token_count >= _FULL_SHARE * max_tokens):
                return best
            selector_tokens += unused_tokens if unused_tokens >= 0 else unused_tokens * 2 ** (attempt_count - 1)

    def _build_selection(self, packed: PackedDocuments) -> Selection:
        kept_texts: dict[Region, dict[int, str]] = {region: {} for region in self.context.regions}
        for passage_id, text in packed.kept_texts.items():
            region, index = self._passage_refs[passage_id]
            original = region.passages[index].text
            is_whole = text.strip() == original.replace("\r\n", "\n").strip()
            kept_texts[region][index] = original if is_whole else text
        edited_texts = {region: texts for region, texts in kept_texts.items() if not _is_unchanged(region, texts)}
        edits = build_region_edits(edited_texts)
        size = self._count_hosts(edits)
        return Selection(
            max(size.upper - self._empty_size.upper, 0),
            lambda: [*packed.cuts, *self._describe_conversions(edited_texts)],
            region_edits=edits,
            added_texts=self._attribute_tokens(size),
        )

    def _describe_conversions(self, edited_texts: Mapping[Region, Mapping[int, str]]) -> list[Cut]:
        """Return a cut for each file of which all text is sent, but not the file itself."""
        count_tokens = self.context.counter.count_upper_bound
        return [
            Cut("documents", region.location, "replaced", count_tokens(text), count_tokens(text), "sent as its text")
            for region, texts in edited_texts.items()
            for text in texts.values()
            if isinstance(region, BlockRegion) and region.is_file and text == region.passages[0].text
        ]

    def _count_hosts(self, edits: Edits) -> Size:
        """Return the size of the instructions and of the messages that have regions, with `edits` applied."""
        prompt = self._request.with_edits(replace(edits, messages=self._host_indexes)).prompt
        return self.context.counter.count_prompt(replace(prompt, tools=(), schema=None))

    def _attribute_tokens(self, size: Size) -> list[AddedText]:
        differences = {name: size.sections[name] - self._empty_size.sections[name] for name in _HOST_SECTIONS}
        return [AddedText("documents", name, tokens) for name, tokens in differences.items() if tokens > 0]


def _has_words(line: str) -> bool:
    is_bare_tag = line.lstrip().startswith("<") and line.rstrip().endswith(">") and line.count("<") == 1
    return not is_bare_tag and any(map(str.isalnum, line))


def _is_unchanged(region: Region, kept_texts: Mapping[int, str]) -> bool:
    """A file is always replaced, because its text can take far fewer tokens than it does."""
    if isinstance(region, BlockRegion) and region.is_file:
        return False
    return all(kept_texts.get(index) == passage.text for index, passage in enumerate(region.passages))
