"""Isolation from other hosts, size limits, shutdown and concurrency."""

import gzip
import json
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from proxies import CHAT_PATH, run_proxy_process, wait_for_records
from upstream import RawResponse, Upstream

from windowfit.store import Store

SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}


@pytest.mark.parametrize("path", [CHAT_PATH, "/v1/files"])
def test_a_redirect_is_returned_to_the_client(proxy, server, path):
    with Upstream() as other_server:
        server.default = server.routes[path] = RawResponse(307, b"", {"Location": other_server.url + path})
        response = proxy.send(SHORT_REQUEST, path)
    assert (response.status, response.headers["Location"]) == (307, other_server.url + path)
    assert other_server.calls == other_server.other_requests == []


def test_no_target_header_or_variable_leads_to_another_server(start_proxy, server, monkeypatch):
    with Upstream() as other_server:
        monkeypatch.setenv("HTTP_PROXY", other_server.url)
        proxy = start_proxy()
        other_host = other_server.url.removeprefix("http://")
        assert proxy.send(SHORT_REQUEST, other_server.url + CHAT_PATH).status == 400
        assert proxy.send(SHORT_REQUEST, headers={"Host": other_host}).status == 200
        assert proxy.send(SHORT_REQUEST, f"//{other_host}{CHAT_PATH}").status == 200
        assert proxy.send(SHORT_REQUEST, f"/@{other_host}{CHAT_PATH}").status == 200
    assert other_server.calls == other_server.other_requests == []
    assert len(server.calls) == 3


def test_the_upstream_is_reached_through_the_configured_http_proxy(start_proxy, server):
    with Upstream() as http_proxy:
        proxy = start_proxy(f'window = 8000\n[serve]\nhttp_proxy = "{http_proxy.url}"')
        assert proxy.send(SHORT_REQUEST).status == 200
    assert [call.target for call in http_proxy.calls] == [server.url + CHAT_PATH]
    assert server.calls == []


def test_one_clients_cookie_is_not_sent_for_another(start_proxy, server):
    proxy = start_proxy(upstream=server.url.replace("127.0.0.1", "localhost"))
    server.script.append(RawResponse(200, {"choices": []}, {"Set-Cookie": "session=first"}))
    assert proxy.send(SHORT_REQUEST).headers["Set-Cookie"] == "session=first"
    proxy.send(SHORT_REQUEST)
    assert "cookie" not in server.calls[1].headers


def test_on_loopback_only_allowed_hosts_are_served(start_proxy, server):
    proxy = start_proxy('[serve]\nallowed_hosts = ["LLM.example"]')
    statuses = [
        proxy.send(SHORT_REQUEST, headers={"Host": host}).status
        for host in ("localhost", "llm.example:80", "a.example")
    ]
    assert (statuses, len(server.calls)) == ([200, 200, 421], 2)


def test_the_size_limit_applies_to_plain_chunked_and_compressed_bodies(start_proxy, server):
    proxy = start_proxy("[serve]\nmax_body_mb = 1")
    large_body = json.dumps(SHORT_REQUEST | {"user": "a" * (1 << 20)}).encode()
    responses = [
        proxy.send(large_body),
        proxy.send(iter([large_body[:9], large_body[9:]])),
        proxy.send(gzip.compress(large_body), headers={"Content-Encoding": "gzip"}),
        proxy.send(large_body, "/v1/messages"),
        proxy.send(large_body, "/v1/files"),
    ]
    assert [response.status for response in responses] == [413] * 5
    assert all("max_body_mb" in response.json["error"]["message"] for response in responses)
    assert responses[3].json["type"] == "error"
    assert server.calls == server.other_requests == []
    tenant = proxy.store.get_tenant_id("made-up")
    assert [(record["outcome"], record["tenant"]) for record in proxy.wait_for_records(4)] == [("refused", tenant)] * 4


def test_a_body_that_cannot_be_decompressed_is_refused(proxy, server):
    compressed = gzip.compress(json.dumps(SHORT_REQUEST).encode())
    for body, encoding, status in [
        (compressed[:-9], "gzip", 400),
        (compressed * 2, "gzip", 400),
        (compressed, "br", 415),
    ]:
        assert proxy.send(body, headers={"Content-Encoding": encoding}).status == status
    assert server.calls == []


def test_a_websocket_is_rejected_and_an_http2_upgrade_is_ignored(proxy, server):
    assert proxy.send(path="/v1/responses", headers={"Connection": "Upgrade", "Upgrade": "websocket"}).status == 426
    # Java's HTTP client offers this with each request.
    upgrade_headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAA"}
    assert proxy.send(SHORT_REQUEST, headers=upgrade_headers).status == 200
    assert server.calls[0].json == SHORT_REQUEST


def test_sigterm_lets_a_stream_finish_and_writes_its_record(server, tmp_path):
    resume_stream = threading.Event()
    store_path = tmp_path / "calls.db"
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}, "finish_reason": "stop"}]}\n\n'
    chunks = [event, lambda: resume_stream.wait(20), b"data: [DONE]\n\n"]
    server.default = RawResponse(200, chunks, {"Content-Type": "text/event-stream"})
    with (
        run_proxy_process("--upstream", server.url, "--store", store_path, stderr=subprocess.PIPE) as proxy,
        closing(proxy.open_connection()) as connection,
    ):
        assert proxy.url.startswith("http://127.0.0.1:")
        connection.request("POST", f"{CHAT_PATH}?key=secret-1", json.dumps(SHORT_REQUEST | {"stream": True}))
        response = connection.getresponse()
        proxy.process.send_signal(signal.SIGTERM)
        assert "Waiting" in proxy.process.stderr.readline()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((connection.host, connection.port))
        resume_stream.set()
        assert response.read() == event + b"data: [DONE]\n\n"
        assert (proxy.process.wait(30), proxy.process.stderr.read()) == (0, "")
    with Store(store_path) as store:
        assert [(record["outcome"], record["stop"]) for record in wait_for_records(store)] == [("answered", "stop")]
    assert not any(text in path.read_bytes() for path in tmp_path.iterdir() for text in (b"secret-1", b"Hello"))


def test_upstream_connections_are_not_limited(proxy, server):
    barrier = threading.Barrier(120)

    def wait_for_all_requests(_):
        barrier.wait(20)
        return "OK."

    server.default = wait_for_all_requests
    with ThreadPoolExecutor(120) as pool:
        assert {response.status for response in pool.map(proxy.send, [SHORT_REQUEST] * 120)} == {200}
