"""Sending and retrying: overflow errors, window discovery, calibration and bound thinking."""

import json
import math

import openai
import pytest
from calls.sdks import get_output_limit
from proxies import build_long_chat
from upstream import APIS, RawResponse, ScriptedReply, build_overflow_error

from windowfit import DoesNotFit, InvalidSetting, count

CHAT = "openai-chat"
OVERFLOW_WITHOUT_LIMIT = RawResponse(400, {"error": {"message": "Prompt is too long."}})


def count_input(received):
    return count(received.json, api=received.api, model=received.json.get("model", "gemini-2.5-flash")).tokens


def create_billing_handler(factor, max_tokens=10**9):
    """Return a handler that bills the local count times `factor`, and truncates the input to `max_tokens`."""
    return lambda received: ScriptedReply(input_tokens=min(math.ceil(count_input(received) * factor), max_tokens))


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_retried_smaller_and_its_limit_is_kept(server, create_adapter, api, stream):
    server.script.append(build_overflow_error(2000))
    adapter = create_adapter()
    for _ in range(2):
        assert adapter.send_request(api, build_long_chat(), stream=stream).text == "OK."
    assert [count_input(received) < 1700 for received in server.calls] == [False, True, True]
    assert [(record.retries, record.overflows, record.window) for record in adapter.records] == [
        (1, 1, 2000),
        (0, 0, 2000),
    ]


def test_observed_limits_are_kept_per_tenant(server, create_adapter):
    server.script.append(build_overflow_error(2000))
    for tenant in ("acme", "other"):
        create_adapter(options={"tenant": tenant}).send_request(CHAT, build_long_chat())
    assert server.calls[2].json["messages"] == build_long_chat()


def test_after_two_retries_the_client_gets_the_error(server, create_adapter):
    server.default = OVERFLOW_WITHOUT_LIMIT
    adapter = create_adapter()
    with pytest.raises(openai.BadRequestError, match="too long"):
        adapter.send_request(CHAT, build_long_chat())
    first, second, third = map(count_input, server.calls)
    assert first > second > third
    assert (adapter.records[0].outcome, adapter.records[0].overflows) == ("overflow", 3)
    server.default = "OK."
    adapter.send_request(CHAT, build_long_chat())  # No guess had worked, so none is kept.
    assert count_input(server.calls[-1]) == first


def test_a_guessed_limit_that_worked_is_kept(server, create_adapter):
    server.script.append(OVERFLOW_WITHOUT_LIMIT)
    for _ in range(2):
        create_adapter().send_request(CHAT, build_long_chat())
    assert server.calls[2].body == server.calls[1].body


def test_an_overflow_inside_a_stream_is_retried_transparently(server, create_adapter):
    created = {"type": "response.created", "sequence_number": 0, "response": {"id": "resp_0", "output": []}}
    error = {"type": "error", "code": "context_length_exceeded", "message": "Your input exceeds the context window."}
    server.script.append(RawResponse(200, [f"data: {json.dumps(event)}\n\n" for event in (created, error)]))
    assert create_adapter().send_request("openai-responses", build_long_chat(), stream=True).text == "OK."
    assert count_input(server.calls[1]) < count_input(server.calls[0])


def test_an_output_limit_that_overflows_is_lowered_and_no_input_is_cut(server, create_adapter):
    server.script.append(build_overflow_error(8000))
    create_adapter().send_request(CHAT, build_long_chat(2), limit=8000)
    assert (server.calls[1].json["messages"], get_output_limit(server.calls[1])) == (build_long_chat(2), 4000)


def test_a_lowered_output_limit_stays_above_the_thinking_budget(server, create_adapter):
    server.script.append(build_overflow_error(8000))
    thinking = {"type": "enabled", "budget_tokens": 6000}
    create_adapter().send_request(
        "anthropic", build_long_chat(2), limit=8000, model="claude-sonnet-4-5", thinking=thinking
    )
    assert 1024 <= server.calls[1].json["thinking"]["budget_tokens"] < get_output_limit(server.calls[1]) == 4000


