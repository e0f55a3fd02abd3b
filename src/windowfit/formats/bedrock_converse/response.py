"""Parses and encodes a response of Converse or ConverseStream."""

from typing import ClassVar

from windowfit.formats.json_fields import Json, encode_compact, parse_json_object
from windowfit.formats.response import (
    CLOSING_DELTA,
    CONTENT_DELTA,
    OPENING_DELTA,
    Delta,
    ResponseEncoder,
    ResponseEnd,
    ResponseParser,
    Usage,
    get_token_count,
)
from windowfit.messages import StopReason


class ConverseResponseParser(ResponseParser):
    stop_reasons: ClassVar[dict[str, StopReason]] = {
        **dict.fromkeys(("end_turn", "stop_sequence"), "stop"),
        **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
        **dict.fromkeys(("guardrail_intervened", "content_filtered"), "filter"),
        "tool_use": "tool_call",
    }

    def __init__(self, output_limit: int | None = None) -> None:
        super().__init__(output_limit)
        self._calls_by_index: dict[int, Json] = {}
        self._input_chunks_by_index: dict[int, list[str]] = {}

    def _parse_body(self, body: Json) -> Delta:
        self.raw_stop_reason = body.get("stopReason")
        self._record_metadata(body)
        text = other_output = ""
        for index, block in enumerate(body["output"]["message"]["content"]):
            text += block.get("text") or ""
            text += "".join(chunk["text"] for chunk in block.get("citationsContent", {}).get("content", ()))
            other_output += block.get("reasoningContent", {}).get("reasoningText", {}).get("text") or ""
            if call := block.get("toolUse"):
                self._record_call(index, call)
                other_output += encode_compact(call.get("input"))
        return Delta("closing", text, other_output)

    def _parse_event(self, event: Json) -> Delta:
        match event:
            case {"contentBlockDelta": {"delta": {"toolUse": {"input": chunk}}, "contentBlockIndex": index}}:
                self._input_chunks_by_index.setdefault(index, []).append(chunk)
                return Delta("content", other_output=chunk)
            case {"contentBlockDelta": {"delta": delta}}:
                return Delta("content", delta.get("text") or "", delta.get("reasoningContent", {}).get("text") or "")
            case {"contentBlockStart": {"start": {"toolUse": call}, "contentBlockIndex": index}}:
                self._record_call(index, call)
            case {"messageStart": _}:
                return OPENING_DELTA
            case {"contentBlockStop": _}:
                return CLOSING_DELTA
            case {"messageStop": stop}:
                self.raw_stop_reason = stop.get("stopReason")
                return CLOSING_DELTA
            case {"metadata": metadata}:
                self._record_metadata(metadata)
                return CLOSING_DELTA
            case {"error": _}:
                self.error = event
        return CONTENT_DELTA

    def _record_call(self, index: int, call: Json) -> None:
        if call.get("type") == "server_tool_use":
            self.is_input_edited = True
        else:
            self.has_tool_call = True
            self._calls_by_index[index] = call

    def _record_metadata(self, metadata: Json) -> None:
        usage = metadata.get("usage") or {}
        self.usage = _parse_usage(usage)
        self.has_cache_ttl_details = bool(usage.get("cacheDetails"))
        self._record_service_tier(metadata.get("serviceTier", {}).get("type"))
        self.model = metadata.get("trace", {}).get("promptRouter", {}).get("invokedModelId")

    def get_tool_calls(self) -> list[Json]:
        tool_calls = []
        for index, call in self._calls_by_index.items():
            streamed_input = parse_json_object("".join(self._input_chunks_by_index.get(index, ())))
            tool_calls.append({"toolUse": {"input": streamed_input or {}} | call})
        return tool_calls


class ConverseResponseEncoder(ResponseEncoder):
    normal_stop_reason = "end_turn"
    length_stop_reason = "max_tokens"

    def __init__(self, request_fields: Json, model: str | None) -> None:
        super().__init__(request_fields, model)
        self._has_started = False
        self._block_index = -1
        self._open_block_type: str | None = None

    def _track_event(self, event: Json) -> None:
        match event:
            case {"messageStart": _}:
                self._has_started = True
            case {"contentBlockStart": {"start": content, "contentBlockIndex": index}} | {
                "contentBlockDelta": {"delta": content, "contentBlockIndex": index}
            }:
                self._block_index = index
                self._open_block_type = next(iter(content), "")
            case {"contentBlockStop": _}:
                self._open_block_type = None

    def _close_block(self) -> list[Json]:
        """Return the events after which a new block or the end of the message may follow."""
        events: list[Json] = [] if self._has_started else [{"messageStart": {"role": "assistant"}}]
        if self._open_block_type is not None:
            events.append(self._encode_block_event("contentBlockStop"))
        self._has_started = True
        self._open_block_type = None
        return events

    def _encode_block_event(self, event_type: str, **fields: Json) -> Json:
        return {event_type: {"contentBlockIndex": self._block_index, **fields}}

    def encode_text(self, text: str) -> list[Json]:
        events = []
        if self._open_block_type != "text":  # A text block has no start event.
            events = self._close_block()
            self._block_index += 1
            self._open_block_type = "text"
        return [*events, self._encode_block_event("contentBlockDelta", delta={"text": text})]

    def encode_end(self, end: ResponseEnd) -> list[Json]:
        events = self._close_block()
        for block in end.tool_calls:
            call = dict(block["toolUse"])
            arguments = encode_compact(call.pop("input"))
            self._block_index += 1
            events += [
                self._encode_block_event("contentBlockStart", start={"toolUse": call}),
                self._encode_block_event("contentBlockDelta", delta={"toolUse": {"input": arguments}}),
                self._encode_block_event("contentBlockStop"),
            ]
        metadata = {"usage": _encode_usage(end.usage), "metrics": {"latencyMs": 0}}
        return [*events, {"messageStop": {"stopReason": end.raw_stop_reason}}, {"metadata": metadata}]

    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        content = list(initial_body["output"]["message"]["content"]) if initial_body else []
        if content and "text" in content[-1]:
            text = content.pop()["text"] + text
        if text:
            content.append({"text": text})
        return (initial_body or {"metrics": {"latencyMs": 0}}) | {
            "output": {"message": {"role": "assistant", "content": [*content, *end.tool_calls]}},
            "stopReason": end.raw_stop_reason,
            "usage": _encode_usage(end.usage),
        }

    def replace_usage(self, event: Json, usage: Usage) -> Json:
        if "metadata" in event:
            return {"metadata": super().replace_usage(event["metadata"], usage)}
        return super().replace_usage(event, usage)


def _parse_usage(usage: Json) -> Usage | None:
    cached_tokens = get_token_count(usage, "cacheReadInputTokens")
    cache_write_tokens = get_token_count(usage, "cacheWriteInputTokens")
    input_tokens = get_token_count(usage, "inputTokens") + cached_tokens + cache_write_tokens
    if "inputTokens" not in usage:
        return None
    long_writes = [detail for detail in usage.get("cacheDetails") or () if detail.get("ttl") == "1h"]
    return Usage(
        input_tokens=input_tokens,
        output_tokens=get_token_count(usage, "outputTokens"),
        cached_tokens=cached_tokens,
        cache_write_tokens=cache_write_tokens,
        long_cache_write_tokens=sum(get_token_count(detail, "inputTokens") for detail in long_writes),
    )


def _encode_usage(usage: Usage) -> Json:
    return {
        "inputTokens": usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.input_tokens + usage.output_tokens,
        "cacheReadInputTokens": usage.cached_tokens,
        "cacheWriteInputTokens": usage.cache_write_tokens,
    }
