"""Stage 7: writes one response to the client, buffered or as a stream, however many rounds produce it."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Literal

from windowfit.calls.context import CallContext
from windowfit.calls.errors import UpstreamError
from windowfit.calls.http import ResponseHead
from windowfit.calls.round import ParsedFrame, Round
from windowfit.flow import Step
from windowfit.formats.framing import Framing
from windowfit.formats.json_fields import Json, encode_json
from windowfit.formats.response import MALFORMED_RESPONSE_ERRORS, ResponseEncoder, ResponseEnd
from windowfit.messages import StopReason

type CallFlow[T] = Generator[Step | ResponseHead | bytes, Any, T]
"""A flow that also yields the response to the client: one `ResponseHead`, and then the chunks of a stream."""

type Withheld = Literal["nothing", "closing", "end", "all"]
"""The frames of a round that the client does not get until the round has ended.

`closing` has only the trailing frames that close the reply. `end` also has any tool call.
"""

_KEEPALIVE_INTERVAL_SECONDS = 5


@dataclass(slots=True)
class StreamHead(ResponseHead):
    """The head of a stream whose framing is known, so that an error can be reported as its last event."""

    framing: Framing


@contextmanager
def require_well_formed() -> Iterator[None]:
    """Raise `UpstreamError` for a malformed reply. Such a reply can be forwarded, but nothing can be joined to it."""
    try:
        yield
    except MALFORMED_RESPONSE_ERRORS:
        message = "The provider's reply does not follow its format, so its rounds cannot be joined."
        raise UpstreamError(message, ResponseHead(502, [], b"")) from None


class ResponseWriter(ABC):
    """Pass each round that could start the reply to `relay_round`. Then end the response in one of two ways.

    `forward_remainder` ends it as the provider did. To extend it, call `commit_text`, `write_text` and `write_end`.
    """

    def __init__(self, context: CallContext, encoder: ResponseEncoder, head: ResponseHead) -> None:
        self.has_sent_head = False
        self.has_sent_content = False
        """Whether the client has part of the reply, so that it can no longer be restarted."""
        self._context = context
        self._encoder = encoder
        self._head = head

    @abstractmethod
    def relay_round(self, source_round: Round, withheld: Withheld) -> CallFlow[None]:
        """Read `source_round` to its end, and forward the frames that are not `withheld`."""

    @abstractmethod
    def forward_remainder(self, source_round: Round, has_other_rounds: bool) -> CallFlow[None]:
        """Forward the rest of the relayed round. If `has_other_rounds`, replace its usage with the call's total."""

    @abstractmethod
    def commit_text(self, source_round: Round) -> CallFlow[None]:
        """Write the rest of the relayed round's text, without its end."""

    @abstractmethod
    def write_text(self, text: str) -> CallFlow[None]:
        """Append `text` to the reply."""

    def write_end(
        self,
        stop_reason: StopReason,
        raw_stop_reason: str | None = None,
        tool_calls: Sequence[Json] = (),
        response_id: str | None = None,
    ) -> CallFlow[None]:
        """End the reply with the usage of all rounds. `raw_stop_reason` and `tool_calls` are in the wire format."""
        self._context.recorder.set_stop_reason(stop_reason)
        if stop_reason == "length":
            raw_stop_reason = self._encoder.length_stop_reason
        raw_stop_reason = raw_stop_reason or self._encoder.normal_stop_reason
        return self._write_end(ResponseEnd(raw_stop_reason, self._context.ledger.usage, tool_calls, response_id))

    @abstractmethod
    def _write_end(self, end: ResponseEnd) -> CallFlow[None]: ...


class BufferedResponseWriter(ResponseWriter):
    def __init__(self, context: CallContext, encoder: ResponseEncoder, head: ResponseHead) -> None:
        super().__init__(context, encoder, head)
        self._initial_body: Json | None = None
        self._appended_texts: list[str] = []

    def relay_round(self, source_round: Round, withheld: Withheld) -> CallFlow[None]:
        yield from ()

    def forward_remainder(self, source_round: Round, has_other_rounds: bool) -> CallFlow[None]:
        body = source_round.body
        if has_other_rounds:
            with require_well_formed():
                body = encode_json(self._encoder.replace_usage(source_round.body_fields, self._context.ledger.usage))
        yield from self._send_body(body)

    def commit_text(self, source_round: Round) -> CallFlow[None]:
        self._initial_body = source_round.body_fields
        yield from ()

    def write_text(self, text: str) -> CallFlow[None]:
        self._appended_texts.append(text)
        yield from ()

    def _write_end(self, end: ResponseEnd) -> CallFlow[None]:
        with require_well_formed():
            fields = self._encoder.encode_body(self._initial_body, "".join(self._appended_texts), end)
        yield from self._send_body(encode_json(fields))

    def _send_body(self, body: bytes) -> CallFlow[None]:
        self.has_sent_head = True
        self.has_sent_content = True
        yield replace(self._head, body=body)