def test_with_refuse_an_overflow_uses_a_fallback_or_is_returned(server, create_adapter):
    server.script.extend([build_overflow_error(2000), "OK.", build_overflow_error(2000)])
    create_adapter(overflow="refuse", fallback_models=["gpt-4.1"]).send_request(CHAT, build_long_chat())
    assert (server.calls[1].json["model"], server.calls[1].json["messages"]) == ("gpt-4.1", build_long_chat())
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        create_adapter(overflow="refuse").send_request(CHAT, build_long_chat(), model="gpt-4o-mini")
    assert len(server.calls) == 3


def test_a_fallback_that_the_path_names_gets_its_own_path(server, create_adapter):
    adapter = create_adapter(window=2000, overflow="refuse", fallback_models=["gemini-2.5-pro"])
    adapter.send_request("gemini", build_long_chat(), stream=True)
    assert server.calls[0].target.endswith("/models/gemini-2.5-pro:streamGenerateContent?alt=sse")
    assert adapter.records[0].model == "gemini-2.5-pro"


def test_a_fallback_has_its_own_window_in_later_rounds_too(server, create_adapter):
    server.routes["/v1/models"] = {"data": [{"id": "big", "max_model_len": 9000}]}
    server.script.extend([ScriptedReply("One and ", "length"), "two."])
    adapter = create_adapter(window=2000, overflow="refuse", fallback_models=["big"], on_length="continue")
    assert adapter.send_request(CHAT, build_long_chat(), model="small").text == "One and two."
    assert ([received.json["model"] for received in server.calls], adapter.records[0].window) == (["big", "big"], 9000)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "Too many tokens today: the daily token quota is used up."),
        (
            413,
            "Request too large on tokens per minute (TPM): Limit 6000, Requested 7000, reduce the length of messages",
        ),
        (429, "Too many tokens, please wait before trying again."),
        (400, "max_tokens is too large: 90000. This model supports at most 16384 completion tokens."),
        (500, "The server had an error."),
    ],
)
def test_an_error_that_resembles_an_overflow_is_returned_unchanged(server, create_adapter, status, message):
    server.default = RawResponse(status, {"error": {"message": message}})
    adapter = create_adapter()
    with pytest.raises(openai.APIStatusError) as raised:
        adapter.send_request(CHAT, build_long_chat())
    assert (raised.value.status_code, raised.value.body, len(server.calls)) == (status, {"message": message}, 1)
    assert (adapter.records[0].outcome, adapter.records[0].overflows) == ("error", 0)


def test_an_input_cap_below_the_window_holds(server, create_adapter):
    adapter = create_adapter()
    adapter.send_request(CHAT, model="gpt-5")
    assert (adapter.records[0].window, adapter.records[0].input_budget) == (400_000, 271_800)


@pytest.mark.parametrize(
    "routes",
    [
        {"/props": {"default_generation_settings": {"n_ctx": 2048}}, "/v1/models": {"data": [{"id": "local"}]}},
        {"/v1/models": {"data": [{"id": "big", "max_model_len": 99_999}, {"id": "local", "max_model_len": 2048}]}},
        {"/v1/models": {"data": [{"id": "local", "context_length": 9999, "top_provider": {"context_length": 2048}}]}},
        {"/api/ps": {"models": [{"name": "local:latest", "context_length": 2048}]}},
        {"/api/v0/models": {"data": [{"id": "local", "max_context_length": 9999, "loaded_context_length": 2048}]}},
    ],
    ids=["llama.cpp", "vLLM", "OpenRouter", "Ollama", "LM Studio"],
)
def test_the_window_is_discovered_once(server, create_adapter, routes):
    server.routes |= routes
    adapter = create_adapter()
    adapter.send_request(CHAT, build_long_chat(), model="local")
    query_count = len(server.other_requests)
    adapter.send_request(CHAT, build_long_chat(), model="local")
    assert [record.window for record in adapter.records] == [2048, 2048]
    assert (len(server.other_requests), server.other_requests[0].headers["authorization"]) == (query_count, "Bearer k")


def test_ollama_is_made_to_load_the_model_first(server, create_adapter):
    loaded_models = []

    def load_model(received):
        loaded_models.append({"name": received.json["model"], "context_length": 4096})
        return {}

    server.routes["/api/ps"] = lambda received: {"models": loaded_models}
    server.routes["/api/generate"] = load_model
    adapter = create_adapter()
    adapter.send_request(CHAT, model="local:7b")
    assert adapter.records[0].window == 4096


