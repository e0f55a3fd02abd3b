"""Parses and encodes a Chat Completions response, including the variants of compatible servers."""

from time import time
from typing import Any, ClassVar

from windowfit.formats.json_fields import Json, omit_fields
from windowfit.formats.response import (
    CONTENT_DELTA,
    Delta,
    ResponseEncoder,
    ResponseEnd,
    ResponseParser,
    Usage,
    generate_id,
    get_token_count,
)
from windowfit.messages import StopReason

_ALTERNATIVE_CACHED_TOKEN_KEYS = ("prompt_cache_hit_tokens", "cached_tokens", "num_cached_tokens")
# OpenAI's field, and the one that gateways copy from Anthropic.
_CACHE_WRITE_PATHS = (("prompt_tokens_details", "cache_write_tokens"), ("cache_creation_input_tokens",))


class ChatResponseParser(ResponseParser):
    stop_reasons: ClassVar[dict[str, StopReason]] = {
        **dict.fromkeys(("stop", "eos", "eos_token", "end_turn", "stop_sequence", "STOP", "COMPLETE"), "stop"),
        **dict.fromkeys(("length", "model_length", "max_tokens", "MAX_TOKENS"), "length"),
        **dict.fromkeys(("tool_calls", "tool_call", "function_call", "tool_use"), "tool_call"),
        **dict.fromkeys(("content_filter", "sensitive", "refusal"), "filter"),
    }

    def __init__(self, output_limit: int | None = None) -> None:
        super().__init__(output_limit)
        self._tool_call_fragments: list[Json] = []

    def _parse_body(self, body: Json) -> Delta:
        return self._parse_event(body, message_key="message")

    def _parse_event(self, event: Json, message_key: str = "delta") -> Delta:
        self.model = event.get("model") or self.model
        usage = event.get("usage")
        if not usage and "x_groq" in event:
            usage = (event["x_groq"] or {}).get("usage")
        if usage:
            self.usage = _parse_usage(usage) or self.usage
        if "service_tier" in event:
            self._record_service_tier(event["service_tier"])
        text = other_output = ""
        is_closing = bool(usage and not event.get("choices"))
        for choice in event.get("choices") or ():
            if finish_reason := choice.get("finish_reason"):
                is_closing = True
                if not self._is_stopped_by_length():  # One truncated choice makes the whole response truncated.
                    self.raw_stop_reason = finish_reason
            message = choice.get(message_key) or {}
            if choice.get("index"):
                other_output += _extract_text(message.get("content"))
            else:
                text += _extract_text(message.get("content"))
            other_output += _extract_text(
                message.get("reasoning_content") or message.get("reasoning") or message.get("refusal")
            )
            if calls := message.get("tool_calls") or message.get("function_call"):
                other_output += self._record_tool_calls(calls if isinstance(calls, list) else [{"function": calls}])
        if event.get("error") or event.get("object") == "error":
            self.error = event
            return Delta("closing" if self.raw_stop_reason else "content", text, other_output)
        if is_closing or (self.raw_stop_reason and not text and not other_output):
            return Delta("closing", text, other_output)
        return Delta("content", text, other_output) if text or other_output else CONTENT_DELTA

    def _record_tool_calls(self, fragments: list[Json]) -> str:
        """Store tool call `fragments` and return the text of their arguments."""
        self.has_tool_call = True
        self._tool_call_fragments += [{"index": index, **fragment} for index, fragment in enumerate(fragments)]
        return _join_arguments(fragments)

    def get_tool_calls(self) -> list[Json]:
        fragments_by_index: dict[int, list[Json]] = {}
        for fragment in self._tool_call_fragments:
            fragments_by_index.setdefault(fragment["index"], []).append(fragment)
        tool_calls = []
        for fragments in fragments_by_index.values():
            tool_call = omit_fields(fragments[0], "index")
            if len(fragments) > 1 and "function" in tool_call:
                tool_call["function"] = tool_call["function"] | {"arguments": _join_arguments(fragments)}
            tool_calls.append(tool_call)
        return tool_calls


