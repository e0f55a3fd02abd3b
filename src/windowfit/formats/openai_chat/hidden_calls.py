"""Hidden calls in Chat Completions."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Self

from windowfit.formats.hidden_calls import (
    UNSIGNED_CALL_SIGNATURE,
    HiddenCall,
    ModelOutput,
    ResponseFilter,
    StepWriter,
)
from windowfit.formats.json_fields import Json, encode_compact, omit_fields, parse_json_object, select_fields
from windowfit.formats.openai_request import remove_function
from windowfit.formats.response import generate_id

_REASONING_TEXT_KEYS = ("reasoning_content", "reasoning")
_SIGNATURE_KEY = "extra_content"
"""Gemini's field for the thought signature, which only the first call of a message has."""
_DETAIL_TEXT_KEYS = ("text", "summary")


class ChatResponseFilter(ResponseFilter):
    def __init__(self, hidden_name: str, request_fields: Json, previous: Self | None) -> None:
        super().__init__(hidden_name, request_fields, previous)
        self._identity: Json = previous._identity if previous else {}
        self._client_content: Any = previous._client_content if previous else None
        self._deltas: list[Json] = []
        self._fragments: dict[object, list[Json]] = defaultdict(list)
        """The fragments of each call, by its index."""
        self._last_call_key: object = None
        self._hidden_keys: list[object] = []
        self._client_indexes: dict[object, int] = {}

    def filter_event(self, event: Json) -> list[Json]:
        if "choices" not in event:
            return [event]
        if self._is_first_round:
            self._identity = select_fields(event, ("id", "created"))
        event = event | self._identity
        if not event["choices"]:
            return [event]
        [choice] = event["choices"]
        original = choice.get("delta") or {}
        delta = self._filter_message(original, self._filter_fragments(original.get("tool_calls") or ()))
        if not self._is_first_round:
            delta.pop("role", None)
        if delta == original and not self.has_hidden_call:
            return [event]
        events = []
        if any(delta.values()):
            content_choice = choice | {"delta": delta, "finish_reason": None}
            events.append(omit_fields(event, "usage") | {"choices": [content_choice]})
        if choice.get("finish_reason"):
            events.append(event | {"choices": [choice | {"delta": {}}]})
        return events

    def is_end_event(self, event: Json) -> bool:
        choices = event.get("choices")
        return any(choice.get("finish_reason") for choice in choices) if choices else bool(event.get("usage"))

    def filter_body(self, body: Json) -> Json:
        [choice] = body["choices"]
        calls = [call | {"index": index} for index, call in enumerate(choice["message"].get("tool_calls") or ())]
        client_calls = [omit_fields(call, "index") for call in self._filter_fragments(calls)]
        message = self._filter_message(choice["message"], client_calls)
        if self._client_content:
            message["content"] = _join_contents([self._client_content, message.get("content")])
        self._client_content = message.get("content")
        if self._is_first_round and not self.has_hidden_call:
            return body
        return body | {"choices": [choice | {"message": message}]}

    def build_output(self) -> ModelOutput:
        tool_calls = [_assemble_call(self._hidden_name, self._fragments[key]) for key in self._hidden_keys]
        content = _join_contents([delta.get("content") for delta in self._deltas])
        message = {"role": "assistant", "content": content or None, "tool_calls": tool_calls}
        for key in _REASONING_TEXT_KEYS:
            if text := "".join(delta.get(key) or "" for delta in self._deltas):
                message[key] = text
        if details := [detail for delta in self._deltas for detail in delta.get("reasoning_details") or ()]:
            message["reasoning_details"] = _merge_details(details)
        reasoning_key = "reasoning_content" if "reasoning_content" in message else ""
        if any(_SIGNATURE_KEY in call for call in tool_calls):
            reasoning_key = _SIGNATURE_KEY
        calls = [HiddenCall(call["id"], self._hidden_name, call["function"]["arguments"]) for call in tool_calls]
        for call in tool_calls:
            if parse_json_object(call["function"]["arguments"]) is None:  # Some servers parse earlier arguments.
                call["function"]["arguments"] = "{}"
        return ModelOutput(calls, [message], reasoning_key=reasoning_key)

    def _filter_message(self, message: Json, client_calls: list[Json]) -> Json:
        """Record a message or a delta, and return a copy whose calls are `client_calls`."""
        self._deltas.append(message)
        filtered = dict(message)
        if isinstance(message.get("content"), str):
            filtered["content"] = self._separate_text(message["content"])
        if message.get("tool_calls"):
            del filtered["tool_calls"]
        return filtered | {"tool_calls": client_calls} if client_calls else filtered

    def _filter_fragments(self, fragments: Sequence[Json]) -> list[Json]:
        """Return the fragments of the client's calls, with consecutive indexes."""
        client_fragments = []
        for fragment in fragments:
            # Some servers send no index, and start each call with its id.
            key = self._last_call_key = fragment.get("index", fragment.get("id") or self._last_call_key)
            self._fragments[key].append(fragment)
            if key in self._client_indexes:
                client_fragments.append(self._reindex_fragment(fragment, key))
            elif key not in self._hidden_keys:
                client_fragments += self._classify_call(key)
        return client_fragments

    def _classify_call(self, key: object) -> list[Json]:
        """Return the fragments of the call so far, once its name shows that it is the client's."""
        fragments = self._fragments[key]
        functions = [fragment.get("function") or fragment.get("custom") or {} for fragment in fragments]
        name = "".join(function.get("name") or "" for function in functions)
        has_arguments = any(function.get("arguments") for function in functions)
        if not has_arguments and name != self._hidden_name and self._hidden_name.startswith(name):
            return []
        if self._record_call(name):
            self._hidden_keys.append(key)
            return []
        first_fragment, *other_fragments = fragments
        if self._hidden_keys and not self._client_indexes:
            first_hidden_fragment, *_ = self._fragments[self._hidden_keys[0]]
            first_fragment = select_fields(first_hidden_fragment, (_SIGNATURE_KEY,)) | first_fragment
        self._client_indexes[key] = len(self._client_indexes)
        return [self._reindex_fragment(fragment, key) for fragment in (first_fragment, *other_fragments)]

    def _reindex_fragment(self, fragment: Json, key: object) -> Json:
        return fragment | {"index": self._client_indexes[key]} if self.has_hidden_call else fragment


