"""Deduplicates and ranks the documents of one request, and renders any selection of their sentences."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import batched

from windowfit.counting import TokenCounter
from windowfit.documents import Document
from windowfit.fitting.text.markup import GAP_MARKER, escape_markup, format_label, get_wrapper_tags
from windowfit.fitting.text.shortening import is_structured
from windowfit.relevance.documents.duplicates import (
    SentenceRef,
    find_duplicates,
    find_near_copies,
    find_repeated_sentences,
)
from windowfit.relevance.documents.matching import Passage
from windowfit.relevance.documents.ranking import get_custom_scorer, get_evidence, score_centrality, score_documents
from windowfit.relevance.documents.scope import estimate_focus, find_favorites
from windowfit.relevance.documents.semantic import CombinedEvidence
from windowfit.relevance.scorer import Scorer, apply_scorer
from windowfit.relevance.text.dependencies import find_dependencies, resolve_dependencies
from windowfit.relevance.text.sentences import build_excerpt, get_sentences

MIN_LEXICAL_CONFIDENCE = 0.3
"""Below this `QuestionMatches.confidence`, the words of the question are too weak a signal to select sentences."""
_MAX_PASSAGE_CHARACTERS = 8000
"""A longer document is a file rather than a retrieved passage."""
_CUSTOM_SCORE_EXPONENT = 4
_NEAR_COPY_FACTOR = 0.01
"""Above 0, so that a near-copy is sent if there are tokens left: the words that differ may matter."""
_FILE_SEGMENT_COUNT = 12
_MIN_STRUCTURED_CHARACTERS = 1000
# A round has about three times the budget. The documents of later rounds are rarely needed, so they are not analysed.
_ROUND_BYTES_PER_TOKEN = 12
_MIN_ROUND_BYTES = 200_000
_MIN_ROUND_DOCUMENTS = 200

type SentenceSelection = dict[int, set[int]]
"""Maps the index of each selected document to the indexes of its selected sentences."""


class DocumentCollection:
    """The documents for a question. An index refers to `documents` unless stated otherwise.

    They are ranked on first use of a score, which a block with all of them does not need.
    """

    def __init__(
        self,
        documents: Sequence[Document],
        question: str,
        previous_turn: str,
        counter: TokenCounter,
        scorer: Scorer | None,
        *,
        keeps_duplicates: bool,
    ) -> None:
        self._counter = counter
        self._question = question
        self._previous_turn = previous_turn
        self._given_scorer = scorer
        self._scorer = get_custom_scorer(scorer)
        self._file_sentence_scores: dict[int, list[float]] = {}
        self._is_structured: dict[int, bool] = {}
        self._dependencies: dict[int, dict[int, list[int]]] = {}

        required_groups = {document.group for document in documents if document.required} - {None}
        self.input_documents = [
            _normalize_document(document, document.group in required_groups) for document in documents
        ]
        self.duplicates = {} if keeps_duplicates else find_duplicates(self.input_documents, question)
        """Maps each duplicate to the copy that is kept. These are indexes into `input_documents`."""
        self.documents = [
            document
            for index, document in enumerate(self.input_documents)
            if document.text.strip() and index not in self.duplicates
        ]
        self.sentences = [get_sentences(document.text) for document in self.documents]
        self._repeats = {} if keeps_duplicates else find_repeated_sentences(self.documents, self.sentences, question)
        self.headings = list(map(_format_heading, self.documents))

        self.group_members: list[list[int]] = []
        """For each document, the indexes of all documents in its group. One without a group is its only member."""
        groups: dict[str | int, list[int]] = {}
        for index, document in enumerate(self.documents):
            members = groups.setdefault(document.group or index, [])
            members.append(index)
            self.group_members.append(members)
        self.required: SentenceSelection = {
            index: set(self.get_sentence_indexes(index))
            for index, document in enumerate(self.documents)
            if document.required
        }

    @cached_property
    def listed_indexes(self) -> list[int]:
        """The order without ranking: by the retriever's scores, or else as given."""
        scores = [-math.inf if document.score is None else document.score for document in self.documents]
        return self._sort_by_score(self._get_group_scores(scores))

    @cached_property
    def ranked_indexes(self) -> list[int]:
        return self._sort_by_score(self.scores)

    @cached_property
    def scores(self) -> list[float]:
        """The score of each document, which is the best score in its group."""
        scores = list(self._own_scores)
        for index in self._near_copies:
            scores[index] *= _NEAR_COPY_FACTOR
        return self._get_group_scores(scores)

    @cached_property
    def confidence(self) -> float:
        return self._evidence.confidence

    @cached_property
    def passages(self) -> list[Passage]:
        return self._evidence.passages

    @cached_property
    def favorites(self) -> list[int]:
        """The retriever's clear favourites, unless `authority` or a custom scorer speaks against them."""
        favorites = find_favorites(self.documents)
        if self._scorer or any(self.documents[index].authority < 1 for index in favorites):
            favorites = [index for index in favorites if index in self.ranked_indexes[: len(favorites)]]
        return [index for index in favorites if index not in self._near_copies]

    @cached_property
    def focus(self) -> float:
        """The share of the budget that is packed by gain, before each document gets a sentence."""
        if self._scorer or self.favorites:
            return 1
        return estimate_focus(self._evidence.matches, self._question, self.documents)

    def iter_rounds(self, available_tokens: int) -> Iterator[list[int]]:
        """Yield the optional documents, best first, in runs that can each fill `available_tokens` a few times."""
        max_bytes = max(_MIN_ROUND_BYTES, _ROUND_BYTES_PER_TOKEN * available_tokens)
        indexes: list[int] = []
        size_bytes = 0
        for index in self.ranked_indexes:
            if index in self.required:
                continue
            indexes.append(index)
            size_bytes += len(self.passages[index].normalized_text)
            if size_bytes > max_bytes and len(indexes) >= _MIN_ROUND_DOCUMENTS:
                yield indexes
                indexes = []
                size_bytes = 0
        yield indexes

    def has_structure(self, index: int) -> bool:
        """Return whether the document is code, data or markup that may be cut, but only by its structure."""
        document = self.documents[index]
        if document.whole or document.group or len(document.text) < _MIN_STRUCTURED_CHARACTERS:
            return False
        if index not in self._is_structured:
            self._is_structured[index] = is_structured(document.text, get_source_name(document))
        return self._is_structured[index]

    def add_dependencies(self, index: int, sentence_indexes: Iterable[int], selected: Container[int] = ()) -> set[int]:
        """Return the sentences of a document together with those that they need, except the `selected` ones."""
        if index not in self._dependencies:
            self._dependencies[index] = find_dependencies(self.sentences[index])
        return resolve_dependencies(sentence_indexes, self._dependencies[index], selected)

    def get_sentence_indexes(self, index: int) -> range:
        return range(len(self.sentences[index]))

    def find_repeat_source(self, sentence: SentenceRef, selection: SentenceSelection) -> int | None:
        """Return the index of a document that already contributes the text of `sentence` to `selection`, or None."""
        for document_index, sentence_index in self._repeats.get(sentence, ()):
            if sentence_index in selection.get(document_index, ()):
                return document_index
        return None

    def is_covered(self, index: int, selection: SentenceSelection) -> bool:
        """Return whether other documents in `selection` contribute all the text of the one at `index`."""
        return bool(self._repeats) and not self.select_new_sentences([index], selection)

    def select_new_sentences(self, indexes: Iterable[int], selection: SentenceSelection) -> SentenceSelection:
        """Return the sentences of the documents at `indexes`, except those that repeat `selection` or each other."""
        addition: SentenceSelection = {}
        for index in indexes:
            new_indexes = set(self.get_sentence_indexes(index))
            if self._repeats:
                new_indexes = {
                    sentence_index
                    for sentence_index in new_indexes
                    if self.find_repeat_source((index, sentence_index), selection) is None
                    and self.find_repeat_source((index, sentence_index), addition) is None
                }
            if new_indexes:
                if len(new_indexes) < len(self.sentences[index]):
                    new_indexes = self.add_dependencies(index, new_indexes)
                addition[index] = set(self.get_sentence_indexes(index)) if self.documents[index].whole else new_indexes
        return addition

    def can_excerpt(self, index: int) -> bool:
        """Return whether single sentences of the document may be selected.

        An excerpt of a passage that nothing relates to the question would be arbitrary. A file is excerpted even then,
        because the model would otherwise get none of it.
        """
        document = self.documents[index]
        if document.whole or document.group:
            return False
        return (self._is_related(index) or self._is_file(index)) and not self.has_structure(index)

    def get_sentence_scores(self, index: int) -> list[float]:
        """Return the score of each sentence of the document, from 0 to 1.

        If the question matches a file poorly, the custom scorer decides, or else the file's own recurring terms do.
        """
        prefers_scorer = self._scorer and self.confidence < MIN_LEXICAL_CONFIDENCE
        if not self._is_file(index) or (self._is_related(index) and not prefers_scorer):
            return self._evidence.get_sentence_probabilities(index)
        if index not in self._file_sentence_scores:
            if self._scorer:
                custom_scores = apply_scorer(self._scorer, self._question, self.sentences[index])
                self._file_sentence_scores[index] = [score**_CUSTOM_SCORE_EXPONENT for score in custom_scores]
            else:
                self._file_sentence_scores[index] = _spread_scores(score_centrality(self.sentences[index]))
        return self._file_sentence_scores[index]

    def render_excerpt(self, index: int, sentence_indexes: set[int]) -> str:
        """Return the escaped text of the document's sentences at `sentence_indexes`, with gap markers."""
        return escape_markup(self.build_kept_text(index, sentence_indexes))

    def build_kept_text(self, index: int, sentence_indexes: set[int]) -> str:
        return build_excerpt(self.sentences[index], sentence_indexes, GAP_MARKER)

    def render_block(self, selection: SentenceSelection, order: Sequence[int], notice: str = "") -> tuple[str, int]:
        """Return the `<documents>` block of `selection` and its token count. An empty selection has no block."""
        if not selection:
            return "", 0
        opening_tag, closing_tag = get_wrapper_tags("documents")
        lines = [opening_tag]
        for index in order:
            if index in selection:
                lines += self.headings[index], self.render_excerpt(index, selection[index])
        lines += filter(None, (notice, closing_tag))
        text = self._counter.join_lines(lines)
        return text, self._counter.count_upper_bound(text)

    @cached_property
    def _evidence(self) -> CombinedEvidence:
        return get_evidence(self._question, self._previous_turn, self.documents, self._given_scorer)

    @cached_property
    def _own_scores(self) -> list[float]:
        return score_documents(self.documents, self._evidence, self._question, self._scorer)

    @cached_property
    def _near_copies(self) -> set[int]:
        by_score = sorted(range(len(self.documents)), key=self._own_scores.__getitem__, reverse=True)
        return find_near_copies(self.documents, by_score, self._question)

    def _get_group_scores(self, scores: list[float]) -> list[float]:
        """Return for each document the best of `scores` in its group."""
        group_scores = list(scores)
        for index, members in enumerate(self.group_members):
            if len(members) > 1:
                is_first = index == members[0]
                group_scores[index] = max(map(scores.__getitem__, members)) if is_first else group_scores[members[0]]
        return group_scores

    def _sort_by_score(self, scores: list[float]) -> list[int]:
        """Return all indexes, best first. The members of a group, which have one score, are adjacent."""
        return sorted(range(len(scores)), key=lambda index: (-scores[index], self.group_members[index][0]))

    def _is_related(self, index: int) -> bool:
        return self.confidence > 0 and self._evidence.is_related(index)

    def _is_file(self, index: int) -> bool:
        return len(self.documents[index].text) > _MAX_PASSAGE_CHARACTERS


