"""Hidden calls in Gemini."""

from collections.abc import Sequence
from typing import Self

from windowfit.formats.gemini.fields import ensure_list, get_field, resolve_key
from windowfit.formats.hidden_calls import (
    UNSIGNED_CALL_SIGNATURE,
    HiddenCall,
    ModelOutput,
    ResponseFilter,
    StepWriter,
)
from windowfit.formats.json_fields import Json, encode_compact, omit_fields, parse_json_object, select_fields

_SIGNATURE_KEY = "thoughtSignature"


class GeminiResponseFilter(ResponseFilter):
    def __init__(self, hidden_name: str, request_fields: Json, previous: Self | None) -> None:
        super().__init__(hidden_name, request_fields, previous)
        self._identity: Json = previous._identity if previous else {}
        self._client_parts: list[Json] = previous._client_parts if previous else []
        self._parts: list[Json] = []
        self._hidden_parts: list[Json] = []

    def filter_event(self, event: Json) -> list[Json]:
        if self._is_first_round:
            self._identity = select_fields(event, ("responseId",))
        if not event.get("candidates"):
            return [event]
        event = event | self._identity
        [candidate] = event["candidates"]
        parts = self._filter_parts(candidate)
        if not self.has_hidden_call:
            return [_replace_parts(event, candidate, parts) if parts else event]
        content_event = omit_fields(event, "usageMetadata")
        events = [_replace_parts(content_event, select_fields(candidate, ("index",)), parts)] if parts else []
        if candidate.get("finishReason"):
            events.append(_replace_parts(event, candidate, [{"text": ""}]))
        return events

    def is_end_event(self, event: Json) -> bool:
        candidates = event.get("candidates")
        if candidates:
            return any(candidate.get("finishReason") for candidate in candidates)
        return "usageMetadata" in event

    def filter_body(self, body: Json) -> Json:
        [candidate] = body["candidates"]
        self._client_parts = [*self._client_parts, *self._filter_parts(candidate)]
        if self._is_first_round and not self.has_hidden_call:
            return body
        return _replace_parts(body, candidate, self._client_parts)

    def build_output(self) -> ModelOutput:
        function_calls = [part["functionCall"] for part in self._hidden_parts]
        calls = [
            HiddenCall(call.get("id"), call["name"], encode_compact(call.get("args") or {})) for call in function_calls
        ]
        parts = [part for part in self._parts if part != {"text": ""}]
        is_signed = any(_SIGNATURE_KEY in part for part in parts)
        return ModelOutput(
            calls, [{"role": "model", "parts": parts}], reasoning_key=_SIGNATURE_KEY if is_signed else ""
        )

    def _filter_parts(self, candidate: Json) -> list[Json]:
        client_parts = []
        for part in (candidate.get("content") or {}).get("parts") or ():
            self._parts.append(part)
            if "functionCall" in part:
                is_first_client_call = not self.has_client_call
                if self._record_call(part["functionCall"].get("name")):
                    self._hidden_parts.append(part)
                    continue
                if is_first_client_call and self._hidden_parts:  # Only the first of parallel calls is signed.
                    part = select_fields(self._hidden_parts[0], (_SIGNATURE_KEY,)) | part
            elif part.get("text") and not part.get("thought"):
                part = part | {"text": self._separate_text(part["text"])}
            client_parts.append(part)
        return client_parts


def _replace_parts(response: Json, candidate: Json, parts: list[Json]) -> Json:
    content = (candidate.get("content") or {"role": "model"}) | {"parts": parts}
    return response | {"candidates": [candidate | {"content": content}]}


def _get_identity(call: HiddenCall) -> Json:
    return {"id": call.id, "name": call.name} if call.id else {"name": call.name}


class GeminiStepWriter(StepWriter):
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        if is_only_tool:
            return fields | {resolve_key(fields, "toolConfig"): {"functionCallingConfig": {"mode": "NONE"}}}
        groups = []
        for group in ensure_list(fields["tools"]):
            key = resolve_key(group, "functionDeclarations")
            if key in group:
                group = group | {key: [entry for entry in ensure_list(group[key]) if entry.get("name") != name]}
            groups.append(group)
        return fields | {"tools": groups}

    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        parts: list[Json] = [
            {"functionCall": _get_identity(call) | {"args": parse_json_object(call.arguments)}} for call in output.calls
        ]
        # The conversation may have moved to a model that signs its calls.
        reply_parts = [
            part for message in messages[position : position + 1] for part in ensure_list(message.get("parts"))
        ]
        if output.reasoning_key or any(get_field(part, _SIGNATURE_KEY) for part in reply_parts):
            parts[0][_SIGNATURE_KEY] = UNSIGNED_CALL_SIGNATURE
        return [{"role": "model", "parts": parts}]

    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]:
        parts = [{"functionResponse": _get_identity(call) | {"response": {"output": text}}} for call, text in results]
        return [{"role": "user", "parts": parts}]
