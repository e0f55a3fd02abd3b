"""Reads the stream that a flow writes for the client as frames, so that another flow can edit it."""

from windowfit.calls.response_writer import CallFlow, StreamHead
from windowfit.flow import Flow, read_next_output
from windowfit.formats.base import WireFormat
from windowfit.formats.framing import Frame


class FrameReader:
    """`response_flow` has already yielded `head`."""

    def __init__(self, response_flow: CallFlow[None], wire_format: WireFormat, head: StreamHead) -> None:
        self._response_flow = response_flow
        # `head.framing` holds the undecoded bytes of the upstream's stream.
        framing = wire_format.detect_stream_framing(head.framing.content_type, is_stream_requested=True)
        self._framing = framing or type(head.framing)()
        self._buffered_bytes = 0

    def read_frames(self) -> Flow[list[Frame]]:
        """Return the next frames, or an empty list at the end of the stream."""
        while chunk := (yield from read_next_output(self._response_flow)):
            if chunk.isspace() and not self._buffered_bytes:  # A keepalive must not wait for the next frame.
                return [Frame(chunk)]
            frames = self._framing.feed(chunk)
            self._buffered_bytes += len(chunk) - sum(len(frame.raw) for frame in frames)
            if frames:
                return frames
        return self._framing.flush()
