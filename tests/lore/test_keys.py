import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lore.helpers import activate_book, build_entry, count_words, get_included_ids

from windowfit.lore import Book, check, keys


def match_key(key, text, **fields):
    return bool(activate_book([build_entry("e", keys=[key], **fields)], text).included)


@pytest.mark.parametrize(
    ("key", "text", "is_match"),
    [
        ("cat", "concatenate, cat_", False),
        ("cat", "concatenate, cat.", True),
        ("राम", "रामायण", False),
        ("등대", "그 등대는", True),
        ("Vell", "❤️Vell", True),
        ("vell", "Straße İİ Vell", True),
        ("the " * 10 + "end", "the " * 11 + "end", True),
    ],
)
def test_whole_words(key, text, is_match):
    assert match_key(key, text, match_whole_words=True) == is_match


LETTERS = "aAbßsSΣσςİi\u0307 "


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.text(LETTERS, min_size=1, max_size=3), st.text(LETTERS, max_size=12), st.booleans())
def test_the_prefilter_agrees_with_a_substring_search(key, text, is_case_sensitive):
    expected = key.strip() in text if is_case_sensitive else key.strip().lower() in text.lower()
    assert match_key(key, text, case_sensitive=is_case_sensitive) == bool(key.strip() and expected)


@pytest.mark.parametrize(
    ("key", "text", "is_match"),
    [
        ("/é/i", "É", True),
        ("/é/", "É", False),
        ("/ß/i", "ss", False),
        (r"/\bcat\b/", "écaté", True),
        (r"/\w/", "é", False),
        (r"/\d/", "٣", False),
        (r"/[\W]/i", "ks", False),
        ("/end$/", "end\n", False),
        ("/^b$/m", "a\nb\nc", True),
        ("/a.b/", "a\nb", False),
        ("/a.b/s", "a\nb", True),
        ("/a[^]b/", "a\nb", True),
        (r"/(?<x>ab)\k<x>/", "abab", True),
        (r"/(a)?b\1c/", "bc", True),
        (r"/\u{1F600}\ud83d\ude00\x41/u", "😀😀A", True),
        (r"/\p{Script=Han}{2}/u", "a灯台", True),
        ("/x{,2}/", "x{,2}", True),
        ("/[a&&b]/", "&", True),
        ("/(?<!no )owl/", "no owl", False),
        ("/(?!dog)cat|[0-9]/", "7", True),
        ("/(wolf)?hound/", "hound", True),
        ("/b/y", "ab", False),
    ],
)
def test_patterns_have_javascript_semantics(key, text, is_match):
    assert match_key(key, text, tavern_keys=True) == is_match


@pytest.mark.parametrize(
    "pattern",
    [
        *("(a+)+$", "(a|ab)*c", r"\w+.*x", "a.*b.*c.*d", "a" * 1001, "(?:a{1000}){1000}", "a{99999999}"),
        *("[a", "(a", "a)", "c++", "a\\", "[z-a]", r"\p{Nope}", r"\k<x>", "(?i)a", "a{0,99999999999}", "(" * 400),
    ],
    ids=lambda pattern: pattern[:20],
)
def test_an_unsafe_or_invalid_pattern_is_a_plain_key(pattern):
    book = Book([build_entry("e", keys=[pattern], use_regex=True)])
    assert [problem.kind for problem in check(book, count_words)] == ["bad_pattern"]
    assert get_included_ids(activate_book(book, f"see {pattern}")) == ["e"]
    assert get_included_ids(activate_book(book, "aaaa abc abcd x")) == []


SLOW_PATTERN = "(?:[ab]|[ac])+[0-9]"


def test_a_pattern_timeout_is_a_miss_and_is_reported():
    book = Book(
        [build_entry("slow", keys=[SLOW_PATTERN + "$"], use_regex=True), build_entry("a+1", use_regex=True)],
        name="Town",
    )
    active = activate_book(book, "a" * 50_000 + "1!")
    assert get_included_ids(active) == ["a+1"]
    assert active.notes == [f"Town, entry slow: the pattern {SLOW_PATTERN}$ ran out of time, and counted as a miss."]


def test_patterns_share_the_reply_timeout(monkeypatch):
    monkeypatch.setattr(keys, "REPLY_TIMEOUT_SECONDS", 0.04)
    slow_entries = [build_entry(f"s{index}", keys=[SLOW_PATTERN + "$"], use_regex=True) for index in range(200)]
    active = activate_book([*slow_entries, build_entry("a+1", use_regex=True), build_entry("1!")], "a" * 50_000 + "1!")
    assert get_included_ids(active) == ["1!"]
    assert active.notes[-1] == "191 more entries had such trouble."
