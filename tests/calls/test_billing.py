"""Recorded usage and cost follow the provider's bill, and `max_cost` bounds it."""

import json
from decimal import Decimal

import httpx2
import openai
import pytest
from calls.sdks import RecordingStore
from proxies import build_long_chat
from upstream import RawResponse

from windowfit import Budget, InvalidSetting, catalog, count, fit, wrap
from windowfit.prices import Prices

QUESTION = [{"role": "user", "content": "Which bed?"}]
PRICES = Prices(
    1, 10, 0.1, 1.25, long_cache_write=2, audio_input=30, audio_output=60, service_tiers={"fast": 3, "us": 1.1}
)
CHAT = "/v1/chat/completions", {"model": "gpt-5.6", "messages": QUESTION}
RESPONSES = "/v1/responses", {"model": "gpt-5.6", "input": QUESTION}
MESSAGES = "/v1/messages", {"model": "claude-opus-5-6", "max_tokens": 100, "messages": QUESTION}
GEMINI = "/v1beta/models/gemini-2.5-flash:generateContent", {"contents": [{"parts": [{"text": "Which bed?"}]}]}


def record_call(server, route, request_fields, response, **settings):
    path, request = route
    server.default = response
    store = RecordingStore()
    with wrap(httpx2.Client(), Budget(discover=False, **settings), store=store) as client:
        client.post(server.url + path, json=request | request_fields).raise_for_status()
    [record] = store.records
    return record


def build_chat_response(**usage):
    choice = {"index": 0, "message": {"content": "Bed 4."}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 100, **usage}}


def build_claude_response(**usage):
    return {"content": [], "stop_reason": "end_turn", "usage": {"input_tokens": 1000, "output_tokens": 100, **usage}}


def build_gemini_response(**usage):
    usage = {"promptTokenCount": 1000, "candidatesTokenCount": 100, **usage}
    return {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}


LONG_WRITE_DETAILS = {
    "cache_write_tokens": 800,
    "cache_write_tokens_details": {"ttl_12h_tokens": 400, "ttl_30m_tokens": 400},
}
BILLS = {
    "standard": (CHAT, {}, build_chat_response(), 2000),
    "reported tier": (CHAT, {}, build_chat_response() | {"service_tier": "priority"}, 4000),
    "requested tier": (CHAT, {"service_tier": "flex"}, build_chat_response(), 1000),
    "downgraded tier": (CHAT, {"service_tier": "priority"}, build_chat_response() | {"service_tier": "default"}, 2000),
    "audio": (
        CHAT,
        {},
        build_chat_response(
            prompt_tokens_details={"audio_tokens": 100}, completion_tokens_details={"audio_tokens": 50}
        ),
        900 + 3000 + 500 + 3000,
    ),
    "requested TTL": (
        CHAT,
        {"prompt_cache_options": {"ttl": "12h"}},
        build_chat_response(prompt_tokens_details={"cache_write_tokens": 1000}),
        3000,
    ),
    "two TTLs": (
        RESPONSES,
        {},
        {
            "status": "completed",
            "usage": {"input_tokens": 1000, "output_tokens": 100, "input_tokens_details": LONG_WRITE_DETAILS},
        },
        200 + 500 + 800 + 1000,
    ),
    "one hour": (
        MESSAGES,
        {},
        build_claude_response(cache_creation_input_tokens=500, cache_creation={"ephemeral_1h_input_tokens": 500}),
        3000,
    ),
    "speed and region": (
        MESSAGES,
        {},
        build_claude_response(speed="fast", inference_geo="us", service_tier="priority"),
        6600,
    ),
    "batch": (MESSAGES, {}, build_claude_response(service_tier="batch"), 1000),
    "compaction": (
        MESSAGES,
        {},
        build_claude_response(
            iterations=[
                {"type": "compaction", "input_tokens": 9000, "output_tokens": 100},
                {"type": "message", "input_tokens": 1000, "output_tokens": 100},
            ]
        ),
        12_000,
    ),
    "tool prompt": (GEMINI, {}, build_gemini_response(toolUsePromptTokenCount=5000), 7000),
    "Vertex tier": (GEMINI, {}, build_gemini_response(trafficType="ON_DEMAND_FLEX"), 1000),
    "Gemini audio": (
        GEMINI,
        {},
        build_gemini_response(promptTokensDetails=[{"modality": "AUDIO", "tokenCount": 100}]),
        4900,
    ),
}


@pytest.mark.parametrize(("route", "fields", "response", "expected_millionths"), BILLS.values(), ids=BILLS)
def test_the_recorded_cost_is_the_bill(server, route, fields, response, expected_millionths):
    assert record_call(server, route, fields, response, prices=PRICES).cost == Decimal(expected_millionths) / 10**6


def test_an_advisor_is_billed_at_the_prices_of_its_own_model(server):
    iteration = {"type": "advisor_message", "model": "claude-haiku-4-5", "input_tokens": 5000, "output_tokens": 50}
    record = record_call(server, MESSAGES, {}, build_claude_response(iterations=[iteration]))
    executor_cost = catalog.lookup("claude-opus-5-6").prices.cost(1000, 100)
    assert record.cost == executor_cost + catalog.lookup("claude-haiku-4-5").prices.cost(5000, 50)
    assert record.input_tokens == 6000


