"""Greedy selection of the sentences and documents that give the most evidence for each token.

The retriever's favourites go first. If the question may be about the whole, each document then gets a few sentences.
Other candidates are taken best first, and one that does not fit is skipped. A candidate is a sentence, or a unit that
may not be divided: a group, or a document for which `DocumentCollection.can_excerpt` is false.
"""

from heapq import heapify, heappop, heappush
from typing import NamedTuple

from windowfit.counting import TokenCounter, count_lower_bound
from windowfit.fitting.sections.documents.collection import (
    MIN_LEXICAL_CONFIDENCE,
    DocumentCollection,
    SentenceSelection,
    extend_selection,
)
from windowfit.fitting.sections.documents.coverage import iter_coverage
from windowfit.fitting.text.markup import escape_markup

_SENTENCE_COST_EXPONENT = 0.85
"""Sentences are ranked by gain / cost ** exponent. Any value from 0.5 to 1 keeps about as much evidence."""
_DOCUMENT_COST_EXPONENT = 0.1
"""A longer passage also has more content, so its length has little weight."""
# The size and the score of a typical best sentence. They put whole documents on the same scale as sentences.
_TYPICAL_SENTENCE_BYTES = 150
_TYPICAL_SENTENCE_SCORE = 0.6
_UNDISCOUNTED_SENTENCES = 8
"""The gain of a document's further sentences falls with their rank, so that a long one cannot displace the others."""
_LABEL_BYTES = 20
_GAP_BYTES = 4

_NOVELTY_WINDOW = 24
"""The number of latest additions that a candidate is compared with."""
_MIN_NOVELTY = 0.25
"""Above 0, because the one word that differs may be the answer."""
_NOVELTY_SLOPE = 3

_NEARLY_FULL_TOKENS = 100
_MAX_REJECTIONS_WHEN_FULL = 8
_TOKEN_RATE_TOLERANCE = 0.75

_UNSCORED_SENTENCES = -1
"""The `sentence_index` that stands for all sentences of a document. They are scored only when it is popped."""


class _PackingCandidate(NamedTuple):
    priority: float
    """Lower is better."""
    document_index: int
    sentence_index: int | None = None
    """None for the whole document, with its group."""
    includes_novelty: bool = False
    """Whether `priority` is final, or must still be scaled by the candidate's novelty."""


class _TokenRateFilter:
    """Learns the tokens per byte of the added sentences, to avoid counting those that clearly cannot fit."""

    def __init__(self) -> None:
        self._total_bytes = 0
        self._total_tokens = 0
        self._rejected_count = 0

    def record_sentence(self, size_bytes: int, tokens: int, remaining_tokens: int) -> None:
        if tokens <= remaining_tokens:
            self._total_bytes += size_bytes
            self._total_tokens += tokens
        elif remaining_tokens < _NEARLY_FULL_TOKENS:
            self._rejected_count += 1

    def can_skip(self, size_bytes: int, remaining_tokens: int) -> bool:
        if remaining_tokens >= _NEARLY_FULL_TOKENS:
            return False
        if self._rejected_count > _MAX_REJECTIONS_WHEN_FULL:
            return True
        return _TOKEN_RATE_TOLERANCE * size_bytes * self._total_tokens > remaining_tokens * self._total_bytes


