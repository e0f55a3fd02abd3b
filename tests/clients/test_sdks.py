"""Each official client, sync and async, buffered and streamed."""

import asyncio
import inspect
from contextlib import asynccontextmanager
from functools import partial

import anthropic
import openai
import pytest
from google import genai
from proxies import build_long_chat
from upstream import RawResponse, build_overflow_error

from windowfit import Budget, DoesNotFit, call, wrap

BUDGET = Budget(max_input=1500)
REPLY_TEXT = "The second bed is dry."
CREDENTIAL_HEADERS = ("authorization", "api-key", "x-api-key", "x-goog-api-key")

# The unwrapped async Gemini client subclasses aiohttp's session, which aiohttp deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession:DeprecationWarning")


class RecordingStore:
    """A store that appends its records to a list and keeps no state."""

    def __init__(self):
        self.records = []
        self.record = self.records.append

    def load(self, tenant, keys):
        return {}

    def save(self, tenant, key, value):
        pass


async def resolve_value(value):
    return await value if inspect.isawaitable(value) else value


async def collect_events(stream):
    stream = await resolve_value(stream)
    return [event async for event in stream] if hasattr(stream, "__aiter__") else list(stream)


async def send_chat(client, messages, stream):
    reply = client.chat.completions.create(model="gpt-4o", messages=messages, stream=stream)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in await collect_events(reply) if chunk.choices)
    return (await resolve_value(reply)).choices[0].message.content


async def send_responses(client, messages, stream):
    reply = client.responses.create(model="gpt-4o", input=messages, stream=stream)
    if stream:
        *_, last_event = await collect_events(reply)
        return last_event.response.output_text
    return (await resolve_value(reply)).output_text


async def send_anthropic(client, messages, stream):
    reply = client.messages.create(model="claude-sonnet-4-6", max_tokens=100, messages=messages, stream=stream)
    if stream:
        return "".join(event.delta.text for event in await collect_events(reply) if event.type == "content_block_delta")
    return (await resolve_value(reply)).content[0].text


async def send_gemini(client, messages, stream):
    contents = [
        {"role": message["role"].replace("assistant", "model"), "parts": [{"text": message["content"]}]}
        for message in messages
    ]
    request = {"model": "gemini-2.5-flash", "contents": contents}
    if stream:
        chunks = await collect_events(client.models.generate_content_stream(**request))
        return "".join(chunk.text or "" for chunk in chunks)
    return (await resolve_value(client.models.generate_content(**request))).text


async def send_gemini_async(client, messages, stream):
    return await send_gemini(client.aio, messages, stream)


def create_azure_client(client_class, url):
    return client_class(azure_endpoint=url, api_key="k", api_version="2024-10-21")


def create_gemini_client(url):
    return genai.Client(http_options={"retry_options": {"attempts": 3, "initial_delay": 0.001, "jitter": 0.001}})


CLIENTS = {
    "openai": (lambda url: openai.OpenAI(), send_chat),
    "openai async": (lambda url: openai.AsyncOpenAI(), send_chat),
    "responses": (lambda url: openai.OpenAI(), send_responses),
    "responses async": (lambda url: openai.AsyncOpenAI(), send_responses),
    "azure": (partial(create_azure_client, openai.AzureOpenAI), send_chat),
    "azure async": (partial(create_azure_client, openai.AsyncAzureOpenAI), send_chat),
    "anthropic": (lambda url: anthropic.Anthropic(), send_anthropic),
    "anthropic async": (lambda url: anthropic.AsyncAnthropic(), send_anthropic),
    "gemini": (create_gemini_client, send_gemini),
    # aiohttp is installed, so this client does not send through httpx until it is wrapped.
    "gemini async": (create_gemini_client, send_gemini_async),
}


@asynccontextmanager
async def open_client(name, url):
    """Yield the unwrapped client `name`, and the function that sends messages through it."""
    create_client, send_messages = CLIENTS[name]
    client = create_client(url)
    try:
        yield client, send_messages
    finally:
        await resolve_value(client.close())
        if isinstance(client, genai.Client):
            await client.aio.aclose()


async def stream_long_chat(name, url, budget=None):
    async with open_client(name, url) as (client, send_messages):
        return await send_messages(wrap(client, budget), build_long_chat(), stream=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", CLIENTS)
def test_a_wrapped_client_fits_refuses_and_retries(server, name, stream):
    async def run_scenario():
        async with open_client(name, server.url) as (original_client, send_messages):
            store = RecordingStore()
            client = wrap(original_client, BUDGET, store=store)
            assert type(client) is type(original_client)

            with call() as scope:
                assert await send_messages(client, build_long_chat(), stream) == REPLY_TEXT
            assert scope.report.upper <= 1500
            assert (scope.record.outcome, scope.record.stop, scope.record.streamed) == ("answered", "stop", stream)
            assert await send_messages(original_client, build_long_chat(), stream) == REPLY_TEXT
            fitted, unfitted = server.calls
            assert len(fitted.body) < len(unfitted.body) / 2
            assert b"Which bed needs water?" in fitted.body
            assert fitted.target == unfitted.target
            for header_name in CREDENTIAL_HEADERS:
                assert fitted.headers.get(header_name) == unfitted.headers.get(header_name)

            with pytest.raises(DoesNotFit):
                await send_messages(client, build_long_chat(0, "water the beans " * 2000), stream)
            assert [record.outcome for record in store.records] == ["answered", "refused"]

            # The SDK retries the 503, and windowfit retries the overflow.
            server.script.extend(
                [RawResponse(503, {"error": {"message": "Busy."}}, {"retry-after-ms": "1"}), build_overflow_error(1400)]
            )
            with call(tier=100):
                assert await send_messages(client, build_long_chat(), stream) == REPLY_TEXT
            first_attempt, sdk_retry, overflow_retry = server.calls[2:]
            assert len(overflow_retry.body) < len(sdk_retry.body) == len(first_attempt.body)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("name", CLIENTS)
def test_a_request_that_fits_is_sent_unchanged(server, name):
    async def send_both():
        async with open_client(name, server.url) as (original_client, send_messages):
            for client in (original_client, wrap(original_client, BUDGET)):
                await send_messages(client, build_long_chat(2), stream=False)

    asyncio.run(send_both())
    assert server.calls[0].json == server.calls[1].json


@pytest.mark.parametrize(
    ("name", "error_type"),
    [("openai", openai.RateLimitError), ("anthropic", anthropic.RateLimitError), ("gemini", genai.errors.ClientError)],
)
def test_provider_errors_keep_their_types(server, name, error_type):
    server.default = RawResponse(429, {"error": {"message": "Too many tokens per minute."}}, {"retry-after-ms": "1"})
    with pytest.raises(error_type, match="per minute"):
        asyncio.run(stream_long_chat(name, server.url, BUDGET))
    assert len(server.calls) == 3


@pytest.mark.parametrize("name", ["openai", "openai async", "anthropic", "anthropic async", "responses"])
def test_the_window_of_a_local_server_is_discovered(server, name):
    server.routes["/props"] = {"default_generation_settings": {"n_ctx": 2048}}
    with call() as scope:
        assert asyncio.run(stream_long_chat(name, server.url)) == REPLY_TEXT
    assert scope.report.window == 2048
