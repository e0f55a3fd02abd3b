"""Hidden calls in Converse."""

from collections.abc import Sequence

from windowfit.formats.hidden_blocks import BlockFilter, take_leading_blocks
from windowfit.formats.hidden_calls import HiddenCall, ModelOutput, StepWriter
from windowfit.formats.json_fields import Json, encode_compact, parse_json_object

_INDEX_KEY = "contentBlockIndex"


class ConverseResponseFilter(BlockFilter):
    def filter_event(self, event: Json) -> list[Json]:
        [(event_type, payload)] = event.items()
        if event_type == "messageStart" and not self._is_first_round:
            return []
        if _INDEX_KEY not in payload:
            return [event]
        index = payload[_INDEX_KEY]
        if index not in self._blocks:  # Text and reasoning have no start event.
            self._add_block(index, payload.get("start") or {})
        if "delta" in payload:
            self._deltas[index].append(payload["delta"])
        return [{event_type: reindexed} for reindexed in self._reindex_event(payload, _INDEX_KEY)]

    def is_end_event(self, event: Json) -> bool:
        return "messageStop" in event or "metadata" in event

    def filter_body(self, body: Json) -> Json:
        message = body["output"]["message"]
        return body | {"output": {"message": message | {"content": self._filter_blocks(message["content"])}}}

    @staticmethod
    def get_block_key(block: Json) -> str:
        reasoning = block.get("reasoningContent") or {}
        reasoning_text = reasoning.get("reasoningText") or {}
        key = reasoning_text.get("signature") or reasoning_text.get("text") or reasoning.get("redactedContent")
        return str(key or block.get("text") or "")

    def _parse_call(self, block: Json) -> HiddenCall | None:
        call = block.get("toolUse")
        if not call or call.get("type") == "server_tool_use":
            return None
        return HiddenCall(call["toolUseId"], call["name"], encode_compact(call.get("input") or {}))

    def _assemble_block(self, block: Json, deltas: Sequence[Json]) -> Json:
        if block and not deltas and "toolUse" not in block:
            return block
        if "toolUse" in block:
            arguments = parse_json_object("".join(delta["toolUse"]["input"] for delta in deltas))
            return {"toolUse": {"input": arguments or {}} | block["toolUse"]}
        if "toolResult" in block:
            content = [item for delta in deltas for item in delta["toolResult"]]
            return {"toolResult": block["toolResult"] | {"content": content}}
        if reasoning_deltas := [delta["reasoningContent"] for delta in deltas if "reasoningContent" in delta]:
            return {"reasoningContent": _assemble_reasoning(reasoning_deltas)}
        return {"text": "".join(delta.get("text") or "" for delta in deltas)}


def _assemble_reasoning(deltas: Sequence[Json]) -> Json:
    last_values = {key: value for delta in deltas for key, value in delta.items()}
    if "redactedContent" in last_values:
        return {"redactedContent": last_values["redactedContent"]}
    return {"reasoningText": last_values | {"text": "".join(delta.get("text") or "" for delta in deltas)}}


class ConverseStepWriter(StepWriter):
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        entries = fields["toolConfig"]["tools"]
        if is_only_tool:  # A request with calls must define a tool, and `toolChoice` cannot forbid its use.
            return fields | {"toolConfig": {"tools": entries}}
        entries = [entry for entry in entries if entry.get("toolSpec", {}).get("name") != name]
        return fields | {"toolConfig": fields["toolConfig"] | {"tools": entries}}

    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        blocks = take_leading_blocks(messages, position, output, ConverseResponseFilter.get_block_key)
        for call in output.calls:
            arguments = parse_json_object(call.arguments)
            blocks.append({"toolUse": {"toolUseId": call.id, "name": call.name, "input": arguments}})
        return [{"role": "assistant", "content": blocks}]

    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]:
        blocks = [{"toolResult": {"toolUseId": call.id, "content": [{"text": text}]}} for call, text in results]
        return [{"role": "user", "content": blocks}]