def test_an_unknown_window_is_an_error_that_names_its_cause(server, create_adapter):
    with pytest.raises(InvalidSetting, match="Set `window`"):
        create_adapter().send_request(CHAT, model="local")
    create_adapter(window=4000).send_request(CHAT, model="stated")
    create_adapter(discover=False).send_request(CHAT)
    assert not any("stated" in received.target or "gpt" in received.target for received in server.other_requests)
    server.close()
    with pytest.raises(openai.APIConnectionError):
        create_adapter().send_request(CHAT, model="unreachable")


@pytest.mark.parametrize("stream", [False, True])
def test_a_silent_cut_is_noticed_and_the_next_call_fits(server, create_adapter, stream, caplog):
    server.default = create_billing_handler(1, max_tokens=2048)
    adapter = create_adapter(window=32_000)
    for model in ("cuts", "cuts", "another"):
        adapter.send_request(CHAT, build_long_chat(), model=model, stream=stream)
    assert [record.silently_cut for record in adapter.records] == [True, False, True]
    assert count_input(server.calls[1]) < 2048
    assert "seems to have cut the prompt" in caplog.text


def test_a_silent_cut_can_be_retried_or_refused(server, create_adapter):
    server.default = create_billing_handler(1, max_tokens=1500)
    adapter = create_adapter(retry_silent_cut=True)
    adapter.send_request(CHAT, build_long_chat())
    assert (adapter.records[0].retries, adapter.records[0].silently_cut, count_input(server.calls[1]) < 1500) == (
        1,
        False,
        True,
    )
    with pytest.raises(DoesNotFit):
        create_adapter(retry_silent_cut=True, overflow="refuse").send_request(CHAT, build_long_chat(), model="gpt-4.1")


def test_billed_usage_calibrates_estimates_but_changes_no_request_that_fits(server, create_adapter):
    server.default = create_billing_handler(1.8)
    adapter = create_adapter(max_input=3000, cache=False)
    for turn_count in (8, 8, 60):
        adapter.send_request(CHAT, build_long_chat(turn_count), model="verbose-tokenizer")
    assert server.calls[1].json["messages"] == build_long_chat(8)
    assert 1000 < adapter.records[2].input_tokens <= 3000
    assert "budget was lowered" in adapter.records[2].notes[-1]


def test_a_conversations_count_starts_from_its_last_billed_usage(server, create_adapter):
    server.default = create_billing_handler(0.9)
    longer = [
        *build_long_chat(20),
        {"role": "assistant", "content": "The second."},
        {"role": "user", "content": "Why?"},
    ]
    adapter = create_adapter(max_input=count({"model": "local", "messages": build_long_chat(20)}).upper)
    for chat in (longer, build_long_chat(20), longer):
        adapter.send_request(CHAT, chat, model="local")
    assert [bool(record.cuts) for record in adapter.records] == [True, False, False]
    assert adapter.records[2].estimated_input <= adapter.records[2].input_budget == adapter.records[0].input_budget


@pytest.mark.parametrize(
    ("api", "path", "key"),
    [
        ("anthropic", "/v1/messages/count_tokens", "input_tokens"),
        ("gemini", "/v1/models/gemini-2.5-flash:countTokens", "totalTokens"),
    ],
)
def test_near_the_limit_the_provider_can_be_asked_to_count(server, create_adapter, api, path, key):
    plain_adapter = create_adapter()
    plain_adapter.send_request(api, build_long_chat(20))
    upper_bound = count(server.calls[0].json, api=api, model=plain_adapter.records[0].model).upper
    for remote_tokens, max_input, is_cut in [
        (upper_bound * 2, upper_bound + 10, True),
        (upper_bound - 50, upper_bound - 10, False),
        (None, upper_bound + 10, False),
    ]:
        server.routes[path] = {key: remote_tokens} if remote_tokens else RawResponse(500)
        adapter = create_adapter(remote_count=True, max_input=max_input)
        adapter.send_request(api, build_long_chat(20), stream=True)
        assert bool(adapter.records[0].cuts) == is_cut
    server.other_requests.clear()
    adapter.send_request(api)
    assert server.other_requests == []


