"""A real llama.cpp model calls `expand_context`, and the client gets only the answer."""

import json
from pathlib import Path

import pytest
from calls.sdks import SdkAdapter
from conversations import generate_prose
from proxies import wait_for_records

from windowfit import Budget
from windowfit.store import Store


@pytest.fixture
def llama_with_tools(monkeypatch, request):
    """A server whose chat template has tool calls."""
    monkeypatch.setenv("LLAMA_ARG_CHAT_TEMPLATE_FILE", str(Path(__file__).with_name("tool_calls.jinja")))
    return request.getfixturevalue("llama_of_four_slots")


def build_messages(api):
    """Return a long chat that ends with two examples, without which a model of this size calls no tool."""
    texts = [generate_prose(30, seed) for seed in range(60)]
    for reference in ("m3", "m2"):
        call = json.dumps({"name": "expand_context", "arguments": {"ref": reference}})
        texts += [f"Read {reference}.", f"<tool_call>\n{call}\n</tool_call>"]
        texts += ["<tool_response>\nBoats return.\n</tool_response>", "I have read it."]
    texts.append("Read m1.")
    item_type = {"type": "message"} if api == "openai-responses" else {}  # llama.cpp requires it.
    return [
        {**item_type, "role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)
    ]


@pytest.mark.parametrize(
    ("api", "kind", "stream"),
    [
        ("openai-chat", "proxy", True),
        ("openai-responses", "async", True),
        ("anthropic", "wrap", False),
    ],
)
def test_the_call_of_a_real_model_is_answered(llama_with_tools, tmp_path, api, kind, stream):
    llama = llama_with_tools
    budget = Budget(tokenizer=llama.tokenizer, max_input=1200, expand=True, max_rounds=2)
    fields = {"temperature": 0, "tool_choice": {"type": "any"} if api == "anthropic" else "required"}
    path = str(tmp_path / "calls.db")
    with Store(path) as store:
        with SdkAdapter(llama.url, budget, kind, path if kind == "proxy" else store) as client:
            reply = client.send_request(api, build_messages(api), model=llama.model, stream=stream, extra_body=fields)
        [record] = wait_for_records(store)
    assert (record["outcome"], record["expansions"], record["rounds"]) == ("answered", 1, 2)
    assert reply.text.strip()
    assert "expand_context" not in reply.text
    assert (reply.tool_calls, reply.output_tokens) == ([], record["output_tokens"])
