import asyncio
import json
from collections import Counter
from dataclasses import replace

import pytest
from lore.helpers import activate_book, build_entry, build_messages, count_words, get_included_ids, get_skips, run_chat

from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.lore import Book, Entry, Lore, State, load


class TestKnownBugsOfOtherTools:
    def test_an_oversized_entry_does_not_block_smaller_entries(self):
        active = activate_book(
            Book([build_entry("a", 20, order=1), build_entry("b", 5, order=2)], token_budget=10), "a b"
        )
        assert (get_included_ids(active), get_skips(active)) == (["b"], [("a", "lorebook")])

    def test_an_entry_over_budget_is_reported(self):
        active = activate_book([build_entry("saga", 3000)], "saga")
        assert (get_included_ids(active), [(skip.reason, skip.tokens) for skip in active.skipped]) == (
            [],
            [("lorebook", 3000)],
        )

    def test_rejected_text_triggers_nothing(self):
        lamp = build_entry("lamp", content="moth " * 22, prevent_recursion=False)
        book = Book([lamp, build_entry("moth")], recursive_scanning=True, token_budget=10)
        assert get_included_ids(activate_book(book, "lamp")) == []
        assert get_included_ids(activate_book(replace(book, token_budget=23), "lamp")) == ["lamp", "moth"]

    def test_cooldown_starts_after_sticky_expires(self):
        assert run_chat([build_entry("owl", sticky=1, cooldown=1)], *["owl"] * 4) == [["owl"], ["owl"], [], ["owl"]]

    def test_probability_is_not_rolled_again_in_recursion(self):
        chain = [build_entry(f"k{index}", content=f"k{index + 1} owl", prevent_recursion=False) for index in range(4)]
        book = Book([*chain, build_entry("owl", probability=30)], recursive_scanning=True)
        assert (
            90 < sum("owl" in get_included_ids(activate_book(book, "k0 owl", seed=seed)) for seed in range(400)) < 150
        )

    def test_sillytavern_position_and_logic_codes_are_decoded(self):
        raw_entry = {
            "key": ["owl"],
            "keysecondary": ["day", "sun"],
            "selective": True,
            "selectiveLogic": 1,
            "position": 4,
        }
        book = load({"entries": {"0": {**raw_entry, "content": "Hoot."}}})
        assert [included.position for included in activate_book(book, "owl by day").included] == ["depth"]
        assert get_included_ids(activate_book(book, "owl by day, in the sun")) == []

    def test_whole_word_key_that_starts_with_punctuation(self):
        assert get_included_ids(activate_book([build_entry("#camp", match_whole_words=True)], "go to #camp now")) == [
            "#camp"
        ]

    def test_whole_word_key_in_japanese(self):
        assert get_included_ids(activate_book([build_entry("灯台", match_whole_words=True)], "あの灯台は遠い")) == [
            "灯台"
        ]

    def test_only_one_member_of_a_group_is_included(self):
        active = activate_book([build_entry("sun", group="sky"), build_entry("rain", group="sky")], "sun and rain")
        assert [skip.reason for skip in active.skipped] == ["group"]
        assert sorted([*get_included_ids(active), active.skipped[0].id]) == ["rain", "sun"]


def test_groups_are_drawn_by_weight():
    book = Book(
        [build_entry(name, group="g", group_weight=weight) for name, weight in (("a", 75), ("b", 25), ("c", 0))]
    )
    draw_counts = Counter(get_included_ids(activate_book(book, "a b c", seed=seed))[0] for seed in range(400))
    assert draw_counts.keys() == {"a", "b"}
    assert 270 < draw_counts["a"] < 330


def test_random_values_depend_on_the_conversation_and_the_seed():
    book = Book([build_entry(f"e{index}", constant=True, probability=50) for index in range(40)])
    first = get_included_ids(activate_book(book, "hello"))
    assert first == get_included_ids(activate_book(book, "hello"))
    assert first != get_included_ids(activate_book(book, "hello!"))
    assert first != get_included_ids(activate_book(book, "hello", seed=1))


