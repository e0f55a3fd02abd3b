"""`inline_documents` from the settings file and from a client's `windowfit` field."""

import pytest
from conversations import generate_prose

EVIDENCE = "The password is SECRET-1."
CONTEXT = "\n\n".join([*(generate_prose(200, seed) for seed in range(30)), EVIDENCE])
MESSAGES = [
    {"role": "system", "content": f"BEGIN\n{CONTEXT}\nEND"},
    {"role": "user", "content": "What is the password?"},
]


@pytest.mark.parametrize(
    ("config", "client_budget"),
    [
        ('inline_documents = [["BEGIN", "END"]]', {}),
        ('inline_documents = "notes"', {"inline_documents": [["BEGIN", "END"]]}),
    ],
)
def test_marked_region_is_cut(start_proxy, server, config, client_budget):
    proxy = start_proxy(f"max_input = 900\n{config}")
    assert proxy.send({"model": "gpt-4o", "messages": MESSAGES, "windowfit": {"budget": client_budget}}).status == 200
    [received] = server.calls
    assert EVIDENCE in received.json["messages"][0]["content"]
    assert received.json["messages"][0]["content"].endswith("passages omitted]\nEND")
