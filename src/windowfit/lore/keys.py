"""Matching of a single key, plain or pattern, against a text."""

import re
import unicodedata
from collections.abc import Iterable
from functools import cached_property
from time import thread_time

import regex

from windowfit.lore.entry import Entry
from windowfit.lore.patterns import PatternError, translate_pattern

SEARCH_TIMEOUT_SECONDS = 0.05
REPLY_TIMEOUT_SECONDS = 1.0
# The timeout of a search after half of the reply's time is used, so that slow patterns do not starve later fast ones.
_REDUCED_TIMEOUT_SECONDS = 0.002

REGEX_LITERAL = re.compile(r"/(?P<pattern>.+)/(?P<flags>[dgimsuvy]*)", re.DOTALL)
_NAME_MACRO = re.compile(r"\{\{(?P<name>user|char)\}\}", re.IGNORECASE)
# Han, kana and Hangul do not delimit words with spaces. U+FE0F is a mark, but belongs to the emoji before it.
_BOUNDARY_CHARACTER = re.compile(
    "[\u1100-\u11ff\u3130-\u318f\ua960-\ua97f\uac00-\ud7ff\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff"
    "\uf900-\ufaff\uff66-\uff9f\U0001b000-\U0001b16f\U00020000-\U000323af\ufe0f]"
)
_WORD_CATEGORIES = ("L", "N", "M")  # Unicode letters, numbers and marks
_WIDTH_VARIANTS = re.compile("[\u3000\uff01-\uffee]+")


def fold_width(text: str) -> str:
    """Return `text` with full-width Latin and half-width kana in their standard forms. Other characters are kept."""
    if text.isascii():
        return text
    return _WIDTH_VARIANTS.sub(lambda match: unicodedata.normalize("NFKC", match.group()), text)


class ScanText:
    """A text to scan: in its original form, after `fold_width`, and that in lower case."""

    def __init__(self, original: str) -> None:
        self.original = original
        self.folded = fold_width(original)
        self.lowercase = self.folded.lower()
        self._word_matches: dict[tuple[str, bool], bool] = {}

    def has_key(self, key: str, entry: Entry, start: int) -> bool:
        """Return whether the plain `key` occurs at or after `start`, under the case and word settings of `entry`."""
        key = fold_width(key)
        if entry.case_sensitive:
            text = self.folded
        else:
            text = self.lowercase
            key = key.lower()
        if not entry.match_whole_words:
            return text.find(key, start) >= 0
        # Memoised: many entries can share a short key, and each occurrence inside a word costs an iteration.
        cache_key = (key, entry.case_sensitive)
        if cache_key not in self._word_matches:
            self._word_matches[cache_key] = _has_word(text, key, start)
        return self._word_matches[cache_key]


class PatternKey:
    """A key that is a JavaScript pattern. `text` is the key as written in the entry.

    If the pattern is rejected, `error` is the reason, and `text` is matched as a plain key.
    """

    def __init__(self, text: str, pattern: str, flags: str) -> None:
        self.text = text
        self.error = ""
        self.required_literals: tuple[str, ...] = ()
        try:
            fragment = translate_pattern(pattern, flags)
        except PatternError as error:
            self.error = str(error)
        else:
            self._source = fragment.source
            self.required_literals = fragment.required_literals

    @cached_property
    def compiled(self) -> regex.Pattern[str]:
        return regex.compile(self._source, cache_pattern=False)


type Key = str | PatternKey


def parse_keys(entry: Entry, keys: Iterable[str]) -> list[Key]:
    """Return `keys` as plain keys or patterns, according to the settings of `entry`."""
    return [_parse_key(entry, key.strip()) for key in keys]


def _parse_key(entry: Entry, key: str) -> Key:
    if entry.tavern_keys and key.startswith("/") and (match := REGEX_LITERAL.fullmatch(key)):
        return PatternKey(key, match["pattern"], match["flags"])
    if entry.use_regex and key:
        return PatternKey(key, key, "" if entry.case_sensitive else "i")
    return key


def get_required_literals(entry: Entry, key: Key) -> tuple[str, ...]:
    """Return strings of which every match of `key` contains one, ignoring case. Return () if none are known."""
    if isinstance(key, PatternKey):
        return (key.text,) if key.error else key.required_literals
    return () if entry.tavern_keys and "{{" in key else (key,)


def get_key_text(key: Key) -> str:
    """Return `key` as written in its entry."""
    return key if isinstance(key, str) else key.text


class KeyMatcher:
    """Matches the keys of one reply. All pattern searches share `REPLY_TIMEOUT_SECONDS` of CPU time."""

    def __init__(self, user: str, char: str) -> None:
        self._names = {"user": user, "char": char}
        self._remaining_seconds = REPLY_TIMEOUT_SECONDS
        self._search_results: dict[tuple[PatternKey, str], bool] = {}
        self.timed_out_keys: set[PatternKey] = set()

    def match_key(self, entry: Entry, key: Key, text: ScanText, start: int = 0) -> bool:
        """Return whether `key` matches `text`. `start` applies to plain keys. A search that times out is a miss."""
        if isinstance(key, PatternKey):
            if not key.error:
                cache_key = (key, text.original)
                if cache_key not in self._search_results:
                    forms = dict.fromkeys((text.original, text.folded))
                    self._search_results[cache_key] = any(self._search_pattern(key, form) for form in forms)
                return self._search_results[cache_key]
            key = key.text
        if entry.tavern_keys and "{{" in key:
            key = _NAME_MACRO.sub(lambda match: self._names[match["name"].casefold()], key)
        return bool(key) and text.has_key(key, entry, start)

    def _search_pattern(self, key: PatternKey, text: str) -> bool:
        if self._remaining_seconds <= 0 or key in self.timed_out_keys:
            self.timed_out_keys.add(key)
            return False
        start_time = thread_time()
        is_first_half = self._remaining_seconds > REPLY_TIMEOUT_SECONDS / 2
        timeout = SEARCH_TIMEOUT_SECONDS if is_first_half else _REDUCED_TIMEOUT_SECONDS
        try:
            # The timeout measures the CPU time of the whole process. Holding the GIL excludes other threads' work.
            return bool(key.compiled.search(text, timeout=timeout, concurrent=False))
        except TimeoutError:
            self.timed_out_keys.add(key)
            return False
        finally:
            self._remaining_seconds -= thread_time() - start_time


def _has_word(text: str, word: str, start: int) -> bool:
    end = start
    while (start := text.find(word, end)) >= 0:
        end = start + len(word)
        if start > 0 and _is_word_character(text[start - 1]):
            continue
        if end == len(text) or not _is_word_character(text[end]):
            return True
    return False


def _is_word_character(character: str) -> bool:
    is_alphanumeric = character == "_" or unicodedata.category(character).startswith(_WORD_CATEGORIES)
    return is_alphanumeric and not _BOUNDARY_CHARACTER.match(character)
