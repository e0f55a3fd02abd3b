"""The text that keys are matched against: the roles and texts of a conversation, without tool calls and results."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from hashlib import blake2b
from typing import Any

from windowfit.errors import InvalidInput
from windowfit.lore.keys import ScanText
from windowfit.messages import Message, ToolCall, ToolResult

type InputMessage = Message | Mapping[str, Any]

_RECENT_MESSAGE_COUNT = 10
_FINGERPRINT_BYTES = 12


class ScanConversation:
    """A conversation, reduced to `turns` of role and text. `question` is the last user message, if there is one.

    All requests of one tool loop reduce to the same turns, so they get the same entries, random values and timers.
    """

    def __init__(self, messages: Iterable[InputMessage]) -> None:
        if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
            raise InvalidInput('messages must be a list, such as [{"role": "user", "content": "Hello"}].')
        self.turns: list[tuple[str, str]] = []
        question_text = None
        question_end = 0
        tool_loop_end = 0
        for index, message in enumerate(messages):
            role, text, has_tool_parts = _parse_message(message, index)
            if text or not has_tool_parts:
                self.turns.append((role, text))
                if role == "user":
                    question_text = text
                    question_end = len(self.turns)
            if has_tool_parts:
                tool_loop_end = len(self.turns)
        tool_loop = slice(question_end, tool_loop_end)
        self.turns[tool_loop] = [(role, text) for role, text in self.turns[tool_loop] if role == "system"]
        self.question = None if question_text is None else ScanText(question_text)
        self._texts_by_depth: dict[int, ScanText] = {}

    def get_recent_text(self, depth: int) -> ScanText:
        """Return the text of the last `depth` turns, or of all turns if `depth` is 0."""
        depth = min(depth, len(self.turns)) or len(self.turns)
        if depth not in self._texts_by_depth:
            texts = [text for _, text in self.turns[-depth:]]
            self._texts_by_depth[depth] = ScanText("\n".join(texts + self._opening_texts))
        return self._texts_by_depth[depth]

    @cached_property
    def _opening_texts(self) -> list[str]:
        """The texts of a long scripted opening, which is scanned at any depth until the second user message."""
        turns = [(role, text) for role, text in self.turns if text and not text.isspace()]
        user_indexes = [index for index, (role, _) in enumerate(turns) if role == "user"]
        if len(turns) <= _RECENT_MESSAGE_COUNT or len(user_indexes) > 1:
            return []
        opening_end = min([*user_indexes, len(turns) - _RECENT_MESSAGE_COUNT])
        return [text for _, text in turns[:opening_end]]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of `turns`. It is stored in `State.reply` and seeds the random values."""
        serialized = "\0".join(value for turn in self.turns for value in turn)
        return blake2b(serialized.encode(errors="surrogatepass"), digest_size=_FINGERPRINT_BYTES).hexdigest()


def _parse_message(message: InputMessage, index: int) -> tuple[str, str, bool]:
    """Return the role of `message`, its text, and whether it contains a tool call or a tool result."""
    if isinstance(message, Message):
        if len(message.parts) == 1 and isinstance(message.parts[0], str):
            return message.role, message.parts[0], False
        text = "\n".join(part for part in message.parts if isinstance(part, str))
        return message.role, text, any(isinstance(part, ToolCall | ToolResult) for part in message.parts)
    if isinstance(message, Mapping) and isinstance(role := message.get("role"), str):
        role = role.lower()
        content = message.get("content")
        has_tool_calls = bool(message.get("tool_calls"))
        if role in ("tool", "function") or (has_tool_calls and content is None):
            return role, "", True
        if isinstance(content, str):
            return role, content, has_tool_calls
        if isinstance(content, list | tuple) and all(isinstance(part, Mapping) for part in content):
            text = "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
            has_tool_blocks = any(part.get("type") in ("tool_use", "tool_result") for part in content)
            return role, text, has_tool_calls or has_tool_blocks
    raise InvalidInput(
        f"messages[{index}] must have a `role`, and a `content` that is a string or a list of parts. "
        "For a request in a provider's format, use `fit(request, lore=...)`."
    )
