"""Parses and encodes a Gemini response. Each stream event has the structure of a complete response."""

from typing import ClassVar

from windowfit.formats.json_fields import Json, encode_compact, select_fields
from windowfit.formats.response import (
    Delta,
    ResponseEncoder,
    ResponseEnd,
    ResponseParser,
    Usage,
    get_token_count,
)
from windowfit.messages import StopReason

_FILTER_REASONS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_IMAGE_FILTER_REASONS = ("IMAGE_SAFETY", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION")


class GeminiResponseParser(ResponseParser):
    stop_reasons: ClassVar[dict[str, StopReason]] = {
        "STOP": "stop",
        "MAX_TOKENS": "length",
        "CONTINUATION": "length",
        **dict.fromkeys((*_FILTER_REASONS, *_IMAGE_FILTER_REASONS), "filter"),
    }

    def __init__(self, output_limit: int | None = None) -> None:
        super().__init__(output_limit)
        self._tool_calls: list[Json] = []
        self._has_continuation_token = False

    @property
    def stop_reason(self) -> StopReason | None:
        # A reply with a continuation token is not cut off: the SDK requests its next part with that token.
        if self._has_continuation_token and self.raw_stop_reason == "CONTINUATION":
            return "other"
        return super().stop_reason

    def _parse_body(self, body: Json) -> Delta:
        return self._parse_event(body)

    def _parse_event(self, event: Json) -> Delta:
        self.model = event.get("modelVersion") or self.model
        if event.get("error"):
            self.error = event
        usage = event.get("usageMetadata") or {}
        if "promptTokenCount" in usage:
            self.usage = _parse_usage(usage)
            self.is_input_edited = bool(usage.get("toolUsePromptTokenCount"))
            vertex_tier = str(usage.get("trafficType") or "").removeprefix("ON_DEMAND_")
            self._record_service_tier(usage.get("serviceTier") or vertex_tier)
        if (event.get("promptFeedback") or {}).get("blockReason"):
            self.raw_stop_reason = "SAFETY"
        text = other_output = ""
        for candidate in event.get("candidates") or ():
            if not self._is_stopped_by_length():  # One truncated candidate makes the whole response truncated.
                self.raw_stop_reason = candidate.get("finishReason") or self.raw_stop_reason
            if candidate.get("continuationToken"):
                self._has_continuation_token = True
            for part in _get_parts(candidate):
                if "functionCall" in part:
                    self.has_tool_call = True
                    self._tool_calls.append(part)
                    other_output += encode_compact(part["functionCall"])
                elif part.get("thought") or candidate.get("index"):
                    other_output += part.get("text") or ""
                else:
                    text += part.get("text") or ""
        return Delta("closing" if self.raw_stop_reason else "content", text, other_output)

    def get_tool_calls(self) -> list[Json]:
        return self._tool_calls


class GeminiResponseEncoder(ResponseEncoder):
    normal_stop_reason = "STOP"
    length_stop_reason = "MAX_TOKENS"

    def __init__(self, request_fields: Json, model: str | None) -> None:
        super().__init__(request_fields, model)
        self._common_fields: Json = {"modelVersion": self._model}

    def _track_event(self, event: Json) -> None:
        self._common_fields |= select_fields(event, ("modelVersion", "responseId"))

    def encode_text(self, text: str) -> list[Json]:
        candidate = {"content": {"role": "model", "parts": [{"text": text}]}, "index": 0}
        return [self._common_fields | {"candidates": [candidate]}]

    def encode_end(self, end: ResponseEnd) -> list[Json]:
        return [self.encode_body(None, "", end)]

    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        body = initial_body or self._common_fields | {"candidates": [{"index": 0}]}
        candidate = body["candidates"][0]
        parts = list(_get_parts(candidate))
        if parts and parts[-1].keys() == {"text"}:  # A part that has a signature must be sent back unchanged.
            text = parts.pop()["text"] + text
        if text or not (parts or end.tool_calls):
            parts.append({"text": text})
        content = {"role": "model", "parts": [*parts, *end.tool_calls]}
        candidate = candidate | {"content": content, "finishReason": end.raw_stop_reason}
        return body | {"candidates": [candidate], "usageMetadata": _encode_usage(end.usage)}


def _get_parts(candidate: Json) -> list[Json]:
    return (candidate.get("content") or {}).get("parts") or []


def _parse_usage(usage: Json) -> Usage:
    reasoning_tokens = get_token_count(usage, "thoughtsTokenCount")
    return Usage(
        input_tokens=get_token_count(usage, "promptTokenCount") + get_token_count(usage, "toolUsePromptTokenCount"),
        output_tokens=get_token_count(usage, "candidatesTokenCount") + reasoning_tokens,
        cached_tokens=get_token_count(usage, "cachedContentTokenCount"),
        reasoning_tokens=reasoning_tokens,
        audio_input_tokens=max(
            _count_audio(usage, "promptTokensDetails") - _count_audio(usage, "cacheTokensDetails"), 0
        ),
        audio_output_tokens=_count_audio(usage, "candidatesTokensDetails"),
    )


def _count_audio(usage: Json, details_key: str) -> int:
    details = usage.get(details_key) or ()
    return sum(get_token_count(detail, "tokenCount") for detail in details if detail.get("modality") == "AUDIO")


def _encode_usage(usage: Usage) -> Json:
    return {
        "promptTokenCount": usage.input_tokens,
        "cachedContentTokenCount": usage.cached_tokens,
        "candidatesTokenCount": usage.output_tokens - usage.reasoning_tokens,
        "thoughtsTokenCount": usage.reasoning_tokens,
        "totalTokenCount": usage.input_tokens + usage.output_tokens,
    }
