"""Malformed messages and store outages: what the client, the log and the records show."""

import gzip
import http.client
import json
import logging
import socket
import sqlite3
import time
from contextlib import closing

import pytest
from proxies import CHAT_PATH, build_long_chat
from upstream import RawResponse

from windowfit import lore
from windowfit.store import Store

SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
SECRET = "invented-secret"
EVENT = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}}]}\n\n'
REPLY = json.dumps({"choices": [{"message": {"content": str(build_long_chat())}, "finish_reason": "stop"}]}).encode()


@pytest.mark.parametrize(
    "remainder",
    [
        f"Authorization: Bearer {SECRET}\r\r\n\r\n",
        f"Authorization: Bearer {SECRET}{'a' * 70_000}\r\n\r\n",
        f"Transfer-Encoding: chunked\r\n\r\n{SECRET}\r\n",
    ],
    ids=["header", "long header", "chunk size"],
)
def test_a_malformed_request_is_logged_without_its_text(proxy, caplog, remainder):
    caplog.set_level(logging.DEBUG)
    with closing(proxy.open_connection()) as connection:
        connection.send(f"POST {CHAT_PATH} HTTP/1.1\r\nHost: localhost\r\n{remainder}".encode())
        assert b" 400 " in connection.sock.recv(100)
    assert "Error handling request" in caplog.text
    assert SECRET not in caplog.text


def test_an_unparsable_request_leaves_no_text_in_the_record_or_the_log(proxy, server, caplog):
    server.default = RawResponse(400, {})
    proxy.send({"model": "gpt-4o", "messages": [{"role": SECRET, "content": "user"}]})
    proxy.send({"prompt": "Hello"}, f"/{SECRET}/v1/completions")
    records = proxy.wait_for_records(2)
    assert [len(record["notes"]) for record in records] == [1, 1]
    assert SECRET not in caplog.text + str(records)


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
@pytest.mark.parametrize(
    ("body", "headers"),
    [(REPLY[:900], {}), (gzip.compress(REPLY)[:300], {"Content-Encoding": "gzip"}), (b"", {})],
    ids=["json", "gzip", "empty"],
)
def test_a_truncated_reply_is_a_502(start_proxy, server, mode, body, headers):
    proxy = start_proxy(mode=mode)
    server.default = server.routes["/v1/completions"] = RawResponse(200, body, headers)
    assert proxy.send(SHORT_REQUEST).status == proxy.send({"prompt": "Hello"}, "/v1/completions").status == 502
    assert [record["outcome"] for record in proxy.wait_for_records(2)] == ["error", "error"]


@pytest.mark.parametrize("error_type", [ModuleNotFoundError, FileNotFoundError, KeyError])
def test_an_internal_error_is_a_500_that_does_not_blame_the_upstream(proxy, server, monkeypatch, caplog, error_type):
    def raise_error(*_):
        raise error_type(SECRET)

    monkeypatch.setattr("windowfit.calls.preparation.fit_request", raise_error)
    response = proxy.send(SHORT_REQUEST)
    assert (response.status, response.headers["x-should-retry"]) == (500, "false")
    assert f"internal error ({error_type.__name__})" in response.body.decode()
    assert f"failed with an internal error: {error_type.__name__}" in caplog.text
    assert "upstream" not in response.body.decode()
    assert SECRET not in response.body.decode() + caplog.text
    assert not server.calls


def test_an_internal_error_in_a_stream_is_reported_as_internal(proxy, server, monkeypatch):
    def raise_error(*_):
        raise KeyError(SECRET)

    monkeypatch.setattr("windowfit.calls.round.compute_charge", raise_error)
    server.script.append(RawResponse(200, [EVENT, b"data: [DONE]\n\n"]))
    assert b"internal error (KeyError)" in proxy.send(SHORT_REQUEST | {"stream": True}).body


def test_a_stream_that_ends_without_a_stop_reason_or_terminator_gets_an_error_event(proxy, server):
    server.script.extend([RawResponse(200, [EVENT]), RawResponse(200, [EVENT, b"data: [DONE]\n\n"])])
    truncated, terminated = (proxy.send(SHORT_REQUEST | {"stream": True}).body for _ in range(2))
    assert truncated.startswith(EVENT)
    assert b"IncompleteResponse" in truncated
    assert terminated == EVENT + b"data: [DONE]\n\n"