def test_probability_0_never_activates_and_100_always_does():
    book = Book([build_entry("a", probability=0), build_entry("b", probability=100)])
    assert all(get_included_ids(activate_book(book, "a b", seed=seed)) == ["b"] for seed in range(50))


def test_entry_limit_is_reported():
    assert get_skips(activate_book(Book([build_entry("a"), build_entry("b")], entry_limit=1), "a b")) == [
        ("b", "entry_limit")
    ]


def test_a_disabled_parent_disables_its_descendants():
    nodes = [
        {"id": "top", "enabled": False, "parentFolderId": "inner"},
        {"id": "inner", "parentFolderId": "top"},
        {"id": "open", "enabled": True},
    ]
    book = Book([build_entry(name, folder_id=name) for name in ("top", "inner", "open", "gone")], folders=nodes)
    assert get_included_ids(activate_book(book, "top inner open gone")) == ["open", "gone"]


@pytest.mark.parametrize(
    ("opening_count", "user_count", "is_match"), [(10, 1, True), (9, 1, False), (11, 0, True), (10, 2, False)]
)
def test_a_long_opening_is_scanned_until_the_second_user_message(opening_count, user_count, is_match):
    texts = ["owl", " ", *["…"] * (opening_count - 1)]
    messages = [{"role": "assistant", "content": text} for text in texts] + build_messages("hello") * user_count
    assert bool(Lore([Book([build_entry("owl")])]).activate(messages, count_words).included) == is_match


def test_a_sticky_location_entry_does_not_restart_its_timer():
    book = Book([build_entry("inn", sticky=2, ephemeral=5)])
    first = activate_book(book, "a", location=["inn"])
    second = activate_book(book, "a", "b", "c", location=["inn"], state=first.state)
    assert [included.source for included in first.included + second.included] == ["location", "sticky"]
    assert (second.state.books["book"].sticky, second.state.books["book"].uses) == ({"inn": 1}, {"inn": 1})


def test_ids_are_unique_only_within_a_book():
    books = [Book([build_entry("0", keys=[key], sticky=1)], scan_depth=1) for key in ("owl", "cat")]
    first = Lore(books).activate(build_messages("cat"), count_words)
    second = Lore(books, state=first.state).activate(build_messages("cat", "a", "b"), count_words)
    assert [(included.book, included.source) for included in second.included] == [("book#2", "sticky")]
    assert [included.book for included in Lore(books, location=[("book", "0")]).activate([], count_words).included] == [
        "book"
    ]
    with pytest.raises(InvalidSetting, match="more than one book"):
        Lore(books, location=["0"]).activate([], count_words)


def test_recursion_terminates_on_a_cycle():
    cycle = [build_entry(f"<{index}>", content=f"<{(index + 1) % 3}>", prevent_recursion=False) for index in range(3)]
    assert len(activate_book(Book(cycle, recursive_scanning=True, max_recursion_depth=10), "<0>").included) == 3


class TestState:
    BOOK = Book([build_entry("owl", content="{{incvar::n}} {{roll:d1000}}", cooldown=2)])

    def test_activation_does_not_mutate_the_input_state(self):
        state = State(variables={"n": 1})
        before = state.to_dict()
        assert activate_book(self.BOOK, "owl", state=state).state.variables == {"n": "2"}
        assert state.to_dict() == before

    def test_regeneration_advances_timers_once_from_either_state(self):
        first = activate_book(self.BOOK, "owl", state=State(variables={"n": "4"}))
        saved = State.from_dict(json.loads(json.dumps(first.state.to_dict())))
        assert activate_book(self.BOOK, "owl", state=saved) == first

    def test_a_tool_loop_is_one_reply(self):
        first = activate_book(self.BOOK, "owl")
        tool_loop = [
            {"role": "assistant", "content": "Let me see.", "tool_calls": [{}]},
            {"role": "tool", "content": "4"},
        ]
        for state in (None, first.state):
            assert Lore([self.BOOK], state=state).activate(build_messages("owl") + tool_loop * 2, count_words) == first

    def test_state_size_is_independent_of_book_and_chat_length(self):
        book = Book([build_entry(f"<{index}>", delay=3, sticky=1) for index in range(500)], scan_depth=1)
        state = None
        for index in range(30):
            state = activate_book(book, f"<{index}>", state=state).state
        assert len(json.dumps(state.to_dict())) < 500


