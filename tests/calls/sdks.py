"""Sends a request through any official SDK and any adapter, and returns the reply as the SDK parsed it."""

import asyncio
import inspect
import json
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass, field

import anthropic
import boto3
import ollama
import openai
from botocore.config import Config
from google import genai
from openai.lib.streaming.chat import ChatCompletionStreamState
from providers import is_json
from proxies import run_proxy_thread

from windowfit import wrap
from windowfit.calls.state_store import LocalStateStore
from windowfit.proxy import ProxySettings

MODELS = {
    "openai-chat": "gpt-4o",
    "openai-responses": "gpt-4o",
    "anthropic": "claude-sonnet-4-6",
    "gemini": "gemini-2.5-flash",
    "ollama": "llama3.2",
    "bedrock-converse": "us.anthropic.claude-sonnet-4-6",
}
OLLAMA_WINDOW = 131_072
SCHEMA = {"type": "object", "properties": {"beds": {"type": "array", "items": {"type": "integer"}}}}
_STOP_REASONS = {
    **dict.fromkeys(("stop", "completed", "end_turn", "STOP", "tool_calls", "tool_use"), "stop"),
    **dict.fromkeys(("length", "max_output_tokens", "max_tokens", "MAX_TOKENS"), "length"),
}


@dataclass
class SdkReply:
    text: str
    stop: str
    tool_calls: list
    """Each call's arguments, as JSON text."""
    output_tokens: int = field(default=0, compare=False)


class RecordingStore(LocalStateStore):
    """A state store that also collects the records."""

    def __init__(self):
        super().__init__()
        self.records = []
        self.record = self.records.append


