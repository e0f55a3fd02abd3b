"""Format-neutral changes to a request. `ParsedRequest.apply_edits` writes them in the request's format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from windowfit.messages import Role, Tool

PARAGRAPH_SEPARATOR = "\n\n"


class NewMessage(NamedTuple):
    """A text message to insert."""

    role: Role
    text: str


@dataclass(slots=True)
class Edits:
    """The differences between the request to send and the original. Every index refers to the original."""

    messages: Sequence[int | NewMessage] | None = None
    """The messages to send, in order. If None, the messages are unchanged and the next five fields are ignored."""
    text_before: dict[int, str] = field(default_factory=dict)
    """Text to insert before the content of a message."""
    text_after: dict[int, str] = field(default_factory=dict)
    """Text to append to the content of a message."""
    text_replacements: dict[int, dict[str, str]] = field(default_factory=dict)
    """For each message, a mapping from the text of a part to its replacement."""
    attachment_texts: dict[int, dict[int, str | None]] = field(default_factory=dict)
    """For each message, the new text of an `Attachment` by its block index, or None to remove the block."""
    first_volatile_index: int | None = None
    """The first message that will differ on the next turn. The cacheable prefix ends before it."""
    tools: Mapping[int, Tool] | None = None
    """The tools to send, or None if they are unchanged."""
    instructions: tuple[str, str] = ("", "")
    """Text to insert before and after the instructions."""
    instruction_replacements: dict[str, str] = field(default_factory=dict)
    """A mapping from a text of `Prompt.instructions` to its replacement."""
    outlets: Mapping[str, str] = field(default_factory=dict)
    """A mapping from a placeholder in the instructions to its replacement."""
    output_limit: int | None = None
    model: str | None = None

    @property
    def has_text_edits(self) -> bool:
        """Whether a text of the original is replaced."""
        return bool(self.text_replacements or self.attachment_texts or self.instruction_replacements or self.outlets)

    def add_text_edits(self, other: Edits) -> None:
        """Add the replacements of `other`, which concern other texts of the same request."""
        for index, replacements in other.text_replacements.items():
            self.text_replacements.setdefault(index, {}).update(replacements)
        self.attachment_texts |= other.attachment_texts
        self.instruction_replacements |= other.instruction_replacements
