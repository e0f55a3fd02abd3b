"""200 synthetic chats, with the lore that Marinara's rules specify for each reply."""

import gzip
import json
import math
import re
from pathlib import Path

import pytest

from windowfit import lore

CASES = [
    json.loads(line) for line in gzip.decompress(Path(__file__).with_name("cases.jsonl.gz").read_bytes()).splitlines()
]
HANGUL = re.compile("[\u1100-\u11ff\u3130-\u318f\ua960-\ua97f\uac00-\ud7ff]")
HAN_KANA = re.compile(
    "[\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U0001b000-\U0001b16f\U00020000-\U000323af]"
)


def estimate_tokens(text):
    """Return the token estimate that the cases were generated with: 0.25 a character, and more for CJK scripts."""
    hundredths = 25 * len(text) + 25 * len(HANGUL.findall(text)) + 42 * len(HAN_KANA.findall(text))
    return math.ceil(hundredths / 100)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_activation_matches_the_expected_lore(case):
    books = [lore.load(book) for book in case["books"]]
    assert [lore.load(json.dumps(lore.to_marinara(book)).encode()) for book in books] == books
    contents = {entry.id: entry.content for book in books for entry in book.entries}
    state = lore.State(variables=case.get("variables", {}))
    for expected in case["expect"]:
        active = lore.Lore(
            books,
            chat_budget=case.get("chatBudget", 8192),
            location=case.get("locationEntryIds", []),
            location_budget=case.get("locationBudget", 2048),
            user=case["user"],
            char=case["char"],
            state=state,
        ).activate(case["messages"][: expected["messageCount"]], count=estimate_tokens)
        state = lore.State.from_dict(json.loads(json.dumps(active.state.to_dict())))

        texts = contents | expected["texts"]
        assert [(entry.id, entry.text) for entry in active.included] == [
            (entry_id, texts[entry_id]) for entry_id in expected["included"]
        ]
        assert state.variables == expected["variables"]
        skips = [skip for skip in active.skipped if skip.reason not in ("entry_limit", "group")]
        assert sorted((skip.id, skip.reason, skip.tokens, skip.book_used, skip.chat_used) for skip in skips) == sorted(
            (skip["id"], skip["reason"], skip["tokens"], skip["bookUsed"], skip["chatUsed"])
            for skip in expected["skipped"]
        )