class StreamingResponseWriter(ResponseWriter):
    def __init__(self, context: CallContext, encoder: ResponseEncoder, head: ResponseHead, framing: Framing) -> None:
        super().__init__(context, encoder, head)
        self._framing = framing
        self._last_send_time = monotonic()
        self._withheld_frames: list[ParsedFrame] = []

    def relay_round(self, source_round: Round, withheld: Withheld) -> CallFlow[None]:
        pending_frames: list[ParsedFrame] = []
        self._withheld_frames = pending_frames
        while frames := (yield from source_round.read_frames()):
            ready_count = 0
            for parsed in frames:
                pending_frames.append(parsed)
                if parsed.frame.raw and self._can_forward(parsed, withheld):
                    ready_count = len(pending_frames)
                    self.has_sent_content = True
            ready_frames = [parsed.frame for parsed in pending_frames[:ready_count]]
            del pending_frames[:ready_count]
            for frame in ready_frames:
                if frame.event:
                    self._encoder.observe_event(frame.event)
            yield from self._send_chunk(b"".join([frame.raw for frame in ready_frames]))

    def _can_forward(self, parsed: ParsedFrame, withheld: Withheld) -> bool:
        if withheld == "closing":
            return parsed.delta.phase in ("opening", "content")
        return withheld == "nothing" or (withheld == "end" and self._is_final(parsed))

    def _is_final(self, parsed: ParsedFrame) -> bool:
        """Return whether the frame stays part of the reply even if that is cut. A tool call must first be complete."""
        delta = parsed.delta
        if delta.phase != "content" or parsed.has_tool_call:
            return False
        return bool(self.has_sent_content or delta.text or delta.other_output)

    @require_well_formed()
    def forward_remainder(self, source_round: Round, has_other_rounds: bool) -> CallFlow[None]:
        chunks: list[bytes] = []
        for frame, delta, _ in self._withheld_frames:
            chunk = frame.raw
            if has_other_rounds and delta.phase == "closing" and frame.event:
                event = self._encoder.replace_usage(frame.event, self._context.ledger.usage)
                if event != frame.event:
                    chunk = self._framing.encode_event(event, is_first=not (self.has_sent_content or chunks))
            chunks.append(chunk)
        return self._send_chunk(b"".join(chunks))

    def commit_text(self, source_round: Round) -> CallFlow[None]:
        text = "".join(parsed.delta.text for parsed in self._withheld_frames)
        self._withheld_frames = []
        return self.write_text(text)

    @require_well_formed()
    def write_text(self, text: str) -> CallFlow[None]:
        return self._send_chunk(self._encode_events(self._encoder.encode_text(text)) if text else b"")

    @require_well_formed()
    def _write_end(self, end: ResponseEnd) -> CallFlow[None]:
        return self._send_chunk(self._encode_events(self._encoder.encode_end(end)) + self._framing.encode_end())

    def _encode_events(self, events: list[Json]) -> bytes:
        is_stream_start = not self.has_sent_content
        self.has_sent_content = True
        chunks = [
            self._framing.encode_event(event, is_first=is_stream_start and index == 0)
            for index, event in enumerate(events)
        ]
        return b"".join(chunks)

    def _send_chunk(self, chunk: bytes) -> CallFlow[None]:
        """Send `chunk`. While frames are withheld, periodic white space keeps the connection from timing out."""
        if not self.has_sent_head:
            self.has_sent_head = True
            yield StreamHead(self._head.status, self._head.headers, None, self._framing)
        now = monotonic()
        if not chunk and now - self._last_send_time > _KEEPALIVE_INTERVAL_SECONDS:
            chunk = self._framing.keepalive
        if chunk:
            self._last_send_time = now
            yield chunk
