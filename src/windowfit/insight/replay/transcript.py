"""The calls that a log describes. Calls share their messages, so memory is linear in the size of the log."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from windowfit.formats import parse_request
from windowfit.formats.base import ParsedRequest, WireFormat
from windowfit.formats.json_fields import Json


@dataclass(slots=True, eq=False, repr=False)
class MessageNode:
    """A message and its predecessor. A log is a tree of these, because a user can rewind a conversation."""

    message: Json
    parent: MessageNode | None


def append_messages(node: MessageNode | None, messages: Iterable[Json]) -> MessageNode | None:
    """Return the last node of the history `node` followed by `messages`."""
    for message in messages:
        node = MessageNode(message, node)
    return node


def list_nodes(node: MessageNode | None) -> list[MessageNode]:
    """Return the ancestors of `node` and `node` itself, oldest first."""
    nodes = []
    while node:
        nodes.append(node)
        node = node.parent
    return nodes[::-1]


@dataclass(slots=True, kw_only=True, repr=False)
class LoggedCall:
    """One request of a log, and what the model replied."""

    format: WireFormat
    model: str | None
    fields: Json
    history: MessageNode | None = None
    """The last message of the request. None if `fields` has the messages."""
    reply_messages: list[Json] = field(default_factory=list)
    billed_input_tokens: int = 0
    """With cache reads and writes. 0 if the log has no usage."""
    billed_output_tokens: int = 0

    def build_request(self) -> ParsedRequest:
        """Return the request as the client sent it. Raise `InvalidInput` if it is malformed."""
        fields = dict(self.fields)
        if self.model and self.format.has_model_field:
            fields["model"] = self.model
        if self.history:
            fields[self.format.messages_key] = [node.message for node in list_nodes(self.history)]
        return parse_request(fields, self.format.name, self.model)

    def build_reply(self) -> ParsedRequest:
        """Return a request whose only messages are `reply_messages`."""
        return self.format.parse_request({self.format.messages_key: self.reply_messages}, self.model)


@dataclass(frozen=True, slots=True, kw_only=True)
class Transcript:
    """The calls of one file, in order."""

    name: str
    source: str
    """The program that wrote the file, or `requests`."""
    calls: Sequence[LoggedCall]
    unlogged_tokens: int = 0
    """The size of the instructions and tool definitions that each call sent, and that the log omits."""
