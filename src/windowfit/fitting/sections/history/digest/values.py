"""Exact values that may be needed again, each with its key or its line, under the call or the speaker that gave it."""

from collections import defaultdict

from windowfit.fitting.conversation.actions import Action
from windowfit.fitting.sections.history.digest.draft import DigestDraft
from windowfit.fitting.sections.history.digest.quotes import Quote, create_quote, keys_by_value
from windowfit.relevance.text.entities import entities_in_data, find_in_prose, score_entity

_AUTHOR_WEIGHTS = {"user": 3.0, "assistant": 2.0, "call": 3.0, "tool": 1.0, "system": 3.0}
_HALF_LIFE_TEXTS = 12
_MIN_RECENCY = 0.05
_LISTING_SIZE = 100
"""A text with this many values says half as much about each of them."""
_MENTIONS_EXPONENT = 0.4
_READ_CHARACTERS_PER_TOKEN = {"user": 6, "system": 6, "call": 6, "assistant": 2, "tool": 6, "json": 60}
"""Older text of each kind is not read: that would take most of a digest's time, and recency ranks its values last."""
_MIN_READ_CHARACTERS = 2000
_MAX_REJECTIONS = 6
_MAX_JSON_CHARACTERS = 100_000
_MAX_TEXT_CHARACTERS = 4000
_CANDIDATES_PER_TOKEN = 1.0
"""With this many values for each available token, those of still older tool results cannot be chosen."""
_KEYED_FACTOR = 3
"""A value under a key takes a fraction of the tokens of one in its sentence."""
_ARGUMENT_FACTOR = 1.5
_MIN_PROSE_SCORE = 0.45


def add_values(draft: DigestDraft) -> None:
    """Add the values that no entry holds yet, ranked by kind, recency, repeats and author."""
    if draft.available_tokens <= 0:
        return
    ranked_values, source_rows = _rank_values(draft)
    taken_rows = set(draft.entries)
    actions = {row: action for action in draft.actions for row in (action.row, action.result_row) if row is not None}
    packer = _ValuePacker(draft)
    for value in ranked_values:
        if packer.rejected_count >= _MAX_REJECTIONS:
            break
        row = next((row for row in source_rows[value] if row not in taken_rows), None)
        if row is not None and not (row in actions and actions[row].result_row in taken_rows):
            packer.add_value(value, row, actions.get(row))
    packer.write_entries()


class _ValuePacker:
    """Sums sizes piece by piece, since counting a whole entry again for each of its values takes quadratic time."""

    def __init__(self, draft: DigestDraft) -> None:
        self.rejected_count = 0
        self._draft = draft
        self._known_text = "\n".join([*draft.entries.values(), *draft.following.texts])
        self._quotes: dict[int, Quote] = {}
        self._unwritten_quotes: dict[int, Quote] = {}
        self._available_tokens = draft.available_tokens

    def add_value(self, value: str, row: int, action: Action | None) -> None:
        """Quote `value` from `row`, which is a message, or the call or the result of `action`."""
        if value in self._known_text:
            return
        draft = self._draft
        entry_row = action.row if action else row
        if entry_row not in self._quotes:
            self._quotes[entry_row] = create_quote(draft, row, action)
        quote = self._quotes[entry_row]
        has_entry = entry_row in self._unwritten_quotes or entry_row in draft.entries
        pieces = [] if has_entry else [quote.format_entry()]
        if not (pieces and value in pieces[0]):
            piece = quote.find_piece(value)
            if piece is None:
                return
            pieces.append(piece)
        token_count = sum(map(draft.count_entry, pieces))
        if token_count > self._available_tokens:
            self.write_entries()  # The sum of the pieces overestimates the entries.
        if token_count > self._available_tokens:
            self.rejected_count += 1
            return
        self._available_tokens -= token_count
        self._known_text += "\n".join(["", *pieces])
        self._unwritten_quotes[entry_row] = quote
        quote.add_value(value)

    def write_entries(self) -> None:
        for entry_row, quote in self._unwritten_quotes.items():
            self._draft.add_entry(entry_row, quote.format_entry())
        self._unwritten_quotes.clear()
        self._available_tokens = self._draft.available_tokens


def _rank_values(draft: DigestDraft) -> tuple[list[str], dict[str, list[int]]]:
    """Return the values, best first, and for each the rows that hold it, those that quote it most briefly first."""
    transcript = draft.transcript
    scores = defaultdict[str, float](float)
    source_rows = defaultdict[str, list[int]](list)
    skipped_rows = {
        row
        for action in draft.actions
        if action.shape.edits or action.shape.is_read or action.shape.plan
        for row in (action.row, action.result_row)
    }
    # A sentence from the reasoning that precedes a call means nothing by itself.
    skipped_rows |= {action.row - 1 for action in draft.actions if transcript.authors[action.row - 1] == "assistant"}
    keyed_rows = set()
    recency = 1.0
    unread_characters = {
        kind: max(rate * draft.available_tokens, _MIN_READ_CHARACTERS)
        for kind, rate in _READ_CHARACTERS_PER_TOKEN.items()
    }
    for row in reversed(range(len(transcript.texts))):
        author, text = transcript.authors[row], transcript.texts[row]
        if row in skipped_rows or (author == "tool" and len(scores) > _CANDIDATES_PER_TOKEN * draft.available_tokens):
            continue
        kind = "json" if author == "tool" and text.startswith(("{", "[")) else author
        if unread_characters[kind] < 0:
            continue
        text = text[: _MAX_JSON_CHARACTERS if text.startswith(("{", "[")) else _MAX_TEXT_CHARACTERS]
        unread_characters[kind] -= len(text)
        if author in ("call", "tool"):
            values = entities_in_data[text]
        else:
            values = tuple(value for value in find_in_prose(text) if score_entity(value) >= _MIN_PROSE_SCORE)
        if values:
            weight = _AUTHOR_WEIGHTS[author] * (recency + _MIN_RECENCY) / (1 + len(values) / _LISTING_SIZE)
            for value in values:
                scores[value] += weight
                source_rows[value].append(row)
            recency *= 0.5 ** (1 / _HALF_LIFE_TEXTS)
            if author == "tool" and keys_by_value[text]:
                keyed_rows.add(row)

    argument_like = _find_argument_like_values(draft, keyed_rows)
    ranks = {}
    for value, score in scores.items():
        source_rows[value].sort(key=lambda row: row not in keyed_rows)
        ranks[value] = score_entity(value) * score**_MENTIONS_EXPONENT
        if source_rows[value][0] in keyed_rows:
            ranks[value] *= _KEYED_FACTOR * (_ARGUMENT_FACTOR if value in argument_like else 1)
    return sorted(ranks, key=ranks.__getitem__, reverse=True), source_rows


def _find_argument_like_values(draft: DigestDraft, keyed_rows: set[int]) -> set[str]:
    """Return the values in results that share their key with one that the agent has passed to a tool."""
    passed_values: set[str] = set()
    passed_keys: set[str] = set()
    for transcript in (draft.transcript, draft.following):
        for author, text in zip(transcript.authors, transcript.texts, strict=True):
            if author == "call" and keyed_rows:
                passed_values.update(keys_by_value[text])
                passed_keys.update(map(_remove_parent, keys_by_value[text].values()))
    pairs = [pair for row in keyed_rows for pair in keys_by_value[draft.transcript.texts[row]].items()]
    passed_keys.update(_remove_parent(key) for value, key in pairs if value in passed_values)
    return {value for value, key in pairs if _remove_parent(key) in passed_keys}


def _remove_parent(key: str) -> str:
    return key.rpartition(".")[2]
