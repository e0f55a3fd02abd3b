"""With a cap set, no request that generates text reaches the upstream uncounted."""

import gzip
import json
import time

import openai
import pytest
from proxies import CHAT_PATH, build_long_chat
from upstream import RawResponse

from windowfit import Budget, count, wrap
from windowfit.calls import match_route

LONG_TEXT = "Water the beans in the second bed. " * 1000
LONG_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}
SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
UNSEEN_INPUTS = [
    {"input": "Continue.", "previous_response_id": "resp_1"},
    {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": "https://example.com/a.pdf"}]}]},
    {"input": "What is new?", "tools": [{"type": "web_search"}]},
]


def list_posts(server):
    return [request for request in server.calls + server.other_requests if request.method != "GET"]


@pytest.mark.parametrize("config", ["max_input = 1500", "max_cost = 0.01", "[models.'gpt-*']\nmax_input = 1500"])
def test_a_generation_path_that_cannot_be_fitted_is_refused(start_proxy, server, config):
    proxy = start_proxy(config)
    requests = {
        "/v1/completions": {"model": "gpt-4o", "prompt": LONG_TEXT},
        "/v1/responses/compact": {"model": "gpt-4o", "input": LONG_TEXT},
        "/v1/messages/batches": {"requests": [{"params": LONG_REQUEST}]},
        "/v1/batches": {"input_file_id": "file_1"},
        "/v1/threads/thread_1/runs": {"assistant_id": "asst_1"},
        "/v1beta/models/gemini-2.5-pro:batchGenerateContent": {"batch": {}},
    }
    for path, body in requests.items():
        response = proxy.send(body, path)
        assert (path, response.status) == (path, 400)
        assert "uncapped_paths" in response.json["error"]["message"]
    assert list_posts(server) == []
    assert {record["outcome"] for record in proxy.wait_for_records(len(requests))} == {"refused"}


def test_a_body_with_fewer_bytes_than_max_input_is_forwarded_unless_cost_is_capped(start_proxy, server):
    server.routes["/v1/completions"] = {"choices": []}
    body = {"model": "gpt-4o", "prompt": "Hello"}
    assert start_proxy("max_input = 1500").send(body, "/v1/completions").status == 200
    assert start_proxy("max_cost = 1").send(body, "/v1/completions").status == 400


def test_a_duplicate_key_reaches_the_upstream_once(proxy, server):
    body = f'{{"model":"gpt-4o","messages":[{{"role":"user","content":"{LONG_TEXT}","content":"Hello"}}]}}'.encode()
    assert proxy.send(body).status == 200
    assert proxy.send(gzip.compress(body), headers={"Content-Encoding": "gzip"}).status == 200
    assert [b"beans" in request.body or request.json != SHORT_REQUEST for request in server.calls] == [False, False]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT_PATH, SHORT_REQUEST | {"Messages": LONG_REQUEST["messages"]}),
        (CHAT_PATH, SHORT_REQUEST | {"MAX_TOKENS": 100_000}),
        (CHAT_PATH, {"model": "gpt-4o", "messages": [{"role": "user", "Content": LONG_TEXT}]}),
        (
            "/v1beta/models/gemini-2.5-flash:generateContent",
            {"contents": [], "systemInstruction": {}, "system_instruction": {"parts": [{"text": LONG_TEXT}]}},
        ),
    ],
)
def test_another_spelling_of_a_counted_key_is_refused(proxy, server, path, body):
    response = proxy.send(body, path)
    assert (response.status, server.calls) == (400, [])
    assert "spelling" in response.json["error"]["message"]


def test_max_cost_uses_the_prices_of_the_azure_deployment(start_proxy, server):
    proxy = start_proxy("max_cost = 0.05\n[models.priced]\nwindow = 128000\nprices = [30, 60]")
    body = SHORT_REQUEST | {"model": "gpt-4.1-nano", "max_tokens": 8000}
    for deployment in ("gpt-4", "priced"):
        assert proxy.send(body, f"/openai/deployments/{deployment}/chat/completions").status == 200
        assert server.calls[-1].json["max_tokens"] < 0.05 / 60e-6
    response = proxy.send(body, "/openai/deployments/unpriced/chat/completions")
    assert (response.status, len(server.calls)) == (400, 2)
    assert "prices of unpriced" in response.json["error"]["message"]


