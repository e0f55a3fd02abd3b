"""Hidden calls in Ollama's `/api/chat`."""

from collections.abc import Sequence
from typing import Self

from windowfit.formats.hidden_calls import HiddenCall, ModelOutput, ResponseFilter, StepWriter
from windowfit.formats.json_fields import Json, encode_compact, omit_fields, parse_json_object
from windowfit.formats.openai_request import remove_function


class OllamaResponseFilter(ResponseFilter):
    def __init__(self, hidden_name: str, request_fields: Json, previous: Self | None) -> None:
        super().__init__(hidden_name, request_fields, previous)
        self._client_text: str = previous._client_text if previous else ""
        self._messages: list[Json] = []
        self._hidden_calls: list[Json] = []

    def filter_event(self, event: Json) -> list[Json]:
        if "message" not in event:
            return [event]
        message = self._filter_message(event["message"])
        if not (self.has_hidden_call and event.get("done")):
            return [event | {"message": message}]
        content_event = {"model": event.get("model"), "created_at": event.get("created_at"), "message": message}
        return [content_event | {"done": False}, event | {"message": {"role": "assistant", "content": ""}}]

    def is_end_event(self, event: Json) -> bool:
        return bool(event.get("done"))

    def filter_body(self, body: Json) -> Json:
        message = self._filter_message(body["message"])
        self._client_text += message["content"]
        return body | {"message": message | {"content": self._client_text}}

    def build_output(self) -> ModelOutput:
        texts = {key: "".join(message.get(key) or "" for message in self._messages) for key in ("content", "thinking")}
        if not texts["thinking"]:
            del texts["thinking"]
        calls = [
            HiddenCall(call.get("id"), self._hidden_name, encode_compact(call["function"].get("arguments") or {}))
            for call in self._hidden_calls
        ]
        return ModelOutput(calls, [{"role": "assistant", **texts, "tool_calls": self._hidden_calls}])

    def _filter_message(self, message: Json) -> Json:
        self._messages.append(message)
        client_calls: list[Json] = []
        for call in message.get("tool_calls") or ():
            calls = self._hidden_calls if self._record_call(call["function"]["name"]) else client_calls
            calls.append(call)
        filtered = omit_fields(message, "tool_calls")
        filtered["content"] = self._separate_text(message.get("content") or "")
        return filtered | {"tool_calls": client_calls} if client_calls else filtered


class OllamaStepWriter(StepWriter):
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        return remove_function(fields, name)

    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        calls = []
        for call in output.calls:
            function = {"name": call.name, "arguments": parse_json_object(call.arguments)}
            calls.append({"id": call.id, "function": function} if call.id else {"function": function})
        return [{"role": "assistant", "content": "", "tool_calls": calls}]

    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]:
        return [
            {"role": "tool", "tool_name": call.name, "content": text} | ({"tool_call_id": call.id} if call.id else {})
            for call, text in results
        ]
