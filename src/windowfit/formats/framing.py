"""Stream framings: server-sent events, JSON lines, a JSON array, and the AWS event stream."""

import json
import re
import struct
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import ClassVar, NamedTuple
from zlib import crc32

from windowfit.formats.json_fields import Json, parse_json_object

_UTF8_BOM = b"\xef\xbb\xbf"


class Frame(NamedTuple):
    """One unit of a stream. Concatenating the `raw` bytes of all frames reproduces the stream."""

    raw: bytes
    event: Json | None = None
    """None for a comment, a terminator or invalid JSON."""
    is_last: bool = False


class Framing(ABC):
    """An incremental decoder, and an encoder, for one stream."""

    content_type: ClassVar[str]
    keepalive: ClassVar[bytes] = b"\n"
    """Bytes that may be sent between frames to keep the connection open."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @abstractmethod
    def feed(self, chunk: bytes) -> list[Frame]:
        """Buffer `chunk` and return the frames that it completes."""

    def flush(self) -> list[Frame]:
        """Return the buffered bytes, if there are any, as a final frame. Call this at the end of the stream."""
        remainder = bytes(self._buffer)
        self._buffer.clear()
        return [Frame(remainder, is_last=True)] if remainder else []

    @abstractmethod
    def encode_event(self, event: Json, is_first: bool) -> bytes:
        """Return the frame for `event`. `is_first` is true if no frame has been sent."""

    def encode_error(self, event: Json, is_first: bool) -> bytes:
        """Return the frame for an error `event`."""
        return self.encode_event(event, is_first)

    def encode_end(self) -> bytes:
        """Return the bytes that terminate the stream."""
        return b""


def _encode_ascii(event: Json) -> bytes:
    """Return `event` as ASCII JSON, because some clients also split lines at U+2028 and similar characters."""
    return json.dumps(event, separators=(",", ":")).encode()


class ServerSentEvents(Framing):
    content_type = "text/event-stream"
    _FRAME_SEPARATOR = re.compile(rb"\n\r?\n|\r\r")
    _MAX_PARTIAL_SEPARATOR_BYTES = 2

    def __init__(self, terminator: bytes = b"") -> None:
        super().__init__()
        self._terminator = terminator

    def feed(self, chunk: bytes) -> list[Frame]:
        buffer = self._buffer
        search_start = max(len(buffer) - self._MAX_PARTIAL_SEPARATOR_BYTES, 0)
        buffer += chunk
        frames = []
        frame_start = 0
        while separator := self._FRAME_SEPARATOR.search(buffer, search_start):
            frames.append(self._parse_frame(bytes(buffer[frame_start : separator.end()])))
            frame_start = search_start = separator.end()
        del buffer[:frame_start]
        return frames

    def flush(self) -> list[Frame]:
        return [self._parse_frame(frame.raw) for frame in super().flush()]

    @staticmethod
    def _parse_frame(raw: bytes) -> Frame:
        lines = raw.removeprefix(_UTF8_BOM).splitlines()
        if data := b"\n".join([line.removeprefix(b"data:") for line in lines if line.startswith(b"data:")]):
            event = parse_json_object(data.decode(errors="replace"))
            return Frame(raw, event, event is None and data.strip() == b"[DONE]")
        # Older llama.cpp reports an error in an `error:` field, and Gemini as JSON without a field name.
        error = parse_json_object(raw.strip().removeprefix(b"error:"))
        if error and "error" not in error:
            error = {"error": error}
        return Frame(raw, error)

    def encode_event(self, event: Json, is_first: bool) -> bytes:
        name_line = b"event: %s\n" % event["type"].encode() if "type" in event else b""
        return b"%sdata: %s\n\n" % (name_line, _encode_ascii(event))

    def encode_end(self) -> bytes:
        return self._terminator


class JsonLines(Framing):
    """One JSON object on each line."""

    content_type = "application/x-ndjson"
    keepalive = b" "  # Clients fail on an empty line.

    def feed(self, chunk: bytes) -> list[Frame]:
        self._buffer += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._buffer = self._buffer.split(b"\n")
        return [self._parse_line(bytes(line) + b"\n") for line in lines]

    def flush(self) -> list[Frame]:
        return [self._parse_line(frame.raw) for frame in super().flush()]

    @staticmethod
    def _parse_line(raw: bytes) -> Frame:
        return Frame(raw, parse_json_object(raw.decode(errors="replace")))

    def encode_event(self, event: Json, is_first: bool) -> bytes:
        return _encode_ascii(event) + b"\n"


class JsonArray(Framing):
    """Gemini's stream without `alt=sse`."""

    content_type = "application/json"
    _DELIMITERS = b" \t\r\n,["
    _TOKEN = re.compile(rb'\\.|["{}]', re.DOTALL)

    def __init__(self) -> None:
        super().__init__()
        self._scan_offset = 0
        self._depth = 0
        self._is_in_string = False

    def feed(self, chunk: bytes) -> list[Frame]:
        buffer = self._buffer
        buffer += chunk
        frames = []
        frame_start = 0
        while token := self._TOKEN.search(buffer, self._scan_offset):
            self._scan_offset = token.end()
            if self._track_token(token[0]):
                raw = bytes(buffer[frame_start : token.end()])
                frames.append(Frame(raw, parse_json_object(raw.lstrip(self._DELIMITERS).decode(errors="replace"))))
                frame_start = token.end()
        # The last byte is scanned again, because it may start an escape sequence.
        self._scan_offset = max(self._scan_offset, len(buffer) - 1) - frame_start
        del buffer[:frame_start]
        return frames

    def _track_token(self, token: bytes) -> bool:
        """Return whether `token` closes a top-level object."""
        if token == b'"':
            self._is_in_string = not self._is_in_string
        elif token == b"{" and not self._is_in_string:
            self._depth += 1
        elif token == b"}" and not self._is_in_string and self._depth:
            self._depth -= 1
            return self._depth == 0
        return False

    def encode_event(self, event: Json, is_first: bool) -> bytes:
        return (b"[" if is_first else b",\r\n") + _encode_ascii(event)

    def encode_end(self) -> bytes:
        return b"]"


