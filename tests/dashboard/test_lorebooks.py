import base64
import json
from pathlib import Path

import pytest

from windowfit import lore

BOOK_PATH = Path(__file__).parents[2] / "examples" / "saltmere.json"
QUESTION = "What does the charter say about the lighthouse?"
LIMITS = {"token_budget": 4000, "entry_limit": 100, "recursive_scanning": True, "max_recursion_depth": 3}


def build_book_form(content=None, **edits):
    return {"file": base64.b64encode(content or BOOK_PATH.read_bytes()).decode(), **edits}


def request_activation(client, *books, chat_budget=8192):
    return client.send("/api/lore/activate", {"books": books, "message": QUESTION, "chat_budget": chat_budget})


def get_included_ids(response):
    return [entry["id"] for entry in response.json["included"]]


def test_only_a_budget_skip_gives_a_notice(start_dashboard):
    client = start_dashboard()
    activation = request_activation(client, build_book_form()).json
    assert activation["notice"] == "1 matching lore entry was skipped by token budget."
    assert {skip["cause"] for skip in activation["skipped"]} == {"lorebook budget"}
    assert request_activation(client, build_book_form(limits=LIMITS)).json["notice"] is None
    assert (
        request_activation(client, build_book_form(limits=LIMITS), chat_budget=60).json["skipped"][0]["cause"]
        == "chat budget"
    )
    assert request_activation(client, build_book_form(limits=LIMITS | {"entry_limit": 1})).json["notice"] is None


def test_the_book_and_entry_switches_control_recursion(start_dashboard):
    client = start_dashboard()
    assert "odile" in get_included_ids(request_activation(client, build_book_form(limits=LIMITS)))
    assert "odile" not in get_included_ids(
        request_activation(client, build_book_form(limits=LIMITS, flipped=["lighthouse"]))
    )
    assert "odile" not in get_included_ids(
        request_activation(client, build_book_form(limits=LIMITS | {"recursive_scanning": False}))
    )


def test_an_export_has_the_edits_and_keeps_all_other_fields(start_dashboard):
    original = json.loads(BOOK_PATH.read_bytes())
    original["data"]["entries"][0]["authorId"] = 2**62 + 1
    book_form = build_book_form(json.dumps(original).encode(), limits=LIMITS, flipped=["town"])
    exported_book = lore.load(start_dashboard().send("/api/lore/export", book_form).json["text"].encode())
    assert (exported_book.token_budget, exported_book.entries[0].prevent_recursion) == (4000, False)
    assert exported_book.entries[0].extra == {"authorId": 2**62 + 1}
    assert exported_book.entries[1:] == lore.load(BOOK_PATH).entries[1:]


@pytest.mark.parametrize(
    ("book_form", "expected_message"),
    [
        (build_book_form(str(BOOK_PATH).encode()), "not valid JSON"),
        (build_book_form(json.dumps(str(BOOK_PATH)).encode()), "no lorebook"),
        (build_book_form(b"\x89PNG\r\n\x1a\n\0\0"), "cut off"),
        (build_book_form(limits=LIMITS | {"max_recursion_depth": 11}), "max_recursion_depth is 11"),
        ({"path": str(BOOK_PATH)}, "book.file"),
    ],
)
def test_an_invalid_book_returns_400_and_a_path_is_never_opened(start_dashboard, book_form, expected_message):
    response = start_dashboard().send("/api/lore/open", {"book": book_form})
    assert response.status == 400
    assert expected_message in response.text
