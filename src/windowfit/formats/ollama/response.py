"""Parses and encodes a response of Ollama's `/api/chat`. Each stream event has the structure of a complete response."""

from datetime import UTC, datetime
from typing import ClassVar

from windowfit.formats.json_fields import Json, encode_compact
from windowfit.formats.response import Delta, ResponseEncoder, ResponseEnd, ResponseParser, Usage, get_token_count
from windowfit.messages import StopReason


class OllamaResponseParser(ResponseParser):
    stop_reasons: ClassVar[dict[str, StopReason]] = {"stop": "stop", "length": "length"}

    def __init__(self, output_limit: int | None = None) -> None:
        super().__init__(output_limit)
        self._tool_calls: list[Json] = []

    def _parse_body(self, body: Json) -> Delta:
        return self._parse_event(body)

    def _parse_event(self, event: Json) -> Delta:
        self.model = event.get("model") or self.model
        if event.get("error"):
            self.error = event
        if event.get("done"):
            self.raw_stop_reason = event.get("done_reason") or "stop"
            if input_tokens := get_token_count(event, "prompt_eval_count"):
                self.usage = Usage(input_tokens, get_token_count(event, "eval_count"))
        message = event.get("message") or {}
        other_output = message.get("thinking") or ""
        for tool_call in message.get("tool_calls") or ():
            self.has_tool_call = True
            self._tool_calls.append(tool_call)
            other_output += encode_compact(tool_call["function"])
        return Delta("closing" if self.raw_stop_reason else "content", message.get("content") or "", other_output)

    def get_tool_calls(self) -> list[Json]:
        return self._tool_calls


class OllamaResponseEncoder(ResponseEncoder):
    normal_stop_reason = "stop"
    length_stop_reason = "length"

    def _track_event(self, event: Json) -> None:
        self._model = event.get("model") or self._model

    def _encode_event(self, text: str) -> Json:
        message = {"role": "assistant", "content": text}
        return {"model": self._model, "created_at": datetime.now(UTC).isoformat(), "message": message, "done": False}

    def encode_text(self, text: str) -> list[Json]:
        return [self._encode_event(text)]

    def encode_end(self, end: ResponseEnd) -> list[Json]:
        return [self.encode_body(None, "", end)]

    def encode_body(self, initial_body: Json | None, text: str, end: ResponseEnd) -> Json:
        body = initial_body or self._encode_event("")
        message = body["message"] | {"content": (body["message"].get("content") or "") + text}
        if end.tool_calls:
            message["tool_calls"] = list(end.tool_calls)
        end_fields = {"message": message, "done": True, "done_reason": end.raw_stop_reason}
        return self.replace_usage(body | end_fields, end.usage)

    def replace_usage(self, event: Json, usage: Usage) -> Json:
        if not event.get("done"):
            return event
        return event | {"prompt_eval_count": usage.input_tokens, "eval_count": usage.output_tokens}
