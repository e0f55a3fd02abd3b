"""Estimates the probability that each passage, and each sentence, is evidence for a question. It uses no neural model.

Three small logistic regressions, fitted by scripts/fit_sentence_weights.py, run in order:

1. Match: how well does a passage match the question? The best passages are the seeds, whose links are followed.
2. Sentence: if a passage is evidence, is this sentence?
3. Context: is a passage evidence, given the links to it and what the other passages leave unanswered?

The last two have one set of weights for passages that link to each other, where an answer may take several hops, and
one for passages that do not, where words are the only signal.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from itertools import chain

from windowfit.relevance.documents.features import ContextFeatures, MatchFeatures, ModelWeights, SentenceFeatures
from windowfit.relevance.documents.links import Link, find_links
from windowfit.relevance.documents.matching import Passage, QuestionMatches
from windowfit.relevance.text.terms import STOP_WORDS

_MAX_SEEDS = 6
_MIN_SEED_PROBABILITY = 0.05
_MAX_SEED_SENTENCES = 12
_TOP_COVERAGE_EXPONENT = 6
_MAX_SENTENCE_POSITION = 5
"""In a long text, the 500th sentence is as probable as the 6th."""

# The distractors in the training data were chosen to match the question, so the context regression penalises a second
# good match. Among retrieved passages that is often a second source. These keep it ahead of an unrelated passage.
_MATCH_BONUS_WEIGHT = 0.1
_UNRELATED_FACTOR = 0.1
_SIBLING_SMOOTHING = 0.25
"""Chunks with one title have one subject, so together they move this share of the way to the best of them."""

_NUMBER_QUESTION = r"\bhow (?:many|much|long)\b|多少|几|いくつ|いくら|कितन"
_YEAR_QUESTION = r"\b(?:when|year|date|born|died?|older|younger|first|earlier|later)\b|哪一?年|时候|何年|いつ|कब|वर्ष"
_ANSWER_PATTERNS = {
    re.compile(_NUMBER_QUESTION.encode()): re.compile(rb"\d"),
    re.compile(_YEAR_QUESTION.encode()): re.compile(rb"[12]\d\d\d"),
}
"""For each kind of question, the pattern of its answer."""
_ENCODED_STOP_WORDS = frozenset(word.encode() for word in STOP_WORDS)
_NO_SEED = -1


def _predict_probability(weights: Sequence[float], features: Sequence[float]) -> float:
    """`weights` has one more item than `features`: the intercept."""
    return 1 / (1 + math.exp(-math.sumprod(weights, (*features, 1.0))))


def divide_by_max(values: list[float]) -> list[float]:
    """Return `values` scaled so that the largest is 1, unless all are 0."""
    maximum = max(values, default=0) or 1
    return [value / maximum for value in values]


class Evidence:
    """The predictions of the model with `weights` for the passages of `matches`."""

    def __init__(self, matches: QuestionMatches, weights: ModelWeights) -> None:
        self.matches = matches
        self.passages = matches.passages
        self._title_counts = Counter(passage.title for passage in self.passages)
        self._answer_pattern = next(
            (answer for question, answer in _ANSWER_PATTERNS.items() if question.search(matches.question)), None
        )
        # The keys of these two are (passage index, sentence index).
        self._name_link_strengths: dict[tuple[int, int], float] = {}
        self._title_link_sources: set[tuple[int, int]] = set()
        self._sentence_probabilities: dict[int, list[float]] = {}
        self.linked_indexes: set[int] = set()
        """The passages that a seed links to."""

        self.match_features = self._compute_match_features()
        self._match_probabilities = [_predict_probability(weights.match, features) for features in self.match_features]
        links_by_seed = self._follow_seed_links()
        self._sentence_weights = weights.sentence_linked if self.linked_indexes else weights.sentence_unlinked
        context_weights = weights.context_linked if self.linked_indexes else weights.context_unlinked
        self.context_features = [
            (*match, *context)
            for match, context in zip(self.match_features, self._compute_context_features(links_by_seed), strict=True)
        ]
        self.passage_probabilities = self._smooth_siblings(self._predict_passages(context_weights))
        """For each passage, the probability that it is evidence."""

    def is_related(self, passage_index: int) -> bool:
        """Return whether the passage contains a needle of the question or is the target of a link."""
        return bool(self.passages[passage_index].mask) or passage_index in self.linked_indexes

    def get_sentence_probabilities(self, passage_index: int) -> list[float]:
        """Return for each sentence of the passage the probability that it is evidence, given that the passage is."""
        if passage_index not in self._sentence_probabilities:
            weights = self._sentence_weights
            self._sentence_probabilities[passage_index] = [
                _predict_probability(weights, features) for features in self.compute_sentence_features(passage_index)
            ]
        return self._sentence_probabilities[passage_index]

    def compute_sentence_features(self, passage_index: int) -> list[SentenceFeatures]:
        """Return the features of each sentence of the passage."""
        passage = self.passages[passage_index]
        word_coverage = self.matches.word_coverage
        masks = passage.sentence_masks
        coverages = [word_coverage[mask] for mask in masks]
        max_coverage = max(coverages)
        answer_indexes: set[int] = set()
        if pattern := self._answer_pattern:
            answer_indexes = {index for index, text in enumerate(passage.normalized_sentences) if pattern.search(text)}
        beyond_title = divide_by_max([word_coverage[mask & ~passage.title_mask] for mask in masks])
        uniform_prior = 0 if any(beyond_title) else 1 / len(masks)
        return [
            SentenceFeatures(
                unique_coverage=unique_coverage,
                coverage_beyond_title=beyond_title[index],
                is_best=max_coverage > 0 and coverages[index] == max_coverage,
                coverage_deficit=max_coverage - coverages[index],
                log_position=math.log1p(min(index, _MAX_SENTENCE_POSITION)),
                is_only_sentence=len(masks) == 1,
                unmatched_opening=0 if index else 1 - word_coverage[passage.mask],
                has_title_link=(passage_index, index) in self._title_link_sources,
                name_link_strength=self._name_link_strengths.get((passage_index, index), 0),
                number_match=1 / len(answer_indexes) if index in answer_indexes else 0,
                uniform_prior=uniform_prior,
            )
            for index, unique_coverage in enumerate(self._compute_unique_coverages(passage))
        ]

    def _compute_unique_coverages(self, passage: Passage) -> list[float]:
        """Divide the weight of each word that the title lacks among the sentences that contain it."""
        word_coverage = self.matches.word_coverage
        sentence_bits = [word_coverage.get_bits(mask & ~passage.title_mask) for mask in passage.sentence_masks]
        sentence_counts = Counter(chain.from_iterable(sentence_bits))
        shares = {bit: word_coverage.bit_weights[bit] / count for bit, count in sentence_counts.items()}
        return [sum(map(shares.__getitem__, bits)) for bits in sentence_bits]

    def _compute_match_features(self) -> list[MatchFeatures]:
        matches = self.matches
        word_coverage = matches.word_coverage
        phrase_coverage = matches.phrase_coverage
        rarest_first = sorted((matches.passage_counts[bit], bit) for bit in word_coverage.bit_weights)
        # A subject does not count as named if it is only a part of a longer one that the question names.
        named_subjects = {
            subject
            for subject in matches.named_subjects
            if not any(subject in other for other in matches.named_subjects if other != subject)
        }
        question_words = set(matches.question.split())
        best_coverages = [
            max([word_coverage[mask | passage.title_mask] for mask in passage.sentence_masks])
            for passage in self.passages
        ]
        features = []
        for passage, coverage in zip(self.passages, divide_by_max(best_coverages), strict=True):
            title_words = set(passage.title.split()) - _ENCODED_STOP_WORDS
            features.append(
                MatchFeatures(
                    best_sentence_coverage=coverage,
                    top_coverage=coverage**_TOP_COVERAGE_EXPONENT,
                    phrase_coverage=max(
                        [phrase_coverage[mask | passage.title_mask] for mask in passage.sentence_masks]
                    ),
                    rarest_word_weight=next((1 / count for count, bit in rarest_first if bit & passage.mask), 0),
                    is_title_named=passage.subject in named_subjects,
                    title_overlap=len(title_words & question_words) / (len(title_words) or 1),
                    is_other_title_named=bool(named_subjects) and passage.subject not in named_subjects,
                )
            )
        return features

    def _follow_seed_links(self) -> dict[int, list[Link]]:
        """Return the links of each seed, and record the sentences at both of their ends."""
        probabilities = self._match_probabilities
        seeds = {}
        for seed_index in nlargest(_MAX_SEEDS, range(len(probabilities)), key=probabilities.__getitem__):
            if probabilities[seed_index] < _MIN_SEED_PROBABILITY:
                break
            seed = self.passages[seed_index]
            coverages = [self.matches.word_coverage[mask] for mask in seed.sentence_masks]
            seeds[seed_index] = nlargest(_MAX_SEED_SENTENCES, range(len(coverages)), key=coverages.__getitem__)
        links_by_seed = find_links(self.matches, seeds)
        for seed_index, links in links_by_seed.items():
            for link in links:
                self._record_link(seed_index, link)
        return links_by_seed

    def _record_link(self, seed_index: int, link: Link) -> None:
        self.linked_indexes.update(link.target_indexes)
        if link.is_subject:
            self._title_link_sources.add((seed_index, link.sentence_index))
            return
        probabilities = self._match_probabilities
        specificity = len(link.target_indexes) ** -0.5
        best_target_probability = max([probabilities[index] for index in link.target_indexes])
        self._record_name_link(seed_index, link.sentence_index, specificity * best_target_probability)
        for target_index in link.target_indexes:
            for sentence_index, sentence in enumerate(self.passages[target_index].normalized_sentences):
                if sentence.find(link.name) >= 0:
                    self._record_name_link(target_index, sentence_index, specificity * probabilities[seed_index])

    def _record_name_link(self, passage_index: int, sentence_index: int, strength: float) -> None:
        key = passage_index, sentence_index
        self._name_link_strengths[key] = max(strength, self._name_link_strengths.get(key, 0))

    def _compute_context_features(self, links_by_seed: dict[int, list[Link]]) -> list[ContextFeatures]:
        title_links, names_in_title, shared_names = self._compute_link_strengths(links_by_seed)
        unanswered, best_unanswered = self._compute_unanswered_coverages(list(links_by_seed))
        best_unanswered = divide_by_max(best_unanswered)
        relative_matches = divide_by_max(self._match_probabilities)
        coverages = divide_by_max([self.matches.word_coverage[passage.mask] for passage in self.passages])
        features = []
        for index, passage in enumerate(self.passages):
            has_siblings = not passage.title.isspace() and self._title_counts[passage.title] > 1
            features.append(
                ContextFeatures(
                    relative_match=relative_matches[index],
                    relative_coverage=coverages[index] ** 0.5,
                    has_siblings=has_siblings,
                    has_named_siblings=has_siblings and self.match_features[index].is_title_named,
                    unanswered_coverage=unanswered[index],
                    best_unanswered_coverage=best_unanswered[index],
                    title_link_strength=title_links[index],
                    name_in_title_strength=names_in_title[index],
                    shared_name_strength=shared_names[index],
                )
            )
        return features

    def _compute_link_strengths(
        self, links_by_seed: dict[int, list[Link]]
    ) -> tuple[list[float], list[float], list[float]]:
        """Return the strongest link to each passage by its title, by a name in its title, and by any name."""
        title_links = [0.0] * len(self.passages)
        names_in_title = [0.0] * len(self.passages)
        shared_names = [0.0] * len(self.passages)
        for seed_index, links in links_by_seed.items():
            seed_probability = self._match_probabilities[seed_index]
            sentence_probabilities = self.get_sentence_probabilities(seed_index)
            for sentence_index, name, target_indexes, is_subject in links:
                strength = seed_probability * sentence_probabilities[sentence_index]
                target_count = len(target_indexes)
                for index in target_indexes:
                    if is_subject:
                        title_links[index] = max(title_links[index], seed_probability)
                        continue
                    shared_names[index] = max(shared_names[index], (strength / target_count) ** 0.5)
                    if self.passages[index].title.find(name) >= 0:
                        names_in_title[index] = max(names_in_title[index], strength**0.5 / target_count**0.25)
        return title_links, names_in_title, shared_names

    def _compute_unanswered_coverages(self, seed_indexes: list[int]) -> tuple[list[float], list[float]]:
        """Return the coverage that each passage adds to the other seeds: in all, and in its best sentence."""
        word_coverage = self.matches.word_coverage
        answers = {bit: self._find_answering_seed(bit, seed_indexes) for bit in word_coverage.bit_weights}

        def get_unanswered_weights(passage_index: int | None) -> dict[int, float]:
            return {
                bit: word_coverage.bit_weights[bit] * (1 - (second if seed_index == passage_index else top))
                for bit, (seed_index, top, second) in answers.items()
            }

        non_seed_weights = get_unanswered_weights(None)
        totals = []
        sentence_maximums = []
        for index, passage in enumerate(self.passages):
            get_weight = (get_unanswered_weights(index) if index in seed_indexes else non_seed_weights).__getitem__
            totals.append(sum(map(get_weight, word_coverage.get_bits(passage.mask))))
            masks = {mask | passage.title_mask for mask in passage.sentence_masks}
            sentence_maximums.append(max([sum(map(get_weight, word_coverage.get_bits(mask))) for mask in masks]))
        return totals, sentence_maximums

    def _find_answering_seed(self, bit: int, seed_indexes: list[int]) -> tuple[int, float, float]:
        """Return the seed that most probably answers the word with `bit`, its probability, and the second highest."""
        candidates = [(0.0, _NO_SEED), (0.0, _NO_SEED)]
        for seed_index in seed_indexes:
            seed = self.passages[seed_index]
            if not bit & seed.mask:
                continue
            sentence_probability = 1.0
            if not bit & seed.title_mask:
                sentences = zip(seed.sentence_masks, self.get_sentence_probabilities(seed_index), strict=True)
                sentence_probability = max([probability for mask, probability in sentences if mask & bit], default=0)
            candidates.append((self._match_probabilities[seed_index] * sentence_probability, seed_index))
        *_, (second_probability, _), (top_probability, top_seed_index) = sorted(candidates)
        return top_seed_index, top_probability, second_probability

    def _predict_passages(self, context_weights: Sequence[float]) -> list[float]:
        probabilities = []
        for index, features in enumerate(self.context_features):
            probability = _predict_probability(context_weights, features)
            probability += _MATCH_BONUS_WEIGHT * self._match_probabilities[index]
            probabilities.append(probability if self.is_related(index) else probability * _UNRELATED_FACTOR)
        return probabilities

    def _smooth_siblings(self, probabilities: list[float]) -> list[float]:
        """Move the probability of each titled passage toward the highest one among the passages with its title."""
        titles = [passage.title for passage in self.passages]
        max_by_title = dict(sorted(zip(titles, probabilities, strict=True)))  # The last value of a key is its highest.
        return [
            probability + _SIBLING_SMOOTHING * (max_by_title[title] - probability) / self._title_counts[title]
            if title.strip()
            else probability
            for title, probability in zip(titles, probabilities, strict=True)
        ]