def _join_contents(contents: Sequence[Any]) -> Any:
    """Return one string, or a list of parts if any of `contents` is such a list, as with Mistral's reasoning models."""
    contents = list(filter(None, contents))
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    groups = [[{"type": "text", "text": content}] if isinstance(content, str) else content for content in contents]
    return [part for group in groups for part in group]


def _assemble_call(name: str, fragments: Sequence[Json]) -> Json:
    functions = [fragment.get("function") or {} for fragment in fragments]
    chunks = [function.get("arguments") or "" for function in functions]
    arguments = "".join(chunk if isinstance(chunk, str) else encode_compact(chunk) for chunk in chunks)
    fields = {key: value for fragment in fragments for key, value in fragment.items() if value}
    call = _build_call(HiddenCall(fields.get("id") or generate_id("call_"), name, arguments))
    return call | select_fields(fields, (_SIGNATURE_KEY,))


def _build_call(call: HiddenCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _merge_details(details: Sequence[Json]) -> list[Json]:
    """Join the streamed fragments of each entry of OpenRouter's `reasoning_details`. Encrypted ones are whole."""
    groups: dict[object, list[Json]] = defaultdict(list)
    for position, detail in enumerate(details):
        groups[position if "data" in detail else (detail.get("type"), detail.get("index"))].append(detail)
    merged = []
    for fragments in groups.values():
        detail = {key: value for fragment in fragments for key, value in fragment.items() if value is not None}
        for key in detail.keys() & _DETAIL_TEXT_KEYS:
            detail[key] = "".join(fragment.get(key) or "" for fragment in fragments)
        merged.append(detail)
    return merged


class ChatStepWriter(StepWriter):
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        return fields | {"tool_choice": "none"} if is_only_tool else remove_function(fields, name)

    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        calls = list(map(_build_call, output.calls))
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        if output.reasoning_key == _SIGNATURE_KEY:
            calls[0][_SIGNATURE_KEY] = {"google": {"thought_signature": UNSIGNED_CALL_SIGNATURE}}
        elif output.reasoning_key:  # DeepSeek and Kimi reject a call without this field.
            message[output.reasoning_key] = " "
        return [message]

    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]:
        return [{"role": "tool", "tool_call_id": call.id, "content": text} for call, text in results]
