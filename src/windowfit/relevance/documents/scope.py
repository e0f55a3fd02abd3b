"""Tells how many documents a question needs: the retriever's clear favourites, a few, or all of them."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence

from windowfit.documents import Document
from windowfit.relevance.documents.matching import QuestionMatches

_MAX_FAVORITES = 3
_MIN_GAP_SHARE = 0.5
"""The favourites lead by more than this share of the range of all scores."""
_MIN_RELATIVE_GAP = 0.15
"""They also lead by this share of the scores' magnitude, so that nearly equal scores have no favourite."""

_MIN_DOCUMENTS = 3
_COMMON_SHARE = 0.6
"""A word that occurs in this share of the documents does not select any."""
_WEAK_CONFIDENCE = 0.3
_ONE_WORD_SHARE = 0.6
_PARAPHRASE_SHARE = 0.33
_SCRIPT_SAMPLE_CHARACTERS = 60


def find_favorites(documents: Sequence[Document]) -> list[int]:
    """Return the indexes of the few documents whose retriever scores are far above all others, best first."""
    scores = {
        index: document.score
        for index, document in enumerate(documents)
        if document.score is not None and math.isfinite(document.score)
    }
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    for count in range(1, min(_MAX_FAVORITES, len(ranked) // 2) + 1):
        last, following = scores[ranked[count - 1]], scores[ranked[count]]
        gap = last - following
        is_wide = gap > _MIN_GAP_SHARE * (scores[ranked[0]] - scores[ranked[-1]])
        if is_wide and gap >= _MIN_RELATIVE_GAP * max(abs(last), abs(following)):
            return ranked[:count]
    return []


def estimate_focus(matches: QuestionMatches, question: str, documents: Sequence[Document]) -> float:
    """Return the share of the budget for the best documents, before each of the others gets a sentence.

    It is 1 if the question's words select documents. If they match nothing or everything, the question may be about
    the whole, and it is lower. It is above 0 if the question may also be a paraphrase, or has one selective word.
    """
    if len(documents) < _MIN_DOCUMENTS or matches.named_subjects:
        return 1
    common_mask = sum(
        bit
        for bit in matches.word_coverage.bit_weights
        if matches.passage_counts[bit] >= _COMMON_SHARE * len(documents)
    )
    selective_mask = sum(matches.word_coverage.bit_weights) & ~common_mask
    selective_count = max((passage.mask & selective_mask).bit_count() for passage in matches.passages)
    if common_mask and not selective_count:
        return 0
    if selective_count > 1 or (not common_mask and matches.confidence >= _WEAK_CONFIDENCE):
        return 1
    if common_mask:
        return _ONE_WORD_SHARE
    # A question in another script matches nothing, whatever it is about.
    return _PARAPHRASE_SHARE if _detect_script(question) == _detect_script(documents[0].text) else 1


def _detect_script(text: str) -> str:
    letters = filter(str.isalpha, text[:_SCRIPT_SAMPLE_CHARACTERS])
    counts = Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in letters)
    if counts.keys() & {"HIRAGANA", "KATAKANA"}:
        return "JAPANESE"
    return max(counts, key=counts.__getitem__, default="")
