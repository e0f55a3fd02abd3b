"""Quotas over PostgreSQL: two proxies under load, with one of them killed and the database crashed."""

import http.client
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from proxies import run_proxy_process
from store.quota_contract import QuotaContract, build_counter
from store.upgrade_contract import UpgradeContract
from upstream import RawResponse, ScriptedReply, Upstream

from windowfit import Budget, count, insight
from windowfit.store import Store, StoreError

REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "List the beds."}], "max_tokens": 100}
INPUT_TOKENS = count(REQUEST).tokens
OUTPUT_TOKENS = 80
CALL_TOKENS = INPUT_TOKENS + OUTPUT_TOKENS
TOTAL_LIMIT = 30_000
SMALL_TENANT_LIMIT = 5000
CLIENTS_PER_PROXY = 4
CONFIG = f"""
[[quotas]]
scope = "all"
period = "month"
max_tokens = {TOTAL_LIMIT}
reservation_seconds = 3

[[quotas]]
scope = "tenant"
period = "month"
max_tokens = {2 * TOTAL_LIMIT}
reservation_seconds = 3
limits = {{small = {SMALL_TENANT_LIMIT}}}

[serve]
tenant_header = "x-tenant"
"""


@pytest.fixture
def url(postgres_url):
    return postgres_url


class TestPostgres(QuotaContract, UpgradeContract):
    pass


def test_reservation_times_out_on_a_locked_counter(url):
    counter = build_counter()
    with Store(url) as store:
        store.quota_counters.reserve_amounts("first", {counter: 1})
        with store.database.begin_write() as connection:
            connection.exec_driver_sql("UPDATE windowfit_quota_counters SET total = total")
            with pytest.raises(StoreError, match="timeout"):
                store.quota_counters.reserve_amounts("second", {counter: 1})


def wait_until(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_two_proxies_never_exceed_a_quota_despite_a_kill_and_a_database_crash(postgres, url, tmp_path):
    reply_gate = threading.Event()
    stop_event = threading.Event()
    statuses = []

    def build_reply(_):
        reply_gate.wait(40)
        return ScriptedReply(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS)

    def run_client(proxy, tenant):
        while not stop_event.wait(0.05):
            try:
                statuses.append(proxy.send(REQUEST, headers={"x-tenant": tenant}).status)
            except OSError, http.client.HTTPException:
                assert proxy.process.wait(5) != 0
                return

    def wait_for_more_calls():
        expected_count = len(server.calls) + 20
        wait_until(lambda: len(server.calls) >= expected_count)

    def hold_running_calls():
        """Return once the provider has requests that it has not answered."""
        reply_gate.clear()
        time.sleep(0.5)

    def read_total():
        return insight.get_quota_usage(store, quotas)[0]

    def read_refusal_messages():
        messages = [request.json["text"] for request in server.other_requests if request.target == "/hook"]
        return [message for message in messages if "has refused" in message]

    with ExitStack() as stack:
        server = stack.enter_context(Upstream(default=build_reply, routes={"/hook": RawResponse(200, b"ok")}))
        config_path = tmp_path / "windowfit.toml"
        config_path.write_text(f"{CONFIG}\n[alerts]\nwebhook = '{server.url}/hook'")
        quotas = Budget.load(config_path).quotas
        store = stack.enter_context(Store(url))
        pool = stack.enter_context(ThreadPoolExecutor(3 * CLIENTS_PER_PROXY))
        options = ("--upstream", server.url, "--store", url, "--config", config_path)
        killed_proxy, *proxies = [stack.enter_context(run_proxy_process(*options)) for _ in range(3)]
        stack.callback(stop_event.set)
        stack.callback(reply_gate.set)

        def start_clients(proxy):
            return [pool.submit(run_client, proxy, tenant) for tenant in ["small", "large"] * (CLIENTS_PER_PROXY // 2)]

        reply_gate.set()
        futures = start_clients(killed_proxy) + start_clients(proxies[0])
        wait_for_more_calls()
        hold_running_calls()
        killed_proxy.process.kill()
        reply_gate.set()
        futures += start_clients(proxies[1])  # the replacement
        wait_for_more_calls()

        hold_running_calls()
        postgres.stop("immediate")
        try:
            call_count = len(server.calls)
            reply_gate.set()  # These calls end during the outage, and must be settled after it.
            wait_until(lambda: statuses.count(503) >= 20)
            assert len(server.calls) == call_count < TOTAL_LIMIT // CALL_TOKENS
        finally:
            postgres.start()
        wait_until(lambda: len(read_refusal_messages()) >= 2 and read_total()["reserved"] == 0)
        stop_event.set()
        for future in futures:
            future.result()
        total = read_total()

    billed_tokens = len(server.calls) * CALL_TOKENS
    assert billed_tokens <= total["used"] <= TOTAL_LIMIT
    assert total["left"] < INPUT_TOKENS + REQUEST["max_tokens"]
    # Only the killed proxy's calls are charged at their worst case instead of their billed usage.
    assert 0 < total["used"] - billed_tokens <= CLIENTS_PER_PROXY * (INPUT_TOKENS + REQUEST["max_tokens"])
    call_counts = Counter(call.headers["x-tenant"] for call in server.calls)
    assert SMALL_TENANT_LIMIT * 0.9 < call_counts["small"] * CALL_TOKENS <= SMALL_TENANT_LIMIT
    assert set(statuses) == {200, 429, 503}
    assert len(read_refusal_messages()) == 2