def test_wrap_trusts_the_model_of_an_unknown_azure_deployment(server):
    options = {"azure_endpoint": server.url, "azure_deployment": "prod", "api_key": "k", "api_version": "2024-10-21"}
    with openai.AzureOpenAI(**options) as client:
        assert wrap(client, Budget(max_cost=0.05)).chat.completions.create(**SHORT_REQUEST).choices


@pytest.mark.parametrize("fields", UNSEEN_INPUTS)
def test_unseen_input_is_reserved_as_a_full_window(start_proxy, server, fields):
    body = {"model": "gpt-4o", "max_output_tokens": 100, **fields}
    response = start_proxy("max_cost = 0.3").send(body, "/v1/responses")  # 128,000 tokens cost 0.32.
    assert (response.status, server.calls) == (400, [])
    assert "full window of 128,000 tokens" in response.json["error"]["message"]
    assert start_proxy("max_cost = 0.33").send(body, "/v1/responses").status == 200


def test_route_matching_takes_linear_time():
    match_route("POST", CHAT_PATH)
    start_time = time.process_time()
    for fragment in ("/model", "/model/anthropic.", "/deployments", "/anthropic/models", "/threads", "/a:", "a:"):
        assert match_route("POST", "/" + fragment * 20_000 + "anthropic." * 20_000) is None
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize(
    "path",
    [
        f"{CHAT_PATH}#part",
        f"{CHAT_PATH};a=b",
        "/v1/chat;a=b/completions",
        "/v1/Chat/COMPLETIONS",
        "/v1/chat%2Fcompletions",
        "/v1/chat\\completions",
        f"{CHAT_PATH}/.",
        f"{CHAT_PATH}%20",
        f"{CHAT_PATH}#/../../embeddings",
    ],
)
def test_each_spelling_of_a_generation_path_is_fitted(proxy, server, path):
    proxy.send(LONG_REQUEST, path)
    [request] = list_posts(server)
    assert request.target.lower() == CHAT_PATH
    assert count(request.json).tokens <= 1500


@pytest.mark.parametrize("deployment_path", ["gpt-4/x/..", "gpt-4/", "gpt-4;a", "gpt%2D4"])
def test_a_spelling_of_the_path_does_not_hide_the_deployment(start_proxy, server, deployment_path):
    body = SHORT_REQUEST | {"model": "gpt-4.1-nano", "max_tokens": 8000}
    start_proxy("max_cost = 0.05").send(body, f"/openai/deployments/{deployment_path}/chat/completions")
    assert server.calls[0].json["max_tokens"] < 0.05 / 60e-6


def test_a_prompt_on_an_unknown_path_is_refused(proxy, server):
    body = json.dumps(LONG_REQUEST).encode()
    responses = [
        proxy.send(body, "/invocations"),
        proxy.send(body, f"{CHAT_PATH}.json"),
        proxy.send(body, "/invocations%3F/embeddings"),
        proxy.send(body, CHAT_PATH, method="PUT"),
        proxy.send(body + b" trailing text", "/invocations"),
        proxy.send(gzip.compress(body), "/invocations", {"Content-Encoding": "gzip"}),
    ]
    assert [response.status for response in responses] == [400] * len(responses)
    assert list_posts(server) == []


def test_paths_that_generate_no_text_and_uncapped_paths_are_forwarded(start_proxy, server):
    proxy = start_proxy('max_cost = 0.01\n[serve]\nuncapped_paths = ["/v1/batches", "/v1/chat/*"]')
    requests = {
        "/v1/embeddings": {"input": LONG_TEXT},
        "/v1/messages/count_tokens": LONG_REQUEST,
        "/v1beta/models/gemini-2.5-pro:countTokens": {"contents": LONG_TEXT},
        "/v1/vector_stores": {"name": LONG_TEXT},
        "/v1/batches": {"input_file_id": "file_1"},
    }
    for path, body in requests.items():
        server.routes[path] = RawResponse(201, {})
        assert (path, proxy.send(body, path).status) == (path, 201)
    assert [request.json for request in server.other_requests] == list(requests.values())
    proxy.send(LONG_REQUEST)  # A path that windowfit fits cannot be exempted.
    assert len(server.calls[0].json["messages"]) < len(LONG_REQUEST["messages"])
