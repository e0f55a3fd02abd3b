"""The variables and timers that persist from one reply to the next. The field names are stored JSON keys."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from pydantic import Field

from windowfit.errors import InvalidInput
from windowfit.lore.fields import NonNegativeInt, format_path, validate_as, validate_fields

type _Variables = Annotated[
    Mapping[str, str], validate_as(dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]])
]


@dataclass(frozen=True, slots=True)
class BookState:
    """The timers of one book, by entry id. Only running timers are stored, so the size does not grow with the book."""

    replies: NonNegativeInt = 0
    """The number of replies so far, which `Entry.delay` is compared with."""
    sticky: Mapping[str, NonNegativeInt] = field(default_factory=dict)
    cooldown: Mapping[str, NonNegativeInt] = field(default_factory=dict)
    uses: Mapping[str, NonNegativeInt] = field(default_factory=dict)
    """The number of activations of each `ephemeral` entry."""
    losing: NonNegativeInt = 0
    """The number of consecutive replies in which a limit skipped entries of the book."""


@dataclass(frozen=True, slots=True)
class State:
    """The state after one reply. Pass it to the next reply. `to_dict` and `from_dict` convert it to and from JSON."""

    variables: _Variables = field(default_factory=dict)
    books: Mapping[str, BookState] = field(default_factory=dict)
    reply: str = ""
    """The fingerprint of the conversation that produced this state."""
    earlier: Mapping[str, Any] | None = field(default=None, repr=False)
    """The serialised state before that reply. A repeat of the same conversation starts from it."""

    def __post_init__(self) -> None:
        validate_fields(self, InvalidInput, lambda path: f"The lore state's {format_path(path)}")

    def to_dict(self) -> dict[str, Any]:
        """Return the state as JSON values."""
        books = {
            book_id: {
                "replies": book.replies,
                "sticky": dict(book.sticky),
                "cooldown": dict(book.cooldown),
                "uses": dict(book.uses),
                "losing": book.losing,
            }
            for book_id, book in self.books.items()
        }
        return {"variables": dict(self.variables), "books": books, "reply": self.reply, "earlier": self.earlier}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> State:
        """Return the state that `to_dict` serialised as `saved`. Raise `InvalidInput` if `saved` is malformed."""
        if not isinstance(saved, Mapping) or saved.keys() - {state_field.name for state_field in fields(cls)}:
            raise InvalidInput(
                'The value is not a lore state. Pass the result of `State.to_dict`, or {"variables": {...}}.'
            )
        return cls(**saved)

    def get_initial_state(self, fingerprint: str) -> State:
        """Return the state that the reply to the conversation `fingerprint` starts from.

        A regenerated reply starts from `earlier`, so that no timer advances twice.
        """
        if fingerprint == self.reply and self.earlier is not None:
            return State.from_dict(self.earlier)
        return self

    def build_next_state(self, fingerprint: str, variables: Mapping[str, str], books: Mapping[str, BookState]) -> State:
        """Return the state after the reply to `fingerprint`. A book that is not in `books` keeps its timers."""
        return State(
            variables=variables,
            books={**self.books, **books},
            reply=fingerprint,
            earlier=self.to_dict() | {"earlier": None},
        )
