"""Activates the lore entries of a request, and assigns their texts to positions in it.

    placed = yield from place_lore(lore, prompt, available_tokens, counter)
    placed = placed.fit_within(fewer_tokens)

Only `place_lore` can send a request to a model. `fit_within` is not a flow, and can be called any number of times.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import dropwhile

from windowfit.counting import TokenCounter
from windowfit.fitting.cuts import Cut
from windowfit.fitting.text.markup import escape_markup, wrap_lines
from windowfit.flow import Flow
from windowfit.lore import Active, Lore
from windowfit.lore.activation import PreparedLore
from windowfit.lore.budgets import SEPARATOR_TOKENS, LoreConstraints
from windowfit.messages import Prompt, Role

_OUTLET = re.compile(r"\{\{outlet::([^{}]*)\}\}", re.IGNORECASE)
"""Matches an outlet in the instructions. Its group is the key into `PlacedLore.outlets`."""

_MESSAGE_OVERHEAD_TOKENS = 4
_ENTRY_SEPARATOR = "\n\n"


@dataclass(frozen=True, slots=True)
class PlacedLore:
    """The lore text for each position, or "" for a position without entries."""

    active: Active
    tokens: int
    """The tokens of all texts, with their wrappers and separators."""
    cuts: list[Cut]
    before_instructions: str
    """The text before the instructions."""
    after_instructions: str
    """The text after the instructions."""
    beside_question: str
    """A `<lore>` block for the message that holds the question."""
    depth_messages: list[tuple[int, Role, str]]
    """(messages from the end, role, text), deepest first. Each text is unwrapped, but counted as `wrap_lore(text)`."""
    outlets: dict[str, str]
    """The text, which may be empty, of every outlet in the instructions."""
    _placer: _LorePlacer = field(repr=False, compare=False)

    def fit_within(self, available_tokens: int | None, counter: TokenCounter | None = None) -> PlacedLore:
        """Return the lore of the same request for `available_tokens`. `counter` recounts for a fallback model."""
        placer = self._placer
        if counter:
            placer = replace(placer, scan=replace(placer.scan, count_tokens=counter.count_upper_bound))
        return placer.place_entries(available_tokens)


def place_lore(lore: Lore, prompt: Prompt, available_tokens: int | None, counter: TokenCounter) -> Flow[PlacedLore]:
    """Scan the uncut conversation of `prompt`, and place the lore that fits in `available_tokens`. None is no limit."""
    # Leading system messages are the instructions, which other formats keep outside the conversation.
    conversation = dropwhile(lambda message: message.role == "system", prompt.messages)
    scan = yield from lore.prepare_activation(conversation, counter.count_upper_bound)
    system_texts = [
        part
        for message in prompt.messages
        if message.role == "system"
        for part in message.parts
        if isinstance(part, str)
    ]
    outlet_names = [name for text in (*prompt.instructions, *system_texts) for name in _OUTLET.findall(text)]
    stable_entries = None
    if lore.placement == "cached" and any(message.role == "user" for message in prompt.messages):
        stable_entries = {
            (book.id, book.index.entries[entry_index].id)
            for book in scan.chat_books
            for entry_index in book.index.constant_indexes
        }
    return _LorePlacer(scan, outlet_names, stable_entries).place_entries(available_tokens)


def wrap_lore(text: str) -> str:
    """Return `text` as the `<lore>` block of a user message."""
    return wrap_lines("lore", [escape_markup(text)])


@dataclass(frozen=True, slots=True)
class _LorePlacer:
    scan: PreparedLore
    outlet_names: list[str]
    """One name for each occurrence of an outlet, as it is written in the instructions."""
    stable_entries: set[tuple[str, str]] | None
    """The (book id, entry id) of the entries that stay next to the instructions, or None if all do."""

    def place_entries(self, available_tokens: int | None) -> PlacedLore:
        if available_tokens is not None:
            available_tokens = max(available_tokens, 0)
        limit = LoreConstraints(
            available_tokens=available_tokens, outlets=frozenset(name.strip() for name in self.outlet_names)
        )
        while True:
            placed = self._assign_positions(self.scan.activate_entries(limit))
            if available_tokens is None or placed.tokens <= available_tokens:
                return placed
            # The wrappers depend on the included entries. Reserve their share and activate again from the start, so
            # that a dropped entry has no side effects.
            entry_tokens = placed.active.tokens + SEPARATOR_TOKENS * len(placed.active.included)
            limit = replace(limit, wrapper_tokens=available_tokens - entry_tokens * available_tokens // placed.tokens)

    def _assign_positions(self, active: Active) -> PlacedLore:
        texts_by_position: dict[str, list[str]] = {"before": [], "after": [], "question": []}
        texts_by_depth: dict[tuple[int, Role], list[str]] = {}
        texts_by_outlet: dict[str, list[str]] = {name.strip(): [] for name in self.outlet_names}
        # The sort is stable. Among the entries that move to the question, those with position "before" stay first.
        for entry in sorted(active.included, key=lambda entry: entry.position != "before"):
            is_stable = self.stable_entries is None or (entry.book, entry.id) in self.stable_entries
            if entry.position == "depth":
                texts_by_depth.setdefault((entry.depth, entry.role), []).append(entry.text)
            elif entry.position == "outlet":
                texts_by_outlet[entry.outlet_name].append(entry.text)
            # A model wrote a summary from the user's text, so a summary never joins the instructions.
            elif is_stable and entry.source != "summary":
                texts_by_position[entry.position].append(entry.text)
            else:
                texts_by_position["question"].append(entry.text)

        before = _ENTRY_SEPARATOR.join(texts_by_position["before"])
        after = _ENTRY_SEPARATOR.join(texts_by_position["after"])
        question_texts = texts_by_position["question"]
        beside_question = wrap_lore(_ENTRY_SEPARATOR.join(question_texts)) if question_texts else ""
        depth_messages = [
            (depth, role, _ENTRY_SEPARATOR.join(texts)) for (depth, role), texts in texts_by_depth.items()
        ]
        depth_messages.sort(key=_get_depth, reverse=True)
        outlets = {name: _ENTRY_SEPARATOR.join(texts_by_outlet[name.strip()]) for name in self.outlet_names}

        count_tokens = self.scan.count_tokens
        inline_texts = (before, after, beside_question, *[outlets[name] for name in self.outlet_names])
        tokens = sum(count_tokens(text) + SEPARATOR_TOKENS for text in inline_texts if text)
        tokens += sum(count_tokens(wrap_lore(text)) + _MESSAGE_OVERHEAD_TOKENS for _, _, text in depth_messages)
        cuts = [
            Cut("lore", f"{skipped.book}/{skipped.id}", "dropped", skipped.tokens, 0, skipped.cause)
            for skipped in active.skipped
        ]
        return PlacedLore(
            active=active,
            tokens=tokens,
            cuts=cuts,
            before_instructions=before,
            after_instructions=after,
            beside_question=beside_question,
            depth_messages=depth_messages,
            outlets=outlets,
            _placer=self,
        )


def _get_depth(message: tuple[int, Role, str]) -> int:
    depth, _, _ = message
    return depth
