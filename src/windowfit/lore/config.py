"""The lore configuration of one chat: its books, its settings and its state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field, InstanceOf

from windowfit.errors import InvalidSetting, suggest_name
from windowfit.flow import Flow, arun_flow, run_flow
from windowfit.lore.activation import PreparedLore
from windowfit.lore.active import Active
from windowfit.lore.book import Book, make_ids_unique
from windowfit.lore.budgets import LoreConstraints
from windowfit.lore.candidates import ChatBook
from windowfit.lore.conversation import InputMessage, ScanConversation
from windowfit.lore.fields import NonNegativeInt, escape_for_display, format_path, validate_as, validate_fields
from windowfit.lore.keys import KeyMatcher
from windowfit.lore.macros import build_time_macros
from windowfit.lore.modes import Mode
from windowfit.lore.scan import EntryScanner
from windowfit.lore.state import BookState, State

type CountTokens = Callable[[str], int]
type _EntryId = Annotated[str, Field(coerce_numbers_to_str=True)]

_MAX_LOCATION_ENTRIES = 100


@dataclass(frozen=True, slots=True)
class Lore:
    """The books and settings for one reply. A budget of 0 is no limit. An invalid field raises `InvalidSetting`.

    Construction is cheap: create one for each reply, with the `state` of the previous reply.
    """

    books: Annotated[Sequence[Book], validate_as(tuple[InstanceOf[Book], ...])]
    _: KW_ONLY
    chat_budget: NonNegativeInt = 8192
    location: Annotated[Sequence[str | tuple[str, str]], validate_as(tuple[_EntryId | tuple[str, _EntryId], ...])] = ()
    """The entries of the current location, each as `entry_id` or `(book_id, entry_id)`."""
    location_budget: NonNegativeInt = 2048
    user: str = "User"
    char: str = ""
    """Defaults to the first non-empty `Book.character`."""
    macros: Mapping[str, str] = field(default_factory=dict)
    """Additional macros with constant values, such as a card's `description`."""
    now: datetime | None = None
    """The value of the date and time macros. The system clock is never read: with None, they are not expanded."""
    state: InstanceOf[State] | None = None
    seed: int | str = 0
    placement: Literal["cached", "authored"] = "cached"
    """In `fit`, `cached` moves the entries that are not constant from around the instructions to the question."""
    mode: InstanceOf[Mode] | None = None

    def __post_init__(self) -> None:
        validate_fields(self, InvalidSetting, lambda path: f"Lore's {format_path(path)}")
        if self.mode and self.mode.books:
            known_names = [name for book in self.books for name in dict.fromkeys((book.id, book.name)) if name]
            for name in self.mode.books:
                if name not in known_names:
                    raise InvalidSetting(f"The mode's book {name!r} is unknown. {suggest_name(name, known_names)}")

    def activate(self, messages: Iterable[InputMessage], count: CountTokens | None = None) -> Active:
        """Return the lore for the reply to `messages`. `count` returns a text's token count, by default in o200k."""
        return run_flow(self.prepare_activation(messages, count)).activate_entries(LoreConstraints())

    async def aactivate(self, messages: Iterable[InputMessage], count: CountTokens | None = None) -> Active:
        """Return the same as `activate`, and await the model of `mode` if it is asynchronous."""
        return (await arun_flow(self.prepare_activation(messages, count))).activate_entries(LoreConstraints())

    def prepare_activation(
        self, messages: Iterable[InputMessage], count: CountTokens | None = None
    ) -> Flow[PreparedLore]:
        """Run the steps that do not depend on the available tokens. They include every model call."""
        conversation = ScanConversation(messages)
        state = (self.state or State()).get_initial_state(conversation.fingerprint)
        book_ids = make_ids_unique(book.id for book in self.books)
        chat_books = [
            ChatBook(
                book,
                book_index=book_index,
                book_id=book_id,
                state=state.books.get(book_id) or BookState(),
                message_count=len(conversation.turns),
            )
            for book_index, (book_id, book) in enumerate(zip(book_ids, self.books, strict=True))
            if book.enabled
        ]
        macros = self.build_constant_macros()
        notes = [f"{chat_book.label}: {note}" for chat_book in chat_books for note in chat_book.book.notes]
        prepared = PreparedLore(
            chat_books=chat_books,
            scanner=EntryScanner(conversation, KeyMatcher(macros["user"], macros["char"]), self.seed),
            state=state,
            fingerprint=conversation.fingerprint,
            macros=macros,
            count_tokens=count or get_default_count_function(),
            chat_budget=self.chat_budget,
            location=self._resolve_location(chat_books, notes),
            location_budget=self.location_budget,
            mode_selections={},
            notes=notes,
        )
        if self.mode and conversation.question:
            yield from self.mode.select_entries(prepared, conversation)
        return prepared

    def build_constant_macros(self) -> dict[str, str]:
        """Return the values of the date and time macros, `user`, `char` and `macros`, by name."""
        char = self.char or next((book.character for book in self.books if book.character), "Character")
        time_macros = build_time_macros(self.now) if self.now else {}
        return {**time_macros, "user": self.user, "char": char, **self.macros}

    def _resolve_location(self, chat_books: list[ChatBook], notes: list[str]) -> list[tuple[ChatBook, int]]:
        """Return the book and the entry index of each entry in `location`. Report the missing ones in `notes`."""
        references = list(dict.fromkeys(self.location))
        if len(references) > _MAX_LOCATION_ENTRIES:
            notes.append(
                f"Only the first {_MAX_LOCATION_ENTRIES} of the location's {len(references):,} entries were tried."
            )
        resolved = []
        for reference in references[:_MAX_LOCATION_ENTRIES]:
            book_id, entry_id = (None, reference) if isinstance(reference, str) else reference
            matches = [
                (chat_book, chat_book.index.indexes_by_id[entry_id])
                for chat_book in chat_books
                if book_id in (None, chat_book.id) and entry_id in chat_book.index.indexes_by_id
            ]
            if len(matches) > 1:
                pairs = " or ".join(repr((chat_book.id, entry_id)) for chat_book, _ in matches)
                raise InvalidSetting(f"The location's entry {entry_id!r} is in more than one book. Pass it as {pairs}.")
            if not matches:
                notes.append(f"The location's entry {escape_for_display(entry_id)} is in no book, or is turned off.")
            resolved += matches
        return list(dict.fromkeys(resolved))


def get_default_count_function() -> CountTokens:
    """Return the function that counts tokens when the caller passes none: the upper bound in o200k."""
    from windowfit.counting import get_token_counter
    from windowfit.messages import DEFAULT_API

    return get_token_counter("gpt-4o", DEFAULT_API).count_upper_bound
