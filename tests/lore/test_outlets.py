import json

import pytest

from windowfit import fit, lore

ENTRY = lore.Entry(content="The gate shuts at dusk.", constant=True, position="outlet", outlet_name="world")
TEXT = "World: {{outlet::world}}{{outlet::unused}}."
SYSTEM = {"role": "system", "content": TEXT}
USER = {"role": "user", "content": "What is {{outlet::world}}?"}
REPLY = {"role": "assistant", "content": "A placeholder."}
DEVELOPER = {"role": "developer", "content": [{"type": "input_text", "text": TEXT}]}


@pytest.mark.parametrize(
    "request_body",
    [
        {"model": "gpt-4o", "messages": [SYSTEM, SYSTEM, USER]},
        {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}, SYSTEM, REPLY, USER, SYSTEM]},
        {"model": "gpt-4o", "instructions": TEXT, "input": [DEVELOPER, USER]},
        {"model": "claude-sonnet-4-5", "max_tokens": 100, "system": TEXT, "messages": [USER, SYSTEM]},
    ],
)
def test_outlets_are_filled_in_all_instructions_and_in_no_user_message(request_body):
    sent = json.dumps(fit(request_body, lore=lore.Lore([lore.Book([ENTRY])])).request)
    assert sent.count(f"World: {ENTRY.content}.") == 2
    assert sent.count("{{outlet::") == 1
    assert USER["content"] in sent
