"""Hidden calls in Anthropic Messages."""

from collections import defaultdict
from collections.abc import Sequence

from windowfit.formats.hidden_blocks import BlockFilter, take_leading_blocks
from windowfit.formats.hidden_calls import HiddenCall, ModelOutput, StepWriter
from windowfit.formats.json_fields import Json, encode_compact, parse_json_object


class AnthropicResponseFilter(BlockFilter):
    def filter_event(self, event: Json) -> list[Json]:
        match event.get("type"):
            case "message_start":
                return [event] if self._is_first_round else []
            case "content_block_start":
                self._add_block(event["index"], event["content_block"])
            case "content_block_delta":
                self._deltas[event["index"]].append(event["delta"])
        return self._reindex_event(event, "index") if "index" in event else [event]

    def is_end_event(self, event: Json) -> bool:
        return event.get("type") in ("message_delta", "message_stop")

    def filter_body(self, body: Json) -> Json:
        return body | {"content": self._filter_blocks(body["content"])}

    @staticmethod
    def get_block_key(block: Json) -> str:
        return str(block.get("signature") or block.get("data") or block.get("thinking") or block.get("text") or "")

    def _parse_call(self, block: Json) -> HiddenCall | None:
        if block.get("type") != "tool_use":
            return None
        return HiddenCall(block["id"], block["name"], encode_compact(block.get("input") or {}))

    def _assemble_block(self, block: Json, deltas: Sequence[Json]) -> Json:
        block = dict(block)
        chunks: dict[str, list[str]] = defaultdict(list)
        for delta in deltas:
            for key, value in delta.items():
                if key == "citation":
                    block["citations"] = [*(block.get("citations") or ()), value]
                elif key == "signature":
                    block[key] = value
                elif key != "type" and isinstance(value, str):
                    chunks[key].append(value)
        if arguments := "".join(chunks.pop("partial_json", ())):
            block["input"] = parse_json_object(arguments) or {}
        return block | {key: (block.get(key) or "") + "".join(texts) for key, texts in chunks.items()}


class AnthropicStepWriter(StepWriter):
    def exclude_function(self, fields: Json, name: str, is_only_tool: bool) -> Json:
        if is_only_tool:  # A request with calls must define a tool.
            return fields | {"tool_choice": {"type": "none"}}
        return fields | {"tools": [tool for tool in fields["tools"] if tool.get("name") != name]}

    def _rebuild_messages(self, output: ModelOutput, messages: list[Json], position: int) -> list[Json]:
        blocks = take_leading_blocks(messages, position, output, AnthropicResponseFilter.get_block_key)
        for call in output.calls:
            arguments = parse_json_object(call.arguments)
            blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments})
        return [{"role": "assistant", "content": blocks}]

    def build_result_messages(self, results: Sequence[tuple[HiddenCall, str]]) -> list[Json]:
        blocks = [{"type": "tool_result", "tool_use_id": call.id, "content": text} for call, text in results]
        return [{"role": "user", "content": blocks}]
