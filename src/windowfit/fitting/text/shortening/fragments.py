"""Splits a very long line, such as minified code or base64, and tells prose from such text."""

import re

from windowfit.relevance.text.sentences import MAX_SENTENCE_CHARACTERS, split_sentences
from windowfit.relevance.text.terms import STOP_WORDS

_SAMPLE_CHARACTERS = 2000
_MAX_SYMBOL_SHARE = 0.04
_MAX_MEAN_SENTENCE_CHARACTERS = 400
_MIN_STOP_WORD_SHARE = 0.3

# Both patterns start with a character class and then look behind, which is several times faster than a leading `\w`.
_SYMBOL = re.compile(r"[{}<>=_\\/\[\](](?<!\W\()")
_SENTENCE_END = re.compile(
    r"""(?x) [.!?。！？।؟]
    (?: (?<=[。！？।؟])
      | (?: (?<=[^\W\d].) | (?<=[^\W\d][)\]"”’'].) ) (?=[\s"”’')*]|$)
      | (?<=\d.) (?=\ [A-Z][a-z])
    )"""
)
# The first fragment is short, so that it fits any budget. A fragment ends after a delimiter if there is one.
_FIRST_FRAGMENT = re.compile(r"(?s).{20,60}[;,}>\s]|.{1,48}")
_FRAGMENT = re.compile(r"(?s).{1,200}\Z|.{80,200}[;}>]|.{80,200}[,\s]|.{1,200}")


def is_prose(text: str, max_symbol_share: float = _MAX_SYMBOL_SHARE) -> bool:
    """Return whether the middle of `text` has sentences, and few of the symbols of code and data."""
    start = max(len(text) - _SAMPLE_CHARACTERS, 0) // 2
    sample = text[start : start + _SAMPLE_CHARACTERS]
    if len(_SYMBOL.findall(sample)) > max_symbol_share * len(sample):
        return False
    end_count = len(_SENTENCE_END.findall(sample))
    if end_count * _MAX_MEAN_SENTENCE_CHARACTERS >= len(sample):
        return True
    # The sentences of a contract are longer, and its words show what it is.
    words = sample.lower().split()
    return end_count > 0 and sum(word in STOP_WORDS for word in words) >= _MIN_STOP_WORD_SHARE * len(words)


def split_fragments(line: str) -> list[str]:
    """Return the sentences of `line` if it is prose, or else pieces of bounded length. They join to `line`."""
    if not is_prose(line):
        return split_at_delimiters(line)
    fragments = []
    for sentence in split_sentences(line):
        fragments += split_at_delimiters(sentence) if len(sentence) > MAX_SENTENCE_CHARACTERS else [sentence]
    return fragments


def split_at_delimiters(text: str) -> list[str]:
    """Return pieces of bounded length that join to `text`."""
    first = _FIRST_FRAGMENT.match(text)
    return [first.group(), *_FRAGMENT.findall(text, first.end())] if first else []
