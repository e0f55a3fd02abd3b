"""Parses and encodes an Anthropic Messages response."""

from typing import ClassVar, NamedTuple

from windowfit.formats.json_fields import Json, encode_compact, parse_json_object
from windowfit.formats.response import (
    CLOSING_DELTA,
    CONTENT_DELTA,
    IDLE_DELTA,
    Delta,
    ExtraUsage,
    ResponseEncoder,
    ResponseEnd,
    ResponseParser,
    Usage,
    generate_id,
    get_token_count,
)
from windowfit.messages import StopReason

# The top-level usage excludes these entries of `usage.iterations`.
_EXTRA_ITERATION_TYPES = ("compaction", "advisor_message")


class _ToolUse(NamedTuple):
    block: Json
    argument_chunks: list[str]


class AnthropicResponseParser(ResponseParser):
    stop_reasons: ClassVar[dict[str, StopReason]] = {
        "end_turn": "stop",
        "stop_sequence": "stop",
        "max_tokens": "length",
        "model_context_window_exceeded": "length",
        "tool_use": "tool_call",
        "refusal": "filter",
    }

    def __init__(self, output_limit: int | None = None) -> None:
        super().__init__(output_limit)
        self._tool_uses_by_index: dict[int, _ToolUse] = {}
        self._raw_usage: Json = {}

    def _parse_body(self, body: Json) -> Delta:
        self.error = body if body.get("error") else None
        self.model = body.get("model")
        self.raw_stop_reason = body.get("stop_reason")
        self._record_usage(body.get("usage"))
        self._record_context_edits(body)
        deltas = [self._parse_block(index, block) for index, block in enumerate(body.get("content") or ())]
        text = "".join(delta.text for delta in deltas)
        return Delta("content", text, "".join(delta.other_output for delta in deltas))

    def _parse_event(self, event: Json) -> Delta:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                arguments = delta.get("partial_json")
                if arguments and event["index"] in self._tool_uses_by_index:
                    self._tool_uses_by_index[event["index"]].argument_chunks.append(arguments)
                return Delta("content", delta.get("text") or "", delta.get("thinking") or arguments or "")
            case "message_start":
                return self._parse_body(event["message"])
            case "content_block_start":
                return self._parse_block(event["index"], event["content_block"])
            case "message_delta":
                self.raw_stop_reason = event["delta"].get("stop_reason") or self.raw_stop_reason
                self._record_usage(event.get("usage"))
                self._record_context_edits(event)
                return CLOSING_DELTA
            case "content_block_stop" | "message_stop":
                return CLOSING_DELTA
            case "ping":
                return IDLE_DELTA
        if event.get("error"):
            self.error = event
        return CONTENT_DELTA

    def _parse_block(self, index: int, block: Json) -> Delta:
        if block.get("type") == "tool_use":
            self.has_tool_call = True
            self._tool_uses_by_index[index] = _ToolUse(block, [])
        other_output = block.get("thinking") or ""
        if not other_output and block.get("input"):
            other_output = encode_compact(block["input"])
        return Delta("content", block.get("text") or "", other_output)

    def _record_usage(self, usage: Json | None) -> None:
        # The counts in a stream are cumulative, and a later event repeats only some of them.
        if usage:
            self._raw_usage |= {key: value for key, value in usage.items() if value is not None}
            self.usage = _parse_usage(self._raw_usage)
            self.has_cache_ttl_details = "cache_creation" in self._raw_usage
            self._record_price_modifiers(self._raw_usage)
            self.extra_usages = [
                ExtraUsage(str(iteration.get("model") or "") or None, _parse_usage(iteration))
                for iteration in self._raw_usage.get("iterations", ())
                if iteration.get("type") in _EXTRA_ITERATION_TYPES
            ]
            self.is_input_edited = self.is_input_edited or bool(self.extra_usages)

    def _record_price_modifiers(self, usage: Json) -> None:
        # The service tier `priority` is prepaid capacity, and has no price of its own.
        names = [usage[key] for key in ("speed", "inference_geo", "service_tier") if isinstance(usage.get(key), str)]
        if names:
            self.service_tiers = tuple(name for name in names if name != "priority")

    def _record_context_edits(self, body_or_event: Json) -> None:
        if (body_or_event.get("context_management") or {}).get("applied_edits"):
            self.is_input_edited = True

    def get_tool_calls(self) -> list[Json]:
        return [
            block | {"input": parse_json_object("".join(argument_chunks)) or {}} if argument_chunks else block
            for block, argument_chunks in self._tool_uses_by_index.values()
        ]


