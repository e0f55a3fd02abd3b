"""Shortens the descriptions of a tool. Nothing else changes, so the tool accepts exactly the same arguments.

Only a sentence that states no constraint can be removed. `_RemovalOrder` lists the kinds of such sentences.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from enum import IntEnum, auto
from itertools import accumulate
from sys import getsizeof
from typing import Any, NamedTuple

from windowfit.cache import MemoizingCache, get_entry_size
from windowfit.messages import Tool
from windowfit.relevance.text.sentences import split_sentences
from windowfit.relevance.text.terms import extract_terms
from windowfit.relevance.tools import split_camel_case

# A definition keeps this share of its characters, or this many characters if that is less.
_MIN_KEPT_SHARE = 0.75
_MIN_KEPT_CHARACTERS = 1200
_LONG_DESCRIPTION_CHARACTERS = 200
_MIN_BOILERPLATE_TOOLS = 3
_DESCRIPTION_KEY_CHARACTERS = len("'description': '', ")

# The JSON Schema keywords that nest schemas. Others, such as enum, const and default, hold values that must not change.
_SCHEMA_MAP_KEYWORDS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
_SUBSCHEMA_KEYWORDS = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames", "additionalProperties"}
    | {"unevaluatedProperties", "allOf", "anyOf", "any_of", "oneOf", "not", "if", "then", "else"}
)

_CONSTRAINT_WORDS = """
    must should shall only never not no cannot don't always unless except require[sd]? mandatory optional default(s|ed)?
    if when before after first instead either exactly at.least at.most up.to between within min(imum)? max(imum)?
    limits? range (less|more|greater|fewer|longer|shorter).than positive negative non\\w+ unique valid allowed one.of
    such.as example format(s|ted)? pattern encod\\w+ separated delimited (lower|upper).?case case.(in)?sensitive
    absolute relative inclusive exclusive integers? decimals? true false null empty units? per percent(age)? fraction
    timestamp epoch (milli|micro|nano)?seconds? ms minutes? hours? days? weeks? months? years?
    (kilo|centi|milli)?(met(er|re)|gram|lit(er|re))s? [kcm]m kg miles? feet foot inch(es)? pounds? ounces?
    (kilo|mega|giga)?bytes? pixels? degrees? radians? celsius fahrenheit kelvin cents? dollars? euros? one two three
    zero deprecated irreversible permanent(ly)? warning caution important
"""
_CONSTRAINT = re.compile(
    # Numbers, quoted or listed values, acronyms (ISO, UTC), identifiers, and words that state a rule.
    r"[\d`\"<>=%$€£¥₹°|/(\[{:_]|(?<!\w)'|^\s*[-*•]|[A-Z]{3}|\be\.g\b|,[^,]*\b(?:or|and)\b"
    rf"|(?i:\b(?:{'|'.join(_CONSTRAINT_WORDS.split())})\b)"
    # Those words are English, so a sentence in another language is assumed to state a rule. See also `_ENGLISH_WORD`.
    r"|[^\x00-\x7f\u2010-\u2027]"
)
_ENGLISH_WORD = re.compile(r"\b(?:the|this|that|of|to|for|and|with|from|it|you|are)\b", re.IGNORECASE)
# These are stop words, but "the city to fly from" says more than the name `city` does.
_DISTINGUISHING_WORD = re.compile(
    r"\b(?:from|into|above|below|over|under|until|other|each|all|any|both|same|most|off|out)\b|\bto\W*$"
)
_FILLER_TERMS = frozenset(
    extract_terms(
        "name value parameter specified given provided desired particular used use want wanted need represents "
        "get retrieve fetch find look search calculate compute information details"
    )
)


class _RemovalOrder(IntEnum):
    BOILERPLATE = auto()
    """Several tools have the sentence."""
    RESTATED_NAME = auto()
    """The description only restates the name of its parameter."""
    TAIL = auto()
    """The sentence is late in a long description."""


class _RemovableSentence(NamedTuple):
    order: _RemovalOrder
    description_index: int
    sentence_index: int


class _ShorteningKey(NamedTuple):
    """Everything that determines the shortened descriptions of a tool."""

    tool_name: str
    descriptions: tuple[tuple[str, str], ...]
    """(property name, description) pairs. The first is the tool's own description, with an empty name."""
    definition_characters: int
    boilerplate: frozenset[str]


def find_boilerplate(descriptions: Iterable[str]) -> frozenset[str]:
    """Return the sentences that several of `descriptions` share. A description's first sentence does not count."""
    counts = Counter(sentence for text in descriptions for sentence in set(map(str.strip, split_sentences(text)[1:])))
    return frozenset(sentence for sentence, count in counts.items() if count >= _MIN_BOILERPLATE_TOOLS)


