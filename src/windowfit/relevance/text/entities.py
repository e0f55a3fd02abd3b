"""Extracts entities: strings that are useful only verbatim, such as ids, paths, amounts, dates and identifiers."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import filterfalse
from string import ascii_lowercase, ascii_uppercase, digits
from sys import getsizeof
from typing import Any

from windowfit.cache import MemoizingCache
from windowfit.relevance.text.terms import STOP_WORDS

ID_SCORE = 1.0
_DATE_OR_AMOUNT_SCORE = 0.45
_DEFAULT_SCORE = 0.25
_SHORT_NUMBER_SCORE = 0.1
_MAX_SHORT_NUMBER_CHARACTERS = 8

_MIN_ENTITY_CHARACTERS = 3
_MAX_ENTITY_CHARACTERS = 160
_MAX_JSON_PARAMETER_CHARACTERS = 32
_WORD_BEFORE_CHARACTERS = 17
"""The longest match of `_WORD_BEFORE`, and one character for its lookbehind."""
_ENTITY_BYTES = 80
"""The typical size of an entity and of the reference to it."""

# Splitting bytes at these is several times faster than a regular expression, which then sees only the unusual words.
_DELIMITERS = b"\"'`()[]{}<>,;|*\\!^\0"
_DELIMITERS_TO_SPACES = bytes.maketrans(_DELIMITERS, b" " * len(_DELIMITERS))
_is_ordinary_word = re.compile(rb"[A-Za-z][a-z]*+[.?:]*+|..?").fullmatch
# Most prose has no entity, and its character classes show that faster than its words do. The class "0" also covers the
# UTF-8 lead bytes of the digits of other scripts.
_NUMERIC_BYTES = (digits + "_/@").encode() + b"\xd9\xdb\xe0\xef"
_BYTES_TO_CLASSES = bytes.maketrans(
    (ascii_lowercase + ascii_uppercase).encode() + _NUMERIC_BYTES,
    b"a" * len(ascii_lowercase) + b"A" * len(ascii_uppercase) + b"0" * len(_NUMERIC_BYTES),
)
_LETTER = r"0-9A-Za-z_\u00c0-\u024f\u0370-\u052f"
_CANDIDATE = re.compile(
    rf"https?://[!-~]*[\w/]|(?:(?<![{_LETTER}.])(?:~|\.\.?)?/|(?<![{_LETTER}])\.)?[{_LETTER}]+(?:(?:[./@-]+|(?<=\d):(?=\d))[{_LETTER}]+)*"
)
_is_entity = re.compile(r"[^\d_/@]*+.|[A-Z]{3,8}$|\w\w+\.|.*(?:\.\w\w|[a-z][A-Z])").match
_DIGIT = re.compile(r"\d")
# The lookbehind follows the first character, because a pattern that starts with a character set is searched faster.
_NUMBER = re.compile(
    rf"[-$€£¥₹#\d](?<![{_LETTER}./-].)\d*+(?<=\d)"
    r"(?:[,.:/年月-]\d+|(?:st|nd|rd|th)?, \d{4}\b){0,12}+(?:%|st|nd|rd|th|[ap]m|[kKM])?"
    rf"(?![{_LETTER}])(?:[万亿億千]?[^\x00-\u2e7f\u3000-\u303f\uff00-\uffef])?"
)
_WORD_BEFORE = re.compile(r"(?<!\S)([^\s\d!-@]{2,14}):? $")
_WORD_AFTER = re.compile(r" ([^\s\d!-@]{1,14})(?![\w@])(?: \d{4}\b)?")
_ONLY_DIGITS = re.compile(r"[\d.:/+-]+")
_ID = re.compile(
    r"^(?!\d{4}-\d\d-\d\dT|\d+[a-z]{1,2}\b)(?=\S*$)(?:(?=.*\d).*[A-Za-z]|.*[A-Za-z][./@][A-Za-z]|[A-Z]{5,}$|\d{5,}$|.*\d-\d{3})"
)
_DATE_OR_AMOUNT = re.compile(r"^\d{4}-\d\d-\d\d$|[$€£¥₹#%元円年月]|\d [A-Za-z]|[A-Za-z] \d|[a-z][A-Z_]")


def find_in_prose(text: str) -> tuple[str, ...]:
    """Return the distinct entities in `text`, which a user or a model wrote."""
    classes = text.encode("utf-8", "ignore").translate(_BYTES_TO_CLASSES).decode("latin-1")
    if "0" in classes or "aA" in classes or "AAA" in classes or ".a" in classes:
        return _entities_in_prose[text]
    return ()


def _extract_from_text(text: str) -> list[str]:
    words = dict.fromkeys(text.encode("utf-8", "ignore").translate(_DELIMITERS_TO_SPACES).split())
    candidates = _CANDIDATE.findall(b" ".join(filterfalse(_is_ordinary_word, words)).decode("utf-8", "ignore"))
    return [
        entity
        for entity in filter(_is_entity, candidates)
        if _MIN_ENTITY_CHARACTERS <= len(entity) <= _MAX_ENTITY_CHARACTERS
    ]


def _extract_from_prose(text: str) -> tuple[str, ...]:
    """Return the entities in `text`. A number includes its adjacent words, because "3" means less than "3 bags"."""
    entities = _extract_from_text(text)
    if _DIGIT.search(text):
        entities = [
            entity for entity in entities if not _ONLY_DIGITS.fullmatch(entity) and not _NUMBER.fullmatch(entity)
        ]
        for number in _NUMBER.finditer(text):
            start, end = number.span()
            word_before = _WORD_BEFORE.search(text, max(start - _WORD_BEFORE_CHARACTERS, 0), start)
            if word_before and word_before.group(1).lower() not in STOP_WORDS:
                start = word_before.start()
            word_after = _WORD_AFTER.match(text, end)
            if word_after and word_after.group(1).lower() not in STOP_WORDS:
                end = word_after.end()
            if _MIN_ENTITY_CHARACTERS <= end - start <= _MAX_ENTITY_CHARACTERS:
                entities.append(text[start:end])
    return tuple(dict.fromkeys(entities))


def _extract_from_data(text: str) -> tuple[str, ...]:
    if text.startswith(("{", "[")):
        try:
            return tuple(dict.fromkeys(_extract_from_json(json.loads(text, parse_float=str, parse_int=str))))
        except ValueError, RecursionError:
            pass
    return tuple(dict.fromkeys(_extract_from_text(text)))


def _extract_from_json(value: Any) -> Iterator[str]:
    """Yield the entities in `value`. Any short string is a parameter, and counts. A key counts only if it is an id."""
    if isinstance(value, str):
        if len(value) > _MAX_JSON_PARAMETER_CHARACTERS or not value.isprintable() or value.count(" ") > 1:
            yield from _extract_from_text(value)
        elif len(value) >= _MIN_ENTITY_CHARACTERS:
            yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if len(key) <= _MAX_ENTITY_CHARACTERS and _DIGIT.search(key, 0, len(key) - 1):
                yield key
            yield from _extract_from_json(item)
    elif isinstance(value, list):
        for item in value:
            yield from _extract_from_json(item)


def _compute_entity_score(entity: str) -> float:
    if _ID.search(entity):
        return ID_SCORE
    if _DATE_OR_AMOUNT.search(entity):
        return _DATE_OR_AMOUNT_SCORE
    if _ONLY_DIGITS.fullmatch(entity) and len(entity) <= _MAX_SHORT_NUMBER_CHARACTERS:
        return _SHORT_NUMBER_SCORE
    return _DEFAULT_SCORE


def _get_entities_size(text: str, entities: tuple[str, ...]) -> int:
    return getsizeof(text) + _ENTITY_BYTES * len(entities)


def _get_score_size(entity: str, score: float) -> int:
    return entity.__sizeof__()  # Scores are shared constants.


_entities_in_prose = MemoizingCache(_extract_from_prose, _get_entities_size)
entities_in_data = MemoizingCache(_extract_from_data, _get_entities_size)
"""Maps the arguments of a tool call, or a tool result, to its distinct entities."""

score_entity: Callable[[str], float] = MemoizingCache(_compute_entity_score, _get_score_size).__getitem__
"""Return how likely an entity is to be needed again and how hard it is to guess. Ids and paths score highest."""
