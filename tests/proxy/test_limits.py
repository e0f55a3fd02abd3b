"""Bounds on bytes and work in flight, and timeouts."""

import gc
import gzip
import json
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from proxies import CHAT_PATH, build_long_chat, run_proxy_thread
from upstream import RawResponse

from windowfit import Budget, InvalidSetting
from windowfit.calls.context import CallContext
from windowfit.proxy import ProxySettings

SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
PADDED_BODY = json.dumps(SHORT_REQUEST | {"user": "a" * 700_000}).encode()
BYTE_LIMITS = "[serve]\nmax_body_mb = 1\nmax_tenant_in_flight_mb = 1\nmax_in_flight_mb = 2"


def build_key_header(key):
    return {"Authorization": f"Bearer {key}"}


def test_bytes_in_flight_are_bounded_for_each_tenant_and_in_total(start_proxy, server):
    proxy = start_proxy(BYTE_LIMITS)
    arrivals = queue.Queue()
    resume_replies = threading.Event()

    def delay_reply(request):
        arrivals.put(request)
        resume_replies.wait(20)
        return "OK."

    server.script.extend([delay_reply] * 2)
    with ThreadPoolExecutor(2) as pool:
        futures = []
        for key in "ab":
            futures.append(pool.submit(proxy.send, PADDED_BODY, headers=build_key_header(key)))
            arrivals.get(timeout=20)
        rejections = [
            proxy.send(PADDED_BODY, headers=build_key_header("a")),
            proxy.send(gzip.compress(PADDED_BODY), headers=build_key_header("a") | {"Content-Encoding": "gzip"}),
            proxy.send(iter([PADDED_BODY]), headers=build_key_header("a")),
            proxy.send(PADDED_BODY, "/v1/messages", build_key_header("c")),
        ]
        small_status = proxy.send(SHORT_REQUEST, headers=build_key_header("c")).status
        resume_replies.set()
    assert [response.status for response in rejections] == [429, 429, 429, 503]
    assert {response.headers["Retry-After"] for response in rejections} == {"1"}
    assert rejections[3].json["type"] == "error"
    assert [small_status, *(future.result().status for future in futures)] == [200] * 3
    assert proxy.send(PADDED_BODY, headers=build_key_header("a")).status == 200
    statuses = [record["status"] for record in proxy.wait_for_records(8) if record["outcome"] == "refused"]
    assert sorted(statuses) == [429, 429, 429, 503]


def test_a_declared_length_that_is_never_sent_does_not_block_other_tenants(start_proxy):
    proxy = start_proxy(BYTE_LIMITS)
    with ExitStack() as stack:
        for key in "abc":
            connection = stack.enter_context(closing(proxy.open_connection()))
            connection.request("POST", CHAT_PATH, headers=build_key_header(key) | {"Content-Length": 1 << 20})
        assert proxy.send(PADDED_BODY).status == 200


def test_a_body_of_many_empty_containers_is_refused_before_it_is_parsed(start_proxy):
    response = start_proxy(BYTE_LIMITS).send(SHORT_REQUEST | {"metadata": [{}] * 40_000})
    assert response.status == 413
    assert "32,768 opening brackets" in response.json["error"]["message"]


def test_a_small_body_of_many_messages_is_charged_for_the_memory_of_its_fit(start_proxy, server):
    proxy = start_proxy(BYTE_LIMITS)
    statuses = []
    server.script.append(lambda _: statuses.append(proxy.send(SHORT_REQUEST).status) or "OK.")
    assert proxy.send(SHORT_REQUEST | {"messages": SHORT_REQUEST["messages"] * 10_000}).status == 200
    assert statuses == [429]


def test_a_tenant_with_a_backlog_is_fitted_off_the_event_loop_of_a_shared_proxy(server, tmp_path):
    is_fit_started = threading.Event()
    resume_counting = threading.Event()
    threads_by_text = {}

    def count_tokens(text):
        threads_by_text[text] = threading.current_thread()
        if text == "Slow":
            is_fit_started.set()
            resume_counting.wait(20)
        return len(text.split())

    def send_question(question, padding_length, key="a"):
        body = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}], "user": "a" * padding_length}
        assert proxy.send(body, headers=build_key_header(key)).status == 200

    budget = Budget(tokenizer=count_tokens)
    settings = ProxySettings(upstream=server.url, port=0, store=tmp_path / "a.db", budget=budget)
    with run_proxy_thread(settings) as proxy, ThreadPoolExecutor(2) as pool:
        send_question("Load", 0, key="b")
        send_question("Load", 0)
        send_question("Alone", 50_000)
        futures = [pool.submit(send_question, "Slow", 200_000)]
        assert is_fit_started.wait(20)
        futures.append(pool.submit(send_question, "Behind", 50_000))
        while b"windowfit_calls_in_progress 2" not in proxy.send(None, "/_windowfit/metrics", method="GET").body:
            assert not futures[-1].done()
        send_question("Other", 50_000, key="b")
        resume_counting.set()
        for future in futures:
            future.result()
    assert threads_by_text["Other"] is threads_by_text["Alone"] is not threads_by_text["Behind"]


