"""Orders sentences so that every document is represented, for a question about all of them."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import zip_longest

from windowfit.fitting.sections.documents.collection import DocumentCollection
from windowfit.relevance.documents.matching import Passage

_ROUNDS = 3
_EVIDENCE_EXPONENT = 0.5
"""The evidence model was fitted on specific questions, so it has less weight here."""
_NUMBER_FACTOR = 3
_MIN_MATCHED_NEEDLES = 2
_DIGIT = re.compile(rb"\d")

type _Candidate = tuple[int, int | None]
"""The index of a document, and that of a sentence or None for the whole document."""


def iter_coverage(collection: DocumentCollection) -> Iterator[_Candidate]:
    """Yield the best sentence of each document, then the second best, and so on.

    A sentence with a number is preferred. One that several documents share is not, unless the question asks for it.
    """
    templates = list(map(_remove_title_words, collection.passages))
    template_counts = Counter(template for document_templates in templates for template in document_templates)
    rankings: list[list[_Candidate]] = []
    for index in collection.ranked_indexes:
        if collection.documents[index].whole or collection.documents[index].group:
            rankings.append([(index, None)])
            continue
        scores = []
        masks = collection.passages[index].sentence_masks
        for template, mask, evidence in zip(
            templates[index], masks, collection.get_sentence_scores(index), strict=True
        ):
            score = evidence**_EVIDENCE_EXPONENT
            if _DIGIT.search(template):
                score *= _NUMBER_FACTOR
            if mask.bit_count() < _MIN_MATCHED_NEEDLES:
                score /= template_counts[template]
            scores.append(score)
        ranked = sorted(range(len(scores)), key=scores.__getitem__, reverse=True)
        rankings.append([(index, sentence_index) for sentence_index in ranked[:_ROUNDS]])
    for candidates in zip_longest(*rankings):
        yield from filter(None, candidates)


def _remove_title_words(passage: Passage) -> list[bytes]:
    title_words = set(passage.title.split())
    return [
        b" ".join([word for word in sentence.split() if word not in title_words])
        for sentence in passage.normalized_sentences
    ]
