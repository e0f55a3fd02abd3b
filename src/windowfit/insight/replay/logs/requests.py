"""Reads a list of requests, in any wire format."""

from itertools import groupby

from windowfit.formats import parse_request
from windowfit.formats.base import ParsedRequest
from windowfit.formats.json_fields import Json
from windowfit.insight.replay.logs.base import LogReader
from windowfit.insight.replay.transcript import LoggedCall, MessageNode, append_messages


class RequestReader(LogReader):
    """Reads each request as one call. With `splits_turns`, each reply in its history is also the end of a call."""

    source = "requests"

    def __init__(self, api: str | None, model: str | None, *, splits_turns: bool) -> None:
        super().__init__()
        self._api = api
        self._model = model
        self._splits_turns = splits_turns
        self._previous_request: ParsedRequest | None = None

    def read_entry(self, entry: Json) -> None:
        request = parse_request(entry, self._api, self._model)
        if self._splits_turns:
            self._read_turns(request)
            return
        if self._previous_request:
            self.calls[-1].reply_messages = _find_reply(self._previous_request, request)
        self._previous_request = request
        self.calls.append(LoggedCall(format=request.format, model=request.model, fields=entry))

    def _read_turns(self, request: ParsedRequest) -> None:
        history: MessageNode | None = None
        is_reply = False
        for is_reply, messages in _group_replies(request, start=0):
            if is_reply and history:
                self._add_call(request, history, messages)
            history = append_messages(history, messages)
        if not is_reply:
            self._add_call(request, history, [])

    def _add_call(self, request: ParsedRequest, history: MessageNode | None, reply_messages: list[Json]) -> None:
        call = LoggedCall(
            format=request.format,
            model=request.model,
            fields=request.fields,
            history=history,
            reply_messages=reply_messages,
        )
        self.calls.append(call)


def _find_reply(request: ParsedRequest, next_request: ParsedRequest) -> list[Json]:
    """Return the reply to `request` in the history of `next_request`, or no messages if that does not continue it."""
    # Parsed messages are compared, because clients move their cache markers from one request to the next.
    parts = [message.parts for message in request.prompt.messages]
    next_parts = [message.parts for message in next_request.prompt.messages[: len(parts)]]
    if request.format is not next_request.format or parts != next_parts:
        return []
    match _group_replies(next_request, start=len(parts)):
        case [(True, messages), *_]:
            return messages
    return []


def _group_replies(request: ParsedRequest, start: int) -> list[tuple[bool, list[Json]]]:
    """Return the runs of messages from index `start`, each with whether the assistant wrote it."""
    messages = request.prompt.messages
    runs = groupby(range(start, len(messages)), key=lambda index: messages[index].role == "assistant")
    return [(is_reply, [request.raw_messages[index] for index in indexes]) for is_reply, indexes in runs]
