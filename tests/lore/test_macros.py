from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lore.helpers import activate_book, build_entry, get_included_ids

from windowfit.lore import Book, State

SETTINGS = {
    "user": "Mika",
    "char": "Tobin",
    "macros": {"Description": "A sailor."},
    "now": datetime(2031, 3, 4, 5, 6),
    "state": State(variables={"gold": "12", "mood": "calm", "trick": "x || true {{user}}"}),
}


def expand_content(content, **overrides):
    active = activate_book([build_entry("e", content=content, constant=True)], "hello", **SETTINGS | overrides)
    return "".join(included.text for included in active.included)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{{#if char == "tobin"}}a{{else}}b{{/if}}', "a"),
        ("{{#if {{getvar::gold}} > 20}}rich{{else if gold >= 12}}fine{{else}}poor{{/if}}", "fine"),
        ("{{#if mood == calm && !lost}}a{{#if lost}}b{{/if}}c{{/if}}", "ac"),
        ("{{#if lost || description contains 'sail'}}a{{/if}}", "a"),
        ("{{#if lost}}{{setvar::gold::0}}{{/if}}{{getvar::gold}}", "12"),
        ("{{setvar::lost::1}}{{#if {{getvar::lost}}}}a{{else}}b{{/if}}", "b"),
        ("{{#if {{getvar::trick}} == y}}a{{else}}b{{/if}}", "b"),
        ("{{getvar::trick}}", "x || true {{user}}"),
        ("{{#if gold}}open {{user}}", "{{#if gold}}open Mika"),
        ("{{{user}}} {{what {{char}}}} {{open", "{Mika} {{what Tobin}} {{open"),
        ("a{{// {{setvar::x::1}} b}}", "a b}}"),
        ("{{uppercase}}hi {{user}}{{/uppercase}} \n{{trim}}\n !", "HI MIKA!"),
        ("{{date}} {{time}} {{weekday}} {{description}}", "2031-03-04 05:06 Tuesday A sailor."),
        ("{{addvar::gold::0.5}}{{getvar::gold}} {{addvar::gold::.5}}{{getvar::gold}}", "12.5 13"),
        ("{{roll:3d1+2}} {{random:7:7}} {{random::x::x}} {{pick:y, y}}", "5 7 x y"),
        ("{{roll:99999999d6}}", "{{roll:99999999d6}}"),
    ],
)
def test_expansion(content, expected):
    assert expand_content(content) == expected


def test_time_macros_are_not_expanded_without_now():
    assert expand_content("{{date}}", now=None) == "{{date}}"


def test_dice_cover_their_range():
    assert {expand_content("{{roll:d6}}", seed=seed) for seed in range(60)} == set("123456")


@pytest.mark.parametrize(
    "content",
    [
        "{{setvar::x::ha}}" + "{{setvar::x::{{getvar::x}}{{getvar::x}}}}" * 60,
        "{{setvar::x::ha}}" + "{{addvar::x::{{getvar::x}}}}" * 60,
        "{{a " * 5000 + "}}" * 5000,
        "{{#if true}}" * 5000 + "{{/if}}" * 5000,
    ],
    ids=["doubling", "adding", "nested", "nested-if"],
)
def test_an_entry_that_exceeds_a_macro_limit_is_omitted_and_reported(content):
    book = Book([build_entry("bomb", content="{{setvar::y::1}}" + content), build_entry("fine")], name="Town")
    active = activate_book(book, "bomb fine")
    assert (get_included_ids(active), active.state.variables) == (["fine"], {})
    assert active.notes[0].startswith("Town, entry bomb was left out: its macros")


def test_the_macros_of_one_reply_share_a_limit():
    book = Book(
        [build_entry(f"e{index}", constant=True, content="{{setvar::y::{{getvar::x}}}}") for index in range(1000)]
    )
    active = activate_book(book, "hello", state=State(variables={"x": "a" * 50_000}))
    assert "what one reply may spend" in active.notes[0]


SYNTAX_FRAGMENTS = [
    "{{",
    "}}",
    "{{#if ",
    "{{else}}",
    "{{else if ",
    "{{/if}}",
    "{{//",
    "{{uppercase}}",
    "{{/uppercase}}",
    "{{trim}}",
]
SYNTAX_FRAGMENTS += [
    "{{user}}",
    "{{addvar::n::",
    "1e308",
    "{{roll:",
    "d",
    "==",
    "||",
    "!",
    '"',
    " ",
    "{",
    "\ue000",
    "gold",
]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from(SYNTAX_FRAGMENTS), max_size=12).map("".join))
def test_arbitrary_text_expands_and_preserves_its_prefix(content):
    assert expand_content("start." + content).startswith("start.")
