"""Requests and responses on their way through the proxy."""

import gzip
import http.client
import json
import socket
import threading
import zlib
from compression import zstd
from contextlib import closing

import anthropic
import openai
import pytest
from google import genai
from proxies import CHAT_PATH, build_long_chat
from upstream import RawResponse, ScriptedReply, build_overflow_error

from windowfit import count

SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
LONG_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}


def send_with_sdk(api, url, messages, stream):
    """Send `messages` to `url` through the official SDK of `api`, and return the text of the reply."""
    if api == "anthropic":
        request = {"model": "claude-sonnet-4-5", "max_tokens": 100, "messages": messages}
        with anthropic.Anthropic(base_url=url, api_key="k", max_retries=0) as client:
            if not stream:
                return client.messages.create(**request).content[0].text
            with client.messages.stream(**request) as events:
                return events.get_final_text()
    if api == "gemini":
        contents = [
            {"role": message["role"].replace("assistant", "model"), "parts": [{"text": message["content"]}]}
            for message in messages
        ]
        request = {"model": "gemini-2.5-flash", "contents": contents}
        with genai.Client(api_key="k", http_options={"base_url": url}) as client:
            if not stream:
                return client.models.generate_content(**request).text
            return "".join(chunk.text or "" for chunk in client.models.generate_content_stream(**request))
    with openai.OpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as client:
        if api == "openai-responses":
            reply = client.responses.create(model="gpt-4o", input=messages, stream=stream)
            return (list(reply)[-1].response if stream else reply).output_text
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, stream=stream)
        if stream:
            return "".join(chunk.choices[0].delta.content or "" for chunk in reply if chunk.choices)
        return reply.choices[0].message.content


@pytest.mark.parametrize(
    ("api", "error_type"),
    [
        ("openai-chat", openai.BadRequestError),
        ("openai-responses", openai.BadRequestError),
        ("anthropic", anthropic.BadRequestError),
        ("gemini", genai.errors.ClientError),
    ],
)
def test_each_sdk_is_fitted_and_refused_in_its_own_error_format(proxy, server, api, error_type):
    server.default = "The second bed is dry."
    for stream in (False, True):
        assert send_with_sdk(api, proxy.url, build_long_chat(), stream) == "The second bed is dry."
        request = server.calls[-1]
        assert count(request.json, api=api, model=request.json.get("model", "gemini-2.5-flash")).tokens <= 1500
        assert b"Which bed needs water?" in request.body
        with pytest.raises(error_type, match="input tokens"):
            send_with_sdk(api, proxy.url, build_long_chat(0, "water the beans " * 2000), stream)
    assert len(server.calls) == 2
    assert [record["outcome"] for record in proxy.wait_for_records(4)] == ["answered", "refused"] * 2


def test_a_request_that_fits_passes_byte_for_byte_with_its_headers_and_query(proxy, server):
    body = b'{ "messages":[{"role":"user", "content":"caf\\u00e9"}],\r\n"model":"gpt-4o", "top_p": 1.00}'
    response_body = b'{"choices": [ ], "odd":  1.50}'
    server.script.append(RawResponse(200, response_body, {"X-Request-Id": "abc"}))
    response = proxy.send(body, f"{CHAT_PATH}?a=%2F&a=b+c", {"X-Mine": "1", "Connection": "X-Hop", "X-Hop": "1"})
    [request] = server.calls
    assert (request.body, request.target) == (body, f"{CHAT_PATH}?a=%2F&a=b+c")
    assert (request.headers["authorization"], request.headers["x-mine"]) == ("Bearer made-up", "1")
    assert not {"x-hop", "user-agent"} & request.headers.keys()
    assert request.headers["host"] == server.url.removeprefix("http://")
    assert (response.body, response.headers["X-Request-Id"]) == (response_body, "abc")


def test_response_headers_have_the_record_id_and_the_cuts(proxy):
    response = proxy.send(LONG_REQUEST)
    assert response.headers["x-windowfit-id"] == proxy.wait_for_records()[0]["id"]
    assert "history" in response.headers["x-windowfit-cut"]


def test_other_paths_are_forwarded_unchanged_and_not_recorded(proxy, server):
    compressed = gzip.compress(b'{"data": []}')
    server.routes["/v1/files/a%2Fb"] = RawResponse(201, compressed, {"Content-Encoding": "gzip"})
    response = proxy.send(b"\xff\x00 not JSON", "/v1/files/a%2Fb?x=1", {"Content-Encoding": "br"})
    assert (response.status, response.body, response.headers["Content-Encoding"]) == (201, compressed, "gzip")
    assert (server.other_requests[0].body, server.other_requests[0].headers["content-encoding"]) == (
        b"\xff\x00 not JSON",
        "br",
    )
    proxy.send(SHORT_REQUEST)
    assert len(proxy.wait_for_records()) == 1


def test_a_generation_path_that_cannot_be_fitted_is_recorded(start_proxy, server, caplog):
    proxy = start_proxy("")
    server.routes["/v1/completions"] = {"choices": [{"text": "a"}]}
    assert proxy.send({"prompt": "a" * 50_000}, "/v1/completions").status == 200
    [record] = proxy.wait_for_records()
    assert not record["fitted"]
    assert record["tenant"] == proxy.store.get_tenant_id("made-up")
    assert "without being fitted" in caplog.text


@pytest.mark.parametrize("path", ["/v1/chat/%63ompletions", "/v1/chat//completions", "/v1/chat/x/../completions"])
def test_an_unnormalized_path_is_fitted(proxy, server, path):
    assert proxy.send(LONG_REQUEST, path).status == 200
    assert count(server.calls[0].json).tokens <= 1500