class ChatResponseEncoder(ResponseEncoder):
    normal_stop_reason = "stop"
    length_stop_reason = "length"

    def __init__(self, request_fields: Json, model: str | None) -> None:
        super().__init__(request_fields, model)
        self._common_fields = {"id": generate_id("chatcmpl-"), "created": int(time()), "model": self._model}
        self._is_choice_open: dict[int, bool] = {}

    def _track_event(self, event: Json) -> None:
        if not self._is_choice_open:
            self._common_fields |= {key: event[key] for key in ("id", "created", "model") if event.get(key)}
        for choice in event.get("choices") or ():
            self._is_choice_open[choice.get("index") or 0] = not choice.get("finish_reason")

    def _encode_chunk(self, delta: Json, finish_reason: str | None = None, choice_index: int = 0) -> Json:
        if choice_index not in self._is_choice_open:
            delta = {"role": "assistant", **delta}
        self._is_choice_open[choice_index] = finish_reason is None
        choice = {"index": choice_index, "delta": delta, "finish_reason": finish_reason}
        return self._common_fields | {"object": "chat.completion.chunk", "choices": [choice]}

    def encode_text(self, text: str) -> list[Json]:
        return [self._encode_chunk({"content": text})]

    def encode_end(self, end: ResponseEnd) -> list[Json]:
        events = [self._encode_chunk(_encode_tool_calls(end, is_streaming=True))] if end.tool_calls else []
        open_indexes = [index for index, is_open in self._is_choice_open.items() if is_open] or [0]
        events += [self._encode_chunk({}, end.raw_stop_reason, index) for index in open_indexes]
        if (self._request_fields.get("stream_options") or {}).get("include_usage"):
            events.append(events[-1] | {"choices": [], "usage": _encode_usage(end.usage)})
        return events

    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        body: Json = initial_body or {
            **self._common_fields,
            "object": "chat.completion",
            "choices": [{"index": 0, "message": {}}],
        }
        choice = body["choices"][0]
        content = _extract_text(choice["message"].get("content")) + text
        message = {"role": "assistant", **choice["message"], "content": content}
        if end.tool_calls:
            message |= _encode_tool_calls(end, is_streaming=False)
        choice = choice | {"message": message, "finish_reason": end.raw_stop_reason}
        return body | {"choices": [choice], "usage": _encode_usage(end.usage)}


def _extract_text(content: Any) -> str:
    if isinstance(content, list):  # Mistral's reasoning models return a list of parts.
        return "".join(part.get("text") or "" for part in content)
    return content if isinstance(content, str) else ""


def _join_arguments(fragments: list[Json]) -> str:
    return "".join(_extract_text((fragment.get("function") or {}).get("arguments")) for fragment in fragments)


def _encode_tool_calls(end: ResponseEnd, is_streaming: bool) -> Json:
    if end.raw_stop_reason == "function_call":
        return {"function_call": end.tool_calls[0]["function"]}
    if is_streaming:
        return {"tool_calls": [tool_call | {"index": index} for index, tool_call in enumerate(end.tool_calls)]}
    return {"tool_calls": list(end.tool_calls)}


def _parse_usage(usage: Json) -> Usage | None:
    input_tokens = get_token_count(usage, "prompt_tokens")
    if not input_tokens:  # Servers send zeros if the usage is unknown.
        return None
    cached_tokens = get_token_count(usage, "prompt_tokens_details", "cached_tokens")
    if not cached_tokens:
        cached_tokens = max(get_token_count(usage, key) for key in _ALTERNATIVE_CACHED_TOKEN_KEYS)
    total_tokens = get_token_count(usage, "total_tokens")
    return Usage(
        input_tokens=input_tokens,
        # Some servers exclude reasoning from `completion_tokens`, but not from `total_tokens`.
        output_tokens=max(get_token_count(usage, "completion_tokens"), total_tokens - input_tokens),
        cached_tokens=cached_tokens,
        cache_write_tokens=max(get_token_count(usage, *path) for path in _CACHE_WRITE_PATHS),
        reasoning_tokens=get_token_count(usage, "completion_tokens_details", "reasoning_tokens"),
        audio_input_tokens=get_token_count(usage, "prompt_tokens_details", "audio_tokens"),
        audio_output_tokens=get_token_count(usage, "completion_tokens_details", "audio_tokens"),
    )


def _encode_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
