"""Two proxies over one PostgreSQL, with a proxy killed and the database crashed under load."""

import http.client
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle

import psycopg
import pytest
from proxies import build_long_chat, run_proxy_process
from upstream import ScriptedReply, Upstream

from windowfit import count, insight
from windowfit.store import Store

SUMMARY = "The gardener listed the beds."


def is_summary_request(request):
    return request.json["model"] == "gpt-4o-mini"


@pytest.fixture
def server():
    def build_reply(request):
        return ScriptedReply(SUMMARY if is_summary_request(request) else "OK.", input_tokens=count(request.json).tokens)

    with Upstream(default=build_reply) as server:
        yield server


@pytest.fixture
def start_proxy(server, postgres_url, tmp_path):
    config_path = tmp_path / "windowfit.toml"
    config_path.write_text("max_input = 2500\n[serve]\nsummary_model = 'gpt-4o-mini'")
    with ExitStack() as stack:
        options = ("--upstream", server.url, "--store", postgres_url, "--config", config_path)
        yield lambda: stack.enter_context(run_proxy_process(*options))


def stop_proxies(*proxies):
    for proxy in proxies:
        proxy.process.terminate()
    assert [proxy.process.wait(40) for proxy in proxies] == [0] * len(proxies)


def read_column(url, column="id"):
    with psycopg.connect(url) as connection:
        return [value for (value,) in connection.execute(f"select {column} from windowfit_calls")]


def test_two_proxies_serve_one_conversation_alternately(start_proxy, server, postgres_url):
    with ThreadPoolExecutor() as pool:  # At the same time, so that both find an empty database.
        proxies = list(pool.map(lambda _: start_proxy(), range(2)))
    chat = build_long_chat(80)
    ids = []

    def run_conversation(proxies, key):
        """Send each turn to the next of `proxies`, and return the bodies of the summary requests."""
        server.calls.clear()
        for proxy, end in zip(cycle(proxies), range(31, 80, 2)):
            response = proxy.send(
                {"model": "gpt-4o", "messages": chat[:end]}, headers={"Authorization": f"Bearer {key}"}
            )
            assert response.status == 200
            assert SUMMARY.encode() in server.calls[-1].body
            ids.append(response.headers["x-windowfit-id"])
        return [request.body for request in server.calls if is_summary_request(request)]

    # Each proxy extends the other's summary, so two proxies make the same summary requests as one, and not every turn.
    summary_requests = run_conversation(proxies, "north")
    assert 1 < len(summary_requests) < len(ids)
    assert summary_requests == run_conversation(proxies[:1], "south")
    stop_proxies(*proxies)
    assert sorted(read_column(postgres_url)) == sorted(ids)
    assert len(set(read_column(postgres_url, "tenant"))) == 2


def test_a_killed_proxy_and_a_crashed_database_corrupt_nothing(start_proxy, server, postgres, postgres_url):
    killed_proxy = start_proxy()
    surviving_proxy = start_proxy()
    stop_event = threading.Event()
    answered_ids = {killed_proxy.url: [], surviving_proxy.url: []}

    def run_client(proxy):
        while not stop_event.is_set():
            opening = [{"role": "user", "content": f"Chat {time.time_ns()}."}, {"role": "assistant", "content": "Yes?"}]
            try:
                response = proxy.send({"model": "gpt-4o", "messages": opening + build_long_chat(30)})
            except OSError, http.client.HTTPException:
                assert proxy is killed_proxy
                return
            assert response.status == 200
            answered_ids[proxy.url].append(response.headers["x-windowfit-id"])

    def wait_for_more_calls(proxy):
        expected_count = len(answered_ids[proxy.url]) + 25
        while len(answered_ids[proxy.url]) < expected_count:
            for future in client_futures:
                if future.done():
                    future.result()
            time.sleep(0.02)

    with ThreadPoolExecutor(6) as pool:
        client_futures = [pool.submit(run_client, proxy) for proxy in [killed_proxy, surviving_proxy] * 3]
        try:
            wait_for_more_calls(killed_proxy)
            killed_proxy.process.kill()
            wait_for_more_calls(surviving_proxy)
            postgres.stop("immediate")
            try:
                wait_for_more_calls(surviving_proxy)
                assert surviving_proxy.send(path="/_windowfit/health").json == {"status": "ok", "store": "down"}
            finally:
                postgres.start()
            wait_for_more_calls(surviving_proxy)
        finally:
            stop_event.set()
    for future in client_futures:
        future.result()
    assert surviving_proxy.send(path="/_windowfit/health").json["store"] == "ok"

    new_proxy = start_proxy()
    last_id = new_proxy.send({"model": "gpt-4o", "messages": build_long_chat(30)}).headers["x-windowfit-id"]
    assert SUMMARY.encode() in server.calls[-1].body
    stop_proxies(surviving_proxy, new_proxy)
    ids = Counter(read_column(postgres_url))
    assert {ids[call_id] for call_id in [*answered_ids[surviving_proxy.url], last_id]} == {1}
    # The killed proxy may have recorded the three calls whose responses never reached their clients.
    assert len(ids.keys() - {*answered_ids[surviving_proxy.url], *answered_ids[killed_proxy.url], last_id}) <= 3
    with Store(postgres_url) as store:
        statistics = insight.stats(store)
    assert statistics["requests"] == statistics["stops"]["stop"] == len(ids)
