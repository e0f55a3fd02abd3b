"""Reads a session of pi: `~/.pi/agent/sessions/*/*.jsonl`. Its provider-neutral messages become Anthropic's."""

from windowfit.formats.json_fields import Json
from windowfit.formats.response import get_token_count
from windowfit.insight.replay.logs.message_tree import MessageTreeReader, list_blocks
from windowfit.insight.replay.transcript import MessageNode, list_nodes

_INPUT_USAGE_KEYS = ("input", "cacheRead", "cacheWrite")
_INCOMPLETE_STOP_REASONS = ("error", "aborted")


class PiReader(MessageTreeReader):
    source = "pi"

    def __init__(self) -> None:
        super().__init__()
        self._entry_index = -1

    @staticmethod
    def matches_entry(entry: Json) -> bool:
        return entry.get("type") == "session" or (entry.get("type") == "message" and "message" in entry)

    def read_entry(self, entry: Json) -> None:
        self._entry_index += 1
        node = self._find_parent(entry, "parentId")
        match entry.get("type"):
            case "message":
                node = self._read_message(node, entry["message"])
            case "custom_message":
                node = self._add_user_blocks(node, _convert_blocks(entry["content"]))
            case "branch_summary":
                node = self._add_user_blocks(node, list_blocks(entry["summary"]))
            case "compaction":
                node = self._read_compaction(node, entry)
        # Version 1 has no ids, and refers to an entry by its index.
        self._register_entry(entry.get("id", self._entry_index), node)

    def _read_message(self, parent: MessageNode | None, message: Json) -> MessageNode | None:
        match message["role"]:
            case "assistant":
                return self._read_reply(parent, message)
            case "toolResult":
                result = {
                    "type": "tool_result",
                    "tool_use_id": message["toolCallId"],
                    "content": _convert_blocks(message["content"]),
                    "is_error": bool(message.get("isError")),
                }
                return self._add_user_blocks(parent, [result])
            case "bashExecution" if not message.get("excludeFromContext"):
                return self._add_user_blocks(parent, list_blocks(f"Ran `{message['command']}`\n{message['output']}"))
            case "user" | "custom" | "hookMessage":
                return self._add_user_blocks(parent, _convert_blocks(message["content"]))
        return parent

    def _read_reply(self, parent: MessageNode | None, message: Json) -> MessageNode | None:
        blocks = _convert_blocks(message["content"])
        if not blocks or message.get("stopReason") in _INCOMPLETE_STOP_REASONS:
            return parent
        reply, call = self._start_reply(parent, message.get("model"))
        self._extend_reply(reply, blocks)
        call.billed_input_tokens = sum(get_token_count(message, "usage", key) for key in _INPUT_USAGE_KEYS)
        call.billed_output_tokens = get_token_count(message, "usage", "output")
        return reply

    def _read_compaction(self, parent: MessageNode | None, entry: Json) -> MessageNode | None:
        """Return a new history: the summary, and then the messages of `parent` from the first kept entry."""
        first_kept = self._nodes_by_entry_id.get(entry.get("firstKeptEntryId", entry.get("firstKeptEntryIndex")))
        nodes = list_nodes(parent)
        kept_nodes = nodes[nodes.index(first_kept) :] if first_kept in nodes else []
        node = self._add_user_blocks(None, list_blocks(entry["summary"]))
        for kept_node in kept_nodes:
            node = MessageNode(kept_node.message, node)
        return node


def _convert_blocks(content: str | list[Json]) -> list[Json]:
    blocks: list[Json] = []
    for block in list_blocks(content):
        match block["type"]:
            case "text":
                blocks += list_blocks(block["text"])
            case "image":
                source = {"type": "base64", "media_type": block["mimeType"], "data": block["data"]}
                blocks.append({"type": "image", "source": source})
            case "thinking":
                signature = block.get("thinkingSignature") or ""
                blocks.append({"type": "thinking", "thinking": block["thinking"], "signature": signature})
            case "toolCall":
                arguments = block.get("arguments") or {}
                blocks.append({"type": "tool_use", "id": block["id"], "name": block["name"], "input": arguments})
    return blocks
