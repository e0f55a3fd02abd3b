import asyncio
import json

import pytest
from lore.helpers import activate_book, build_entry, build_messages, count_words, get_included_ids, get_skips

from windowfit.errors import InvalidSetting
from windowfit.lore import Book, Lore, Retrieval, Router

ENTRIES = [
    build_entry("town", constant=True, order=1),
    build_entry("ferry", content="The boat crosses the river at dusk, says {{char}}.{{incvar::n}}"),
    build_entry("inn", content="Beds cost two coppers.", description="Where to sleep"),
    build_entry("secret", content="The boat is haunted.", delay=5),
    *(build_entry(f"field{index}", content=f"Barley grows in plot {index}.") for index in range(50)),
]
BOOK = Book(ENTRIES, name="Vale")


class ScriptedModel:
    """Returns `answers` in order, then repeats the last one. Records each prompt in `prompts`."""

    def __init__(self, *answers):
        self.answers = answers
        self.prompts = []

    def __call__(self, prompt):
        self.prompts.append(prompt)
        return self.answers[min(len(self.prompts), len(self.answers)) - 1]


def get_text_after(heading, prompt):
    _, _, text = prompt.partition(heading)
    return text


def test_retrieval_finds_an_entry_without_its_key():
    active = activate_book(BOOK, "When do boats cross?", mode=Retrieval())
    assert [(included.id, included.source) for included in active.included] == [
        ("town", "constant"),
        ("ferry", "retrieval"),
    ]


def test_retrieval_admits_the_highest_score_first():
    active = activate_book(
        Book(ENTRIES, token_budget=6), "barley", mode=Retrieval(limit=2, scorer=lambda _, texts: range(len(texts)))
    )
    assert (get_included_ids(active), get_skips(active)) == (["town", "field49"], [("field48", "lorebook")])


def test_a_mode_applies_only_to_its_books():
    books = [BOOK, Book([build_entry("gull", content="A boat bird."), build_entry("cross")], name="Sea")]
    active = Lore(books, mode=Retrieval(books=["Vale"])).activate(build_messages("boats cross"), count_words)
    assert get_included_ids(active) == ["town", "cross", "ferry"]
    with pytest.raises(InvalidSetting, match="'Vail' is unknown"):
        Lore(books, mode=Retrieval(books=["Vail"]))


def test_a_summary_is_read_in_chunks_and_runs_no_macros():
    model = ScriptedModel("Dusk. {{setvar::x::1}}", "NONE", "Barley.", "NONE")
    active = activate_book(BOOK, "boat", mode=Retrieval(model, chunk_tokens=120), char="Tobin")
    assert [included.text for included in active.included] == ["town", "Dusk. {{setvar::x::1}}\nBarley."]
    assert active.state.variables == {}
    assert "says Tobin" in model.prompts[0]
    all_prompts = "".join(model.prompts)
    assert all(all_prompts.count(f"plot {index}.") == 1 for index in range(50))
    assert "haunted" not in all_prompts
    assert all(count_words(get_text_after("Entries:", prompt)) <= 120 for prompt in model.prompts)


def test_max_chunks_limits_model_calls_and_is_reported():
    model = ScriptedModel("NONE")
    active = activate_book(BOOK, "boat", mode=Retrieval(model, chunk_tokens=40, max_chunks=2))
    assert (len(model.prompts), get_included_ids(active)) == (2, ["town"])
    assert "Raise `max_chunks`" in active.notes[0]


def test_a_summary_over_budget_falls_back_to_keys():
    active = activate_book(BOOK, "inn", mode=Retrieval(ScriptedModel("word " * 3000)))
    assert (get_included_ids(active), active.notes) == (
        ["town", "inn"],
        ["Vale: the summary did not fit, so keys were used."],
    )


def test_the_router_selects_from_a_catalogue():
    model = ScriptedModel('I think [this]:\n```json\n["inn", "castle", "secret", "inn"]\n```')
    active = activate_book(BOOK, "I need sleep after the ferry", mode=Router(model, rows=5))
    assert [included.text for included in active.included] == ["town", "Beds cost two coppers."]
    assert active.notes == ["Vale: the router named unknown ids, which were ignored: castle, secret."]
    rows = [json.loads(row) for row in get_text_after("Catalogue:\n", model.prompts[0]).splitlines()]
    assert len(rows) == 5
    assert {"id": "inn", "name": "", "keys": ["inn"], "about": "Where to sleep"} in rows


def test_the_router_respects_the_budget():
    active = activate_book(BOOK, "hello", mode=Router(ScriptedModel('["field9", "field2"]')), chat_budget=6)
    assert (get_included_ids(active), get_skips(active)) == (["town", "field9"], [("field2", "chat")])


def test_the_router_can_select_no_entry():
    assert get_included_ids(activate_book(BOOK, "inn", mode=Router(ScriptedModel("[]")))) == ["town"]


def raise_timeout(prompt):
    raise TimeoutError(prompt)


@pytest.mark.parametrize(
    "mode",
    [
        Router(raise_timeout),
        Router(ScriptedModel("Sorry.")),
        Router(ScriptedModel('["x"]')),
        Retrieval(raise_timeout),
        Retrieval(ScriptedModel(None)),
    ],
)
def test_a_model_failure_falls_back_to_keys(mode):
    active = activate_book(BOOK, "the inn, privately", mode=mode)
    assert get_included_ids(active) == ["town", "inn"]
    assert active.notes[-1].endswith("so keys were used.")
    assert "privately" not in str(active)


def test_an_async_model_requires_aactivate():
    async def select_inn(prompt):
        return '["inn"]'

    lore = Lore([BOOK], mode=Router(select_inn))
    assert get_included_ids(asyncio.run(lore.aactivate(build_messages("hello"), count_words))) == ["town", "inn"]
    with pytest.raises(InvalidSetting, match="async"):
        lore.activate(build_messages("hello"), count_words)
