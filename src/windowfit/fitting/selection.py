"""The values that section policies return, and the plan that combines them.

They are not frozen, which would add a tenth to the time of a small fit. Treat them as immutable.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

from windowfit.fitting.conversation.turns import Replacements
from windowfit.fitting.cuts import Cut
from windowfit.formats.edits import Edits
from windowfit.messages import Tool

if TYPE_CHECKING:
    from windowfit.lore import Active

type Position = Literal[
    "before_instructions",
    "after_instructions",
    "outlet",
    "history_start",
    "before_message",
    "after_message",
    "depth",
    "question",
]


@dataclass(slots=True)
class TextBlock:
    """A text that a section adds to the request."""

    section: str
    position: Position
    text: str
    depth: int = 0
    """For the position `depth`: the number of messages from the end."""
    message_index: int = 0
    """For the positions `before_message` and `after_message`: the message that the text joins."""
    placeholder: str = ""
    """For the position `outlet`: the text in the instructions that this one replaces."""


@dataclass(slots=True)
class ExchangeBlock:
    """Pairs of a user message and an assistant message that a section inserts after the instructions."""

    section: str
    pairs: Sequence[tuple[str, str]]
    token_count: int


@dataclass(slots=True)
class SummaryState:
    """The rolling summary's value, and what the summariser has used in this fit."""

    value: Any
    token_count: int = 0
    cost: Decimal | None = Decimal(0)


@dataclass(slots=True)
class Selection:
    """What one policy sends. A field that does not concern the policy keeps its default."""

    token_count: int
    """All that the selection takes, with the section's protected tokens."""
    get_cuts: Callable[[], Sequence[Cut]] = tuple
    """Called on demand, since describing a cut requires counting the omitted text."""
    blocks: Sequence[TextBlock | ExchangeBlock] = ()
    tools: Mapping[int, Tool] | None = None
    """The tool definitions to send, by index, if they differ from the request's."""
    cut_turn: int = 0
    """The turns before this one are dropped unless they are pinned."""
    retained_turns: Sequence[int] = ()
    """Turns that are sent although they precede `cut_turn`."""
    replacements: Replacements = field(default_factory=dict)
    region_edits: Edits | None = None
    """The new texts of the documents in the request's own messages."""
    added_texts: Sequence[AddedText] = ()
    """The tokens of the section that are inside the request's own messages."""
    notes: Sequence[str] = ()
    lore: Active | None = None
    summary: SummaryState | None = None


@dataclass(slots=True)
class AddedText:
    """Tokens that `section` added to a message which the counter attributes to `host_section`."""

    section: str
    host_section: str
    token_count: int


@dataclass(slots=True)
class FitPlan:
    """The edits of one attempt, and the selections behind them. The default plan changes nothing."""

    edits: Edits = field(default_factory=Edits)
    added_texts: Sequence[AddedText] = ()
    selections: Sequence[Selection] = ()
    is_minimal: bool = False
    """Whether no tokens were available for content that may be cut, so that a smaller plan does not exist."""