@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("Deflate", zlib.compress), ("zstd", zstd.compress)]
)
def test_a_compressed_body_is_forwarded_unchanged_unless_it_is_edited(proxy, server, encoding, compress):
    server.default = RawResponse(200, {"choices": []})
    compressed = compress(json.dumps(SHORT_REQUEST).encode())
    for body in (compressed, compress(json.dumps(LONG_REQUEST).encode())):
        assert proxy.send(body, headers={"Content-Encoding": encoding}).status == 200
    unchanged, edited = server.calls
    assert (unchanged.body, unchanged.headers["content-encoding"]) == (compressed, encoding)
    assert "content-encoding" not in edited.headers
    assert count(edited.json).tokens <= 1500


def test_a_compressed_response_is_parsed(proxy, server):
    response_body = {"choices": [{"finish_reason": "length", "message": {}}], "usage": {"prompt_tokens": 8}}
    server.script.append(
        RawResponse(200, gzip.compress(json.dumps(response_body).encode()), {"Content-Encoding": "gzip"})
    )
    response = proxy.send(SHORT_REQUEST)
    assert (response.json, response.headers["Content-Encoding"]) == (response_body, None)
    assert proxy.wait_for_records()[0]["stop"] == "length"


def test_an_overflow_is_retried_with_a_smaller_request(start_proxy, server):
    server.script.append(build_overflow_error(3000))
    assert start_proxy("").send(LONG_REQUEST).status == 200
    assert len(server.calls[1].body) < len(server.calls[0].body)


@pytest.mark.parametrize("path", [CHAT_PATH, "/events"])
def test_a_stream_is_relayed_as_it_arrives(proxy, server, path):
    event_received = threading.Event()
    wait_results = []
    first_event = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}}]}\n\n'
    chunks = [first_event, lambda: wait_results.append(event_received.wait(10)), b"data: [DONE]\n\n"]
    server.default = server.routes["/events"] = RawResponse(200, chunks, {"Content-Type": "text/event-stream"})
    with closing(proxy.open_connection()) as connection:
        connection.request("POST", path, json.dumps(SHORT_REQUEST | {"stream": True}))
        response = connection.getresponse()
        assert response.read(len(first_event)) == first_event
        event_received.set()
        assert response.read() == b"data: [DONE]\n\n"
    assert wait_results == [True]


def test_a_client_that_disconnects_ends_the_upstream_call(proxy, server):
    server.script.append(ScriptedReply("word " * 5000, delay_seconds=0.01))
    with closing(proxy.open_connection()) as connection:
        connection.request("POST", CHAT_PATH, json.dumps(SHORT_REQUEST | {"stream": True}))
        with connection.getresponse() as response:
            response.read(300)
    assert server.calls[0].disconnected.wait(10)
    assert proxy.wait_for_records()[0]["outcome"] == "cancelled"


def test_a_client_that_disconnects_before_the_response_ends_the_upstream_call(start_proxy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        proxy = start_proxy("window = 8000\ndiscover = false", upstream=f"http://127.0.0.1:{listener.getsockname()[1]}")
        with closing(proxy.open_connection()) as connection:
            connection.request("POST", CHAT_PATH, json.dumps(SHORT_REQUEST))
            upstream_socket, _ = listener.accept()
        with upstream_socket:
            upstream_socket.settimeout(10)
            while upstream_socket.recv(1 << 16):
                pass
    assert proxy.wait_for_records()[0]["outcome"] == "cancelled"


def reset_connection():
    raise ConnectionResetError


def test_an_interrupted_stream_is_an_error_and_not_a_short_reply(proxy, server):
    first_event = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}}]}\n\n'
    server.default = server.routes["/file"] = RawResponse(
        200, [first_event, reset_connection], {"Content-Type": "text/event-stream"}
    )
    with pytest.raises(openai.APIError):
        send_with_sdk("openai-chat", proxy.url, SHORT_REQUEST["messages"], stream=True)
    assert proxy.wait_for_records()[0]["outcome"] == "error"
    server.routes["/v1/completions"] = server.default
    for path in ("/file", "/v1/completions"):  # An unknown format has no error event.
        with pytest.raises(http.client.IncompleteRead):
            proxy.send({"stream": True}, path)


def test_an_upstream_that_is_down_gives_502_and_leaks_no_key(proxy, server, caplog):
    server.close()
    responses = [proxy.send(SHORT_REQUEST, f"{CHAT_PATH}?key=secret-1"), proxy.send(path="/v1/models?key=secret-1")]
    assert [response.status for response in responses] == [502, 502]
    assert all(response.json["error"]["message"] for response in responses)
    assert "secret-1" not in caplog.text + str(responses) + str(proxy.wait_for_records())


@pytest.mark.parametrize(
    "value",
    [
        '"\\ud83d"',
        '"\\ud83d\\ude00 \\u0000 é\\u2028"',
        "[1e-7, 0.1, -0.0, 1.7976931348623157e308, 5e-324, 1e999, 123456789012345678901234567890]",
        "[" * 300 + "]" * 300,
    ],
    ids=["lone surrogate", "escapes", "numbers", "deep nesting"],
)
def test_an_edited_request_keeps_the_values_of_its_other_fields(proxy, server, value):
    body = f'{{"extension": {value}, {json.dumps(LONG_REQUEST).removeprefix("{")}'
    assert "history" in proxy.send(body.encode()).headers["x-windowfit-cut"]
    assert repr(server.calls[0].json["extension"]) == repr(json.loads(value))
