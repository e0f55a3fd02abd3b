"""The features of the evidence model. "Coverage" is the share of the question's weight that a text contains."""

from collections.abc import Sequence
from typing import NamedTuple


class MatchFeatures(NamedTuple):
    """How well a passage matches the question."""

    best_sentence_coverage: float  # Of its best sentence and its title, relative to the best passage.
    top_coverage: float  # The same to the sixth power, so that it is near 1 only for the best passages.
    phrase_coverage: float  # The largest share of the question's phrases in one sentence.
    rarest_word_weight: float  # 1 / the number of passages that contain its rarest word of the question.
    is_title_named: float  # The question names its title.
    title_overlap: float  # The share of its title's words that are in the question.
    is_other_title_named: float  # The question names other titles only.


class SentenceFeatures(NamedTuple):
    """Whether a sentence is evidence, given that its passage is."""

    unique_coverage: float  # The coverage that it has and the rest of its passage lacks.
    coverage_beyond_title: float  # The coverage that it has and the title lacks, relative to the passage's best.
    is_best: float  # No sentence of its passage has more coverage.
    coverage_deficit: float  # The coverage of the best sentence minus its own.
    log_position: float
    is_only_sentence: float
    unmatched_opening: float  # It opens a passage that matches poorly, and that a link must therefore have reached.
    has_title_link: float  # It names the title of another passage.
    name_link_strength: float  # It shares a name with a probable passage.
    number_match: float  # It has the year or number that the question asks for, divided among the sentences that do.
    uniform_prior: float  # 1 / the number of sentences, if none adds coverage to the title.


class ContextFeatures(NamedTuple):
    """How a passage relates to the other passages."""

    relative_match: float  # Its probability by `MatchFeatures`, relative to the best passage.
    relative_coverage: float  # The square root of its coverage, relative to the best passage.
    has_siblings: float  # Other chunks have its title, so the retriever returned this source repeatedly.
    has_named_siblings: float  # The same, and the question names that title.
    unanswered_coverage: float  # The coverage that it has and the probable passages lack.
    best_unanswered_coverage: float  # The same within one sentence, relative to the best passage.
    title_link_strength: float  # A seed names its title.
    name_in_title_strength: float  # A probable sentence has a name that is part of its title.
    shared_name_strength: float  # A probable sentence shares a rare name with it.


class ModelWeights(NamedTuple):
    """The weights of each regression, in the order of its features, followed by its intercept."""

    match: Sequence[float]
    sentence_linked: Sequence[float]
    context_linked: Sequence[float]
    sentence_unlinked: Sequence[float]
    context_unlinked: Sequence[float]


FEATURE_NAMES: dict[str, tuple[str, ...]] = {
    "match": MatchFeatures._fields,
    "sentence_linked": SentenceFeatures._fields,
    "context_linked": MatchFeatures._fields + ContextFeatures._fields,
    "sentence_unlinked": SentenceFeatures._fields,
    "context_unlinked": MatchFeatures._fields + ContextFeatures._fields,
}
"""The features of each regression in `ModelWeights`."""