def test_input_that_the_server_reports_as_cleared_is_no_silent_cut(server):
    fields = {"messages": build_long_chat(100)}
    edits = {"context_management": {"applied_edits": [{"type": "clear_tool_uses_20250919"}]}}
    assert not record_call(server, MESSAGES, fields, build_claude_response() | edits).silently_cut
    assert record_call(server, MESSAGES, fields, build_claude_response()).silently_cut


AUDIO_QUESTION = {
    "role": "user",
    "content": [{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}],
}


@pytest.mark.parametrize(
    ("fields", "input_price", "output_price"),
    [
        ({"model": "gpt-5.6"}, "1.25", "10"),
        ({"model": "gpt-5.6", "prompt_cache_options": {"mode": "explicit"}}, "1", "10"),
        ({"model": "gpt-5.6", "prompt_cache_options": {"ttl": "12h"}, "service_tier": "priority"}, "4", "20"),
        ({"model": "gpt-5.6", "service_tier": "flex"}, "1.25", "10"),
        (
            {
                "model": "gpt-audio",
                "audio": {"voice": "alloy"},
                "messages": [*build_long_chat(400)[:-1], AUDIO_QUESTION],
            },
            "30",
            "60",
        ),
        (
            {
                "model": "claude-opus-5-6",
                "system": "Be brief.",
                "cache_control": {"type": "ephemeral", "ttl": "1h"},
                "speed": "fast",
            },
            "6",
            "30",
        ),
    ],
)
def test_max_cost_holds_at_the_highest_prices_that_the_request_can_have(fields, input_price, output_price):
    fitted = fit({"max_tokens": 100, "messages": build_long_chat(400), **fields}, Budget(max_cost=0.02, prices=PRICES))
    bill = Prices(input_price, output_price).cost(count(fitted.request).upper, 100)
    assert fitted.report.cuts
    assert fitted.report.cost == bill <= Decimal("0.02")


def test_the_catalogue_has_prices_by_ttl_service_tier_and_audio():
    claude = catalog.lookup("claude-opus-5-6").prices
    assert claude.long_cache_write == 2 * claude.input
    assert claude.for_service_tier("batch").cost(1000, 100) == claude.cost(1000, 100) / 2
    assert catalog.lookup("gpt-audio").prices.audio_output == 64


@pytest.mark.parametrize("service_tiers", ["priority", {"priority": 0}, {"priority": "twice"}, 2])
def test_invalid_service_tiers_are_refused(service_tiers):
    with pytest.raises(InvalidSetting, match=r"prices\.service_tiers"):
        Prices(1, 2, service_tiers=service_tiers)


def stream_chat(server, **settings):
    store = RecordingStore()
    base_client = server.register_client(openai.OpenAI(api_key="k", base_url=server.url + "/v1", max_retries=0))
    client = wrap(base_client, Budget(discover=False, **settings), store=store)
    return list(client.chat.completions.create(model="gpt-4o", messages=QUESTION, stream=True)), store.records[0]


@pytest.mark.parametrize("settings", [{}, {"output": 100}, {"on_length": "continue"}])
def test_a_chat_stream_is_recorded_with_its_usage_which_the_client_does_not_get(server, settings):
    chunks, record = stream_chat(server, **settings)
    assert server.calls[0].json["stream_options"] == {"include_usage": True}
    assert (record.output_tokens, record.estimated_output) == (1, None)
    assert all(chunk.choices for chunk in chunks)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "OK."


def test_a_server_that_rejects_stream_options_gets_the_clients_request(server):
    rejection = RawResponse(422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "stream_options"]}]})
    server.default = lambda request: rejection if "stream_options" in request.json else "OK."
    assert [stream_chat(server)[1].retries for _ in range(2)] == [1, 0]


def test_a_deployment_that_rejects_max_tokens_gets_max_completion_tokens(server):
    message = (
        "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    )
    rejection = RawResponse(400, {"error": {"message": message}})

    def build_response(request):
        return rejection if "max_tokens" in request.json else "OK."

    record_call(server, CHAT, {"model": "prod"}, build_response, window=8000, output=300)
    assert server.calls[-1].json["max_completion_tokens"] == 300
    with pytest.raises(httpx2.HTTPStatusError):  # The client's own field is not changed.
        record_call(server, CHAT, {"model": "staging", "max_tokens": 50}, build_response, window=8000)


def test_a_gemini_body_that_names_its_model_gets_its_limit_in_generation_config(server):
    record_call(server, GEMINI, {"model": "models/gemini-2.5-flash"}, "OK.", output=300)
    assert server.calls[0].json["generationConfig"] == {"maxOutputTokens": 300}


def test_an_ollama_cloud_model_has_the_window_that_its_details_state(server):
    model_info = {"general.architecture": "kimi", "kimi.context_length": 262_144}
    server.routes = {"/api/ps": {"models": []}, "/api/show": {"model_info": model_info}}
    store = RecordingStore()
    with wrap(httpx2.Client(), store=store) as client:
        client.post(
            server.url + "/v1/chat/completions", content=json.dumps({"model": "kimi:cloud", "messages": QUESTION})
        )
    assert store.records[0].window == 262_144
    assert "/api/generate" not in [request.target for request in server.other_requests]