def test_a_tenants_abandoned_fits_never_start_and_delay_no_other_tenant(server, tmp_path):
    started_texts = queue.Queue()
    resume_counting = threading.Event()

    def count_tokens(text):
        if text.startswith("Slow"):
            started_texts.put(text)
            resume_counting.wait(20)
        return len(text.split())

    def build_body(question):
        messages = [{"role": "user", "content": question}]
        return {"model": "gpt-4o", "messages": messages, "windowfit": {"documents": ["A document."]}}

    budget = Budget(tokenizer=count_tokens)
    with run_proxy_thread(ProxySettings(upstream=server.url, port=0, store=tmp_path / "a.db", budget=budget)) as proxy:
        with ExitStack() as stack:
            for index in range(8):
                connection = stack.enter_context(closing(proxy.open_connection()))
                connection.request("POST", CHAT_PATH, json.dumps(build_body(f"Slow {index}")), build_key_header("a"))
            running_text = started_texts.get(timeout=20)
            assert proxy.send(build_body("Fast")).status == 200
        assert [record["outcome"] for record in proxy.wait_for_records(9)].count("cancelled") == 8
        resume_counting.set()
        assert proxy.send(build_body("Fast"), headers=build_key_header("a")).status == 200
    assert {text[:6] for text in started_texts.queue} <= {running_text[:6]}
    assert len(server.calls) == 2


@pytest.mark.parametrize("padding_length", [0, 200_000], ids=["on the loop", "in a thread"])
@pytest.mark.parametrize(
    ("fields", "status"),
    [({}, 200), ({"stream": True}, 200), ({"messages": build_long_chat(0, "a b " * 3000)}, 400)],
    ids=["answered", "streamed", "refused"],
)
def test_a_finished_call_is_freed_without_a_garbage_collection(proxy, fields, status, padding_length):
    def count_contexts():
        return sum(type(value) is CallContext for value in gc.get_objects())

    gc.collect()
    initial_count = count_contexts()
    gc.disable()
    try:
        for _ in range(3):
            assert proxy.send(SHORT_REQUEST | fields | {"user": "a" * padding_length}).status == status
        proxy.wait_for_records(3)
        assert count_contexts() <= initial_count + 1  # The handler of the last call may not have returned yet.
    finally:
        gc.enable()


def test_a_stalled_upload_gets_408(start_proxy):
    proxy = start_proxy("[serve]\nclient_timeout_seconds = 1")
    response = proxy.send(b"{", headers={"Content-Length": "100"})
    assert response.status == 408
    assert "client_timeout_seconds" in response.json["error"]["message"]


def test_a_client_that_stops_reading_ends_the_upstream_call(start_proxy, server):
    proxy = start_proxy("[serve]\nclient_timeout_seconds = 1")
    server.routes["/file"] = RawResponse(200, [bytes(1 << 20)] * 100)
    with closing(proxy.open_connection()) as connection:
        connection.request("GET", "/file")
        with connection.getresponse():
            assert server.other_requests[0].disconnected.wait(20)


def test_a_silent_upstream_times_out_before_and_during_its_response(start_proxy, server):
    proxy = start_proxy("[serve]\nupstream_timeout_seconds = 1")
    resume_upstream = threading.Event()
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}}]}\n\n'
    server.script.append(lambda _: resume_upstream.wait(20) and "OK.")
    server.script.append(RawResponse(200, [event, lambda: resume_upstream.wait(20)]))
    responses = [proxy.send(SHORT_REQUEST), proxy.send(SHORT_REQUEST | {"stream": True})]
    resume_upstream.set()
    assert [response.status for response in responses] == [502, 200]
    assert all(b"Timeout" in response.body for response in responses)
    assert [record["outcome"] for record in proxy.wait_for_records(2)] == ["error", "error"]


def test_an_overlong_model_name_is_refused_and_not_recorded(proxy):
    assert proxy.send(SHORT_REQUEST | {"model": "a" * 3000}).status == 400
    assert proxy.wait_for_records()[0]["model"] == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_in_flight_mb = 8", "below max_body_mb"),
        ("workers = 0", "from 1 to 256"),
        ('mode = "shadwo"', "Did you mean 'shadow'"),
        ('uncapped_paths = ["v1/batches"]', "takes URL paths"),
    ],
)
def test_an_invalid_setting_names_its_remedy(start_proxy, line, message):
    with pytest.raises(InvalidSetting, match=message):
        start_proxy(f"[serve]\n{line}")
