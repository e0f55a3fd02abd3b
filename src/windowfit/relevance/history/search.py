"""Ranks the passages of a conversation by their relevance to a question."""

from collections import Counter

from windowfit.relevance.bm25 import compute_idf
from windowfit.relevance.embeddings.scorer import EmbeddingScorer
from windowfit.relevance.history.index import HistoryIndex
from windowfit.relevance.query import GOOD_MATCH_THRESHOLD, clip_query, compute_score_lead
from windowfit.relevance.scorer import Scorer, apply_scorer, rescale_scores
from windowfit.relevance.text.terms import extract_terms

_MAX_QUERY_TERMS = 32
_MAX_NEW_MATCHES = 1000
"""A term in more passages than this raises those that rarer terms match, and otherwise finds only the newest."""
_OTHER_SPEAKER_FACTOR = 0.3

# The share of a passage's score that its neighbours get, by offset. An answer follows its question, and seldom repeats
# the question's words.
_NEIGHBOR_WEIGHTS = {-2: 0.25, -1: 0.4, 0: 1.0, 1: 0.5, 2: 0.5}
_TOPIC_RADIUS = 8
_TOPIC_PEAK_WEIGHT = 0.2
_TOPIC_WEIGHTS = {
    offset: _TOPIC_PEAK_WEIGHT * (1 - abs(offset) / (_TOPIC_RADIUS + 1))
    for offset in range(-_TOPIC_RADIUS, _TOPIC_RADIUS + 1)
} | _NEIGHBOR_WEIGHTS
_SCORE_EXPONENT = 1.5
_PINNED_MATCHES = 3
"""This many best matches rank first, so that the neighbours of one strong match cannot displace the next match."""

_WIDE_SEARCH_PASSAGES = 40
"""If this many passages fit, the search uses `_TOPIC_WEIGHTS` and pseudo-relevance feedback."""
_FEEDBACK_PASSAGES = 3
_FEEDBACK_TERMS = 6
_FEEDBACK_WEIGHT = 0.2

# If one passage in this many fits, a passage that has no match near it is a candidate too.
_BACKGROUND_RATIO = 6
_BACKGROUND_WEIGHT = 0.04

_CUSTOM_SCORE_EXPONENT = 3
_LEXICAL_WEIGHT = 0.5

_MAX_UNEXPLAINED_QUALITY = 0.2
"""An embedding model is used only below this `match_quality`. Above it, the terms alone recall as much."""
_EMBEDDING_WEIGHT = 2
_GOOD_SIMILARITY = 0.2


