"""The budgets of imported books, and entries that are exempt from them."""

import pytest

from windowfit import Budget, fit, lore

LONG_TEXT = "The tide turns at dusk. " * 500
MESSAGES = [{"role": "user", "content": "Tell me about the tide."}]


def list_included_texts(book, **settings):
    return [entry.text.strip() for entry in lore.Lore([book], **settings).activate(MESSAGES).included]


@pytest.mark.parametrize(
    "document",
    [
        {"entries": {"0": {"uid": 0, "key": ["tide"], "content": LONG_TEXT}}},
        {"spec": "chara_card_v2", "data": {"character_book": {"entries": [{"keys": ["tide"], "content": LONG_TEXT}]}}},
        {"lorebookVersion": 5, "entries": [{"keys": ["tide"], "text": LONG_TEXT}]},
        {"kind": "memory", "entries": [{"keywords": ["tide"], "entry": LONG_TEXT}]},
        {"type": "risu", "data": [{"key": "tide", "content": LONG_TEXT}]},
    ],
)
def test_book_that_states_no_budget_is_bound_by_the_chat_budget(document, tmp_path):
    lore.save(lore.load(document), tmp_path / "book.json")
    for book in (lore.load(document), lore.load(tmp_path / "book.json")):
        assert list_included_texts(book) == [LONG_TEXT.strip()]
        assert list_included_texts(book, chat_budget=2048) == []


def test_marinara_books_keep_their_default_budget():
    book = lore.load({"type": "marinara_lorebook", "data": {"entries": []}})
    assert book.token_budget == lore.Book().token_budget == 2048


@pytest.mark.parametrize("fields", [{"ignoreBudget": True}, {"extensions": {"ignore_budget": True}}])
def test_ignore_budget_applies_within_the_window(fields, tmp_path):
    entries = [{"keys": ["tide"], "content": LONG_TEXT, **fields}, {"keys": ["tide"], "content": "Ebb. " * 200}]
    imported = lore.load({"token_budget": 100, "entries": entries})
    lore.save(imported, tmp_path / "book.json")
    book = lore.load(tmp_path / "book.json")

    assert not imported.notes
    assert list_included_texts(book, chat_budget=100) == [LONG_TEXT.strip()]
    fitted = fit({"model": "gpt-4o", "messages": MESSAGES}, Budget(max_input=500), lore=lore.Lore([book]))
    assert not fitted.lore.included