@pytest.mark.parametrize("path", [CHAT_PATH, "/file"])
def test_an_invalid_chunk_size_ends_the_clients_stream(start_proxy, path):
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = start_proxy("discover = false", upstream=f"http://127.0.0.1:{listener.getsockname()[1]}")
        with closing(proxy.open_connection()) as connection:
            connection.request("POST", path, json.dumps(SHORT_REQUEST | {"stream": True}))
            upstream_socket, _ = listener.accept()
            with upstream_socket:
                upstream_socket.sendall(head + b"%x\r\n%s\r\n" % (len(EVENT), EVENT))
                response = connection.getresponse()
                assert response.read(len(EVENT)) == EVENT
                upstream_socket.sendall(b"zz\r\n")
                if path == CHAT_PATH:
                    assert b"upstream_error" in response.read()
                else:
                    with pytest.raises(http.client.IncompleteRead):
                        response.read()


def test_a_locked_store_is_reported_and_stalls_no_call(start_proxy, tmp_path):
    entry = lore.Entry(name="beds", keys=["bed"], content="Beds are watered daily.", sticky=2)
    lore.save(lore.Book([entry], name="Garden"), tmp_path / "garden.json")
    proxy = start_proxy('[serve.lorebooks]\ngarden = "garden.json"\n[serve.lore]\nbooks = ["garden"]')
    request = {"model": "gpt-4o", "messages": build_long_chat(2)}
    proxy.send(request)
    with closing(sqlite3.connect(tmp_path / "calls.db", isolation_level=None, timeout=20)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        start_time = time.monotonic()
        assert [proxy.send(request).status for _ in range(5)] == [200] * 5
        assert time.monotonic() - start_time < 4  # SQLite's own timeout is 5 s.
        assert proxy.send(path="/_windowfit/health").json["store"] == "down"
    assert "could not be saved" in str(proxy.wait_for_records(6)[-1]["notes"])
    assert proxy.send(path="/_windowfit/health").json["store"] == "ok"


@pytest.fixture
def outage(tmp_path):
    """The tenant id of the default key in a store that cannot be opened, and a function that restores the store."""
    store_path = tmp_path / "calls.db"
    with Store(store_path) as store:
        tenant = store.get_tenant_id("made-up")
    saved_path = store_path.rename(tmp_path / "saved.db")
    store_path.mkdir()

    def restore_store():
        store_path.rmdir()
        saved_path.rename(store_path)

    return tenant, restore_store


def test_calls_during_an_outage_are_stored_under_the_final_tenant_id(start_proxy, outage):
    tenant, restore_store = outage
    proxy = start_proxy()
    assert proxy.send(SHORT_REQUEST).status == 200
    restore_store()
    assert proxy.send(SHORT_REQUEST, headers={"Authorization": "bearer  made-up"}).status == 200
    assert [record["tenant"] for record in proxy.wait_for_records(2)] == [tenant, tenant]


def test_a_budget_for_a_hashed_tenant_is_not_skipped_during_an_outage(start_proxy, server, outage):
    tenant, restore_store = outage
    proxy = start_proxy(f'[serve.tenants."{tenant}"]\nmax_input = 100')
    assert (proxy.send(SHORT_REQUEST).status, server.calls) == (503, [])
    restore_store()
    proxy.wait_for_records()
    proxy.send(path="/_windowfit/health")
    assert proxy.send(SHORT_REQUEST).status == 200
    assert proxy.wait_for_records(2)[-1]["input_budget"] == 100


def test_a_second_credential_does_not_give_a_new_tenant_quota(start_proxy, server):
    proxy = start_proxy('[[quotas]]\nscope = "tenant"\nperiod = "day"\nmax_tokens = 100000')
    responses = [proxy.send(SHORT_REQUEST, headers={"x-api-key": "a"}), proxy.send(SHORT_REQUEST, f"{CHAT_PATH}?key=a")]
    assert all("Send one key" in response.json["error"]["message"] for response in responses)
    assert server.calls == []
