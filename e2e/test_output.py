"""Replies that a real llama.cpp server truncates, or that `stream_cap` limits, through the official SDKs."""

import json

import pytest
from calls.sdks import SdkAdapter
from proxies import wait_for_records

from windowfit import Budget, count
from windowfit.store import Store

APIS = ("openai-chat", "openai-responses", "anthropic")
STORY_PROMPT = "Write a long story about a lighthouse keeper."
GREEDY_SAMPLING = {"extra_body": {"temperature": 0}}


@pytest.fixture
def send_call(llama, tmp_path):
    """A function that makes one call with the budget `settings`, and returns the reply and its record."""

    def send_call(settings, api, question, kind="wrap", **request):
        budget = Budget(tokenizer=llama.tokenizer, **settings)
        path = str(tmp_path / "calls.db")
        with Store(path) as store:
            with SdkAdapter(llama.url, budget, kind, path if kind == "proxy" else store) as client:
                reply = client.send_request(api, question, model=llama.model, **GREEDY_SAMPLING | request)
            [record] = wait_for_records(store)
        return reply, record

    return send_call


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("kind", "stream"), [("wrap", False), ("proxy", True)])
def test_a_cut_reply_is_continued(llama, send_call, api, kind, stream):
    settings = {"on_length": "continue", "max_rounds": 2, "prices": (1, 1)}
    reply, record = send_call(settings, api, STORY_PROMPT, kind, stream=stream, limit=32)
    assert reply.text.count(reply.text[:40]) == 1  # llama.cpp repeats the prefill.
    assert (record["outcome"], record["rounds"], record["output_tokens"]) == ("answered", 2, reply.output_tokens)
    assert 32 < count(reply.text, Budget(tokenizer=llama.tokenizer)).tokens <= reply.output_tokens
    assert float(record["cost"]) == pytest.approx((record["input_tokens"] + record["output_tokens"]) / 1e6)


@pytest.mark.parametrize("stream", [False, True])
def test_cut_json_is_requested_again(send_call, stream):
    schema = {"type": "object", "properties": {"beds": {"const": list(range(8))}}, "required": ["beds"]}
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "beds", "schema": schema | {"additionalProperties": False}},
    }
    reply, record = send_call(
        {"on_length": "continue"},
        "openai-chat",
        "List the beds.",
        stream=stream,
        limit=8,
        response_format=response_format,
    )
    assert (json.loads(reply.text), reply.stop) == ({"beds": list(range(8))}, "stop")
    assert record["rounds"] == record["retries"] + 1 > 1
    assert record["output_tokens"] == reply.output_tokens


@pytest.mark.parametrize("api", APIS)
def test_a_stream_is_capped(llama, send_call, api):
    reply, record = send_call({"stream_cap": 20}, api, STORY_PROMPT, stream=True, limit=1000)
    assert (reply.stop, count(reply.text, Budget(tokenizer=llama.tokenizer)).tokens) == ("length", 20)
    assert (record["stop"], record["rounds"], record["estimated_output"]) == ("length", 1, 20)
