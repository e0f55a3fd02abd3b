"""Cache breakpoints that windowfit adds, checked against a model of a provider that caches only at breakpoints."""

import json

import pytest
from conversations import generate_prose
from proxies import build_long_chat
from upstream import RawResponse

from windowfit import Budget, call, fit

CLAUDE = "claude-opus-5-6"
GPT = "gpt-6.2-sol"
BREAKPOINT_KEYS = ("cache_control", "prompt_cache_breakpoint")
for_each_route = pytest.mark.parametrize(
    ("api", "model"),
    [("anthropic", CLAUDE), ("openai-chat", f"anthropic/{CLAUDE}"), ("openai-chat", GPT), ("openai-responses", GPT)],
)


def count_breakpoints(fields):
    return sum(json.dumps(fields).count(f'"{key}"') for key in BREAKPOINT_KEYS)


def list_marked_prefixes(fields):
    """Return the text of the messages up to each breakpoint."""
    text = ""
    prefixes = []
    for message in fields.get("messages") or fields["input"]:
        content = message["content"]
        for block in [{"text": content}] if isinstance(content, str) else content:
            text += block["text"]
            if count_breakpoints(block):
                prefixes.append(text)
    return prefixes


@for_each_route
def test_each_turn_reads_the_history_that_the_last_one_cached_although_the_documents_change(
    server, create_adapter, api, model
):
    for turn_count in (40, 42):
        with call(documents=[f"Bed {turn_count} needs water."]):
            create_adapter(discover=False).send_request(api, build_long_chat(turn_count), model=model)
    written, requested = (list_marked_prefixes(request.json) for request in server.calls)
    assert written[-1] in requested
    assert len(written[-1]) > 0.9 * len(requested[-1])
    assert not any("needs water." in prefix for prefix in written)
    assert count_breakpoints(server.calls[1].json) <= 3


@pytest.mark.parametrize("kind", ["wrap", "proxy"])
def test_a_claude_conversation_is_marked_at_its_instructions_and_its_end(server, create_adapter, kind):
    adapter = create_adapter(kind, discover=False)
    for turn_count in (40, 42):
        adapter.send_request(
            "anthropic", build_long_chat(turn_count, question="Which?"), model=CLAUDE, system=generate_prose(1200)
        )
    sent = server.calls[1].json
    assert (
        sent["system"][0]["cache_control"]
        == sent["messages"][-1]["content"][0]["cache_control"]
        == {"type": "ephemeral"}
    )
    assert count_breakpoints(sent) == 3


@pytest.mark.parametrize(
    ("api", "messages", "fields", "settings"),
    [
        ("anthropic", build_long_chat(2), {}, {}),
        ("anthropic", generate_prose(3000), {}, {}),
        ("anthropic", build_long_chat(), {}, {"cache_breakpoints": False}),
        ("anthropic", build_long_chat(), {}, {"cache": False}),
        ("anthropic", build_long_chat(), {"model": "qwen3"}, {"window": 100_000}),
        ("openai-chat", build_long_chat(), {"model": GPT}, {}),
        ("openai-chat", build_long_chat(), {"model": "gpt-4o"}, {}),
    ],
    ids=["short", "single question", "setting", "no cache", "other model", "implicit breakpoint", "prefix cache"],
)
def test_no_breakpoint_is_added_where_it_would_not_pay_or_is_turned_off(
    server, create_adapter, api, messages, fields, settings
):
    create_adapter(discover=False, **settings).send_request(api, messages, **({"model": CLAUDE} | fields))
    assert count_breakpoints(server.calls[0].json) == 0


def test_a_client_that_sets_a_breakpoint_gets_no_others(server, create_adapter):
    system = [{"type": "text", "text": generate_prose(1200), "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    create_adapter(discover=False).send_request("anthropic", build_long_chat(), model=CLAUDE, system=system)
    assert count_breakpoints(server.calls[0].json) == 1


def test_fit_only_makes_up_for_a_breakpoint_that_its_documents_would_waste():
    def count_fitted(budget=None, **fields):
        request = {"messages": build_long_chat(), "max_tokens": 100, **fields}
        return count_breakpoints(fit(request, budget or Budget(), documents=["Bed 4 needs water."]).request)

    assert count_fitted(model=GPT) == 2
    assert count_fitted(Budget(cache_breakpoints=False), model=GPT) == 0
    assert count_fitted(model=GPT, prompt_cache_options={"mode": "explicit"}) == 0
    assert count_fitted(model=CLAUDE) == 0


@for_each_route
def test_a_server_that_rejects_breakpoints_gets_none_from_then_on(server, create_adapter, api, model):
    def build_response(request):
        key = next((key for key in BREAKPOINT_KEYS if key.encode() in request.body), None)
        return RawResponse(400, {"error": {"message": f"Unknown parameter: {key}"}}) if key else "Bed 4."

    server.default = build_response
    with call(documents=["Bed 4 needs water."]):
        adapter = create_adapter(discover=False)
        for _ in range(2):
            assert adapter.send_request(api, build_long_chat(), model=model).text == "Bed 4."
    assert [record.retries for record in adapter.records] == [1, 0]
