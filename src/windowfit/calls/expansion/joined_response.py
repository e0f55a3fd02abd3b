"""Writes the responses of several rounds to the client as one, without the hidden calls."""

from contextlib import closing
from dataclasses import replace

from windowfit.calls.context import CallContext
from windowfit.calls.errors import UpstreamError
from windowfit.calls.frame_reader import FrameReader
from windowfit.calls.http import ResponseHead
from windowfit.calls.response_writer import CallFlow, StreamHead, require_well_formed
from windowfit.fitting.expansion.tool import EXPAND_TOOL_NAME
from windowfit.flow import read_next_output
from windowfit.formats.base import ParsedRequest
from windowfit.formats.framing import Frame, Framing
from windowfit.formats.hidden_calls import ModelOutput, ResponseFilter
from windowfit.formats.json_fields import Json, encode_json, parse_json_object
from windowfit.formats.response import MALFORMED_RESPONSE_ERRORS, ResponseEnd


class JoinedResponse:
    """Pass the response of each round to `relay_response`, and then call `write_end` or `write_truncated_end`.

    A stream's content is forwarded as it arrives, and a response without a hidden call keeps its bytes.
    """

    _head: ResponseHead
    """Set by `relay_response`."""

    def __init__(self, context: CallContext, request: ParsedRequest) -> None:
        self.reply = request.format.create_response_parser()
        """The latest round's response, with its hidden calls."""
        self._context = context
        self._request = request
        self._encoder = request.format.create_response_encoder(request.fields, request.model)
        self._filter = self._create_filter(None)
        self._round_count = 0
        self._framing: Framing | None = None
        self._body: Json | None = None
        self._end_frames: list[Frame] = []
        self._has_sent_event = False
        self._has_read_event = False

    @property
    def is_stream(self) -> bool:
        return self._framing is not None

    @property
    def has_client_call(self) -> bool:
        return self._filter.has_client_call

    @property
    def _is_edited(self) -> bool:
        return self._round_count > 1 or self._filter.has_hidden_call

    def relay_response(self, response_flow: CallFlow[None]) -> CallFlow[ModelOutput | None]:
        """Relay the response except for its end. Return the model's output if it completed a hidden call."""
        if self._round_count:
            # Text in front of a structured value would make it invalid.
            discards_content = self.reply.text and not self.is_stream and self._request.has_structured_output()
            self._filter = self._create_filter(None if discards_content else self._filter)
            self.reply = self._request.format.create_response_parser()
        self._round_count += 1
        with closing(response_flow):
            head: ResponseHead = yield from read_next_output(response_flow)
            if self._round_count > 1 and isinstance(head, StreamHead) != self.is_stream:
                raise UpstreamError(f"The provider answered the round after an expansion with {head.status}.", head)
            if isinstance(head, StreamHead):
                yield from self._relay_stream(response_flow, head)
            else:
                self._read_body(head)
        if not self._filter.has_hidden_call or self.reply.error or self.reply.stop_reason not in ("tool_call", "stop"):
            return None
        with require_well_formed():
            return self._filter.build_output()

    def write_end(self) -> CallFlow[None]:
        """End the response as the provider ended the last round, with the usage of all rounds."""
        if self._framing:
            if chunk := b"".join(self._encode_end_frame(frame, self._framing) for frame in self._end_frames):
                yield chunk
        elif self._body is None:
            yield self._head
        else:
            yield replace(self._head, body=encode_json(self._add_usage(self._body)))

    def write_truncated_end(self) -> CallFlow[None]:
        """End the response with the stop reason `length`."""
        self._context.recorder.set_stop_reason("length")
        end = ResponseEnd(self._encoder.length_stop_reason, self._context.ledger.usage)
        if framing := self._framing:
            chunks = [self._encode_event(event, framing) for event in self._encoder.encode_end(end)]
            yield b"".join(chunks) + framing.encode_end()
        else:
            yield replace(self._head, body=encode_json(self._encoder.encode_body(self._body, "", end)))

    def _create_filter(self, previous: ResponseFilter | None) -> ResponseFilter:
        return self._request.format.load_response_filter_class()(EXPAND_TOOL_NAME, self._request.fields, previous)

    def _read_body(self, head: ResponseHead) -> None:
        """Keep `head`, and the filtered body unless the original can be sent."""
        self._head = head
        self._body = None
        if fields := parse_json_object(head.body or b""):
            self.reply.parse_body(fields)
            try:
                filtered = self._filter.filter_body(fields)
            except MALFORMED_RESPONSE_ERRORS:  # The body of an error, which the client's SDK reports.
                return
            if self._is_edited or filtered != fields:
                self._body = filtered

    def _relay_stream(self, response_flow: CallFlow[None], head: StreamHead) -> CallFlow[None]:
        if self._framing is None:
            self._framing = head.framing
            yield head
        self._end_frames = []
        self._has_read_event = False
        reader = FrameReader(response_flow, self._request.format, head)
        while frames := (yield from reader.read_frames()):
            if chunk := b"".join([self._filter_frame(frame, head.framing) for frame in frames]):
                yield chunk

    def _filter_frame(self, frame: Frame, framing: Framing) -> bytes:
        """Return the bytes to send now for `frame`, and keep what belongs to the end of an edited response."""
        if frame.event is None:
            if frame.is_last and self._is_edited:
                self._end_frames.append(frame)
                return b""
            return frame.raw
        self.reply.parse_event(frame.event)
        # In a JSON array, the first frame starts with a bracket and the others with a comma.
        can_reuse_bytes = self._has_read_event == self._has_sent_event
        self._has_read_event = True
        try:
            events = self._filter.filter_event(frame.event)
            end_events = list(filter(self._filter.is_end_event, events)) if self._is_edited else []
        except MALFORMED_RESPONSE_ERRORS:
            events, end_events = [frame.event], []
        self._end_frames += [Frame(b"", event) for event in end_events]
        raw = frame.raw if can_reuse_bytes and events == [frame.event] else b""
        return b"".join([self._encode_event(event, framing, raw) for event in events if event not in end_events])

    def _encode_event(self, event: Json, framing: Framing, raw: bytes = b"") -> bytes:
        self._encoder.observe_event(event)
        is_first = not self._has_sent_event
        self._has_sent_event = True
        return raw or framing.encode_event(event, is_first)

    def _encode_end_frame(self, frame: Frame, framing: Framing) -> bytes:
        return frame.raw if frame.event is None else self._encode_event(self._add_usage(frame.event), framing)

    @require_well_formed()
    def _add_usage(self, event: Json) -> Json:
        return self._encoder.replace_usage(event, self._context.ledger.usage) if self._round_count > 1 else event