def build_thinking_chat(turn_count):
    thinking_block = {"type": "thinking", "thinking": "Which one?", "signature": "c2ln"}
    return [
        turn | {"content": [thinking_block, {"type": "text", "text": turn["content"]}]}
        if turn["role"] == "assistant"
        else turn
        for turn in build_long_chat(turn_count)
    ]


def send_thinking_chat(adapter, turn_count):
    return adapter.send_request(
        "anthropic", build_thinking_chat(turn_count), model="claude-opus-5-5", thinking={"type": "adaptive"}
    )


def requests_drop_block(received):
    has_drop_block = received.json["thinking"].get("block_binding") == {"prefix_mismatch_behavior": "drop_block"}
    assert has_drop_block == ("thinking-binding-controls" in received.headers.get("anthropic-beta", ""))
    return has_drop_block


def test_after_an_edit_the_provider_is_asked_to_drop_bound_thinking(server, create_adapter):
    for turn_count in (2, 40):
        send_thinking_chat(create_adapter(max_input=2000), turn_count)
    assert [(requests_drop_block(received), b"c2ln" in received.body) for received in server.calls] == [
        (False, True),
        (True, True),
    ]


def test_thinking_that_an_earlier_turns_edit_invalidated_is_dropped_too(server, create_adapter):
    server.script.append(
        RawResponse(400, {"error": {"message": "messages.1: Invalid `signature` in `thinking` block"}})
    )
    assert send_thinking_chat(create_adapter(), 2).text == "OK."
    assert list(map(requests_drop_block, server.calls)) == [False, True]


def test_thinking_is_removed_if_a_gateway_rejects_drop_block(server, create_adapter):
    server.script.append(
        RawResponse(400, {"error": {"message": "thinking.block_binding: Extra inputs are not permitted"}})
    )
    assert send_thinking_chat(create_adapter(max_input=2000), 40).text == "OK."
    assert (requests_drop_block(server.calls[1]), b"c2ln" in server.calls[1].body) == (False, False)


def test_only_the_first_attempt_carries_the_idempotency_key(server, create_adapter):
    server.script.append(build_overflow_error(2000))
    create_adapter().send_request(CHAT, build_long_chat(), extra_headers={"Idempotency-Key": "once"})
    assert [received.headers.get("idempotency-key") for received in server.calls] == ["once", None]


def test_a_tool_result_under_the_limit_is_sent_unchanged(server, create_adapter):
    call = {"id": "c1", "type": "function", "function": {"name": "water", "arguments": "{}"}}
    loop = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c1", "content": "ok " * 900}]
    body = json.dumps({"model": "gpt-4o", "messages": [*build_long_chat(2), *loop]}, indent=3).encode()
    create_adapter("proxy", max_input=1500).proxy.send(body)
    assert server.calls[0].body == body


def test_an_unparsable_request_is_forwarded_unless_it_could_exceed_a_limit(server, create_adapter):
    proxy = create_adapter("proxy", max_input=500).proxy
    server.default = RawResponse(422, {"error": "No."})
    assert proxy.send({"model": "gpt-4o", "messages": "Hello", "windowfit": {"tags": {"a": "b"}}}).status == 422
    assert proxy.send(b"not JSON").status == 422
    assert [received.body for received in server.calls] == [b'{"model":"gpt-4o","messages":"Hello"}', b"not JSON"]
    assert proxy.send({"model": "gpt-4o", "messages": "Hello " * 900}).status == 400
    assert proxy.send({"model": "gpt-4o", "messages": "Hello", "windowfit": {"facts": ["A fact."]}}).status == 400
    outcomes = [(record["outcome"], record["fitted"]) for record in proxy.wait_for_records(4)]
    assert outcomes == [("error", False)] * 2 + [("refused", True)] * 2


def test_the_record_of_a_refusal_has_the_sizes_and_no_prompt_text(create_adapter):
    proxy = create_adapter("proxy", max_input=500).proxy
    content = f"<roses>{'Hello ' * 900}</roses> Why?"
    response = proxy.send({"model": "gpt-4o", "messages": [{"role": "user", "content": content}]})
    [record] = proxy.wait_for_records(1)
    [note] = record["notes"]
    assert "and 500 are available (question " in note
    assert response.json["error"]["message"].startswith(note.removeprefix("Refused: "))
    assert "roses" not in note
