"""`report_uncut_usage`: the client sees the size of its own request, and the record holds the billed usage."""

import json
import urllib.request

import anthropic
import openai
import pytest
from calls.sdks import MODELS, RecordingStore
from google import genai
from upstream import APIS, RawResponse, ScriptedReply

from windowfit import Budget, count, wrap

BUDGET = Budget(max_input=1000, report_uncut_usage=True, discover=False)
BILLED_TOKENS = 900
TEXTS = [f"Message {number} lists the beds of ward {number}. " * 10 for number in range(61)]


def build_request(api, texts=TEXTS):
    roles = ("user", "model" if api == "gemini" else "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    if api == "gemini":
        contents = [{"role": message["role"], "parts": [{"text": message["content"]}]} for message in messages]
        return {"model": MODELS[api], "contents": contents}
    if api == "openai-responses":
        return {"model": MODELS[api], "input": messages}
    return {"model": MODELS[api], "messages": messages, "max_tokens": 100}


def create_client(server, api, budget, store=None):
    if api == "gemini":
        client = genai.Client(api_key="k", http_options={"base_url": server.url})
    elif api == "anthropic":
        client = anthropic.Anthropic(api_key="k", base_url=server.url)
    else:
        client = openai.OpenAI(api_key="k", base_url=f"{server.url}/v1")
    return wrap(server.register_client(client), budget, store=store)


def fetch_usage(client, api, request, is_streaming):
    """Return the input tokens and the cached tokens that the SDK reports."""
    if api == "gemini":
        models = client.models
        *_, response = (
            models.generate_content_stream(**request) if is_streaming else [models.generate_content(**request)]
        )
        return response.usage_metadata.prompt_token_count, response.usage_metadata.cached_content_token_count or 0
    if api == "anthropic":
        if is_streaming:
            start, *_ = client.messages.create(**request, stream=True)
        usage = start.message.usage if is_streaming else client.messages.create(**request).usage
        return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens
    if api == "openai-responses":
        if is_streaming:
            *_, end = client.responses.create(**request, stream=True)
        usage = end.response.usage if is_streaming else client.responses.create(**request).usage
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        return usage.input_tokens, usage.input_tokens_details.cached_tokens
    create = client.chat.completions.create
    stream_fields = {"stream": True, "stream_options": {"include_usage": True}}
    *_, response = create(**request, **stream_fields) if is_streaming else [create(**request)]
    return response.usage.prompt_tokens, response.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("cached_tokens", [0, 600])
def test_the_client_gets_the_uncut_size_and_the_record_the_billed_size(server, api, is_streaming, cached_tokens):
    server.default = ScriptedReply(input_tokens=BILLED_TOKENS, cached_tokens=cached_tokens)
    store = RecordingStore()
    request = build_request(api)
    uncut_tokens = count(request).tokens
    expected_cached_tokens = uncut_tokens - (BILLED_TOKENS - cached_tokens) if cached_tokens else 0

    usage = fetch_usage(create_client(server, api, BUDGET, store), api, request, is_streaming)

    assert usage == (uncut_tokens, expected_cached_tokens)
    [record] = store.records
    assert (record.input_tokens, record.cached_tokens, record.outcome) == (BILLED_TOKENS, cached_tokens, "answered")


@pytest.mark.parametrize(("budget", "texts"), [(BUDGET, TEXTS[:5]), (Budget(max_input=1000, discover=False), TEXTS)])
def test_usage_is_unchanged_without_a_cut_or_without_the_setting(server, budget, texts):
    server.default = ScriptedReply(input_tokens=BILLED_TOKENS)
    client = create_client(server, "openai-chat", budget)
    assert fetch_usage(client, "openai-chat", build_request("openai-chat", texts), True) == (BILLED_TOKENS, 0)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("is_streaming", [False, True])
def test_a_continued_reply_reports_the_uncut_size_once(server, api, is_streaming):
    server.script += [ScriptedReply("Half ", stop="length", input_tokens=900), ScriptedReply(input_tokens=950)]
    budget = Budget(max_input=1000, report_uncut_usage=True, on_length="continue", discover=False)
    request = build_request(api)
    assert fetch_usage(create_client(server, api, budget), api, request, is_streaming) == (count(request).tokens, 0)
    assert len(server.calls) == 2


def test_frames_without_usage_keep_their_bytes_however_the_stream_is_split(server):
    content = b': comment\r\n\r\ndata: {"choices": [{"delta": {"content": "a b"}, "finish_reason": "stop"}]}\r\n\r\n'
    stream = content + b'data: {"choices": [], "usage": {"prompt_tokens": 900, "cost": 1}}\n\ndata: [DONE]'
    server.default = RawResponse(body=[bytes([byte]) for byte in stream])
    request = build_request("openai-chat")
    completions = create_client(server, "openai-chat", BUDGET).chat.completions
    with completions.with_streaming_response.create(
        **request, stream=True, stream_options={"include_usage": True}
    ) as response:
        body = response.read()
    event = json.loads(body.removeprefix(content).removeprefix(b"data: ").removesuffix(b"data: [DONE]"))
    assert (event["usage"]["prompt_tokens"], event["usage"]["cost"]) == (count(request).tokens, 1)


def test_the_proxy_keeps_a_json_array_stream_valid(server, create_adapter):
    server.default = ScriptedReply("A reply of several events.", input_tokens=BILLED_TOKENS)
    proxy = create_adapter("proxy", max_input=1000, report_uncut_usage=True, discover=False).proxy
    request = build_request("gemini")
    url = f"{proxy.url}/v1beta/models/{request['model']}:streamGenerateContent"
    with urllib.request.urlopen(url, json.dumps({"contents": request["contents"]}).encode()) as response:
        *_, last_event = json.load(response)
    assert last_event["usageMetadata"]["promptTokenCount"] == count(request).tokens