def test_active_context_names_each_budget_and_its_setting():
    entries = [
        build_entry("a", 4),
        build_entry("b", 7, name="Bee\x1b[2J"),
        build_entry("c", 30),
        build_entry("d", 3, keys=[]),
    ]
    books = [Book(entries, name="Town", token_budget=10), Book([build_entry("e", 17)], name="Sea")]
    active = Lore(books, chat_budget=20, location=["d"], location_budget=2).activate(
        build_messages("a b c e"), count_words
    )
    assert str(active).splitlines() == [
        "4 matching lore entries were skipped by token budget.",
        "The current-location context cap is 2 tokens. Raise `location_budget`.",
        "The budget of Town is 10 tokens. Raise the book's `token_budget` (`tokenBudget` in a Marinara file).",
        "The chat budget is 20 tokens. Raise `chat_budget`.",
        "  d | Town | location | 3 tokens | 0 of 2 used | current-location context cap",
        "  b (Bee\\x1b[2J) | Town | keys: b | 7 tokens | 4 of 10 used | lorebook budget",
        "  c | Town | keys: c | 30 tokens | 4 of 10 and 4 of 20 used | lorebook and chat budgets",
        "  e | Sea | keys: e | 17 tokens | 4 of 20 used | chat budget",
        "",
        "1 lore entry is active, in 4 tokens.",
        "  a | Town | keys: a | 4 tokens",
    ]
    assert json.loads(json.dumps(active.to_dict())) == active.to_dict()


def test_a_mode_is_recommended_for_a_large_book_with_repeated_skips():
    book = Book([build_entry(f"<{index}>", 6) for index in range(40)], token_budget=10)
    state = None
    has_hint = []
    for index in range(3):
        active = activate_book(book, f"<1> <2> {index}", state=state)
        state = active.state
        has_hint.append("Retrieval" in str(active) and "Router" in str(active))
    assert has_hint == [False, False, True]


def test_the_default_count_is_o200k_and_accepts_surrogates():
    book = Book([build_entry("\ud83d", name="\ud83d", content="Hello there, world \ud83d", probability=99.9)])
    active = asyncio.run(Lore([book]).aactivate([{"role": "user", "content": [{"type": "text", "text": "\ud83d"}]}]))
    assert [included.tokens for included in active.included] == [5]
    assert "\\ud83d" in str(active)


@pytest.mark.parametrize(
    ("operation", "error", "message"),
    [
        (lambda: Book([Entry(name="Inn", keys="inn")]), InvalidInput, r"entry 0 \(Inn\), keys is 'inn'"),
        (lambda: Book([Entry(position="top")]), InvalidInput, "position is 'top'"),
        (lambda: Book([], entry_limit=0), InvalidInput, "entry_limit is 0"),
        (lambda: Lore([], chat_budget=-1), InvalidSetting, "chat_budget is -1"),
        (lambda: Lore(["book.json"]), InvalidSetting, r"books\[0\].*Book"),
        (lambda: Lore(Book()), InvalidSetting, "books is a Book"),
        (lambda: Lore([], location="inn"), InvalidSetting, "location is 'inn'"),
        (lambda: Lore([]).activate("hello"), InvalidInput, "must be a list"),
        (lambda: Lore([]).activate([{"role": "user", "parts": []}]), InvalidInput, r"messages\[0\]"),
        (lambda: State.from_dict({"timers": 1}), InvalidInput, "not a lore state"),
        (lambda: State.from_dict({"books": {"a": {"sticky": {"x": "y"}}}}), InvalidInput, "books.a.sticky.x"),
    ],
)
def test_errors_name_the_invalid_field(operation, error, message):
    with pytest.raises(error, match=message):
        operation()
