"""Runs the stages of shortening, and caches their results."""

from collections.abc import Hashable
from sys import getsizeof

from windowfit.cache import MemoizingCache
from windowfit.counting import TokenCounter
from windowfit.fitting.text.shortening.structure import Part, Structure
from windowfit.relevance.scorer import Scorer

_PROBE_CHARACTERS_PER_TOKEN = 8
"""A prefix of this many characters for each token of the budget usually proves that a text does not fit."""
_MAX_CONDENSING_RATIO = 24
"""No lossless step is tried on a text with more characters than this for each token of the budget."""
_PIECE_OVERHEAD_BYTES = 350
"""The typical size of what a structure holds for one piece, besides its text."""
_TEXT_COPIES = 3

type _ExcerptKey = tuple[str, int, TokenCounter, str, str, Scorer | None]


def shorten_text(
    text: str,
    max_tokens: int,
    counter: TokenCounter,
    query: str = "",
    source_name: str = "",
    scorer: Scorer | None = None,
) -> str:
    """Return `text` if it has at most `max_tokens`, or else the excerpt that is most useful for `query`.

    The result exceeds `max_tokens` only if it is a bare marker. JSON stays valid and keeps its top-level type, and the
    marker of each gap contains the word "omitted". `query` has one item a line, and the user's question last. Without
    it, the excerpt is representative. `source_name` is the name of the file that `text` came from, if it is known.
    """
    key = text, max_tokens, counter, query, source_name, scorer
    return _excerpts[key] if isinstance(scorer, Hashable) else _compute_excerpt(key)


def is_structured(text: str, source_name: str = "") -> bool:
    """Return whether `text` is code, data or markup, which must not be excerpted sentence by sentence."""
    from windowfit.fitting.text.shortening.fragments import is_prose

    if is_prose(text) and not text.lstrip().startswith(("{", "[", "<")):
        return False
    structure, _ = _structures[text, source_name]
    return not structure.passages or "".join(structure.pieces) != text


def _compute_excerpt(key: _ExcerptKey) -> str:
    text, max_tokens, counter, query, source_name, scorer = key
    if not text or _can_fit(text, max_tokens, counter):
        return text

    from windowfit.fitting.text.shortening.packing import ExcerptPacker
    from windowfit.fitting.text.shortening.ranking import rank_candidates

    structure, part = _structures[text, source_name]
    if sum(map(len, structure.pieces)) <= _MAX_CONDENSING_RATIO * max_tokens:
        complete = part.render_excerpt(range(len(structure.pieces)))
        if _can_fit(complete, max_tokens, counter):
            return complete
        condensed = part.condense_text()
        if _can_fit(condensed, max_tokens, counter):
            return condensed
    candidates = rank_candidates(structure, query, source_name, scorer)
    return ExcerptPacker(structure, part, max_tokens, counter).pack_excerpt(candidates)


def _can_fit(text: str, max_tokens: int, counter: TokenCounter) -> bool:
    """Return whether `text` has at most `max_tokens`, without tokenising much more than that."""
    length = _PROBE_CHARACTERS_PER_TOKEN * max(max_tokens, 1)
    while 2 * length < len(text):
        if counter.count_upper_bound(text[:length]) > max_tokens:
            return False
        length *= 2
    return counter.count_upper_bound(text) <= max_tokens


def _compute_structure(key: tuple[str, str]) -> tuple[Structure, Part]:
    from windowfit.fitting.text.shortening.detection import split_by_kind

    text, source_name = key
    structure = Structure()
    return structure, split_by_kind(structure, text, source_name)


def _get_structure_size(key: tuple[str, str], value: tuple[Structure, Part]) -> int:
    text, source_name = key
    structure, _ = value
    return _TEXT_COPIES * getsizeof(text) + getsizeof(source_name) + _PIECE_OVERHEAD_BYTES * len(structure.pieces)


def _get_excerpt_size(key: _ExcerptKey, excerpt: str) -> int:
    return sum(map(getsizeof, key)) + getsizeof(excerpt)


_structures = MemoizingCache(_compute_structure, _get_structure_size)
_excerpts = MemoizingCache(_compute_excerpt, _get_excerpt_size)
