"""Quotas as a client sees them, through `wrap` and the proxy."""

import asyncio
import pickle
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from decimal import Decimal

import openai
import pytest
from proxies import build_long_chat, wait_for_records
from upstream import APIS, RawResponse, ScriptedReply, Upstream

import windowfit
from windowfit import Budget, InvalidSetting, Quota, QuotaExceeded, insight, wrap
from windowfit.store import Store

CHAT = "openai-chat"
REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "List the beds."}], "max_tokens": 100}
WORST_CASE_TOKENS = windowfit.count(REQUEST).upper + 100
CALL_TOKENS = 100


def build_quota(max_tokens=350, **settings):
    return Quota(period="month", max_tokens=max_tokens, **settings)


def read_usage(store, quota):
    store.quota_counters.flush_changes()
    [entry] = insight.get_quota_usage(store, [quota])
    return entry


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("kind", "stream"), [("wrap", False), ("async", True)])
def test_spent_quota_raises_and_sends_nothing(create_adapter, server, store, api, kind, stream):
    quota = build_quota(max_tokens=390)
    adapter = create_adapter(quota, kind)
    for _ in range(3):
        adapter.send_request(api, stream=stream)
    with pytest.raises(QuotaExceeded, match="monthly quota of all calls has 90 tokens left of 390") as exception_info:
        adapter.send_request(api, stream=stream)
    assert pickle.loads(pickle.dumps(exception_info.value)).retry_after == exception_info.value.retry_after > 0
    usage = read_usage(store, quota)
    assert (len(server.calls), usage["used"], usage["reserved"], usage["refusals"]) == (3, 300, 0, 1)
    store.flush()
    assert [(call["outcome"], call["rounds"]) for call in insight.calls(store, limit=1)["calls"]] == [("refused", 0)]


@pytest.mark.parametrize(
    ("api", "error_name"),
    [(CHAT, "insufficient_quota"), ("anthropic", "rate_limit_error"), ("gemini", "RESOURCE_EXHAUSTED")],
)
def test_proxy_answers_429_in_the_format_of_the_provider(create_adapter, api, error_name):
    with pytest.raises(Exception, match="429") as exception_info:
        create_adapter(build_quota(50), "proxy").send_request(api)
    response = exception_info.value.response
    assert (response.status_code, response.headers["x-should-retry"]) == (429, "false")
    assert error_name in response.text
    assert 0 < int(response.headers["retry-after"]) <= 31 * 86_400


