"""Entries that quote chosen values of a row: under their keys in JSON, and otherwise in their lines or sentences."""

import json
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from windowfit.cache import MemoizingCache
from windowfit.fitting.conversation.actions import Action
from windowfit.fitting.sections.history.digest.action_log import format_call
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.sections.history.labels import format_row
from windowfit.fitting.text.markup import GAP_MARKER
from windowfit.relevance.text.entities import ID_SCORE, score_entity
from windowfit.relevance.text.sentences import split_sentences

_MAX_UNIT_CHARACTERS = 200
_MAX_NESTING = 12
_MAX_LOOSE_VALUES = 6
_LINES_LABEL = "; other lines:"


class Quote(ABC):
    @abstractmethod
    def find_piece(self, value: str) -> str | None:
        """Return an upper estimate of the text that `value` adds, or None if it cannot be quoted briefly."""

    @abstractmethod
    def add_value(self, value: str) -> None: ...

    @abstractmethod
    def format_entry(self) -> str: ...


def create_quote(draft: DigestDraft, row: int, action: Action | None) -> Quote:
    """Return an empty quote of the result of `action`, or else of the message at `row`."""
    if action is None:
        format_excerpt = partial(format_row, draft.transcript, row)
        return _UnitQuote(split_sentences(draft.transcript.texts[row]), "", format_excerpt)
    result = action.result or ""
    outcome = draft.describe_outcome(action)
    if keys := keys_by_value[result]:
        return _KeyedQuote(keys, outcome, partial(format_call, draft, action))
    return _UnitQuote(result.split("\n"), outcome, partial(format_call, draft, action))


class _KeyedQuote(Quote):
    def __init__(self, keys: dict[str, str], outcome: str, format_text: Callable[[str], str]) -> None:
        self._keys = keys
        self._outcome = outcome
        self._format_text = format_text
        self._value_counts = Counter(keys.values())
        self._values: set[str] = set()
        self._used_keys: set[str] = set()

    def find_piece(self, value: str) -> str | None:
        if value not in self._keys:
            return None
        if self._value_counts[self._keys[value]] > _MAX_LOOSE_VALUES and score_entity(value) < ID_SCORE:
            return None  # The cells of a long column mean nothing without their records, unless they are ids.
        return f", {value}" if self._keys[value] in self._used_keys else f"; {self._keys[value]}: {value}"

    def add_value(self, value: str) -> None:
        if value in self._keys:
            self._values.add(value)
            self._used_keys.add(self._keys[value])

    def format_entry(self) -> str:
        values_by_key = defaultdict[str, list[str]](list)
        for value in filter(self._values.__contains__, self._keys):
            values_by_key[self._keys[value]].append(value)
        groups = [f"{key}: {', '.join(values)}" for key, values in values_by_key.items()]
        return self._format_text(f"{'; '.join(groups)} {GAP_MARKER}" if groups else self._outcome)


class _UnitQuote(Quote):
    """The outcome of a call stays: one line of a test log, by itself, could pass for the result of the whole run."""

    def __init__(self, units: list[str], outcome: str, format_text: Callable[[str], str]) -> None:
        self._units = [unit if len(unit) <= _MAX_UNIT_CHARACTERS else "" for unit in units]
        self._searched_text = "\0".join(unit.replace("\0", " ") for unit in self._units)
        self._outcome = outcome
        self._format_text = format_text
        self._positions: set[int] = set()
        self._empty_entry = format_text(outcome)

    def _find_position(self, value: str) -> int | None:
        offset = self._searched_text.find(value)
        return None if offset < 0 else self._searched_text.count("\0", 0, offset)

    def find_piece(self, value: str) -> str | None:
        position = self._find_position(value)
        label = f"{_LINES_LABEL} {GAP_MARKER}" if self._outcome and not self._positions else ""
        return None if position is None else f"{label} {GAP_MARKER} {self._units[position].strip()}"

    def add_value(self, value: str) -> None:
        if value not in self._empty_entry and (position := self._find_position(value)) is not None:
            self._positions.add(position)

    def format_entry(self) -> str:
        if not self._positions:
            return self._empty_entry
        pieces = [self._outcome + _LINES_LABEL] if self._outcome else []
        for position in sorted(self._positions):
            if position and position - 1 not in self._positions:
                pieces.append(GAP_MARKER)
            pieces.append(self._units[position].strip())
        if len(self._units) - 1 not in self._positions:
            pieces.append(GAP_MARKER)
        return self._format_text(" ".join(pieces))


def _find_keys(text: str) -> dict[str, str]:
    """Return the key of each scalar in the JSON `text`, in order, or nothing if it is not JSON.

    A key that occurs under several parents is `parent.key`, or else a passenger's name could pass for the customer's.
    """
    if not text.startswith(("{", "[")):
        return {}
    try:
        data = json.loads(text, parse_float=str, parse_int=str)
    except ValueError, RecursionError:
        return {}
    scalars = list(_iter_scalars(data, "", "items", 0))
    parent_counts = Counter(key for _, key in {(parent, key) for _, parent, key in scalars})
    keys: dict[str, str] = {}
    for value, parent, key in scalars:
        keys.setdefault(value, f"{parent}.{key}" if parent and parent_counts[key] > 1 else key)
    return keys


def _iter_scalars(data: Any, parent: str, key: str, depth: int) -> Iterator[tuple[str, str, str]]:
    """Yield each scalar with the key of its parent and its own key."""
    if isinstance(data, str):
        yield data, parent, key
    elif depth < _MAX_NESTING and isinstance(data, list):
        for item in data:
            yield from _iter_scalars(item, parent, key, depth + 1)
    elif depth < _MAX_NESTING and isinstance(data, dict):
        for name, item in data.items():
            if any(map(str.isdigit, name)):  # A key can be an id.
                yield name, parent, key
            yield from _iter_scalars(item, key if depth else "", name, depth + 1)


keys_by_value: MemoizingCache[str, dict[str, str]] = MemoizingCache(_find_keys, lambda text, _: 200 + 6 * len(text))
