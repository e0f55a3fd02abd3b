"""The endpoints of the Lorebooks page. Each request includes its books and edits, so any server can handle it."""

import json
import re
from dataclasses import asdict, replace
from typing import Any

from pydantic import Base64Bytes, Field

from windowfit import lore
from windowfit.cache import MemoizingCache, get_deep_size
from windowfit.dashboard.endpoints import Form
from windowfit.lore.activation import MODE_ADVICE
from windowfit.lore.config import get_default_count_function

_EXCERPT_LENGTH = 240
_MAX_BOOK_COUNT = 100
_MAX_FILE_NAME_LENGTH = 255
_ENTRY_OVERHEAD_BYTES = 2000
"""The approximate size of an entry and of its share of the index, without its text."""
_BUDGET_SKIP_REASONS = ("lorebook", "chat", "both")
_FILE_SUFFIX_PATTERN = re.compile(r"(\.(json|marinara|lorebook|png|charx))+$", re.IGNORECASE)
_LARGE_BOOK_ADVICE = "Narrow their keys or shorten them, or raise the limit that skips them."


class BookLimitsForm(Form):
    token_budget: int
    entry_limit: int
    recursive_scanning: bool
    max_recursion_depth: int


class BookForm(Form):
    file: Base64Bytes
    """The content of the file. The page never sends a path."""
    file_name: str = Field("", max_length=_MAX_FILE_NAME_LENGTH)
    """Without its suffixes, it names a book that has no name."""
    limits: BookLimitsForm | None = None
    flipped: tuple[str, ...] = ()
    """The ids of the entries whose `prevent_recursion` is the inverse of the file's."""


class OpenBookForm(Form):
    book: BookForm


class ActivationForm(Form):
    books: list[BookForm] = Field(max_length=_MAX_BOOK_COUNT)
    message: str
    chat_budget: int


def _load_named_book(form: BookForm) -> lore.Book:
    book = lore.load(form.file)
    if book.name:
        return book
    has_default_id = book.id == lore.Book().id
    return replace(book, name=_FILE_SUFFIX_PATTERN.sub("", form.file_name), id="" if has_default_id else book.id)


def _load_edited_book(form: BookForm) -> lore.Book:
    if form.limits is None and not form.flipped:
        return _load_named_book(form)
    book = _books[BookForm.model_construct(file=form.file, file_name=form.file_name)]
    flipped_ids = set(form.flipped)
    entries = [
        replace(entry, prevent_recursion=not entry.prevent_recursion) if entry.id in flipped_ids else entry
        for entry in book.entries
    ]
    return replace(book, entries=entries, **dict(form.limits or ()))


def _get_book_size(form: BookForm, book: lore.Book) -> int:
    entry_bytes = sum(_ENTRY_OVERHEAD_BYTES + get_deep_size(entry.content) for entry in book.entries)
    return len(form.file) + get_deep_size(form.flipped) + entry_bytes


# A book is indexed on first use, and the page sends a request for each keystroke.
_books: MemoizingCache[BookForm, lore.Book] = MemoizingCache(_load_edited_book, _get_book_size)


def describe_book(form: OpenBookForm) -> dict[str, Any]:
    """Return the name, limits and entries of the book."""
    book = _books[form.book]
    count_tokens = get_default_count_function()
    entries = [
        {
            "id": entry.id,
            "name": entry.name,
            "keys": entry.keys,
            "constant": entry.constant,
            "enabled": entry.enabled,
            "recursion": not entry.prevent_recursion,
            "tokens": count_tokens(entry.content),
            "excerpt": entry.content[:_EXCERPT_LENGTH],
        }
        for entry in book.entries
    ]
    limits = {name: getattr(book, name) for name in BookLimitsForm.model_fields}
    return {
        "name": book.name or book.id,
        "warning": _describe_inactive_book(book),
        "limits": limits,
        "entries": entries,
    }


def _describe_inactive_book(book: lore.Book) -> str | None:
    """Return why no message can activate any entry of `book`, or None."""
    if not book.entries:
        return "This character card has no lorebook entries." if book.character else "This book has no entries."
    if not book.enabled:
        return "This book is disabled in its file, so none of its entries activates."
    if not book.index.entries:
        return "Every entry of this book is disabled in its file."
    return None


def preview_activation(form: ActivationForm) -> dict[str, Any]:
    """Return the entries that `form.message` activates in a new chat, and those that are skipped."""
    chat_lore = lore.Lore([_books[book] for book in form.books], chat_budget=form.chat_budget)
    activation = chat_lore.activate([{"role": "user", "content": form.message}])
    is_over_budget = any(skip.reason in _BUDGET_SKIP_REASONS for skip in activation.skipped)
    return activation.to_dict() | {
        "notice": str(activation).partition("\n")[0] if is_over_budget else None,
        "notes": [note.replace(MODE_ADVICE, _LARGE_BOOK_ADVICE) for note in activation.notes],
        "skipped": [asdict(skip) | {"cause": skip.cause} for skip in activation.skipped],
    }


def export_book(form: BookForm) -> dict[str, Any]:
    """Return the edited book as JSON text, because a browser would round large integers in its unknown fields."""
    return {"text": json.dumps(lore.to_marinara(_books[form]), indent=2) + "\n"}
