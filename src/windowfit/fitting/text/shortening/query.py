"""Parses a query, and finds its words in the pieces of a structure."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from windowfit.fitting.text.shortening.structure import Structure
from windowfit.relevance.bm25 import compute_idf
from windowfit.relevance.documents.matching import extract_needles, normalize_texts, normalize_words
from windowfit.relevance.text.terms import STOP_WORDS, stem_word

_CONTEXT_WEIGHT = 0.7
"""The weight of the assistant's words and the call's arguments. The question has weight 1."""
_FOCUSED_WORD_COUNT = 12
"""Each word of a longer line says less about what is needed, and weighs less."""
_PHRASE_WEIGHT = 0.5
_IDENTIFIER_WEIGHT = 1.5
_HEADING_WEIGHT = 0.7
_MAX_LINE_CHARACTERS = 2000
_MAX_LINES = 8
_MAX_NEEDLES = 96
_MIN_INFIX_BYTES = 6
"""A needle of this length also matches inside a word, as `discount` does in `applyDiscount`."""
_COMMON_SHARE = 0.5
"""A needle that occurs in more than this share of the units does not distinguish them."""
_MIN_UNITS_FOR_COMMON = 8
_LENGTH_WEIGHT = 0.15

_TOKEN = re.compile(r"[\w$]+(?:[-./:@][\w$]+)*", re.ASCII)
_QUOTED = re.compile(r"`([^`]{1,80})`")
_DIRECTORIES = re.compile(r"(?<![\w./])/(?:[\w.@-]+/){2,}")
_SHORT_WORD_WITH_E = re.compile(r"\b[a-z]{3,5}e\b")
_NAME = re.compile(r"[\w$]+", re.ASCII)
_COMPOUND = re.compile(r"[\d_./:@-]|[a-z][A-Z]")
_JSON_STRING = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|(-?\d[\d.]*)')


def is_compound(token: str) -> bool:
    """Return whether `token` is an identifier or a number rather than an ordinary word."""
    return bool(_COMPOUND.search(token))


class Query:
    """The weighted lines of `text`. `source_name` is removed from them, because it describes every unit alike."""

    def __init__(self, text: str, source_name: str) -> None:
        lines = [_extract_values(_truncate_line(line)) for line in text.split("\n")[-_MAX_LINES:]]
        if source_name:
            name_pattern = re.compile(rf"(?<!\w){re.escape(source_name)}(?!\w)")
            lines = [name_pattern.sub(" ", line) for line in lines]
        # The directories of an absolute path occur all over an output, and say nothing of what is needed.
        lines = [_DIRECTORIES.sub("", line) for line in lines[:-1]] + lines[-1:]
        lines = [" ".join([line, *_list_participles(line)]) for line in lines]
        self.text = "\n".join(filter(str.strip, lines))
        self.needle_weights: dict[bytes, float] = {}
        self.name_weights: dict[str, float] = {}
        """The weight of each word that could be the name of a definition."""
        for line_number, line in enumerate(lines, 1):
            self._add_line(line, 1 if line_number == len(lines) else _CONTEXT_WEIGHT)
        heaviest = sorted(self.needle_weights.items(), key=lambda item: -item[1])
        self.needle_weights = dict(heaviest[:_MAX_NEEDLES])

    def _add_line(self, line: str, weight: float) -> None:
        needles = extract_needles(line)
        weight *= min(1, _FOCUSED_WORD_COUNT / max(len(needles.words), 1)) ** 0.5
        for word in needles.words:
            self._add_needle(word.encode(), weight)
        for phrase in needles.phrases:
            self._add_needle(phrase.encode(), _PHRASE_WEIGHT * weight)
        for token in [*filter(is_compound, _TOKEN.findall(line)), *_QUOTED.findall(line)]:
            self._add_needle(normalize_words(token), _IDENTIFIER_WEIGHT * weight)
        for name in _NAME.findall(line):
            if name.lower() not in STOP_WORDS:
                self.name_weights[name] = max(weight, self.name_weights.get(name, 0))

    def _add_needle(self, needle: bytes, weight: float) -> None:
        if len(needle) >= _MIN_INFIX_BYTES and needle[1:].isalpha():
            needle = needle.lstrip()
        if needle.strip():
            self.needle_weights[needle] = max(weight, self.needle_weights.get(needle, 0))


def _truncate_line(line: str) -> str:
    if len(line) <= _MAX_LINE_CHARACTERS or line.startswith("{"):
        return line
    return f"{line[: _MAX_LINE_CHARACTERS // 2]} {line[-_MAX_LINE_CHARACTERS // 2 :]}"


def _list_participles(line: str) -> list[str]:
    """Return `hoping` for `hope`. A word is found by its stem as a prefix, which misses such forms."""
    words = dict.fromkeys(_SHORT_WORD_WITH_E.findall(line.lower()))
    return [f"{word[:-1]}ing" for word in words if stem_word(word) == word]


def _extract_values(line: str) -> str:
    """Return the values of `line` if it is the JSON arguments of a call, which may be cut off. Keys say nothing."""
    if not line.startswith("{"):
        return line
    values = []
    for string, colon, number in _JSON_STRING.findall(line[: 2 * _MAX_LINE_CHARACTERS]):
        if not colon:
            try:
                values.append(number or json.loads(string))
            except ValueError:
                values.append(string)
    return " ".join(values)


class UnitMatches:
    """The lexical match between `query` and the units of `structure`."""

    def __init__(self, structure: Structure, query: Query) -> None:
        self.unit_scores: dict[int, float] = defaultdict(float)
        """Maps the index of each unit that matches to the sum of its needles' weights, scaled by their rarity."""
        self.piece_scores: dict[int, float] = defaultdict(float)
        self._units = units = structure.units
        if not query.needle_weights or not units:
            return
        normalized_pieces = normalize_texts(structure.pieces)
        self._text = b"".join(normalized_pieces)
        self._piece_ends = list(accumulate(map(len, normalized_pieces)))
        self._unit_indexes = {piece: index for index, unit in enumerate(units) for piece in unit.pieces}
        self._indexes_by_heading: defaultdict[int | None, list[int]] = defaultdict(list)
        for index, unit in enumerate(units):
            self._indexes_by_heading[unit.heading].append(index)
        for needle, weight in query.needle_weights.items():
            self._add_needle(needle, weight)

        mean_length = len(self._text) / len(units)
        for index in self.unit_scores:
            length = sum([len(normalized_pieces[piece]) for piece in units[index].pieces])
            self.unit_scores[index] /= 1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * length / mean_length

    def _add_needle(self, needle: bytes, weight: float) -> None:
        pieces = list(self._find_pieces(needle))
        strengths = {index: _HEADING_WEIGHT for piece in pieces for index in self._indexes_by_heading.get(piece, ())}
        strengths |= {self._unit_indexes[piece]: 1.0 for piece in pieces if piece in self._unit_indexes}
        unit_count = len(self._units)
        if unit_count >= _MIN_UNITS_FOR_COMMON and len(strengths) > _COMMON_SHARE * unit_count:
            return
        weight *= compute_idf(len(strengths), unit_count)
        for index, strength in strengths.items():
            self.unit_scores[index] += weight * strength
        for piece in pieces:
            self.piece_scores[piece] += weight / len(pieces) ** 0.5

    def _find_pieces(self, needle: bytes) -> Iterator[int]:
        offset = self._text.find(needle)
        while offset >= 0:
            piece = bisect_right(self._piece_ends, offset)
            yield piece
            offset = self._text.find(needle, self._piece_ends[piece])
