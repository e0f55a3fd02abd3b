"""Parses and encodes a response of the Responses API."""

from time import time
from typing import Any, ClassVar

from windowfit.formats.json_fields import Json
from windowfit.formats.response import (
    CLOSING_DELTA,
    CONTENT_DELTA,
    IDLE_DELTA,
    OPENING_DELTA,
    Delta,
    ResponseEncoder,
    ResponseEnd,
    ResponseParser,
    Usage,
    generate_id,
    get_token_count,
)
from windowfit.messages import StopReason

_CLIENT_CALL_TYPES = {
    "function_call",
    "custom_tool_call",
    "computer_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "mcp_approval_request",
}
_ARGUMENT_KEYS_BY_EVENT_TYPE = {
    "response.function_call_arguments.delta": "arguments",
    "response.custom_tool_call_input.delta": "input",
}
_CACHE_TTL_PATH = ("input_tokens_details", "cache_write_tokens_details")


class ResponsesResponseParser(ResponseParser):
    stop_reasons: ClassVar[dict[str, StopReason]] = {
        "completed": "stop",
        "max_output_tokens": "length",
        "content_filter": "filter",
    }

    def __init__(self, output_limit: int | None = None) -> None:
        super().__init__(output_limit)
        self._items: list[Json] = []

    def _parse_body(self, body: Json) -> Delta:
        self._record_final_response(body)
        parts = [part for item in self._items if item.get("type") == "message" for part in item.get("content") or ()]
        arguments = [item["arguments"] for item in self._items if isinstance(item.get("arguments"), str)]
        return Delta("content", "".join(part.get("text") or "" for part in parts), "".join(arguments))

    def _parse_event(self, event: Json) -> Delta:
        event_type = event.get("type") or "error"
        if event_type == "response.output_text.delta":
            return Delta("content", event["delta"])
        if event_type.endswith(".delta"):
            return CONTENT_DELTA if event_type == "response.audio.delta" else Delta("content", "", event["delta"])
        if event_type in ("response.created", "response.queued", "response.in_progress"):
            self.model = event["response"].get("model") or self.model
            self.response_id = event["response"].get("id")
            return CONTENT_DELTA if event["response"].get("background") else OPENING_DELTA
        if event_type in ("response.completed", "response.incomplete", "response.failed"):
            self._record_final_response({"status": event_type.removeprefix("response."), **event["response"]})
            return CLOSING_DELTA
        if event_type == "keepalive":
            return IDLE_DELTA
        if event_type == "response.output_item.added":
            self.has_tool_call = self.has_tool_call or is_client_call(event["item"])
        elif event_type == "response.output_item.done":
            self._items.append(event["item"])
        elif event_type == "error":
            self.error = event
        return CLOSING_DELTA if event_type.endswith(".done") else CONTENT_DELTA

    def _record_final_response(self, response: Json) -> None:
        self.model = response.get("model") or self.model
        self.raw_stop_reason = (response.get("incomplete_details") or {}).get("reason") or response.get("status")
        if response.get("error"):
            self.error = {"error": response["error"]}
        self.response_id = response.get("id")
        self._record_service_tier(response.get("service_tier"))
        usage = _parse_usage(response.get("usage"))
        if usage.input_tokens:  # Servers send zeros if the usage is unknown.
            self.usage = usage
            short_ttl_tokens = get_token_count(response["usage"], *_CACHE_TTL_PATH, "ttl_30m_tokens")
            self.has_cache_ttl_details = bool(short_ttl_tokens or usage.long_cache_write_tokens)
            # llama.cpp sends no `incomplete_details`, and reports a truncated response as completed.
            if "incomplete_details" not in response and usage.output_tokens == self.output_limit:
                self.raw_stop_reason = "max_output_tokens"
        self._items = response.get("output") or self._items
        self.has_tool_call = self.has_tool_call or any(map(is_client_call, self._items))
        self.is_input_edited = any(item.get("type") == "compaction" for item in self._items)

    def get_tool_calls(self) -> list[Json]:
        # The provider only accepts a call in a later request together with the reasoning that preceded it.
        items = [item for item in self._items if is_client_call(item) or item.get("type") == "reasoning"]
        return items if self.has_tool_call else []