class AnthropicResponseEncoder(ResponseEncoder):
    normal_stop_reason = "end_turn"
    length_stop_reason = "max_tokens"

    def __init__(self, request_fields: Json, model: str | None) -> None:
        super().__init__(request_fields, model)
        self._has_started = False
        self._block_index = -1
        self._open_block_type: str | None = None

    def _track_event(self, event: Json) -> None:
        match event.get("type"):
            case "message_start":
                self._has_started = True
            case "content_block_start":
                self._block_index, self._open_block_type = event["index"], event["content_block"]["type"]
            case "content_block_stop":
                self._open_block_type = None

    def _build_empty_message(self) -> Json:
        return {
            "id": generate_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _encode_usage(Usage()),
        }

    def _close_open_block(self) -> list[Json]:
        """Return the events that start the message and close the open block, as far as either is necessary."""
        events: list[Json] = []
        if not self._has_started:
            events.append({"type": "message_start", "message": self._build_empty_message()})
        if self._open_block_type:
            events.append({"type": "content_block_stop", "index": self._block_index})
        self._has_started = True
        self._open_block_type = None
        return events

    def _start_block(self, block: Json) -> list[Json]:
        events = self._close_open_block()
        self._block_index += 1
        self._open_block_type = block["type"]
        return [*events, {"type": "content_block_start", "index": self._block_index, "content_block": block}]

    def _encode_block_delta(self, **delta: str) -> Json:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}

    def encode_text(self, text: str) -> list[Json]:
        events = [] if self._open_block_type == "text" else self._start_block({"type": "text", "text": ""})
        return [*events, self._encode_block_delta(type="text_delta", text=text)]

    def encode_end(self, end: ResponseEnd) -> list[Json]:
        events = []
        for tool_call in end.tool_calls:
            events += self._start_block(tool_call | {"input": {}})
            arguments = encode_compact(tool_call["input"])
            events.append(self._encode_block_delta(type="input_json_delta", partial_json=arguments))
        delta = {"stop_reason": end.raw_stop_reason, "stop_sequence": None}
        message_delta = {"type": "message_delta", "delta": delta, "usage": _encode_usage(end.usage)}
        return [*events, *self._close_open_block(), message_delta, {"type": "message_stop"}]

    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        body = initial_body or self._build_empty_message()
        blocks = list(body["content"])
        text_block = blocks.pop() if blocks and blocks[-1].get("type") == "text" else {"type": "text", "text": ""}
        if text_block["text"] or text:
            blocks.append(text_block | {"text": text_block["text"] + text})
        blocks += end.tool_calls
        return body | {"content": blocks, "stop_reason": end.raw_stop_reason, "usage": _encode_usage(end.usage)}

    def replace_usage(self, event: Json, usage: Usage) -> Json:
        if event.get("type") == "message_start":
            return event | {"message": super().replace_usage(event["message"], usage)}
        return super().replace_usage(event, usage)


def _parse_usage(usage: Json) -> Usage:
    cached_tokens = get_token_count(usage, "cache_read_input_tokens")
    cache_write_tokens = get_token_count(usage, "cache_creation_input_tokens")
    return Usage(
        input_tokens=get_token_count(usage, "input_tokens") + cached_tokens + cache_write_tokens,
        output_tokens=get_token_count(usage, "output_tokens"),
        cached_tokens=cached_tokens,
        cache_write_tokens=cache_write_tokens,
        reasoning_tokens=get_token_count(usage, "output_tokens_details", "thinking_tokens"),
        long_cache_write_tokens=get_token_count(usage, "cache_creation", "ephemeral_1h_input_tokens"),
    )


def _encode_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
        "output_tokens": usage.output_tokens,
    }