class SdkAdapter(ExitStack):
    """Sends requests to `url` through an adapter. `kind` is `wrap`, `async` or `proxy`, which has no `records`."""

    def __init__(self, url, budget, kind="wrap", store=None, **options):
        super().__init__()
        self._url = url
        self._kind = kind
        self._clients = {}
        self._runner = self.enter_context(asyncio.Runner())
        if kind == "proxy":
            self.proxy = self.enter_context(
                run_proxy_thread(ProxySettings(upstream=url, budget=budget, port=0, store=store))
            )
            self._url = self.proxy.url
            self._wrap_client = lambda client: client
        else:
            store = store or RecordingStore()
            self.records = store.records if isinstance(store, RecordingStore) else None
            self._wrap_client = lambda client: wrap(client, budget, store=store, **options)

    def send_request(
        self, api, messages="List the beds.", *, stream=False, limit=100, model=None, reply_kind=None, **fields
    ):
        """Send one request with the SDK of `api`, and return its reply. `reply_kind` is `json`, `tools` or None."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        request = {"model": model or MODELS[api], **fields}
        return self._runner.run(_SENDERS[api](self._get_client(api), request, messages, stream, limit, reply_kind))

    def _get_client(self, api):
        if api not in self._clients:
            client = self._create_client(api)
            self._clients[api] = self._wrap_client(client)
            self.callback(self._run_close, client.close)
            if api == "gemini":
                self.callback(self._run_close, client.aio.aclose)
        return self._clients[api].aio if (api, self._kind) == ("gemini", "async") else self._clients[api]

    def _run_close(self, close):
        self._runner.run(_await_if_needed(close()))

    def _create_client(self, api):
        is_async = self._kind == "async"
        options = {"api_key": "k", "max_retries": 0}
        if api == "gemini":
            return genai.Client(api_key="k", http_options={"base_url": self._url})
        if api == "ollama":
            return (ollama.AsyncClient if is_async else ollama.Client)(self._url)
        if api == "bedrock-converse":  # boto3 has no async client.
            return create_bedrock_client(self._url)
        if api == "anthropic":
            return (anthropic.AsyncAnthropic if is_async else anthropic.Anthropic)(base_url=self._url, **options)
        return (openai.AsyncOpenAI if is_async else openai.OpenAI)(base_url=f"{self._url}/v1", **options)


def create_bedrock_client(url, max_attempts=1):
    keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}
    config = Config(retries={"total_max_attempts": max_attempts})
    return boto3.client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)


async def _await_if_needed(value):
    return await value if inspect.isawaitable(value) else value


async def _collect_events(events):
    events = await _await_if_needed(events)
    return [event async for event in events] if hasattr(events, "__aiter__") else list(events)


async def _enter_context(stack, manager):
    return await stack.enter_async_context(manager) if hasattr(manager, "__aenter__") else stack.enter_context(manager)


async def _send_chat(client, request, messages, stream, limit, reply_kind):
    request |= {"messages": messages} | ({"max_tokens": limit} if limit else {})
    if reply_kind == "json":
        request["response_format"] = {"type": "json_schema", "json_schema": {"name": "beds", "schema": SCHEMA}}
    if reply_kind == "tools":
        request["tools"] = [{"type": "function", "function": {"name": "water", "parameters": SCHEMA}}]
    if stream:
        state = ChatCompletionStreamState()
        usage = {"include_usage": True}
        chunks = await _collect_events(client.chat.completions.create(**request, stream=True, stream_options=usage))
        for chunk in chunks:
            state.handle_chunk(chunk)
        assert len({chunk.id for chunk in chunks}) == 1
        assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 1
        reply = state.current_completion_snapshot
    else:
        reply = await _await_if_needed(client.chat.completions.create(**request))
    [choice] = reply.choices
    calls = [call.function.arguments for call in choice.message.tool_calls or ()]
    return SdkReply(
        choice.message.content or "", _STOP_REASONS[choice.finish_reason], calls, reply.usage.completion_tokens
    )


async def _send_responses(client, request, messages, stream, limit, reply_kind):
    request |= {"input": messages, "max_output_tokens": limit}
    if reply_kind == "json":
        request["text"] = {"format": {"type": "json_schema", "name": "beds", "schema": SCHEMA}}
    if reply_kind == "tools":
        request["tools"] = [{"type": "function", "name": "water", "parameters": SCHEMA}]
    if stream:
        if request["model"] in MODELS.values():
            async with AsyncExitStack() as stack:
                events = await _collect_events(await _enter_context(stack, client.responses.stream(**request)))
            assert [event.sequence_number for event in events] == list(range(len(events)))
        else:  # llama.cpp's events lack the indexes that the SDK's accumulator needs.
            events = await _collect_events(client.responses.create(**request, stream=True))
        reply = events[-1].response
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta") == reply.output_text
        )
    else:
        reply = await _await_if_needed(client.responses.create(**request))
    stop = reply.incomplete_details.reason if reply.incomplete_details else reply.status
    calls = [item.arguments for item in reply.output if item.type == "function_call"]
    return SdkReply(reply.output_text, _STOP_REASONS[stop], calls, reply.usage.output_tokens)


async def _send_anthropic(client, request, messages, stream, limit, reply_kind):
    request |= {"messages": messages, "max_tokens": limit}
    if reply_kind == "json":
        request["output_config"] = {"format": {"type": "json_schema", "schema": SCHEMA}}
    if reply_kind == "tools":
        request["tools"] = [{"name": "water", "input_schema": SCHEMA}]
    if stream:
        async with AsyncExitStack() as stack:
            events = await _enter_context(stack, client.messages.stream(**request))
            reply = await _await_if_needed(events.get_final_message())
    else:
        reply = await _await_if_needed(client.messages.create(**request))
    text = "".join(block.text for block in reply.content if block.type == "text")
    calls = [json.dumps(block.input) for block in reply.content if block.type == "tool_use"]
    return SdkReply(text, _STOP_REASONS[reply.stop_reason], calls, reply.usage.output_tokens)


async def _send_gemini(client, request, messages, stream, limit, reply_kind):
    roles = {"user": "user", "assistant": "model"}
    request["contents"] = [{"role": roles[turn["role"]], "parts": [{"text": turn["content"]}]} for turn in messages]
    config = request["config"] = {"max_output_tokens": limit, "automatic_function_calling": {"disable": True}}
    if reply_kind == "json":
        config |= {"response_mime_type": "application/json", "response_json_schema": SCHEMA}
    if reply_kind == "tools":
        config["tools"] = [{"function_declarations": [{"name": "water", "parameters_json_schema": SCHEMA}]}]
    if stream:
        replies = await _collect_events(client.models.generate_content_stream(**request))
    else:
        replies = [await _await_if_needed(client.models.generate_content(**request))]
    parts = [part for reply in replies for part in reply.candidates[0].content.parts or () if not part.thought]
    [stop] = filter(None, (reply.candidates[0].finish_reason for reply in replies))
    calls = [json.dumps(part.function_call.args) for part in parts if part.function_call]
    text = "".join(part.text or "" for part in parts)
    return SdkReply(text, _STOP_REASONS[stop.name], calls, replies[-1].usage_metadata.candidates_token_count)


async def _send_ollama(client, request, messages, stream, limit, reply_kind):
    request |= {"messages": messages, "options": {"num_ctx": OLLAMA_WINDOW, "num_predict": limit}}
    if reply_kind == "json":
        request["format"] = SCHEMA
    if reply_kind == "tools":
        request["tools"] = [{"type": "function", "function": {"name": "water", "parameters": SCHEMA}}]
    if stream:
        replies = await _collect_events(client.chat(**request, stream=True))
    else:
        replies = [await _await_if_needed(client.chat(**request))]
    assert [reply.done for reply in replies] == [False] * (len(replies) - 1) + [True]
    calls = [json.dumps(call.function.arguments) for reply in replies for call in reply.message.tool_calls or ()]
    text = "".join(reply.message.content for reply in replies)
    return SdkReply(text, _STOP_REASONS[replies[-1].done_reason], calls, replies[-1].eval_count)


async def _send_converse(client, request, messages, stream, limit, reply_kind):
    request["modelId"] = request.pop("model")
    request["messages"] = [{"role": turn["role"], "content": [{"text": turn["content"]}]} for turn in messages]
    if limit:
        request["inferenceConfig"] = {"maxTokens": limit}
    if reply_kind == "json":
        structure = {"jsonSchema": {"schema": json.dumps(SCHEMA)}}
        request["outputConfig"] = {"textFormat": {"type": "json_schema", "structure": structure}}
    if reply_kind == "tools":
        request["toolConfig"] = {"tools": [{"toolSpec": {"name": "water", "inputSchema": {"json": SCHEMA}}}]}
    if stream:
        with closing(client.converse_stream(**request)["stream"]) as events:
            return _join_converse_events(list(events))
    reply = client.converse(**request)
    blocks = reply["output"]["message"]["content"]
    calls = [json.dumps(block["toolUse"]["input"]) for block in blocks if "toolUse" in block]
    text = "".join(block.get("text", "") for block in blocks)
    return SdkReply(text, _STOP_REASONS[reply["stopReason"]], calls, reply["usage"]["outputTokens"])


def _normalize_json(text):
    return json.dumps(json.loads(text)) if is_json(text) else text


def _join_converse_events(events):
    start, *block_events, stop, end = events
    assert "messageStart" in start
    text = ""
    arguments_by_index = {}
    open_index = 0
    for event in block_events:
        [(event_type, payload)] = event.items()
        assert payload["contentBlockIndex"] == open_index
        delta = payload.get("delta", {})
        text += delta.get("text", "")
        if event_type == "contentBlockStart":
            arguments_by_index[open_index] = ""
        elif event_type == "contentBlockStop":
            open_index += 1
        elif "toolUse" in delta:
            arguments_by_index[open_index] += delta["toolUse"]["input"]
    assert not block_events or "contentBlockStop" in block_events[-1]
    stop_reason = _STOP_REASONS[stop["messageStop"]["stopReason"]]
    calls = [_normalize_json(arguments) for arguments in arguments_by_index.values()]
    return SdkReply(text, stop_reason, calls, end["metadata"]["usage"]["outputTokens"])


_SENDERS = {
    "openai-chat": _send_chat,
    "openai-responses": _send_responses,
    "anthropic": _send_anthropic,
    "gemini": _send_gemini,
    "ollama": _send_ollama,
    "bedrock-converse": _send_converse,
}


def get_output_limit(received):
    request = received.json
    for key in ("generationConfig", "inferenceConfig", "options"):
        request |= request.get(key, {})
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict")
    return next((request[name] for name in names if name in request), None)