class ResponsesResponseEncoder(ResponseEncoder):
    normal_stop_reason = "completed"
    length_stop_reason = "max_output_tokens"

    def __init__(self, request_fields: Json, model: str | None) -> None:
        super().__init__(request_fields, model)
        self._response: Json | None = None
        self._sequence_number = -1
        self._closed_items: list[Json] = []
        self._open_item: Json | None = None
        """The item that is being streamed. Its `content` has only the closed parts."""
        self._text_chunks: list[str] | None = None
        """The text of the open part, or None if no text part is open."""
        self._argument_chunks: dict[str, list[str]] = {}

    def _track_event(self, event: Json) -> None:
        event_type = event.get("type")
        self._sequence_number = event.get("sequence_number", self._sequence_number + 1)
        if event_type == "response.output_text.delta" and self._text_chunks is not None:
            self._text_chunks.append(event["delta"])
        elif event_type in _ARGUMENT_KEYS_BY_EVENT_TYPE:
            self._argument_chunks.setdefault(_ARGUMENT_KEYS_BY_EVENT_TYPE[event_type], []).append(event["delta"])
        elif event_type == "response.created":
            self._response = event["response"]
        elif event_type == "response.output_item.added":
            self._open_item = event["item"]
            self._text_chunks = None
            self._argument_chunks = {}
        elif event_type == "response.content_part.added" and event["part"].get("type") == "output_text":
            self._text_chunks = []
        elif event_type == "response.content_part.done" and self._open_item:
            self._open_item = self._open_item | {"content": [*self._closed_parts, event["part"]]}
            self._text_chunks = None
        elif event_type == "response.output_item.done":
            self._closed_items.append(event["item"])
            self._open_item = None
            self._text_chunks = None

    @property
    def _closed_parts(self) -> list[Json]:
        return (self._open_item or {}).get("content") or []

    def _emit_event(self, type_suffix: str, **fields: Any) -> Json:
        """Return the next event, and update the state as if the client had received it."""
        event = {"type": f"response.{type_suffix}", "sequence_number": self._sequence_number + 1, **fields}
        self._track_event(event)
        return event

    def _emit_item_event(self, type_suffix: str, **fields: Any) -> Json:
        return self._emit_event(type_suffix, output_index=len(self._closed_items), **fields)

    def _emit_part_event(self, type_suffix: str, **fields: Any) -> Json:
        return self._emit_event(
            type_suffix,
            item_id=(self._open_item or {}).get("id"),
            output_index=len(self._closed_items),
            content_index=len(self._closed_parts),
            **fields,
        )

    def _build_empty_response(self) -> Json:
        return {
            "id": generate_id("resp_"),
            "object": "response",
            "created_at": int(time()),
            "model": self._model,
            "tools": self._request_fields.get("tools", []),
            "tool_choice": self._request_fields.get("tool_choice", "auto"),
            "parallel_tool_calls": self._request_fields.get("parallel_tool_calls", True),
            "output": [],
        }

    def _close_open_item(self, status: str = "completed") -> list[Json]:
        """Return the events that start the response and close the open item, as far as either is necessary."""
        events = []
        if not self._response:
            response = self._build_empty_response() | {"status": "in_progress"}
            events.append(self._emit_event("created", response=response))
        if self._text_chunks is not None:
            text = "".join(self._text_chunks)
            events.append(self._emit_part_event("output_text.done", text=text, logprobs=[]))
            events.append(self._emit_part_event("content_part.done", part=_build_text_part(text)))
        if self._open_item:
            arguments = {key: "".join(chunks) for key, chunks in self._argument_chunks.items()}
            item = self._open_item | arguments | {"status": status}
            events.append(self._emit_item_event("output_item.done", item=item))
        return events

    def _encode_tool_call(self, item: Json) -> list[Json]:
        if item["type"] == "function_call":
            item_id = item.get("id")
            arguments = item["arguments"]
            events = [
                self._emit_item_event("output_item.added", item=item | {"arguments": ""}),
                self._emit_item_event("function_call_arguments.delta", item_id=item_id, delta=arguments),
                self._emit_item_event(
                    "function_call_arguments.done", item_id=item_id, name=item["name"], arguments=arguments
                ),
            ]
        else:
            events = [self._emit_item_event("output_item.added", item=item)]
        return [*events, self._emit_item_event("output_item.done", item=item)]

    def encode_text(self, text: str) -> list[Json]:
        events = []
        if not self._open_item or self._open_item.get("type") != "message":
            events += self._close_open_item()
            events.append(self._emit_item_event("output_item.added", item=_build_message_item()))
        if self._text_chunks is None:
            events.append(self._emit_part_event("content_part.added", part=_build_text_part("")))
        return [*events, self._emit_part_event("output_text.delta", delta=text, logprobs=[])]

    def encode_end(self, end: ResponseEnd) -> list[Json]:
        events = self._close_open_item(_get_status(end))
        for item in end.tool_calls:
            events += self._encode_tool_call(item)
        response = _build_final_response(self._response or {}, self._closed_items, end)
        return [*events, self._emit_event(_get_status(end), response=response)]

    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        body = initial_body or self._build_empty_response()
        items = list(body["output"])
        message = items.pop() if items and items[-1].get("type") == "message" else _build_message_item()
        parts = list(message["content"] or [_build_text_part("")])
        if "text" in parts[-1]:
            parts[-1] = parts[-1] | {"text": parts[-1]["text"] + text}
        else:
            parts.append(_build_text_part(text))
        items.append(message | {"content": parts, "status": _get_status(end)})
        if end.response_id:  # Only the last round has stored the end of the reply, for `previous_response_id`.
            body = body | {"id": end.response_id}
        return _build_final_response(body, [*items, *end.tool_calls], end)


def is_client_call(item: Json) -> bool:
    return item.get("type") in _CLIENT_CALL_TYPES or item.get("execution") == "client"


def _build_message_item() -> Json:
    return {"type": "message", "id": generate_id("msg_"), "role": "assistant", "status": "in_progress", "content": []}


def _build_text_part(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def _get_status(end: ResponseEnd) -> str:
    return "completed" if end.raw_stop_reason == "completed" else "incomplete"


def _build_final_response(response: Json, items: list[Json], end: ResponseEnd) -> Json:
    return response | {
        "status": _get_status(end),
        "incomplete_details": None if end.raw_stop_reason == "completed" else {"reason": end.raw_stop_reason},
        "output": items,
        "usage": _encode_usage(end.usage),
    }


def _parse_usage(usage: Json | None) -> Usage:
    return Usage(
        input_tokens=get_token_count(usage, "input_tokens"),
        output_tokens=get_token_count(usage, "output_tokens"),
        cached_tokens=get_token_count(usage, "input_tokens_details", "cached_tokens"),
        cache_write_tokens=get_token_count(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning_tokens=get_token_count(usage, "output_tokens_details", "reasoning_tokens"),
        long_cache_write_tokens=get_token_count(usage, *_CACHE_TTL_PATH, "ttl_12h_tokens"),
    )


def _encode_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": usage.cache_write_tokens},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.input_tokens + usage.output_tokens,
    }
