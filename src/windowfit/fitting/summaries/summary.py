"""A summary as a value: its content, and the messages that it covers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from windowfit.errors import InvalidInput
from windowfit.fitting.text.markup import format_labeled_text
from windowfit.messages import Media, Message, ToolCall, ToolResult

LIST_FIELDS = ("constraints", "preferences", "facts", "open_tasks")
_HASH_CHARACTERS = 32

type SummaryContent = dict[str, Any]
"""`summary` and `goal` are strings, and each of `LIST_FIELDS` is a list of strings."""


@dataclass(frozen=True, slots=True)
class Summary:
    """A summary of the oldest `message_count` messages."""

    version: int
    message_count: int
    messages_hash: str
    content: SummaryContent

    @classmethod
    def from_json(cls, value: Any) -> Summary:
        """Parse a value of `Fitted.summary`. Raise `InvalidInput` if `value` is anything else."""
        match value:
            case {
                "version": int(version),
                "range": [0, int(message_count)],
                "hash": str(messages_hash),
                "summary": str(text),
                "state": {"goal": str(goal), **state},
            } if message_count > 0 and all(_is_string_list(state.get(name)) for name in LIST_FIELDS):
                lists = {name: list(state[name]) for name in LIST_FIELDS}  # type: ignore[call-overload]
                return cls(version, message_count, messages_hash, {"summary": text, "goal": goal, **lists})
        raise InvalidInput("`summary` must be an unmodified value of `Fitted.summary`, or None to start a new summary.")

    def to_json(self) -> dict[str, Any]:
        state = dict(self.content)
        text = state.pop("summary")
        return {
            "version": self.version,
            "range": [0, self.message_count],
            "hash": self.messages_hash,
            "summary": text,
            "state": state,
        }

    def render_lines(self) -> list[str]:
        """Return the lines for the digest, most useful first."""
        return render_summary_lines(self.content, self.message_count)


def render_summary_lines(content: SummaryContent, message_count: int) -> list[str]:
    """Return a labelled line for each field of `content` that is not empty, most useful first."""
    texts_by_label = {
        f"summary of the first {message_count} messages": content["summary"],
        "goal": content["goal"],
        "constraints": "; ".join(content["constraints"]),
        "open tasks": "; ".join(content["open_tasks"]),
        "the user's preferences": "; ".join(content["preferences"]),
        "confirmed facts": "; ".join(content["facts"]),
    }
    return [format_labeled_text(label, text) for label, text in texts_by_label.items() if text]


def _is_string_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)


def iter_message_texts(message: Message) -> Iterator[tuple[str, str]]:
    """Yield each (origin, text) that a summariser receives. Reasoning is omitted, and an attachment is only named."""
    for part in message.parts:
        if isinstance(part, ToolCall):
            yield f"call to {part.name}", part.arguments
            continue
        origin = f"result of {part.name or 'a tool'}" if isinstance(part, ToolResult) else message.name or message.role
        items = part.content if isinstance(part, ToolResult) else (part,)
        for item in items:
            if isinstance(item, str):
                yield origin, item
            elif isinstance(item, Media):
                yield origin, f"({item.kind} attached)"


def hash_messages(messages: Sequence[Message]) -> str:
    """Return a hash of what a summariser receives of `messages`. It is stored, so its input must not change."""
    digest = sha256()
    for message in messages:
        serialized = "".join([f"{origin}\0{len(text)}\0{text}" for origin, text in iter_message_texts(message)])
        digest.update(f"{serialized}\1".encode(errors="surrogatepass"))
    return digest.hexdigest()[:_HASH_CHARACTERS]
