"""What is specific to each SDK: signatures, HTTP proxies, copies, and clients that cannot be intercepted."""

import asyncio
import gc
import weakref

import aiohttp
import anthropic
import httpx
import httpx2
import openai
import pydantic
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from google import genai
from openai.providers import bedrock
from proxies import build_long_chat
from upstream import RawResponse, RecordedRequest, ScriptedReply, render_reply
from upstream_formats import encode_chunk_frame

from windowfit import Budget, call, count, wrap
from windowfit.errors import InvalidSetting

BUDGET = Budget(max_input=1500)
REPLY_TEXT = "The second bed is dry."
CHAT_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}
CLAUDE_REQUEST = {"model": "claude-sonnet-4-6", "max_tokens": 100, "messages": build_long_chat()}
BEDROCK_MODEL = "us.anthropic.claude-sonnet-4-6"
BEDROCK_REQUEST = CLAUDE_REQUEST | {"model": BEDROCK_MODEL}
AWS_CREDENTIALS = {"aws_access_key": "made-up", "aws_secret_key": "secret", "aws_region": "us-east-1"}


def is_fitted(request):
    return len(request.body) < 6000 and b"Which bed needs water?" in request.body


def has_valid_signature(request):
    """Return whether the signature of `request` matches one that is computed from the received bytes, as AWS does."""
    _, _, parameters = request.headers["authorization"].partition(" ")
    fields = dict(parameter.split("=") for parameter in parameters.split(", "))
    *_, region, service, _ = fields["Credential"].split("/")
    headers = {name: request.headers[name] for name in fields["SignedHeaders"].split(";")}
    aws_request = AWSRequest(request.method, f"http://{request.headers['host']}{request.target}", headers, request.body)
    aws_request.context["timestamp"] = request.headers["x-amz-date"]
    auth = SigV4Auth(Credentials("made-up", "secret"), service, region)
    string_to_sign = auth.string_to_sign(aws_request, auth.canonical_request(aws_request))
    return fields["Signature"] == auth.signature(string_to_sign, aws_request)


def build_aws_stream(_):
    """Return an Anthropic stream in AWS's binary event format."""
    frames = []
    for event in render_reply(
        ScriptedReply(REPLY_TEXT), RecordedRequest("POST", "/v1/messages", {}, b'{"stream": true}', "anthropic")
    ).body:
        _, _, event_json = event.partition("data: ")
        frames.append(encode_chunk_frame(event_json.strip()))
    return RawResponse(200, frames, {"Content-Type": "application/vnd.amazon.eventstream"})


def test_a_bedrock_request_is_fitted_for_its_model_before_it_is_signed(server):
    server.routes[f"/model/{BEDROCK_MODEL}/invoke-with-response-stream"] = build_aws_stream
    client = server.register_client(wrap(anthropic.AnthropicBedrock(base_url=server.url, **AWS_CREDENTIALS), BUDGET))
    assert client.messages.create(**BEDROCK_REQUEST).content[0].text == REPLY_TEXT
    with call() as scope, client.messages.stream(**BEDROCK_REQUEST) as stream:
        assert stream.get_final_text() == REPLY_TEXT
    assert (scope.record.model, scope.record.stop, scope.report.window) == (BEDROCK_MODEL, "stop", 1_000_000)

    async def stream_reply():
        async with (
            wrap(anthropic.AsyncAnthropicBedrock(base_url=server.url, **AWS_CREDENTIALS), BUDGET) as client,
            client.messages.stream(**BEDROCK_REQUEST) as stream,
        ):
            return await stream.get_final_text()

    assert asyncio.run(stream_reply()) == REPLY_TEXT
    requests = [request for request in server.calls + server.other_requests if "/invoke" in request.target]
    assert len(requests) == 3
    for request in requests:
        assert is_fitted(request)
        assert has_valid_signature(request)
        assert "model" not in request.json


def test_an_edited_openai_request_on_bedrock_is_signed_again(server):
    credentials = {"access_key_id": "made-up", "secret_access_key": "secret", "region": "us-east-1"}
    provider = bedrock(base_url=f"{server.url}/v1", **credentials)
    with wrap(openai.OpenAI(provider=provider), BUDGET) as client:
        client.chat.completions.create(**CHAT_REQUEST)

    async def send_request():
        async with wrap(openai.AsyncOpenAI(provider=provider), BUDGET) as client:
            await client.chat.completions.create(**CHAT_REQUEST)

    asyncio.run(send_request())
    assert [(is_fitted(request), has_valid_signature(request)) for request in server.calls] == [(True, True)] * 2


@pytest.mark.parametrize("library", [httpx, httpx2])
def test_the_users_http_client_sends_with_its_proxy_and_hooks(server, library):
    hook_requests = []
    with library.Client(proxy=server.url, event_hooks={"request": [hook_requests.append]}) as http_client:
        wrap(openai.OpenAI(http_client=http_client), BUDGET).chat.completions.create(**CHAT_REQUEST)
    [request] = server.calls
    assert request.target == f"{server.url}/v1/chat/completions"  # Only an HTTP proxy receives an absolute URL.
    assert is_fitted(request)
    assert hook_requests[-1].content == request.body


