"""Finds links between passages.

The second hop of an answer often shares no word with the question, only a name with the first hop: a film's page names
its director, and the director's page has the date of birth.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from windowfit.relevance.documents.matching import MIN_SUBJECT_BYTES, Passage, QuestionMatches, normalize_words
from windowfit.relevance.text.needles import NeedleFinder
from windowfit.relevance.text.terms import STOP_WORDS

_NAME = re.compile(r"[A-ZÀ-ÞА-Я]\w+(?: [A-ZÀ-ÞА-Я]\w+)*")
_MAX_NAMES_PER_SENTENCE = 12
_MAX_PASSAGES_PER_NAME = 16
"""A name that occurs in more passages is too common to be a link."""


class Link(NamedTuple):
    """A name that one sentence shares with other passages."""

    sentence_index: int
    name: bytes
    target_indexes: list[int]
    is_subject: bool
    """Whether `name` is the whole subject of the target."""


def find_links(matches: QuestionMatches, seeds: Mapping[int, Sequence[int]]) -> dict[int, list[Link]]:
    """Return the links that start in `seeds`, which maps the index of a passage to indexes of its sentences.

    A name that occurs in the question is not a link.
    """
    passages = matches.passages
    names_by_sentence = {
        (seed_index, sentence_index): _extract_names(passages[seed_index].sentences[sentence_index])
        for seed_index, sentence_indexes in seeds.items()
        for sentence_index in sentence_indexes
    }
    names = {name for name in chain.from_iterable(names_by_sentence.values()) if matches.question.find(name) < 0}
    indexes_by_name = _locate_names(names, passages)
    subjects = [
        (index, passage.subject)
        for index, passage in enumerate(passages)
        if len(passage.subject) >= MIN_SUBJECT_BYTES and passage.subject not in matches.named_subjects
    ]
    links_by_seed = {}
    for seed_index, sentence_indexes in seeds.items():
        seed = passages[seed_index]
        links = [
            Link(sentence_index, subject, [index], is_subject=True)
            for index, subject in subjects
            if seed.normalized_text.find(subject) >= 0 and subject not in seed.title
            if _is_other_source(seed, passages[index])
            for sentence_index in sentence_indexes
            if subject in seed.normalized_sentences[sentence_index]
        ]
        for sentence_index in sentence_indexes:
            for name in names_by_sentence[seed_index, sentence_index]:
                indexes = [index for index in indexes_by_name.get(name, ()) if _is_other_source(seed, passages[index])]
                if indexes:
                    links.append(Link(sentence_index, name, indexes, is_subject=False))
        links_by_seed[seed_index] = links
    return links_by_seed


def _is_other_source(seed: Passage, other: Passage) -> bool:
    return other is not seed and (other.title != seed.title or other.title.isspace())


def _locate_names(names: set[bytes], passages: Sequence[Passage]) -> dict[bytes, list[int]]:
    """Map each of `names` that is rare enough to be a link to the indexes of the passages that contain it."""
    if not names:
        return {}
    indexes_by_name: dict[bytes, list[int]] = {name: [] for name in names}
    finder = NeedleFinder({name: name for name in names})
    for index, passage in enumerate(passages):
        for name in finder.find_values(passage.normalized_text):
            indexes_by_name[name].append(index)
    return {name: indexes for name, indexes in indexes_by_name.items() if len(indexes) <= _MAX_PASSAGES_PER_NAME}


def _extract_names(sentence: str) -> list[bytes]:
    """Return the normalised runs of capitalised words in `sentence`, each without a leading stop word."""
    names = []
    for name in _NAME.findall(sentence)[:_MAX_NAMES_PER_SENTENCE]:
        first_word, _, remainder = name.partition(" ")
        if first_word.lower() not in STOP_WORDS:
            names.append(normalize_words(name))
        elif remainder:
            names.append(normalize_words(remainder))
    return names
