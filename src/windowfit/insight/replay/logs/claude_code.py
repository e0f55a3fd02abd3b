"""Reads a session of Claude Code: `~/.claude/projects/*/*.jsonl`.

One reply spans several entries with the same message id. A subagent and a compaction each start with a null parent.
"""

from windowfit.formats.json_fields import Json
from windowfit.formats.response import get_token_count
from windowfit.insight.replay.logs.message_tree import MessageTreeReader, list_blocks
from windowfit.insight.replay.transcript import LoggedCall, MessageNode

_SYNTHETIC_MODEL = "<synthetic>"
"""Marks a message that the client wrote itself, such as the text of an API error."""
_INPUT_USAGE_KEYS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class ClaudeCodeReader(MessageTreeReader):
    source = "Claude Code"

    def __init__(self) -> None:
        super().__init__()
        self._replies_by_message_id: dict[str, tuple[MessageNode, LoggedCall]] = {}

    @staticmethod
    def matches_entry(entry: Json) -> bool:
        return "leafUuid" in entry or (entry.get("type") in ("user", "assistant") and "message" in entry)

    def read_entry(self, entry: Json) -> None:
        entry_id = entry.get("uuid")
        if entry_id in self._nodes_by_entry_id:  # Resuming or branching a session can append copies of old entries.
            return
        node = self._find_parent(entry, "parentUuid")
        if entry.get("type") == "user":
            node = self._add_user_blocks(node, list_blocks(entry["message"]["content"]))
        elif entry.get("type") == "assistant" and entry["message"].get("model") != _SYNTHETIC_MODEL:
            node = self._read_reply(node, entry["message"])
        self._register_entry(entry_id, node)

    def _read_reply(self, parent: MessageNode | None, message: Json) -> MessageNode:
        message_id = message.get("id")
        reply, call = self._replies_by_message_id.get(message_id or "") or self._start_reply(
            parent, message.get("model")
        )
        if message_id:
            self._replies_by_message_id[message_id] = reply, call
        self._extend_reply(reply, list_blocks(message["content"]))
        call.billed_input_tokens = sum(get_token_count(message, "usage", key) for key in _INPUT_USAGE_KEYS)
        call.billed_output_tokens = max(call.billed_output_tokens, get_token_count(message, "usage", "output_tokens"))
        return reply