def test_settings_are_kept_and_copies_stay_wrapped(server):
    settings = {"timeout": 7, "max_retries": 5, "default_headers": {"X-Mine": "1"}, "default_query": {"team": "a"}}
    with wrap(openai.OpenAI(**settings), BUDGET) as gpt, wrap(anthropic.Anthropic(**settings), BUDGET) as claude:
        assert (gpt.timeout, gpt.max_retries, claude.timeout, claude.max_retries) == (7, 5, 7, 5)
        gpt.with_options(timeout=9).chat.completions.create(**CHAT_REQUEST, extra_body={"custom": 1})
        claude.with_options(timeout=9).beta.messages.create(**CLAUDE_REQUEST, betas=["mine"], extra_body={"custom": 1})
    for request in server.calls:
        assert (is_fitted(request), request.headers["x-mine"], request.json["custom"]) == (True, "1", 1)
        assert request.target.count("team=a") == 1
    assert "mine" in server.calls[1].headers["anthropic-beta"]


def test_parsed_and_raw_responses_still_work(server, openai_client, anthropic_client):
    class Bed(pydantic.BaseModel):
        number: int

    server.default = '{"number": 2}'
    completions = wrap(openai_client, BUDGET).chat.completions
    messages = wrap(anthropic_client, BUDGET).messages
    assert completions.parse(**CHAT_REQUEST, response_format=Bed).choices[0].message.parsed == Bed(number=2)
    assert messages.parse(**CLAUDE_REQUEST, output_format=Bed).parsed_output == Bed(number=2)
    for resource, request in ((completions, CHAT_REQUEST), (messages, CLAUDE_REQUEST)):
        with call() as scope:
            raw_response = resource.with_raw_response.create(**request)
            assert (raw_response.headers["x-windowfit-id"], raw_response.elapsed.days) == (scope.id, 0)
            assert raw_response.parse().model
        with resource.with_streaming_response.create(**request, stream=True) as response:
            assert any(line.startswith("data:") for line in response.iter_lines())
    assert all(map(is_fitted, server.calls))


def test_other_requests_are_not_intercepted(server, openai_client, anthropic_client):
    server.routes["/v1/models"] = {"data": [{"id": "mine"}], "has_more": False}
    for client in (openai_client, anthropic_client):
        with call() as scope:
            assert [model.id for model in wrap(client).models.list()] == ["mine"]
        assert scope.id is None


def test_the_users_middleware_runs_first(server):
    def lengthen_request(request, call_next):
        return call_next(request.copy(body=request.json | {"messages": build_long_chat()}))

    with wrap(anthropic.Anthropic(middleware=[lengthen_request]), BUDGET) as client:
        client.messages.create(**CLAUDE_REQUEST | {"messages": build_long_chat(0, "Hi")})
    assert is_fitted(server.calls[0])


def test_wrapping_again_replaces_the_budget(server, openai_client, anthropic_client):
    def wrap_twice(client):
        return wrap(wrap(client, Budget(max_input=20)), Budget(max_input=100_000))

    wrap_twice(openai_client).chat.completions.create(**CHAT_REQUEST)
    wrap_twice(anthropic_client).messages.create(**CLAUDE_REQUEST)
    original_client = genai.Client()
    original_reference = weakref.ref(original_client)
    gemini = wrap_twice(original_client)
    del original_client
    gc.collect()  # The SDK would close its connections if the original client were collected.
    with original_reference():
        gemini.models.generate_content(model="gemini-2.5-flash", contents="water the beans " * 100)
    assert [count(request.json, model="gpt-4o").tokens > 200 for request in server.calls] == [True] * 3


def test_dropping_a_wrapped_client_leaves_the_original_open(openai_client, gemini_client):
    wrap(openai_client)
    wrap(gemini_client)
    gc.collect()
    assert openai_client.chat.completions.create(**CHAT_REQUEST).choices
    assert gemini_client.models.generate_content(model="gemini-2.5-flash", contents="Hi").text == REPLY_TEXT
    with wrap(openai_client) as client:
        assert not client.is_closed()
    assert client.is_closed()


def test_a_client_that_cannot_be_intercepted_is_an_error(openai_client, gemini_client):
    async def wrap_aiohttp_client():
        async with aiohttp.ClientSession() as session:
            wrap(genai.Client(http_options={"aiohttp_client": session}))

    with pytest.raises(InvalidSetting, match="aiohttp session"):
        asyncio.run(wrap_aiohttp_client())
    for client in (openai, openai.OpenAI, openai_client.chat, gemini_client.aio, None):
        with pytest.raises(InvalidSetting, match="wrap takes a client"):
            wrap(client)
    with pytest.raises(InvalidSetting, match="must be a Budget"):
        wrap(openai_client, 8000)
