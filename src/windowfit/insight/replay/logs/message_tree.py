"""Builds Anthropic messages from a log whose entries each name their parent."""

from collections.abc import Hashable

from windowfit.formats import get_format
from windowfit.formats.json_fields import Json
from windowfit.insight.replay.logs.base import LogReader, validate_model
from windowfit.insight.replay.transcript import LoggedCall, MessageNode

_FORMAT = get_format("anthropic")


class MessageTreeReader(LogReader):
    """A reader that keeps the results of parallel tool calls in one message, whichever parent each result names."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes_by_entry_id: dict[Hashable, MessageNode | None] = {}
        self._latest_node: MessageNode | None = None
        self._replies_by_call_id: dict[str, MessageNode] = {}
        self._results_by_reply: dict[MessageNode, MessageNode] = {}

    def _find_parent(self, entry: Json, parent_key: str) -> MessageNode | None:
        """Return the history before `entry`. A null parent starts a conversation; an unknown one is the last entry."""
        if parent_key in entry and entry[parent_key] is None:
            return None
        node = self._nodes_by_entry_id.get(entry.get(parent_key), self._latest_node)
        return self._results_by_reply.get(node, node) if node else None

    def _register_entry(self, entry_id: Hashable, node: MessageNode | None) -> None:
        """Record that the history after the entry `entry_id` ends with `node`."""
        if entry_id is not None:
            self._nodes_by_entry_id[entry_id] = node
        self._latest_node = node

    def _start_reply(self, parent: MessageNode | None, model: object) -> tuple[MessageNode, LoggedCall]:
        """Return an empty assistant message after `parent`, and its call, which is collected if it has a history."""
        reply = MessageNode({"role": "assistant", "content": []}, parent)
        call = LoggedCall(
            format=_FORMAT, model=validate_model(model), fields={}, history=parent, reply_messages=[reply.message]
        )
        if parent:
            self.calls.append(call)
        return reply, call

    def _extend_reply(self, reply: MessageNode, blocks: list[Json]) -> None:
        reply.message["content"] += blocks
        for block in blocks:
            if block["type"] == "tool_use":
                self._replies_by_call_id[block["id"]] = reply

    def _add_user_blocks(self, parent: MessageNode | None, blocks: list[Json]) -> MessageNode | None:
        """Return the history `parent` followed by `blocks`. A result whose call is not in the log is dropped."""
        node = parent
        for block in blocks:
            if block["type"] == "tool_result" and (reply := self._replies_by_call_id.get(block["tool_use_id"])):
                node = self._results_by_reply.setdefault(reply, MessageNode({"role": "user", "content": []}, reply))
                node.message["content"].append(block)
        other_blocks = [block for block in blocks if block["type"] != "tool_result"]
        return MessageNode({"role": "user", "content": other_blocks}, node) if other_blocks else node


def list_blocks(content: str | list[Json]) -> list[Json]:
    """Return `content` as a list of blocks."""
    if isinstance(content, str):
        return [_FORMAT.build_text_block(content)] if content else []
    return list(content)