class AwsEventStream(Framing):
    """Bedrock's stream. A frame has a prelude (total length, header length, CRC), headers, a payload and a CRC."""

    content_type = "application/vnd.amazon.eventstream"
    keepalive = b""
    _PRELUDE_BYTES = 12
    _CHECKSUM_BYTES = 4
    _STRING_HEADER_TYPE = 7
    _TEXT_HEADER_NAMES = (":message-type", ":event-type", ":error-message")

    def feed(self, chunk: bytes) -> list[Frame]:
        buffer = self._buffer
        buffer += chunk
        frames = []
        while len(buffer) >= self._PRELUDE_BYTES:
            frame_length, headers_length = struct.unpack_from(">II", buffer)
            if not self._PRELUDE_BYTES < frame_length <= len(buffer):
                break
            raw = bytes(buffer[:frame_length])
            del buffer[:frame_length]
            payload_start = self._PRELUDE_BYTES + headers_length
            headers = self._decode_headers(raw[self._PRELUDE_BYTES : payload_start])
            payload = parse_json_object(raw[payload_start : -self._CHECKSUM_BYTES]) or {}
            frames.append(Frame(raw, self._decode_event(headers, payload)))
        return frames

    def _decode_headers(self, data: bytes) -> dict[str, str]:
        """Return those of `_TEXT_HEADER_NAMES` that are in `data`. A value follows its length of two bytes."""
        headers = {}
        for name in self._TEXT_HEADER_NAMES:
            _, found_name, remainder = data.partition(bytes([len(name), *name.encode(), self._STRING_HEADER_TYPE]))
            if found_name:
                value_length = int.from_bytes(remainder[:2])
                headers[name] = remainder[2 : 2 + value_length].decode(errors="replace")
        return headers

    def _decode_event(self, headers: Mapping[str, str], payload: Json) -> Json | None:
        encoded_event = payload.get("bytes")
        if not encoded_event:
            return {"type": "error", "error": payload}
        try:
            return parse_json_object(b64decode(encoded_event))
        except TypeError, ValueError:
            return None

    def encode_event(self, event: Json, is_first: bool) -> bytes:
        return self._encode_frame("event", "chunk", {"bytes": b64encode(_encode_ascii(event)).decode()})

    def encode_error(self, event: Json, is_first: bool) -> bytes:
        return self._encode_frame("exception", "modelStreamErrorException", event["error"])

    def _encode_frame(self, message_type: str, subtype: str, payload: Json) -> bytes:
        headers = {":message-type": message_type, f":{message_type}-type": subtype, ":content-type": "application/json"}
        encoded_headers = b"".join(self._encode_header(name, value) for name, value in headers.items())
        content = encoded_headers + _encode_ascii(payload)
        frame = struct.pack(">II", self._PRELUDE_BYTES + len(content) + self._CHECKSUM_BYTES, len(encoded_headers))
        frame += struct.pack(">I", crc32(frame)) + content
        return frame + struct.pack(">I", crc32(frame))

    def _encode_header(self, name: str, value: str) -> bytes:
        value_prefix = struct.pack(">BH", self._STRING_HEADER_TYPE, len(value))
        return bytes([len(name)]) + name.encode() + value_prefix + value.encode()