def shorten_descriptions(tool: Tool, boilerplate: frozenset[str]) -> Tool:
    """Return a copy of `tool` with shorter descriptions, or `tool` itself if no sentence can be removed."""
    descriptions = [("", tool.description)]

    def collect_description(name: str, description: str) -> str:
        descriptions.append((name, description))
        return description

    _map_descriptions(tool.parameters, collect_description)
    definition_characters = len(tool.name) + len(tool.description) + len(repr(tool.parameters))
    shortened = _shortened_texts[_ShorteningKey(tool.name, tuple(descriptions), definition_characters, boilerplate)]
    if not shortened:
        return tool
    texts = iter(shortened)
    return replace(tool, description=next(texts), parameters=_map_descriptions(tool.parameters, lambda *_: next(texts)))


def _map_descriptions(schema: Any, rewrite: Callable[[str, str], str], name: str = "") -> Any:
    """Return a copy of `schema` in which each description is `rewrite(property name, description)`, unless empty."""
    if isinstance(schema, list):
        return [_map_descriptions(item, rewrite, name) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy: dict[str, Any] = {}
    for keyword, value in schema.items():
        if keyword == "description" and isinstance(value, str) and value:
            if description := rewrite(name, value):
                copy[keyword] = description
        elif keyword in _SCHEMA_MAP_KEYWORDS and isinstance(value, Mapping):
            copy[keyword] = {key: _map_descriptions(item, rewrite, str(key)) for key, item in value.items()}
        elif keyword in _SUBSCHEMA_KEYWORDS:
            copy[keyword] = _map_descriptions(value, rewrite, name)
        else:
            copy[keyword] = value
    return copy


def _shorten_texts(key: _ShorteningKey) -> tuple[str, ...]:
    """Return the new descriptions, in order, or () if no sentence can be removed."""
    sentences = [split_sentences(description) for _, description in key.descriptions]
    min_characters = min(_MIN_KEPT_CHARACTERS, _MIN_KEPT_SHARE * key.definition_characters)
    removable_characters = key.definition_characters - min_characters
    has_changed = False
    candidates = _find_removable_sentences(key, sentences)
    for _, description_index, sentence_index in sorted(candidates, key=lambda item: (item.order, -item.sentence_index)):
        saved_characters = len(sentences[description_index][sentence_index])
        if sentence_index == 0:  # It is the only sentence, so the key goes with it.
            saved_characters += _DESCRIPTION_KEY_CHARACTERS
        if saved_characters <= removable_characters:
            removable_characters -= saved_characters
            sentences[description_index][sentence_index] = ""
            has_changed = True
    return tuple("".join(description).rstrip() for description in sentences) if has_changed else ()


def _get_shortening_size(key: _ShorteningKey, texts: tuple[str, ...]) -> int:
    return get_entry_size(key, texts) + sum(map(getsizeof, key.boilerplate))


_shortened_texts = MemoizingCache(_shorten_texts, _get_shortening_size)


def _find_removable_sentences(key: _ShorteningKey, sentences: list[list[str]]) -> Iterator[_RemovableSentence]:
    """Yield the removable ones among `sentences`, which holds the sentences of each description."""
    first_sentence = "".join(sentences[0][:1])
    implied_terms = _FILLER_TERMS.union(extract_terms(split_camel_case(key.tool_name)), extract_terms(first_sentence))
    for description_index, ((name, _), description) in enumerate(zip(key.descriptions, sentences, strict=True)):
        ends = accumulate(map(len, description))
        for sentence_index, (sentence, end) in enumerate(zip(description, ends, strict=True)):
            if _CONSTRAINT.search(sentence):
                continue
            if len(description) == 1 and _is_restated_name(sentence, name, implied_terms):
                yield _RemovableSentence(_RemovalOrder.RESTATED_NAME, description_index, sentence_index)
            elif sentence_index > 0 and _ENGLISH_WORD.search(sentence):
                if sentence.strip() in key.boilerplate:
                    yield _RemovableSentence(_RemovalOrder.BOILERPLATE, description_index, sentence_index)
                elif end > _LONG_DESCRIPTION_CHARACTERS:
                    yield _RemovableSentence(_RemovalOrder.TAIL, description_index, sentence_index)


def _is_restated_name(description: str, name: str, implied_terms: frozenset[str]) -> bool:
    """Return whether `description` adds nothing to the parameter's `name` and to `implied_terms`."""
    terms = set(extract_terms(description))
    name_terms = set(extract_terms(split_camel_case(name)))
    if terms.isdisjoint(name_terms) or not terms <= name_terms | implied_terms:
        return False
    return not _DISTINGUISHING_WORD.search(description)
