"""Mixes the lexical evidence for documents with an embedding model's, by how much of the question the words explain."""

import math
from collections.abc import Sequence

from windowfit.relevance.documents.model import Evidence
from windowfit.relevance.embeddings.scorer import EmbeddingScorer

_PASSAGE_TEMPERATURE = 0.03
"""A passage whose similarity is this much lower than another's is e times less probable."""
_SENTENCE_TEMPERATURE = 0.05
_MAX_SIMILARITY_GAP = 2 * _PASSAGE_TEMPERATURE
"""To save time, sentences are compared with the question only in passages that are this close to the best."""


class CombinedEvidence:
    """The predictions of `lexical`, moved towards those of `scorer`. Without a scorer, they are unchanged.

    `texts` has the title and text of each passage.
    """

    def __init__(self, lexical: Evidence, question: str, texts: Sequence[str], scorer: EmbeddingScorer | None) -> None:
        self._lexical = lexical
        self._question = question
        self._scorer = scorer
        self._sentence_probabilities: dict[int, list[float]] = {}
        self._similar_indexes: set[int] = set()
        self.matches = lexical.matches
        self.passages = lexical.passages
        self.semantic_weight = 0.0
        self.passage_scores = [self.matches.confidence * probability for probability in lexical.passage_probabilities]
        """For each passage, the probability that it is evidence, scaled by the confidence in that prediction."""
        if scorer:
            similarities, self.semantic_weight = scorer.match_texts(question, texts)
            self.passage_scores = self._mix_scores(self.passage_scores, similarities, _PASSAGE_TEMPERATURE)
            if self.semantic_weight:
                threshold = max(similarities) - _MAX_SIMILARITY_GAP
                self._similar_indexes = {index for index, score in enumerate(similarities) if score >= threshold}
        self.confidence = self.matches.confidence + self.semantic_weight * (1 - self.matches.confidence)

    def is_related(self, passage_index: int) -> bool:
        """Return whether the sentences of the passage can be ranked for the question."""
        return passage_index in self._similar_indexes or self._lexical.is_related(passage_index)

    def get_sentence_probabilities(self, passage_index: int) -> list[float]:
        """Return for each sentence of the passage the probability that it is evidence, given that the passage is."""
        probabilities = self._lexical.get_sentence_probabilities(passage_index)
        if not self._scorer or passage_index not in self._similar_indexes:
            return probabilities
        if passage_index not in self._sentence_probabilities:
            similarities = self._scorer(self._question, self.passages[passage_index].sentences)
            mixed = self._mix_scores(probabilities, similarities, _SENTENCE_TEMPERATURE)
            self._sentence_probabilities[passage_index] = mixed
        return self._sentence_probabilities[passage_index]

    def _mix_scores(self, lexical_scores: list[float], similarities: list[float], temperature: float) -> list[float]:
        weight = self.semantic_weight
        return [
            (1 - weight) * score + weight * probability
            for score, probability in zip(lexical_scores, _apply_softmax(similarities, temperature), strict=True)
        ]


def _apply_softmax(scores: Sequence[float], temperature: float) -> list[float]:
    top_score = max(scores, default=0)
    exponentials = [math.exp((score - top_score) / temperature) for score in scores]
    total = sum(exponentials)
    return [exponential / total for exponential in exponentials]
