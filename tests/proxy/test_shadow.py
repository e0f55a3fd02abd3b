"""Shadow mode, and the opt-out for one request."""

import gzip
import json
import threading
from decimal import Decimal

import pytest
from proxies import CHAT_PATH, build_long_chat, run_proxy_thread
from upstream import RawResponse, ScriptedReply, build_overflow_error

from windowfit import Budget, count
from windowfit.proxy import ProxySettings

LONG_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}
OPT_OUT_HEADERS = {"X-Windowfit-Mode": "shadow"}


@pytest.fixture
def shadow_proxy(start_proxy):
    return start_proxy('max_input = 1500\n[serve]\nmode = "shadow"')


@pytest.mark.parametrize("stream", [False, True])
def test_the_original_bytes_are_forwarded_and_the_saving_is_recorded(shadow_proxy, server, stream):
    stream_fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    body = json.dumps(LONG_REQUEST | stream_fields, indent=1).encode()
    input_tokens = count(LONG_REQUEST).tokens
    server.default = ScriptedReply("The second.", input_tokens=input_tokens, output_tokens=10)
    response = shadow_proxy.send(body)
    assert (response.status, server.calls[0].body) == (200, body)
    [record] = shadow_proxy.wait_for_records()
    assert (record["id"], record["shadow"], record["outcome"]) == (response.headers["x-windowfit-id"], True, "answered")
    assert (record["streamed"], record["input_tokens"], record["model"]) == (stream, input_tokens, "gpt-4o")
    assert {cut["section"] for cut in record["cuts"]} == {"history"}
    assert record["estimated_input"] <= 1500
    input_price = Decimal("2.5e-6")
    cost, uncut_cost, expected_cost = (Decimal(str(record[name])) for name in ("cost", "uncut_cost", "expected_cost"))
    assert cost == uncut_cost == input_tokens * input_price + Decimal("1e-4")
    assert uncut_cost - expected_cost == (input_tokens - record["estimated_input"]) * input_price


def test_nothing_is_refused_or_retried(shadow_proxy, server):
    server.routes["/v1/batches"] = {"id": "batch_1"}
    server.script.extend(["OK.", RawResponse(200, {}), RawResponse(200, {}), build_overflow_error(3000)])
    compressed = gzip.compress(json.dumps(LONG_REQUEST).encode())
    responses = [
        shadow_proxy.send({"model": "gpt-4o", "messages": build_long_chat(0, "water the beans " * 2000)}),
        shadow_proxy.send(compressed, headers={"Content-Encoding": "gzip"}),
        shadow_proxy.send(b"\x01", headers={"Content-Encoding": "br"}),
        shadow_proxy.send(LONG_REQUEST),
        shadow_proxy.send({"input_file_id": "file_1"}, "/v1/batches"),
    ]
    assert [response.status for response in responses] == [200, 200, 200, 400, 200]
    assert (len(server.calls), server.calls[1].body) == (4, compressed)
    first_record = shadow_proxy.wait_for_records(4)[0]
    assert "would have been refused" in first_record["notes"][0]


def test_the_response_does_not_wait_for_the_fit(server, tmp_path):
    resume_counting = threading.Event()
    wait_results = set()

    def count_tokens(text):
        wait_results.add(resume_counting.wait(10))
        return len(text.split())

    budget = Budget(max_input=1500, tokenizer=count_tokens)
    settings = ProxySettings(upstream=server.url, port=0, store=tmp_path / "a.db", budget=budget, mode="shadow")
    with run_proxy_thread(settings) as proxy:
        assert [proxy.send(LONG_REQUEST).status for _ in range(3)] == [200] * 3
        resume_counting.set()
        assert [bool(record["cuts"]) for record in proxy.wait_for_records(3)] == [True] * 3
    assert wait_results == {True}


def test_the_options_field_is_removed_and_its_documents_are_still_sent(shadow_proxy, server):
    shadow_proxy.send(LONG_REQUEST | {"windowfit": {"tags": {"task": "garden"}}})
    shadow_proxy.send(LONG_REQUEST | {"windowfit": {"documents": ["The fourth bed needs water."]}})
    assert server.calls[0].json == LONG_REQUEST
    assert b"The fourth bed needs water." in server.calls[1].body
    records = shadow_proxy.wait_for_records(2)
    assert [(record["shadow"], record["tags"]) for record in records] == [(True, {"task": "garden"}), (False, {})]


def test_a_client_can_opt_in_to_enforcement(shadow_proxy, server):
    shadow_proxy.send(LONG_REQUEST, headers={"X-Windowfit-Mode": "Enforce"})
    assert count(server.calls[0].json).tokens <= 1500
    assert shadow_proxy.send(LONG_REQUEST, headers={"X-Windowfit-Mode": "off"}).status == 400


def test_a_client_can_opt_out_of_one_request_if_the_operator_allows_it(start_proxy, server):
    proxy = start_proxy("max_input = 1500\n[serve]\nallow_opt_out = true")
    proxy.send(LONG_REQUEST, headers=OPT_OUT_HEADERS)
    proxy.send(LONG_REQUEST)
    assert [request.json == LONG_REQUEST for request in server.calls] == [True, False]
    assert "x-windowfit-mode" not in server.calls[0].headers
    assert [record["shadow"] for record in proxy.wait_for_records(2)] == [True, False]


@pytest.mark.parametrize(
    "config",
    [
        "max_input = 1500",
        "max_cost = 1\n[serve]\nallow_opt_out = true",
        '[serve]\nallow_opt_out = true\n[[quotas]]\nscope = "all"\nperiod = "day"\nmax_cost = 1',
    ],
)
def test_opting_out_is_forbidden_by_default_and_under_a_spending_cap(start_proxy, server, config):
    assert (start_proxy(config).send(LONG_REQUEST, CHAT_PATH, OPT_OUT_HEADERS).status, server.calls) == (403, [])
