"""Reads a session of Codex: `~/.codex/sessions/*/*/*/rollout-*.jsonl`. Its items are those of the Responses API."""

from windowfit.formats import get_format
from windowfit.formats.json_fields import Json
from windowfit.formats.response import get_token_count
from windowfit.insight.replay.logs.base import LogReader, validate_model
from windowfit.insight.replay.transcript import LoggedCall, MessageNode, append_messages, list_nodes

_FORMAT = get_format("openai-responses")
_LOCAL_ITEM_TYPES = ("ghost_snapshot", "other")
"""The types of items that Codex logs but does not send."""


class CodexReader(LogReader):
    source = "Codex"

    def __init__(self) -> None:
        super().__init__()
        self._fields: Json = {}
        self._model: str | None = None
        self._history: MessageNode | None = None
        self._is_reply_open = False

    @staticmethod
    def matches_entry(entry: Json) -> bool:
        return entry.get("type") in ("session_meta", "response_item") and "payload" in entry

    def read_entry(self, entry: Json) -> None:
        match entry.get("type"), entry.get("payload", {}):
            case "session_meta", {"base_instructions": {"text": str(instructions)}}:
                self._fields = {"instructions": instructions}
            case "turn_context", {"model": model}:
                self._model = validate_model(model)
            case "response_item", item:
                self._read_item(item)
            case "compacted", compaction:
                messages = compaction.get("replacement_history") or [
                    _FORMAT.build_message("user", compaction["message"])
                ]
                self._history = append_messages(None, messages)
                self._is_reply_open = False
            case "event_msg", {"type": "token_count", "info": {"last_token_usage": usage}}:
                self._read_usage(usage)
            case "event_msg", {"type": "thread_rolled_back", "num_turns": int(turn_count)}:
                self._remove_last_turns(turn_count)

    def _read_item(self, item: Json) -> None:
        if item["type"] in _LOCAL_ITEM_TYPES:
            return
        is_output = item.get("role") == "assistant" or item["type"] == "reasoning" or item["type"].endswith("_call")
        if is_output and self._history:
            if not self._is_reply_open:
                call = LoggedCall(format=_FORMAT, model=self._model, fields=self._fields, history=self._history)
                self.calls.append(call)
            self.calls[-1].reply_messages.append(item)
        self._is_reply_open = is_output and bool(self.calls)
        self._history = MessageNode(item, self._history)

    def _read_usage(self, usage: Json) -> None:
        """Attach `usage` to the last call. Codex repeats the event, and also writes one after a compaction."""
        if self.calls and not self.calls[-1].billed_input_tokens:
            self.calls[-1].billed_input_tokens = get_token_count(usage, "input_tokens")
            self.calls[-1].billed_output_tokens = get_token_count(usage, "output_tokens")

    def _remove_last_turns(self, turn_count: int) -> None:
        user_nodes = [node for node in list_nodes(self._history) if node.message.get("role") == "user"]
        if user_nodes and turn_count > 0:
            self._history = user_nodes[max(len(user_nodes) - turn_count, 0)].parent
        self._is_reply_open = False
