"""Orders the candidates of an excerpt.

Each reason to keep something has a queue: a match with the query, a highlight, the outline. Their scores have no common
scale, so the queues are merged by weighted fair queuing. Each gets a share of any budget, and passes on what it does
not need. What no queue holds comes last.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from heapq import merge
from operator import attrgetter, itemgetter
from typing import NamedTuple

from windowfit.fitting.text.shortening.query import Query, UnitMatches, is_compound
from windowfit.fitting.text.shortening.structure import Structure
from windowfit.relevance.bm25 import compute_idf
from windowfit.relevance.documents.matching import QuestionMatches, normalize_words
from windowfit.relevance.embeddings.scorer import apply_weighted_scorer
from windowfit.relevance.scorer import Scorer

# The share of each queue. It is multiplied by the score of the candidate, which is at most about 1.
_MATCH_SHARE = 10
_SCORER_SHARE = 5
_HIGHLIGHT_SHARE = 8
_OUTLINE_SHARE = 2
_PROSE_OUTLINE_SHARE = 0.3
"""An outline adds little to the sentences that answer a question."""

_MIN_MATCH_SCORE = 0.2
"""A weaker match, relative to the best, is left to fill the rest of the budget."""
_MATCH_EXPONENT = 2
_CONFIDENT_MATCH_WORDS = 2
"""The matches get their full share if the best is as strong as this many words that occur once."""
_MIN_EVIDENCE_SCORE = 0.002
_EVIDENCE_EXPONENT = 0.25
_SENTENCE_COST_EXPONENT = 0.85
_SCORER_EXPONENT = 4
_IDENTIFIER_DEFINITION_BONUS = 5
_WORD_DEFINITION_BONUS = 1.5
_NAMED_COLUMN_BONUS = 3
_OVERHEAD_CHARACTERS = 25
"""What a candidate costs besides its text: a marker or a heading."""


class Candidate(NamedTuple):
    pieces: Sequence[int]
    rank_pieces: Callable[[Sequence[int]], Sequence[int]] | None = None
    """Orders the pieces, best first, for when they do not all fit. None if the candidate is then skipped."""


type _Queue = list[tuple[float, Candidate]]
"""Candidates with their scores, best first."""


def rank_candidates(
    structure: Structure, query_text: str, source_name: str, scorer: Scorer | None
) -> Iterator[Candidate]:
    """Yield candidates that together cover `structure`, in the order in which they should be kept."""
    query = Query(query_text, source_name)
    matches = UnitMatches(structure, query)
    rank_pieces = partial(_rank_pieces, matches.piece_scores)
    match_queue = [
        (score, Candidate(pieces, rank_pieces)) for score, pieces in _rank_matches(structure, query, matches)
    ]
    evidence_queue = _rank_evidence(structure, query)
    sentence_count = sum(len(passage.sentences) for passage in structure.passages)
    is_answered_by_prose = bool(evidence_queue) and 2 * sentence_count > len(structure.units)
    outline = [(1.0, Candidate(pieces)) for _, pieces in sorted(structure.outline, key=itemgetter(0))]

    schedules = [
        _schedule_queue(structure, match_queue, _MATCH_SHARE, starts_immediately=not is_answered_by_prose),
        _schedule_queue(structure, evidence_queue, _MATCH_SHARE, starts_immediately=True),
        _schedule_queue(structure, _rank_with_scorer(structure, query, scorer), _SCORER_SHARE, starts_immediately=True),
        _schedule_queue(structure, _rank_highlights(structure, query), _HIGHLIGHT_SHARE),
        _schedule_queue(structure, outline, _PROSE_OUTLINE_SHARE if is_answered_by_prose else _OUTLINE_SHARE),
    ]
    for _, candidate in merge(*schedules, key=itemgetter(0)):
        yield candidate
    for piece in structure.status:
        yield Candidate([piece])
    for unit in sorted(structure.units, key=attrgetter("fill_order")):
        yield Candidate(unit.pieces, rank_pieces if len(unit.pieces) > 1 else None)


def _schedule_queue(
    structure: Structure, queue: _Queue, share: float, *, starts_immediately: bool = False
) -> Iterator[tuple[float, Candidate]]:
    """Yield each candidate with its virtual time, which advances faster for a long or a weak candidate."""
    time = 0.0
    for position, (score, candidate) in enumerate(queue):
        length = _OVERHEAD_CHARACTERS + sum([len(structure.pieces[piece]) for piece in candidate.pieces])
        time += length / (share * score)
        yield (0 if starts_immediately and not position else time), candidate


def _select_best[Item](scored: Iterable[tuple[float, Item]], min_score: float) -> list[tuple[float, Item]]:
    """Return the items, best first, with scores relative to the best. Those under `min_score` are left out."""
    ranked = sorted(scored, key=itemgetter(0), reverse=True)
    best_score = max((score for score, _ in ranked), default=0) or 1
    return [(score / best_score, item) for score, item in ranked if score / best_score >= min_score]


def _rank_matches(structure: Structure, query: Query, matches: UnitMatches) -> list[tuple[float, range]]:
    """Return the units that match `query` and the definitions that it names. Sentences are ranked as evidence."""
    units = structure.units
    sentences = {
        piece
        for passage in structure.passages
        for piece in range(passage.start, passage.start + len(passage.sentences))
    }
    scored = [
        (score, units[index].pieces)
        for index, score in sorted(matches.unit_scores.items())
        if units[index].pieces.start not in sentences
    ]
    named = [definition for definition in structure.definitions if definition.name in query.name_weights]
    name_counts = Counter(definition.name for definition in named)
    for name, pieces in sorted(named, key=lambda definition: len(definition.pieces)):
        bonus = _IDENTIFIER_DEFINITION_BONUS if is_compound(name) else _WORD_DEFINITION_BONUS
        score = bonus * query.name_weights[name] * compute_idf(name_counts[name], len(units))
        scored.append((score + max(matches.piece_scores.get(piece, 0) for piece in pieces), pieces))
    best_score = max((score for score, _ in scored), default=0)
    confidence = min(1, best_score / (_CONFIDENT_MATCH_WORDS * compute_idf(1, len(units) + 1)))
    return [(confidence * score**_MATCH_EXPONENT, pieces) for score, pieces in _select_best(scored, _MIN_MATCH_SCORE)]


def _rank_evidence(structure: Structure, query: Query) -> _Queue:
    """Return the sentences that the evidence model relates to `query`, by probability for each character."""
    if not structure.passages or not query.text:
        return []

    from windowfit.relevance.documents.model import Evidence
    from windowfit.relevance.documents.ranking import MODEL_WEIGHTS

    documents = [(passage.title, passage.sentences) for passage in structure.passages]
    evidence = Evidence(QuestionMatches(query.text, "", documents), MODEL_WEIGHTS)
    if not evidence.matches.confidence:
        return []
    scored = []
    for index, passage in enumerate(structure.passages):
        if not evidence.is_related(index):
            continue
        for offset, probability in enumerate(evidence.get_sentence_probabilities(index)):
            length = len(evidence.passages[index].normalized_sentences[offset]) + _OVERHEAD_CHARACTERS
            gain = evidence.passage_probabilities[index] * probability
            scored.append((gain / length**_SENTENCE_COST_EXPONENT, Candidate([passage.start + offset])))
    confidence = evidence.matches.confidence
    return [
        (confidence * score**_EVIDENCE_EXPONENT, candidate)
        for score, candidate in _select_best(scored, _MIN_EVIDENCE_SCORE)
    ]


def _rank_with_scorer(structure: Structure, query: Query, scorer: Scorer | None) -> _Queue:
    if scorer is None or not query.text:
        return []
    texts = ["".join([structure.pieces[piece] for piece in unit.pieces]) for unit in structure.units]
    scores, weight = apply_weighted_scorer(scorer, query.text, texts)
    if not weight:
        return []
    candidates = [Candidate(unit.pieces) for unit in structure.units]
    scored = zip([score**_SCORER_EXPONENT for score in scores], candidates, strict=True)
    return [(weight * score, candidate) for score, candidate in _select_best(scored, _MIN_MATCH_SCORE)]


def _rank_highlights(structure: Structure, query: Query) -> _Queue:
    column_names = {highlight.column_name for highlight in structure.highlights}
    named_columns = {
        name for name in column_names if any(needle in normalize_words(name) for needle in query.needle_weights)
    }
    queue = []
    for salience, pieces, column_name, is_divisible in structure.highlights:
        bonus = _NAMED_COLUMN_BONUS if column_name in named_columns else 1
        queue.append((salience * bonus, Candidate(pieces, list if is_divisible else None)))
    return sorted(queue, key=itemgetter(0), reverse=True)


def _rank_pieces(piece_scores: dict[int, float], pieces: Sequence[int]) -> Sequence[int]:
    """Return the piece that matches best, then the first, and then the others by their distance from the best."""
    best = max(pieces, key=lambda piece: piece_scores.get(piece, 0))
    return [best, pieces[0], *sorted(pieces, key=lambda piece: abs(piece - best))]
