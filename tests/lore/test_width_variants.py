import unicodedata

import pytest

from windowfit import lore

FULL_WIDTH_KEY = "".join(unicodedata.lookup(f"FULLWIDTH LATIN CAPITAL LETTER {letter}") for letter in "NPC")


@pytest.mark.parametrize("settings", [{}, {"case_sensitive": True}, {"match_whole_words": True}])
@pytest.mark.parametrize(
    ("key", "text"),
    [("NPC", FULL_WIDTH_KEY), (FULL_WIDTH_KEY, "NPC"), ("ガイド", "ｶﾞｲﾄﾞ"), ("ｶﾞｲﾄﾞ", "ガイド"), ("NPC", "ｶﾞｲﾄﾞ NPC")],
)
def test_plain_key_matches_either_width(key, text, settings):
    book = lore.Book([lore.Entry(keys=[key], content="A ferryman.", **settings)])
    assert lore.Lore([book]).activate([{"role": "user", "content": f"あの{text}は誰"}]).included


@pytest.mark.parametrize("pattern", ["NPCs?", f"{FULL_WIDTH_KEY}s?"])
def test_pattern_matches_full_width_text(pattern):
    book = lore.Book([lore.Entry(keys=[pattern], use_regex=True, content="A ferryman.")])
    assert lore.Lore([book]).activate([{"role": "user", "content": FULL_WIDTH_KEY}]).included
