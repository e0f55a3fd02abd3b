"""Fits documents into a token budget: required ones first, no text twice, and then the most evidence for each token."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import accumulate

from windowfit.counting import TokenCounter, count_lower_bound
from windowfit.documents import Document
from windowfit.fitting.cuts import Cut
from windowfit.fitting.sections.documents.collection import (
    DocumentCollection,
    SentenceSelection,
    extend_selection,
    get_source_name,
)
from windowfit.fitting.sections.documents.notice import format_notice
from windowfit.fitting.sections.documents.packing import DocumentPacker
from windowfit.fitting.sections.documents.structured import replace_structured
from windowfit.fitting.text.markup import wrap_lines
from windowfit.fitting.text.shortening import shorten_text
from windowfit.relevance.scorer import Scorer
from windowfit.relevance.text.sentences import build_excerpt

_MAX_UNUSED_TOKENS = 20
"""If dropping the last addition leaves more of the budget unused, packing starts again instead."""
_RETRY_DIVISOR = 20
"""If the shortened documents exceed the budget together, they get at least a twentieth less."""


@dataclass(frozen=True)
class PackedDocuments:
    """The `<documents>` block, its token count, and the texts in it."""

    text: str
    tokens: int
    kept_texts: dict[str, str]
    """Maps the id of each document in the block, best first, to its text with gap markers. It is not escaped."""
    _build_cuts: Callable[[], list[Cut]] = field(repr=False, compare=False)

    @cached_property
    def cuts(self) -> list[Cut]:
        """A cut for each document that is not sent in full. It is lazy, because it counts the omitted text."""
        return self._build_cuts()


class DocumentSelector:
    """Ranks `documents` at most once for `question`, and packs them into any budget.

    `documents` must come from `parse_documents`. `previous_turn` supplies the words of a short follow-up question.
    With `keeps_duplicates`, copies and overlaps are treated as any other text.
    """

    def __init__(
        self,
        documents: Sequence[Document],
        question: str,
        counter: TokenCounter,
        scorer: Scorer | None = None,
        previous_turn: str = "",
        *,
        keeps_duplicates: bool = False,
    ) -> None:
        self._question = question
        self._counter = counter
        self._scorer = scorer
        self._previous_turn = previous_turn
        self._keeps_duplicates = keeps_duplicates
        self._collection = DocumentCollection(
            documents, question, previous_turn, counter, scorer, keeps_duplicates=keeps_duplicates
        )
        self.required_tokens = self._count_block(self._collection.required)
        """The tokens of the block with only the required documents."""

    def count_requested_tokens(self, max_tokens: int) -> int:
        """Return the tokens of the block with everything except duplicates, or any number above `max_tokens`."""
        # The texts alone have fewer tokens than the block, and counting them can stop early.
        for count_text in (count_lower_bound, self._counter.count_estimate):
            for tokens in accumulate(map(count_text, self._iter_full_texts())):
                if tokens > max_tokens:
                    return tokens
        return self._count_block(self._full_selection)

    def pack_documents(self, available_tokens: int) -> PackedDocuments:
        """Return the best block within `available_tokens`. It has the required documents even if they exceed that."""
        max_tokens = max(available_tokens, self.required_tokens)
        if self.count_requested_tokens(max_tokens) <= max_tokens:
            return self._build_result(self._full_selection, self._collection.listed_indexes)
        return self._pack_with_structured(max_tokens) or self._pack_sentences(max_tokens)

    def _pack_with_structured(self, max_tokens: int) -> PackedDocuments | None:
        """Shorten the structured documents, and pack the others around them. Return None if there are none."""
        collection = self._collection
        available_tokens = max_tokens - self._count_fixed_tokens(max_tokens)
        while replacements := replace_structured(collection, available_tokens, self._counter, self._shorten_document):
            selector = DocumentSelector(
                [replacements.get(document.id, document) for document in collection.input_documents],
                self._question,
                self._counter,
                self._scorer,
                self._previous_turn,
                keeps_duplicates=self._keeps_duplicates,
            )
            excess_tokens = selector.required_tokens - max_tokens
            if excess_tokens <= 0:
                packed = selector._pack_sentences(max_tokens)
                return replace(packed, _build_cuts=partial(self._add_structured_cuts, packed, replacements))
            if available_tokens <= 0:
                break
            available_tokens -= max(excess_tokens, available_tokens // _RETRY_DIVISOR)
        return None

    def _shorten_document(self, document: Document, max_tokens: int) -> str:
        query = " ".join(self._question.split())
        return shorten_text(document.text, max_tokens, self._counter, query, get_source_name(document), self._scorer)

    def _add_structured_cuts(self, packed: PackedDocuments, replacements: dict[str | None, Document]) -> list[Cut]:
        count_tokens = self._counter.count_upper_bound
        cuts = list(packed.cuts)
        for document in self._collection.documents:
            kept_text = replacements.get(document.id, document).text
            if kept_text != document.text:
                tokens_before, tokens_after = count_tokens(document.text), count_tokens(kept_text)
                reason = "shortened by its structure"
                cuts.append(Cut("documents", str(document.id), "shortened", tokens_before, tokens_after, reason))
        return cuts

    def _build_result(self, selection: SentenceSelection, order: Sequence[int], notice: str = "") -> PackedDocuments:
        collection = self._collection
        text, tokens = collection.render_block(selection, order, notice)
        kept_texts = {
            str(collection.documents[index].id): collection.build_kept_text(index, selection[index])
            for index in order
            if index in selection
        }
        return PackedDocuments(text, tokens, kept_texts, partial(self._build_cuts, selection))

    @cached_property
    def _full_selection(self) -> SentenceSelection:
        collection = self._collection
        optional_indexes = [index for index in collection.listed_indexes if index not in collection.required]
        return collection.required | collection.select_new_sentences(optional_indexes, collection.required)

    def _iter_full_texts(self) -> Iterator[str]:
        for index, sentence_indexes in self._full_selection.items():
            yield build_excerpt(self._collection.sentences[index], sentence_indexes, "")

    def _count_block(self, selection: SentenceSelection) -> int:
        _, tokens = self._collection.render_block(selection, self._collection.listed_indexes)
        return tokens

    def _count_fixed_tokens(self, max_tokens: int) -> int:
        """Return the tokens of the wrapper, the required documents and the notice, if all else were omitted."""
        notice = format_notice(self._collection, self._collection.required, max_tokens, self._counter)
        block_tokens = self.required_tokens or self._counter.count_upper_bound(wrap_lines("documents", ()))
        return block_tokens + self._counter.count_upper_bound(notice)

    def _pack_sentences(self, max_tokens: int) -> PackedDocuments:
        """Return a block of at most `max_tokens`.

        Joined text can have more tokens than its pieces. Then a small last addition is dropped, or packing starts again
        with a larger margin.
        """
        available_tokens = max_tokens - self._count_fixed_tokens(max_tokens)
        margin_tokens = 0
        while True:
            packer = DocumentPacker(self._collection, self._counter, available_tokens - margin_tokens)
            additions = packer.select_additions()
            packed = self._build_excerpted_result(additions, max_tokens)
            excess_tokens = packed.tokens - max_tokens
            if excess_tokens <= 0:
                return packed
            if not additions:  # The required documents leave no tokens for the notice.
                return self._build_result(self._collection.required, self._collection.listed_indexes)
            packed = self._build_excerpted_result(additions[:-1], max_tokens)
            if 0 <= max_tokens - packed.tokens <= _MAX_UNUSED_TOKENS:
                return packed
            margin_tokens = max(2 * margin_tokens, margin_tokens + excess_tokens)

    def _build_excerpted_result(self, additions: list[SentenceSelection], max_tokens: int) -> PackedDocuments:
        selection = self._merge_additions(additions)
        notice = format_notice(self._collection, selection, max_tokens, self._counter)
        return self._build_result(selection, self._collection.ranked_indexes, notice)

    def _merge_additions(self, additions: list[SentenceSelection]) -> SentenceSelection:
        selection = dict(self._collection.required)
        for addition in additions:
            extend_selection(selection, addition)
        return selection

    def _build_cuts(self, selection: SentenceSelection) -> list[Cut]:
        collection = self._collection
        count_tokens = self._counter.count_upper_bound
        indexes_by_id = {document.id: index for index, document in enumerate(collection.documents)}
        min_selected_score = None
        if selection is not self._full_selection:  # That one only omits repeated text, and is not ranked.
            optional_indexes = selection.keys() - collection.required.keys()
            min_selected_score = min((collection.scores[index] for index in optional_indexes), default=None)
        cuts = []
        for input_index, document in enumerate(collection.input_documents):
            index = indexes_by_id.get(document.id)
            if input_index in collection.duplicates:
                reason = f"duplicate of {collection.input_documents[collection.duplicates[input_index]].id}"
            elif index is None:
                reason = "empty"
            elif len(selection.get(index, ())) == len(collection.sentences[index]):
                continue
            else:
                reason = self._get_cut_reason(index, selection, min_selected_score)
            tokens_before = count_tokens(document.text)
            if index is not None and index in selection:
                tokens_after = count_tokens(collection.render_excerpt(index, selection[index]))
                cuts.append(Cut("documents", str(document.id), "shortened", tokens_before, tokens_after, reason))
            else:
                cuts.append(Cut("documents", str(document.id), "dropped", tokens_before, 0, reason))
        return cuts

    def _get_cut_reason(self, index: int, selection: SentenceSelection, min_selected_score: float | None) -> str:
        collection = self._collection
        selected_indexes = selection.get(index, ())
        repeat_sources = {
            collection.find_repeat_source((index, sentence_index), selection)
            for sentence_index in collection.get_sentence_indexes(index)
            if sentence_index not in selected_indexes
        }
        if None not in repeat_sources:
            source_ids = sorted(str(collection.documents[source].id) for source in repeat_sources if source is not None)
            return f"{'overlaps' if selected_indexes else 'duplicate of'} {', '.join(source_ids)}"
        if selected_indexes:
            return f"kept the best {len(selected_indexes)} of {len(collection.sentences[index])} sentences"
        if group := collection.documents[index].group:
            return f"group {group} did not fit"
        if min_selected_score is not None and min_selected_score >= collection.scores[index]:
            return "low gain"
        if not collection.can_excerpt(index):
            return "did not fit whole"
        return "did not fit" if min_selected_score is None else "low gain"
