"""The result of an activation, the Active Context: the included and the skipped entries, with reasons."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from windowfit.lore.entry import EntryRole, Position, format_entry_label
from windowfit.lore.fields import SHORT_NAME_CHARS, escape_for_display
from windowfit.lore.state import State

type ActivationSource = Literal["constant", "keys", "sticky", "location", "recursion", "retrieval", "router", "summary"]
type SkipReason = Literal["lorebook", "chat", "both", "location", "entry_limit", "group"]

_REASON_DESCRIPTIONS: dict[SkipReason, str] = {
    "lorebook": "lorebook budget",
    "chat": "chat budget",
    "both": "lorebook and chat budgets",
    "location": "current-location context cap",
    "entry_limit": "entry limit",
    "group": "another entry of its group was drawn",
}


@dataclass(slots=True)
class EntryMatch:
    """An entry that was triggered."""

    id: str
    name: str
    book: str
    """The id of the entry's book."""
    book_name: str
    source: ActivationSource
    keys: tuple[str, ...]
    """The primary keys that matched."""
    tokens: int


@dataclass(slots=True)
class Included(EntryMatch):
    """An entry that is added to the prompt. `text` is its content with the macros expanded."""

    text: str
    position: Position
    depth: int
    role: EntryRole
    outlet_name: str


@dataclass(slots=True)
class Skipped(EntryMatch):
    """An entry that was triggered and rejected, with the budgets and their usage at the time of the rejection.

    If `reason` is `location`, `chat_budget` and `chat_used` describe the location budget.
    """

    reason: SkipReason
    book_budget: int = 0
    book_used: int = 0
    chat_budget: int = 0
    chat_used: int = 0
    window: bool = False
    """Whether `chat_budget` is the number of tokens available in the request's window, which was the lower limit."""

    @property
    def cause(self) -> str:
        """The description of `reason` that reports show."""
        description = _REASON_DESCRIPTIONS[self.reason]
        return f"{description}, lowered to the room in the window" if self.window else description


@dataclass(frozen=True, slots=True)
class Active:
    """The lore of one reply. `str()` returns the Active Context as plain text."""

    included: list[Included]
    """In prompt order."""
    skipped: list[Skipped]
    state: State
    """The state for the next reply. If it is discarded, the activation has no effect."""
    notes: list[str]

    @property
    def tokens(self) -> int:
        """The total token count of the included entries."""
        return sum(entry.tokens for entry in self.included)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON values. They contain entry texts and variables, so do not log them."""
        return {
            "tokens": self.tokens,
            "included": [_serialize_match(entry) for entry in self.included],
            "skipped": [_serialize_match(entry) for entry in self.skipped],
            "notes": list(self.notes),
            "state": self.state.to_dict(),
        }

    def __str__(self) -> str:
        subject = "1 lore entry is" if len(self.included) == 1 else f"{len(self.included):,} lore entries are"
        sections = [
            _format_budget_skips([skip for skip in self.skipped if _get_exceeded_budgets(skip)]),
            [f"{subject} active, in {self.tokens:,} tokens.", *map(_format_match, self.included)],
            _format_rule_skips([skip for skip in self.skipped if not _get_exceeded_budgets(skip)]),
            self.notes,
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)


class _ExceededBudget(NamedTuple):
    name: str
    used_tokens: int
    max_tokens: int
    hint: str


def _get_exceeded_budgets(skip: Skipped) -> list[_ExceededBudget]:
    """Return the token budgets that rejected `skip`. The list is empty if another rule rejected it."""
    budgets = []
    if skip.reason in ("lorebook", "both"):
        name = f"budget of {escape_for_display(skip.book_name or skip.book)}"
        hint = "Raise the book's `token_budget` (`tokenBudget` in a Marinara file)."
        budgets.append(_ExceededBudget(name, skip.book_used, skip.book_budget, hint))
    if skip.window:
        name = "room that the window leaves for lore"
        hint = "Raise the window or the lore section's `min`."
    elif skip.reason in ("chat", "both"):
        name = _REASON_DESCRIPTIONS["chat"]
        hint = "Raise `chat_budget`."
    elif skip.reason == "location":
        name = _REASON_DESCRIPTIONS["location"]
        hint = "Raise `location_budget`."
    else:
        return budgets
    return [*budgets, _ExceededBudget(name, skip.chat_used, skip.chat_budget, hint)]


def _serialize_match(entry: EntryMatch) -> dict[str, Any]:
    return asdict(entry) | {"keys": list(entry.keys)}


def _format_match(entry: EntryMatch) -> str:
    keys = ", ".join(escape_for_display(key, SHORT_NAME_CHARS) for key in entry.keys)
    trigger: str
    if not keys:
        trigger = entry.source
    elif entry.source == "keys":
        trigger = f"keys: {keys}"
    else:
        trigger = f"{entry.source}, keys: {keys}"
    book_label = escape_for_display(entry.book_name or entry.book)
    return f"  {format_entry_label(entry.id, entry.name)} | {book_label} | {trigger} | {entry.tokens:,} tokens"


def _format_budget_skips(skips: list[Skipped]) -> list[str]:
    if not skips:
        return []
    entry_count = len({(skip.book, skip.id) for skip in skips})
    hints = []
    rows = []
    for skip in skips:
        budgets = _get_exceeded_budgets(skip)
        hints += [f"The {budget.name} is {budget.max_tokens:,} tokens. {budget.hint}" for budget in budgets]
        usage = " and ".join(f"{budget.used_tokens:,} of {budget.max_tokens:,}" for budget in budgets)
        rows.append(f"{_format_match(skip)} | {usage} used | {skip.cause}")
    return [f"{_format_skip_subject(entry_count)} skipped by token budget.", *dict.fromkeys(hints), *rows]


def _format_rule_skips(skips: list[Skipped]) -> list[str]:
    if not skips:
        return []
    heading = f"{_format_skip_subject(len(skips))} left out by another rule."
    if any(skip.reason == "entry_limit" for skip in skips):
        heading += " A book's `entry_limit` sets how many entries it may add."
    return [heading, *(f"{_format_match(skip)} | {skip.cause}" for skip in skips)]


def _format_skip_subject(entry_count: int) -> str:
    return "1 matching lore entry was" if entry_count == 1 else f"{entry_count:,} matching lore entries were"
