"""Hidden calls in the Responses API."""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

from windowfit.formats.hidden_calls import HiddenCall, ModelOutput, ResponseFilter, StepWriter, compute_digest
from windowfit.formats.json_fields import Json, omit_fields, select_fields
from windowfit.formats.openai_request import remove_function
from windowfit.formats.openai_responses.response import is_client_call

_OPENING_TYPES = ("response.created", "response.queued", "response.in_progress")
_END_TYPES = ("response.completed", "response.incomplete", "response.failed")
_UNPAIRED_REASONING_ERROR = re.compile(
    rb"Item '(?P<id>[\w-]{1,200})' of type 'reasoning' was provided without its required following item"
)


class ResponsesResponseFilter(ResponseFilter):
    def __init__(self, hidden_name: str, request_fields: Json, previous: Self | None) -> None:
        super().__init__(hidden_name, request_fields, previous)
        self._identity: Json = previous._identity if previous else {}
        self._earlier_items: list[Json] = previous._list_client_items() if previous else []
        self._sequence_number: int = previous._sequence_number if previous else -1
        """That of the last event before the end of the response."""
        self._items: list[Json] = []
        self._hidden_indexes: set[int] = set()
        self._hidden_ids: set[str] = set()
        """For servers whose events have no `output_index`."""

    def filter_event(self, event: Json) -> list[Json]:
        event_type = event.get("type")
        if event_type in _OPENING_TYPES:
            if not self._is_first_round:
                return []
            self._identity = select_fields(event["response"], ("id", "created_at"))
            event = event | {"response": self._filter_tools(event["response"])}
        elif event_type in _END_TYPES:
            event = event | {"response": self.filter_body(event["response"]) | self._identity}
        elif item := event.get("item"):
            if event_type == "response.output_item.done":
                self._items.append(item)
            if self._record_item(item):
                self._hidden_ids.update(filter(None, (item.get("id"), item.get("call_id"))))
                self._hidden_indexes.update(select_fields(event, ("output_index",)).values())
                return []
        elif event.get("output_index") in self._hidden_indexes or event.get("item_id") in self._hidden_ids:
            return []
        return [self._renumber_event(event)]

    def is_end_event(self, event: Json) -> bool:
        return event.get("type") in _END_TYPES

    def filter_body(self, body: Json) -> Json:
        body = self._filter_tools(body)
        if not body.get("output"):  # Some servers leave the items out of the last event.
            return body
        self._items = body["output"]
        return body | {"output": self._list_client_items()}

    def build_output(self) -> ModelOutput:
        items = [{key: value for key, value in item.items() if value is not None} for item in self._items]
        if self._request_fields.get("store") is False and any(map(_is_stored_reasoning, items)):
            # The server cannot look that reasoning up, and an item with an id requires its reasoning.
            items = [omit_fields(item, "id") for item in items if not _is_stored_reasoning(item)]
        calls = [
            HiddenCall(item["call_id"], item["name"], item.get("arguments") or "", item.get("id"))
            for item in filter(self._record_item, items)
        ]
        first_call_index = next((index for index, item in enumerate(items) if is_client_call(item)), 0)
        digests = [compute_digest(key) for item in items[:first_call_index] for key in _list_item_keys(item)]
        return ModelOutput(calls, items, digests)

    def _record_item(self, item: Json) -> bool:
        """Return whether `item` is a hidden call."""
        if not is_client_call(item):
            return False
        is_plain_function = item["type"] == "function_call" and not item.get("namespace")
        return self._record_call(item.get("name") if is_plain_function else None)

    def _list_client_items(self) -> list[Json]:
        return [*self._earlier_items, *(item for item in self._items if not self._record_item(item))]

    def _filter_tools(self, response: Json) -> Json:
        """Return `response` with the client's own tools and `tool_choice` where it repeats those of the request."""
        if not response.get("tools"):
            return response
        response = response | {"tools": [tool for tool in response["tools"] if tool.get("name") != self._hidden_name]}
        if not self._is_first_round and "tool_choice" in response:
            response["tool_choice"] = self._request_fields.get("tool_choice") or "auto"
        return response

    def _renumber_event(self, event: Json) -> Json:
        if self._is_first_round and not self.has_hidden_call:
            self._sequence_number = event.get("sequence_number", self._sequence_number)
            return event
        event = dict(event)
        if "output_index" in event:
            hidden_count = sum(index < event["output_index"] for index in self._hidden_indexes)
            event["output_index"] += len(self._earlier_items) - hidden_count
        if "sequence_number" in event:
            event["sequence_number"] = self._sequence_number + 1
        if not self.is_end_event(event):
            self._sequence_number += 1
        return event


def _is_stored_reasoning(item: Json) -> bool:
    return item.get("type") == "reasoning" and not (item.get("encrypted_content") or item.get("content"))


def _list_item_keys(item: Json) -> list[str]:
    """Return the values by which `item` is recognised when a client sends it back, with or without its id."""
    content = item.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
    return [key for key in (item.get("id"), item.get("encrypted_content"), text) if isinstance(key, str) and key]


class ResponsesStepWriter(StepWriter):
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        return fields | {"tool_choice": "none"} if is_only_tool else remove_function(fields, name)

    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        """A reasoning item must be followed by the item that it led to, and the server checks both by their ids."""
        items = []
        while position < len(messages) and _is_item_of(messages[position], output):
            items.append(messages.pop(position))
        has_ids = any(item.get("id") and item.get("type") in ("reasoning", "item_reference") for item in items)
        for call in output.calls:
            item = {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}
            items.append(item | {"id": call.item_id} if has_ids and call.item_id else item)
        return items

    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]:
        return [{"type": "function_call_output", "call_id": call.id, "output": text} for call, text in results]


def _is_item_of(item: Json, output: ModelOutput) -> bool:
    is_output = item.get("role", "assistant") == "assistant"
    return is_output and any(compute_digest(key) in output.block_digests for key in _list_item_keys(item))


def find_unpaired_reasoning(fields: Json, response_body: bytes) -> frozenset[str]:
    """Return the id in the error, which names only the first, and that of any reasoning that more reasoning follows."""
    match = _UNPAIRED_REASONING_ERROR.search(response_body)
    if not match or not isinstance(fields.get("input"), list):
        return frozenset()
    other_ids = [
        item.get("id")
        for item, next_item in pairwise(fields["input"])
        if item.get("type") == next_item.get("type") == "reasoning"
    ]
    return frozenset([match["id"].decode(), *filter(None, other_ids)])