class DocumentPacker:
    """Selects content from `collection` in about `available_tokens`.

    Candidates are ranked by size in bytes, so that few need to be tokenised.
    """

    def __init__(self, collection: DocumentCollection, counter: TokenCounter, available_tokens: int) -> None:
        self._collection = collection
        self._passages = collection.passages
        self._counter = counter
        self._remaining_tokens = available_tokens
        self._selection = dict(collection.required)
        self._additions: list[SentenceSelection] = []
        self._selected_words = [self._get_words(index, None) for index in list(self._selection)[-_NOVELTY_WINDOW:]]
        self._all_selected_words = set[bytes]().union(*self._selected_words)

    def select_additions(self) -> list[SentenceSelection]:
        """Return what to add to the required documents, in the order of selection."""
        collection = self._collection
        for index in collection.favorites:
            self._add_if_fitting(index, None)
        if collection.focus < 1:
            self._pack_by_gain(reserved_tokens=int((1 - collection.focus) * self._remaining_tokens))
            self._pack_coverage()
        self._pack_by_gain(reserved_tokens=0)
        return self._additions

    def _pack_coverage(self) -> None:
        rejected_count = 0
        for index, sentence_index in iter_coverage(self._collection):
            words = self._get_words(index, sentence_index).union(self._passages[index].title.split())
            if any(words <= selected for selected in self._selected_words[-_NOVELTY_WINDOW:]):
                continue  # It says nothing new.
            if not self._add_if_fitting(index, sentence_index) and self._remaining_tokens < _NEARLY_FULL_TOKENS:
                rejected_count += 1
                if rejected_count > _MAX_REJECTIONS_WHEN_FULL:
                    break

    def _add_if_fitting(self, index: int, sentence_index: int | None) -> bool:
        """Add a candidate unless it exceeds the remaining tokens. Return whether it is now selected."""
        if addition := self._get_addition(index, sentence_index, self._selection):
            tokens = self._count_addition(addition, self._selection, self._remaining_tokens)
            if tokens > self._remaining_tokens:
                return False
            self._apply_addition(addition, self._get_words(index, sentence_index), tokens)
        return True

    def _apply_addition(self, addition: SentenceSelection, words: set[bytes], tokens: int) -> None:
        extend_selection(self._selection, addition)
        self._additions.append(addition)
        self._selected_words.append(words)
        self._all_selected_words |= words
        self._remaining_tokens -= tokens

    def _pack_by_gain(self, reserved_tokens: int) -> None:
        """Add candidates, best first, until only `reserved_tokens` remain."""
        for indexes in self._collection.iter_rounds(self._remaining_tokens):
            self._pack_round(indexes, reserved_tokens)
            if self._remaining_tokens - reserved_tokens < _NEARLY_FULL_TOKENS:
                break

    def _pack_round(self, indexes: list[int], reserved_tokens: int) -> None:
        collection = self._collection
        selection = self._selection
        heap = [
            self._create_document_candidate(index) for index in indexes if collection.group_members[index][0] == index
        ]
        heapify(heap)
        rate_filter = _TokenRateFilter()
        while heap and (available_tokens := self._remaining_tokens - reserved_tokens) > 0:
            priority, index, sentence_index, includes_novelty = heappop(heap)
            is_selected = index in selection
            size_bytes = self._get_size(index, sentence_index, is_selected=is_selected)
            if sentence_index is not None and rate_filter.can_skip(size_bytes, available_tokens):
                continue
            if sentence_index == _UNSCORED_SENTENCES:
                self._push_sentences(heap, index, is_selected=is_selected)
                continue
            addition = self._get_addition(index, sentence_index, selection)
            if not addition:
                continue
            words = self._get_words(index, sentence_index)
            novelty = 1 if includes_novelty else self._compute_novelty(words)
            if novelty < 1:
                heappush(heap, _PackingCandidate(priority * novelty, index, sentence_index, includes_novelty=True))
                continue
            tokens = self._count_addition(addition, selection, available_tokens)
            if sentence_index is not None:
                rate_filter.record_sentence(size_bytes, tokens, available_tokens)
            if tokens > available_tokens:
                if sentence_index is None and collection.can_excerpt(index):
                    self._push_sentences(heap, index, is_selected=is_selected)
                continue
            if sentence_index is not None and not is_selected:
                self._push_sentences(heap, index, is_selected=True)  # The other sentences no longer pay for the label.
            self._apply_addition(addition, words, tokens)

    def _create_document_candidate(self, index: int) -> _PackingCandidate:
        collection = self._collection
        score = collection.scores[index]
        if collection.confidence < MIN_LEXICAL_CONFIDENCE:  # Try the whole document before any excerpt of it.
            return _PackingCandidate(-score, index, includes_novelty=True)
        if collection.can_excerpt(index):  # An optimistic bound: its shortest sentence is certain to be evidence.
            size_bytes = self._get_size(index, _UNSCORED_SENTENCES, is_selected=False)
            priority = -score * (_TYPICAL_SENTENCE_BYTES / size_bytes) ** _SENTENCE_COST_EXPONENT
            return _PackingCandidate(priority, index, _UNSCORED_SENTENCES)
        size_bytes = self._get_size(index, None, is_selected=False)
        priority = -score * _TYPICAL_SENTENCE_SCORE * (_TYPICAL_SENTENCE_BYTES / size_bytes) ** _DOCUMENT_COST_EXPONENT
        return _PackingCandidate(priority, index)

    def _push_sentences(self, heap: list[_PackingCandidate], index: int, *, is_selected: bool) -> None:
        """Push a candidate for each sentence of the document at `index`."""
        sentences = self._passages[index].normalized_sentences
        document_score = self._collection.scores[index]
        scores = self._collection.get_sentence_scores(index)
        overhead_bytes = self._get_overhead_bytes(index, is_selected)
        for rank, sentence_index in enumerate(sorted(range(len(sentences)), key=scores.__getitem__, reverse=True), 1):
            gain = document_score * scores[sentence_index] * min(1, _UNDISCOUNTED_SENTENCES / rank)
            cost = (len(sentences[sentence_index]) + overhead_bytes) / _TYPICAL_SENTENCE_BYTES
            heappush(heap, _PackingCandidate(-gain / cost**_SENTENCE_COST_EXPONENT, index, sentence_index))

    def _get_overhead_bytes(self, index: int, is_selected: bool) -> int:
        """Return what a sentence adds besides its text: the heading if it is the document's first, or else a gap."""
        return _GAP_BYTES if is_selected else _LABEL_BYTES + len(self._passages[index].title)

    def _get_size(self, index: int, sentence_index: int | None, *, is_selected: bool) -> int:
        """Return the size of a candidate in bytes. For `_UNSCORED_SENTENCES`, that is the shortest sentence."""
        if sentence_index is None:
            return sum(len(self._passages[member].normalized_text) for member in self._collection.group_members[index])
        sentences = self._passages[index].normalized_sentences
        sentence = min(sentences, key=len) if sentence_index == _UNSCORED_SENTENCES else sentences[sentence_index]
        return len(sentence) + self._get_overhead_bytes(index, is_selected)

    def _get_words(self, index: int, sentence_index: int | None) -> set[bytes]:
        passage = self._passages[index]
        text = passage.normalized_text if sentence_index is None else passage.normalized_sentences[sentence_index]
        return set(text.split())

    def _get_addition(self, index: int, sentence_index: int | None, selection: SentenceSelection) -> SentenceSelection:
        """Return the sentences that a candidate would add to `selection`. A sentence includes those that it needs."""
        collection = self._collection
        if sentence_index is None:
            sentences = collection.select_new_sentences(collection.group_members[index], selection)
            unselected = {
                member: indexes.difference(selection.get(member, ())) for member, indexes in sentences.items()
            }
            return {member: indexes for member, indexes in unselected.items() if indexes}
        selected_indexes = selection.get(index, ())
        if sentence_index in selected_indexes:
            return {}
        if collection.find_repeat_source((index, sentence_index), selection) is not None:
            return {}
        return {index: collection.add_dependencies(index, [sentence_index], selected_indexes)}

    def _count_addition(self, addition: SentenceSelection, selection: SentenceSelection, max_tokens: int) -> int:
        """Return the approximate tokens that `addition` adds to `selection`, or any number above `max_tokens`."""
        collection = self._collection
        tokens = 0
        for index, new_indexes in addition.items():
            sentences = collection.sentences[index]
            selected_indexes = selection.get(index, ())
            if index not in selection:
                tokens += self._counter.count_upper_bound(collection.headings[index] + "\n")
            if len(new_indexes) > 1 and not selected_indexes:
                text = collection.render_excerpt(index, new_indexes)
            else:
                text = escape_markup("".join([sentences[new_index] for new_index in sorted(new_indexes)]).strip())
                # A gap marker is one token. The new sentences replace one gap, and leave one on each unselected side.
                for neighbor_index in (min(new_indexes) - 1, max(new_indexes) + 1):
                    if 0 <= neighbor_index < len(sentences) and neighbor_index not in selected_indexes:
                        tokens += 1
                if selected_indexes:
                    tokens -= 1
            lower_bound = count_lower_bound(text)
            tokens += lower_bound if tokens + lower_bound > max_tokens else self._counter.count_upper_bound(text + "\n")
        return tokens

    def _compute_novelty(self, words: set[bytes]) -> float:
        """Return 1, or less if most of `words` occur in one of the latest additions."""
        if _scale_novelty(len(words & self._all_selected_words), len(words)) == 1:
            return 1
        shared_count = max([len(words & selected) for selected in self._selected_words[-_NOVELTY_WINDOW:]])
        return _scale_novelty(shared_count, len(words))


def _scale_novelty(shared_count: int, word_count: int) -> float:
    return min(1, _MIN_NOVELTY + _NOVELTY_SLOPE * (1 - shared_count / (word_count or 1)))
