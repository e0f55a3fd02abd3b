"""Extracts search terms from text, in scripts with and without spaces."""

import threading
import unicodedata
from sys import getsizeof

import regex
import Stemmer  # type: ignore[import-not-found]

from windowfit.cache import MemoizingCache

_ENGLISH_STOP_WORDS = """
    a about above after again all also am an and any are as at be because been before being below between both but by
    can could d did do does doing down during each for from further had has have having he her here hers herself him
    himself his how i if in into is it its itself just ll m me more most my myself no nor not of off on once only or
    other our ours ourselves out over own re s same shall she should so some such t than that the their theirs them
    themselves then there these they this those through to too under until up ve very was we were what when where which
    while who whom whose why will with would you your yours yourself yourselves
"""
_HINDI_STOP_WORDS = """
    का की के को में से पर ने है हैं था थी थे हो और या कि भी ही तो यह वह ये वे इस उस इन उन एक जो लिए गया गई गए किया
    क्या कौन कब कहाँ कहां क्यों कैसे किस किसे किसने किसके किसका किसकी कितना कितने कितनी सा सी
"""
STOP_WORDS = frozenset((_ENGLISH_STOP_WORDS + _HINDI_STOP_WORDS).split())

# Chinese, Japanese and Thai have no spaces, and Korean attaches particles to words. Their terms are character bigrams.
_UNSPACED = r"[\u0e01-\u0e4e\u3005\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af]"
WORD = regex.compile(rf"(?V1)[[\p{{L}}\p{{N}}]--{_UNSPACED}][[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]*")
UNSPACED_RUN = regex.compile(rf"{_UNSPACED}+")
_ASCII_TO_WORDS = {code: chr(code).lower() if chr(code).isalnum() else " " for code in range(128)}

WORD_BYTES_TABLE = bytes(code if code > 127 or chr(code).isalnum() else ord(" ") for code in range(256)).lower()
"""A `bytes.translate` table for UTF-8 that lower-cases ASCII letters and turns ASCII punctuation into spaces."""

# NFKC is ten times as fast on text that it does not change. In Chinese and Japanese, these are most of what it changes.
_FULL_WIDTH_MARKS = {mark: unicodedata.normalize("NFKC", mark) for mark in "，：；（）？！"}

_thread_state = threading.local()  # A stemmer is stateful, so each thread has its own.


def stem_word(word: str) -> str:
    """Return the stem of the lower-case `word`, or "" if it is a stop word."""
    if word in STOP_WORDS:
        return ""
    if not hasattr(_thread_state, "stemmer"):
        _thread_state.stemmer = Stemmer.Stemmer("english", maxCacheSize=0)
    return str(_thread_state.stemmer.stemWord(word))


def _get_stem_size(word: str, stem: str) -> int:
    return getsizeof(word) + getsizeof(stem)


_stems = MemoizingCache(stem_word, _get_stem_size)


def normalize_text(text: str) -> str:
    """Return `text` in lower case and NFKC, which unifies full-width, composed and decomposed letters."""
    if not text.isascii():
        for mark, replacement in _FULL_WIDTH_MARKS.items():
            text = text.replace(mark, replacement)
    return unicodedata.normalize("NFKC", text).lower()


def extract_terms(text: str) -> list[str]:
    """Return the stems of all words except stop words, then the bigrams of unspaced scripts. Repeats are kept."""
    if text.isascii():
        return list(filter(None, map(_stems.__getitem__, text.translate(_ASCII_TO_WORDS).split())))
    text = normalize_text(text)
    terms = list(filter(None, map(_stems.__getitem__, WORD.findall(text))))
    for run in UNSPACED_RUN.findall(text):
        if len(run) > 1:
            terms += map(str.__add__, run[:-1], run[1:], strict=True)
        else:
            terms.append(run)
    return terms
