"""The record of one cut."""

from dataclasses import dataclass
from typing import Any, Literal

NON_INPUT_SECTIONS = ("output", "model")
"""The sections of the cuts that change the output limit or the choice of model, and remove no input."""


@dataclass(frozen=True, slots=True)
class Cut:
    """One item that was removed or reduced. It holds no prompt text, so it is safe to log."""

    section: str
    place: str
    """Where it was: `messages[2:14]`, a tool's name, a document's id."""
    action: Literal["dropped", "shortened", "deferred", "lowered", "replaced"]
    before: int
    after: int
    """Its tokens before and after."""
    reason: str
    messages: range = range(0)
    """The indexes of the messages that it covers, if any."""

    def to_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("section", "place", "action", "before", "after", "reason")}
        return values | {"messages": [self.messages.start, self.messages.stop] if self.messages else None}