class HistorySearch:
    """A search of `index` for one question."""

    def __init__(self, index: HistoryIndex, question: str, scorer: Scorer | None = None) -> None:
        self._index = index
        self._is_lexical_only = True
        question_terms = dict.fromkeys(reversed(extract_terms(clip_query(question))))
        # A speaker's name selects that speaker's turns. It is not searched for, because the turns that contain it are
        # mostly greetings by the other speaker.
        speaker_terms = index.speaker_terms
        self._named_speakers = {speaker for speaker, terms in speaker_terms.items() if terms[0] in question_terms}
        name_terms = {term for speaker in self._named_speakers for term in speaker_terms[speaker]}
        self._excluded_feedback_terms = set(question_terms).union(*speaker_terms.values())
        content_terms = [term for term in question_terms if term not in name_terms]
        query_terms = sorted(content_terms or question_terms, key=len, reverse=True)[:_MAX_QUERY_TERMS]

        self._scores: dict[int, float] = {}
        query_terms.sort(key=lambda term: len(index.find_passages(term)) > _MAX_NEW_MATCHES)
        total_weight = sum(self._add_term(term, 1.0) for term in query_terms)
        self.match_quality = max(self._scores.values()) / total_weight if self._scores else 0.0
        """The share of the question that the best passage matches, from 0 to 1."""
        length_norms = index.length_norms
        self._scores = {
            passage_index: score / length_norms[passage_index] for passage_index, score in self._scores.items()
        }
        if isinstance(scorer, EmbeddingScorer):
            if self.match_quality < _MAX_UNEXPLAINED_QUALITY:
                self._add_similarities(*scorer.match_texts(question, index.passages))
        elif scorer:
            self._is_lexical_only = False
            self._blend_scores(apply_scorer(scorer, question, index.passages))

    def rank_matches(self) -> list[int]:
        """Return the indexes of the passages that match the question themselves, best first."""
        return self._sort_passages(self._scores)

    def rank_passages(self, capacity: int) -> list[int]:
        """Return the indexes of the relevant passages, best first. About `capacity` passages are expected to fit."""
        if not self._scores:
            return []
        is_wide = capacity >= _WIDE_SEARCH_PASSAGES
        if is_wide and self._is_lexical_only:
            self._add_feedback_terms()
        offset_weights = (_TOPIC_WEIGHTS if is_wide else _NEIGHBOR_WEIGHTS).items()
        matches = self._sort_passages(self._scores, capacity)

        passage_count = len(self._index.passages)
        smoothed: dict[int, float] = {}
        if passage_count <= _BACKGROUND_RATIO * capacity:
            background_score = _BACKGROUND_WEIGHT * self._scores[matches[0]] ** _SCORE_EXPONENT
            smoothed = dict.fromkeys(range(passage_count), background_score)
        for index in matches:
            score = self._scores[index] ** _SCORE_EXPONENT
            for offset, weight in offset_weights:
                smoothed[index + offset] = smoothed.get(index + offset, 0.0) + score * weight
        priors = self._index.priors
        final_scores = {index: score * priors[index] for index, score in smoothed.items() if 0 <= index < passage_count}
        return list(dict.fromkeys(matches[:_PINNED_MATCHES] + self._sort_passages(final_scores)))

    def _add_term(self, term: str, factor: float) -> float:
        """Add `factor` times the IDF of `term` to the score of each passage that contains it. Return that weight."""
        passage_indexes = self._index.find_passages(term)
        weight = factor * compute_idf(len(passage_indexes), len(self._index.passages))
        scores = self._scores
        if len(passage_indexes) > _MAX_NEW_MATCHES:
            older_matches = filter(scores.__contains__, passage_indexes[:-_MAX_NEW_MATCHES])
            passage_indexes = [*older_matches, *passage_indexes[-_MAX_NEW_MATCHES:]]
        for index in passage_indexes:
            scores[index] = scores[index] + weight if index in scores else weight
        return weight

    def _add_similarities(self, similarities: list[float], weight: float) -> None:
        """Add an embedding model's scores, which outweigh the terms only if `weight` is high."""
        if not weight:
            return
        quality = GOOD_MATCH_THRESHOLD * weight * min(1, max(similarities) / _GOOD_SIMILARITY)
        self.match_quality = max(self.match_quality, quality)
        scale = _EMBEDDING_WEIGHT * weight * max(self._scores.values(), default=1.0)
        for index, score in enumerate(rescale_scores(similarities)):
            if score:
                self._scores[index] = self._scores.get(index, 0.0) + scale * score**_CUSTOM_SCORE_EXPONENT

    def _blend_scores(self, custom_scores: list[float]) -> None:
        """Let `custom_scores` dominate. Terms still count, because embeddings match ids and rare names poorly."""
        self.match_quality = max(self.match_quality, compute_score_lead(custom_scores))
        top_score = max(self._scores.values(), default=1.0)
        blended = (
            score**_CUSTOM_SCORE_EXPONENT + _LEXICAL_WEIGHT * self._scores.get(index, 0.0) / top_score
            for index, score in enumerate(custom_scores)
        )
        self._scores = {index: score for index, score in enumerate(blended) if score}

    def _sort_passages(self, scores: dict[int, float], max_count: int | None = None) -> list[int]:
        """Return the keys of `scores`, best first. Speakers whom the question names are preferred."""
        if self._named_speakers:
            speakers = self._index.speakers
            text_indexes = self._index.text_indexes
            scores = {
                index: score if speakers[text_indexes[index]] in self._named_speakers else score * _OTHER_SPEAKER_FACTOR
                for index, score in scores.items()
            }
        return sorted(scores, key=scores.__getitem__, reverse=True)[:max_count]

    def _add_feedback_terms(self) -> None:
        """Extend the query with terms of the best passages, preferring shared terms and then long ones."""
        counts = Counter(
            term
            for index in self._sort_passages(self._scores, _FEEDBACK_PASSAGES)
            for term in dict.fromkeys(extract_terms(self._index.passages[index]))
            if term not in self._excluded_feedback_terms
        )
        for term in sorted(counts, key=lambda term: (counts[term], len(term)), reverse=True)[:_FEEDBACK_TERMS]:
            self._add_term(term, _FEEDBACK_WEIGHT)