def extend_selection(selection: SentenceSelection, addition: SentenceSelection) -> None:
    """Add the sentences of `addition` to `selection`."""
    for index, sentence_indexes in addition.items():
        selection.setdefault(index, set()).update(sentence_indexes)


def get_source_name(document: Document) -> str:
    """Return the title or else the id of `document`, either of which may be the name of its file."""
    return document.title or document.id or ""


def _normalize_document(document: Document, is_group_required: bool) -> Document:
    """Return `document` without a byte order mark or CRLF line endings, and required if its group is."""
    text = document.text.removeprefix("\ufeff").replace("\r\n", "\n")
    is_required = document.required or is_group_required
    if len(text) == len(document.text) and is_required == document.required:
        return document
    return replace(document, text=text, required=is_required)


def _format_heading(document: Document) -> str:
    label = format_label(str(document.id))
    title = " ".join((document.title or "").split())
    details = ", ".join(detail for detail in (document.date, document.url) if detail and detail != title)
    description = " ".join((f"{title} ({details})" if details else title).split())
    return f"{label} {escape_markup(description)}" if description else label


def _spread_scores(scores: list[float]) -> list[float]:
    """Divide each score by its rank within its segment of the text, so that an excerpt covers every segment."""
    spread = list(scores)
    segment_length = len(scores) // _FILE_SEGMENT_COUNT + 1
    for segment in batched(range(len(scores)), segment_length, strict=False):
        for rank, index in enumerate(sorted(segment, key=scores.__getitem__, reverse=True), 1):
            spread[index] /= rank
    return spread