@pytest.mark.parametrize(("scope", "argument"), [("tenant", "tenant"), ("tag:team", "tags")])
def test_each_scope_value_has_its_own_counter_and_limit(server, store, scope, argument):
    client = server.register_client(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k"))
    client = wrap(client, Budget(quotas=[build_quota(150, scope=scope, limits={"large": 450})]), store=store)

    def count_answers(name):
        value = name and (name if argument == "tenant" else {"team": name})
        answers = []
        with windowfit.call(**{argument: value}, budget=Budget(max_input=900)), suppress(QuotaExceeded):
            while len(answers) < 10:
                answers.append(client.chat.completions.create(**REQUEST))
        return len(answers)

    assert [count_answers(name) for name in ("a", "b\0", "large", None, "a")] == [1, 1, 4, 1, 0]


def test_cost_is_settled_at_the_billed_price_with_caching(create_adapter, server, store):
    quota = Quota(period="month", max_cost=1)
    server.default = ScriptedReply(input_tokens=10, cached_tokens=8, output_tokens=3)
    create_adapter(quota, prices={"input": 2, "output": 10, "cached_input": "0.5"}).send_request(CHAT)
    assert read_usage(store, quota)["used"] == Decimal("0.000038")


@pytest.mark.parametrize(("prices", "message"), [(None, "needs the prices of local"), ("1,2,EUR", "are in EUR")])
def test_cost_quota_refuses_a_model_that_it_cannot_count(create_adapter, server, prices, message):
    adapter = create_adapter(Quota(period="day", max_cost=1), window=4000, prices=prices)
    with pytest.raises(InvalidSetting, match=message):
        adapter.send_request(CHAT, model="local")
    assert not server.calls


def test_uncountable_requests_are_refused_and_unseen_input_reserves_the_window(create_adapter, server):
    proxy = create_adapter(build_quota(50_000), "proxy").proxy
    assert proxy.send({"model": "gpt-4o", "prompt": "Hi"}, "/v1/completions").status == 400
    assert proxy.send({"model": "gpt-4o", "messages": "Hi"}).status == 400
    request = {"model": "gpt-4o", "input": "Hi", "max_output_tokens": 20}
    assert proxy.send(request | {"previous_response_id": "resp_1"}, "/v1/responses").status == 429
    assert proxy.send(REQUEST | {"n": 100, "max_tokens": 1000}).status == 429
    assert not server.calls
    assert all(request.method == "GET" for request in server.other_requests)


def test_output_limit_is_added_only_if_the_longest_reply_does_not_fit(create_adapter, server):
    create_adapter(build_quota(100_000)).send_request(CHAT, limit=None)
    create_adapter(build_quota(5000)).send_request(CHAT, limit=None)
    create_adapter(build_quota(100_000), max_input=500).send_request(CHAT, limit=None, model="local")
    limits = [call.json.get("max_completion_tokens", call.json.get("max_tokens")) for call in server.calls]
    assert limits == [None, 1000, 1000]


def test_continuations_count_and_end_at_the_quota(create_adapter, server, store):
    quota = build_quota(450)
    texts = iter(["Beans grow. ", "Peas climb high. ", "Kale is hardy. ", "Leeks wait long. ", "Chard is red. "])
    server.default = lambda _: ScriptedReply(next(texts), stop="length", input_tokens=10, output_tokens=90)
    reply = create_adapter(quota, on_length="continue", max_rounds=9).send_request(CHAT)
    assert (reply.stop, reply.text[:17]) == ("length", "Beans grow. Peas ")
    assert 200 <= read_usage(store, quota)["used"] == CALL_TOKENS * len(server.calls) <= 450


@pytest.mark.parametrize("has_own_client", [False, True])
def test_summaries_count(create_adapter, server, store, has_own_client):
    quota = build_quota(100_000)
    client = server.register_client(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k"))
    summarize = windowfit.summarizer(client, "gpt-4o-mini") if has_own_client else "gpt-4o-mini"
    server.default = ScriptedReply("The gardener listed the beds.", input_tokens=1200, output_tokens=10)
    options = {"summarize": summarize}
    create_adapter(quota, options=options, max_input=1500).send_request(CHAT, build_long_chat())
    assert server.calls[0].json["model"] == "gpt-4o-mini"
    assert read_usage(store, quota)["used"] == 1210 * len(server.calls)

    server.calls.clear()
    with pytest.raises(QuotaExceeded):
        create_adapter(build_quota(10), options=options, max_input=1500).send_request(CHAT, build_long_chat(70))
    assert not server.calls


@pytest.mark.parametrize("kind", ["wrap", "async"])
@pytest.mark.parametrize("summary_limit", [None, 100_000, 200_000], ids=["no quota", "same quota", "same counter"])
def test_a_wrapped_summarizer_is_charged_once(create_adapter, server, store, kind, summary_limit):
    quota = build_quota(100_000)
    client_class = openai.AsyncOpenAI if kind == "async" else openai.OpenAI
    client = client_class(base_url=f"{server.url}/v1", api_key="k")
    summary_budget = Budget(quotas=[build_quota(summary_limit)] if summary_limit else [])
    summarize = windowfit.summarizer(wrap(client, summary_budget, store=store), "gpt-4o-mini")
    server.default = ScriptedReply("The gardener listed the beds.", input_tokens=1200, output_tokens=10)
    adapter = create_adapter(quota, kind, options={"summarize": summarize}, max_input=1500)
    adapter.callback(adapter._run_close, client.close)

    adapter.send_request(CHAT, build_long_chat())

    assert server.calls[0].json["model"] == "gpt-4o-mini"
    assert read_usage(store, quota)["used"] == 1210 * len(server.calls)


def test_a_wrapped_summarizer_reserves_once_and_is_charged_its_billed_usage(create_adapter, server, store):
    quota = build_quota(100_000)
    client = server.register_client(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k"))
    reserved_counts = []

    def record_reservation(_):
        reserved_counts.append(read_usage(store, quota)["reserved"])
        return ScriptedReply("The gardener listed the beds.", input_tokens=1200, output_tokens=10)

    def summarize(prompt, max_tokens):
        record_reservation(None)
        messages = [{"role": "user", "content": prompt}]
        reply = wrapped_client.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=max_tokens)
        return reply.choices[0].message.content

    server.default = record_reservation
    with Store(store.url) as second_store:
        wrapped_client = wrap(client, Budget(quotas=[quota]), store=second_store)
        create_adapter(quota, options={"summarize": summarize}, max_input=1500).send_request(CHAT, build_long_chat())

    assert reserved_counts[0] == reserved_counts[1] > 0
    assert read_usage(store, quota)["used"] == 1210 * len(server.calls)


def test_a_wrapped_summarizer_with_another_store_is_charged_in_both(create_adapter, server, store, tmp_path):
    quota = build_quota(100_000)
    client = server.register_client(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k"))
    server.default = ScriptedReply("The gardener listed the beds.", input_tokens=1200, output_tokens=10)
    with Store(tmp_path / "other.db") as other_store:
        summarize = windowfit.summarizer(wrap(client, Budget(quotas=[quota]), store=other_store), "gpt-4o-mini")
        create_adapter(quota, options={"summarize": summarize}, max_input=1500).send_request(CHAT, build_long_chat())
        assert read_usage(other_store, quota)["used"] == 1210 * (len(server.calls) - 1) > 0
    assert read_usage(store, quota)["used"] == 1210 * len(server.calls)


@pytest.mark.parametrize(("api", "model"), [(CHAT, "gpt-4o-mini"), ("gemini", "gemini-2.5-flash-lite")])
def test_step_down_applies_from_its_share(create_adapter, server, store, api, model):
    quota = build_quota(20_000, step_down={"at": 0.2, "max_input": 800, "model": model})
    adapter = create_adapter(quota)
    server.script.append(ScriptedReply(input_tokens=4500, output_tokens=10))
    for _ in range(2):
        adapter.send_request(api, build_long_chat())
        store.quota_counters.flush_changes()
    first_record, record = wait_for_records(store, 2)
    assert (first_record["cuts"], record["model"], record["input_budget"]) == ([], model, 800)
    assert "A quota stepped this call down: model, max_input." in record["notes"]
    assert [model in call.target or model == call.json.get("model") for call in server.calls] == [False, True]


def test_step_down_is_tried_before_a_refusal(create_adapter):
    proxy = create_adapter(build_quota(2000, step_down={"max_input": 800}), "proxy").proxy
    response = proxy.send(REQUEST | {"messages": build_long_chat()})
    assert (response.status, response.headers["x-windowfit-step-down"]) == (200, "max_input")
    assert proxy.send(REQUEST | {"messages": [{"role": "user", "content": "bed " * 3000}]}).status == 429


def test_step_down_neither_raises_the_price_nor_refuses_what_the_quota_covers(create_adapter, server):
    adapter = create_adapter(build_quota(10_000, step_down={"at": 0.001, "max_input": 300, "model": "gpt-4o"}))
    for _ in range(2):
        adapter.send_request(CHAT, "bed " * 1000, model="gpt-4o-mini")
    assert server.calls[0].body == server.calls[1].body


def test_concurrent_calls_in_two_stores_never_exceed_the_quota(server, store):
    quota = build_quota(2000)
    client = server.register_client(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k"))

    def send_requests(wrapped_client):
        for _ in range(8):
            with suppress(QuotaExceeded):
                wrapped_client.chat.completions.create(**REQUEST)

    with Store(store.url) as other_store, ThreadPoolExecutor(8) as pool:
        clients = [wrap(client, Budget(quotas=[quota]), store=each) for each in (store, other_store)]
        list(pool.map(send_requests, clients * 4))
    assert 1500 <= read_usage(store, quota)["used"] == CALL_TOKENS * len(server.calls) <= 2000


def test_running_call_causes_a_transient_refusal_and_a_cancelled_one_is_charged(server, store):
    quota = build_quota(150)
    release_event = threading.Event()
    server.default = lambda _: release_event.wait(10) and "OK."

    async def run_calls():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="k") as client:
            create_completion = wrap(client, Budget(quotas=[quota]), store=store).chat.completions.create
            task = asyncio.create_task(create_completion(**REQUEST))
            while not server.calls:
                await asyncio.sleep(0.01)
            with pytest.raises(QuotaExceeded, match="Running calls") as exception_info:
                await create_completion(**REQUEST)
            assert exception_info.value.is_transient
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(run_calls())
    release_event.set()
    usage = read_usage(store, quota)
    assert (usage["used"], usage["reserved"], usage["refusals"]) == (WORST_CASE_TOKENS, 0, 0)


def test_call_that_is_cancelled_while_reserving_is_not_charged(server, store):
    quota = build_quota()
    store.ping()

    async def cancel_call(connection):
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="k") as client:
            create_completion = wrap(client, Budget(quotas=[quota]), store=store).chat.completions.create
            await create_completion(**REQUEST)
            connection.execute("BEGIN IMMEDIATE")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(create_completion(**REQUEST), 0.3)
            connection.rollback()

    with closing(sqlite3.connect(store.url.removeprefix("sqlite:///"))) as connection:
        asyncio.run(cancel_call(connection))
    usage = read_usage(store, quota)
    assert (len(server.calls), usage["used"], usage["reserved"]) == (1, CALL_TOKENS, 0)


def test_rejected_and_unsent_requests_are_not_charged(create_adapter, server, store):
    quota = build_quota()
    server.script.append(RawResponse(500, {"error": {"message": "Down."}}))
    with pytest.raises(openai.InternalServerError):
        create_adapter(quota).send_request(CHAT)
    with Upstream() as stopped_server:
        client = server.register_client(openai.OpenAI(base_url=stopped_server.url, api_key="k", max_retries=0))
    with pytest.raises(openai.APIConnectionError):
        wrap(client, Budget(quotas=[quota], discover=False), store=store).chat.completions.create(**REQUEST)
    assert read_usage(store, quota)["left"] == 350


def test_store_outage_refuses_unless_allowed_and_usage_is_added_later(create_adapter, tmp_path):
    blocking_file = tmp_path / "directory"
    blocking_file.touch()
    with Store(blocking_file / "calls.db") as store:
        with pytest.raises(QuotaExceeded, match="store is unavailable") as exception_info:
            create_adapter(build_quota(), options={"store": store}).send_request(CHAT)
        assert exception_info.value.status == 503
        quota = build_quota(on_store_error="allow")
        create_adapter(quota, options={"store": store}).send_request(CHAT)
        blocking_file.unlink()
        deadline = time.monotonic() + 20
        while insight.get_quota_usage(store, [quota])[0]["used"] != CALL_TOKENS:
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_wrap_without_a_store_rejects_quotas(server, monkeypatch):
    monkeypatch.delenv("WINDOWFIT_STORE", raising=False)
    client = server.register_client(openai.OpenAI(base_url=f"{server.url}/v1", api_key="k"))
    with pytest.raises(InvalidSetting, match="counted in a store"):
        wrap(client, Budget(quotas=[build_quota()])).chat.completions.create(**REQUEST)
