"""The format-neutral representation of a request. Wire formats parse into it; counting and fitting use only it.

Each call creates thousands of these objects, and `frozen=True` would double that cost. Treat them as immutable.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

type Api = str
"""The name of a wire format, such as `openai-chat`."""
DEFAULT_API: Api = "openai-chat"
type Role = Literal["system", "user", "assistant", "tool"]
type StopReason = Literal["stop", "length", "tool_call", "filter", "other"]
"""The reason that a reply ended, independent of the provider."""

MAX_ITEMS = 1_000_000
"""The maximum length of any list in a request."""
MAX_TOOLS = 20_000
"""The maximum number of tool definitions in a request."""
MAX_TEXT_BYTES = 100_000_000
"""The maximum size of all text in a request."""
CACHE_BATCH_SIZE = 16
"""Messages are cached in batches of this size, aligned to the first message."""


@dataclass(slots=True)
class Media:
    """An attachment. `data` is base64 or bytes, or None if the request has only a URL or a file id."""

    kind: Literal["image", "audio", "video", "pdf", "file"]
    data: str | bytes | None
    mime_type: str | None = None
    detail: str | None = None
    duration_seconds: float | None = None
    """The duration of a recording, if the request determines it."""
    frames_per_second: float = 1
    """The rate at which the provider samples a video."""
    caption: str = ""
    """The text that the model reads with the attachment, such as the title of a document."""


@dataclass(slots=True)
class Opaque:
    """A block that is either sent unchanged or dropped. It is counted by `text` and `embedded_parts`."""

    kind: str
    text: str
    embedded_parts: tuple[str | Media, ...] = ()
    """What the model reads besides `text`: nested attachments, and the definitions of tools that the block loads."""


@dataclass(slots=True)
class Reasoning:
    """Reasoning from an earlier reply. `encrypted_content` is its signature or its encrypted form."""

    text: str
    encrypted_content: str = ""
    retention: Literal["kept", "dropped"] | None = None
    """Whether the provider renders it after the next question. None stands for the model's default."""


@dataclass(slots=True)
class ToolCall:
    """A tool call. `arguments` is JSON, or free text for a custom tool."""

    id: str | None
    name: str
    arguments: str
    is_stored: bool = False
    """Whether the call carries the server's item id."""


@dataclass(slots=True)
class ToolResult:
    """The output of a tool. A JSON object is stored as its serialised text."""

    call_id: str | None
    name: str | None
    content: tuple[str | Media | Opaque, ...]


type Part = str | Media | Opaque | Reasoning | ToolCall | ToolResult


@dataclass(slots=True, eq=False)
class Message:
    """One entry of the request's message list, at the same index. It compares by identity, so it is fast to hash.

    Developer messages have the role `system`. A message that holds only results has the role `tool` in every format.
    """

    role: Role
    parts: tuple[Part, ...]
    name: str | None = None
    is_rendered: bool = True
    """False if the provider does not show the message to the model. It then has no content and takes no tokens."""
    has_citable_source: bool = False
    """Whether one of its documents or search results enables citations."""


@dataclass(slots=True)
class Tool:
    """A tool definition. `kind` is `function`, or the type of a tool that the provider defines.

    `source` is the original definition in the request. The model reads a deferred tool only after loading it.
    """

    name: str
    description: str
    parameters: Mapping[str, Any] | None
    source: Mapping[str, Any]
    kind: str = "function"
    is_deferred: bool = False
    is_listed: bool = False
    """Whether the model reads the name and the description while the tool is deferred."""
    members: tuple[Tool, ...] = ()
    """The tools of a namespace."""
    block: Opaque | None = None
    """What is counted in place of `source`, for a definition that can have binary data."""


@dataclass(slots=True)
class Schema:
    """The JSON schema that the reply must follow."""

    name: str
    description: str
    schema: Mapping[str, Any]


@dataclass(slots=True)
class Prompt:
    """The parts of a request that take tokens or constrain how it can be cut."""

    api: Api
    messages: list[Message]
    instructions: tuple[str, ...] = ()
    """The instructions outside the message list: `system`, `instructions`, `systemInstruction`."""
    tools: tuple[Tool, ...] = ()
    tool_choice: Literal["auto", "none", "required", "named"] = "auto"
    referenced_tool_names: tuple[str, ...] = ()
    """The names of the tools that `tool_choice` or the history refers to. Their definitions must be kept."""
    can_call_in_parallel: bool = True
    schema: Schema | None = None
    is_thinking_enabled: bool = False
    """Whether the request enables thinking."""
    thinking_budget: int | None = None
    is_citing_enabled: bool = False
    has_task_budget: bool = False
    output_limit: int | None = None
    choice_count: int = 1
    media_detail: str | None = None
    """The resolution of attachments that do not specify one."""
    pinned_indexes: tuple[int, ...] = ()
    """The indexes of messages without which the provider rejects later ones, such as a compaction item."""
    server_input_fields: tuple[str, ...] = ()
    """The names of the fields that add input stored on the server, such as `previous_response_id`."""
    extra_parts: tuple[str | Media | Opaque, ...] = ()
    """Content in other fields, which is never edited: `prediction` and `prompt.variables`."""


def get_texts(message: Message) -> list[str]:
    """Return the text parts of `message`, without calls, results and attachments."""
    return [part for part in message.parts if isinstance(part, str)]


def get_decoded_size(data: str | bytes) -> int:
    """Return the size in bytes of an attachment's `data`, which is base64 if it is a string."""
    return len(data) if isinstance(data, bytes) else len(data) * 3 // 4


def find_results_of_stored_calls(messages: list[Message]) -> list[int]:
    """Return the indexes of the tool results whose calls are not in `messages`, and so are stored on the server."""
    call_ids = {part.id for message in messages for part in message.parts if isinstance(part, ToolCall)}
    return [
        index
        for index, message in enumerate(messages)
        if any(isinstance(part, ToolResult) and part.call_id not in call_ids for part in message.parts)
    ]


def has_audio(prompt: Prompt) -> bool:
    """Return whether `prompt` has a recording, or a video, whose sound is billed as audio."""
    pending: list[Part] = [part for message in prompt.messages for part in message.parts if type(part) is not str]
    while pending:
        match pending.pop():
            case Media(kind="audio" | "video"):
                return True
            case ToolResult(content=parts) | Opaque(embedded_parts=parts):
                pending += parts
    return False
