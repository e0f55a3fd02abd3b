"""A scripted loopback server for every wire format, streamed and buffered. It shares no code with the product.

    with Upstream(ScriptedReply("Half", stop="length"), build_overflow_error(2048)) as server:
        OpenAI(base_url=server.url + "/v1", api_key="k").chat.completions.create(...)
        server.calls[0].json

A step of the script is a `ScriptedReply`, a `RawResponse`, a string, a dict, or a function that maps the
`RecordedRequest` to one of these. After the script, the server replies with `server.default`.
"""

import json
import re
import sys
import threading
import time
from base64 import b64encode
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from hashlib import sha256
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from upstream_formats import REPLY_BUILDERS, encode_aws_frame

APIS = tuple(REPLY_BUILDERS)
_API_BY_PATH_PATTERN = {
    r"/chat/completions$": "openai-chat",
    r"/responses$": "openai-responses",
    r"/v1/messages$|/invoke$": "anthropic",
    r":(g|streamG)enerateContent$": "gemini",
    r"/api/chat$": "ollama",
    r"/converse(-stream)?$": "bedrock-converse",
}
AWS_STREAM_HEADERS = {"Content-Type": "application/vnd.amazon.eventstream"}
_SHUTDOWN_POLL_SECONDS = 0.005
_CHARACTERS_PER_TOKEN = 4
_used_ports = set()


@dataclass
class ScriptedReply:
    """A model's reply, which is encoded in the format of the request and streamed if the request asks for that."""

    text: str = "OK."
    stop: str = "stop"
    tool_call: tuple[str, str] | None = None
    """A tool's name and its arguments as JSON text, which may be truncated."""
    parallel_calls: tuple[tuple[str, str], ...] = field(default=(), kw_only=True)
    """Further calls, which follow `tool_call`."""
    reasoning: str = ""
    input_tokens: int | None = None
    """The default is 4/3 of the number of words in the request body."""
    output_tokens: int | None = None
    cached_tokens: int = 0
    chunk_length: int = 8
    """The number of characters in each event of a stream."""
    delay_seconds: float = 0
    """The delay in seconds after each event."""

    @property
    def tool_calls(self):
        return [self.tool_call, *self.parallel_calls] if self.tool_call else []

    @property
    def signature(self):
        """The signature of `reasoning`, in base64."""
        return b64encode(sha256(self.reasoning.encode()).digest()[:9]).decode()

    def split_text(self, text):
        """Return `text` as the chunks of a stream."""
        return [text[start : start + self.chunk_length] for start in range(0, len(text), self.chunk_length)]


@dataclass
class RawResponse:
    """An HTTP response that is sent verbatim. A list as `body` is streamed, and a function in that list is called."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)
    delay_seconds: float = 0
    """The delay in seconds after each chunk."""


@dataclass
class RecordedRequest:
    """A request that the server received. `api` is None unless it is a generation request."""

    method: str
    target: str
    headers: dict
    body: bytes
    api: str | None
    disconnected: threading.Event = field(default_factory=threading.Event)
    """Set if the client disconnected before the end of the response."""

    @property
    def json(self):
        return json.loads(self.body)


def build_overflow_error(window):
    """Return OpenAI's error for a request that exceeds `window` tokens."""
    message = f"This model's maximum context length is {window} tokens. Please reduce the length of the messages."
    return RawResponse(
        400, {"error": {"message": message, "type": "invalid_request_error", "code": "context_length_exceeded"}}
    )


class Upstream:
    """A running server. It records generation requests in `calls`, and all other requests in `other_requests`.

    `routes` maps the path of such a request to a step; any other path gets a 404. Without `keep_alive`, the server ends
    each connection after one response, so a client has none to pool.
    """

    def __init__(self, *script, default="OK.", routes=None, keep_alive=True):
        self.script = deque(script)
        self.default = default
        self.routes = routes or {}
        self.keep_alive = keep_alive
        self.calls = []
        self.other_requests = []
        self._clients = ExitStack()
        self._server = _bind_unused_port()
        self._server.upstream = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(_SHUTDOWN_POLL_SECONDS,), daemon=True).start()

    @property
    def environment(self):
        """The environment variables that point the official SDKs at this server."""
        keys = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), "made-up")
        urls = {"ANTHROPIC_BASE_URL": self.url, "GOOGLE_GEMINI_BASE_URL": self.url}
        urls |= {"OLLAMA_HOST": self.url, "AWS_ENDPOINT_URL_BEDROCK_RUNTIME": self.url}
        # With these keys, botocore does not look for credentials elsewhere.
        keys |= {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up", "AWS_DEFAULT_REGION": "us-east-1"}
        return {"OPENAI_BASE_URL": self.url + "/v1", **urls, **keys}

    def register_client(self, client):
        """Return `client`, a synchronous client that is closed when this server closes."""
        self._clients.callback(client.close)
        return client

    def handle_request(self, request):
        """Record `request` and return the response that the next step produces."""
        if request.api:
            self.calls.append(request)
            step = self.script.popleft() if self.script else self.default
        else:
            self.other_requests.append(request)
            step = self.routes.get(
                _strip_query(request.target), RawResponse(404, {"error": {"message": "No such path."}})
            )
        if callable(step):
            step = step(request)
        match step:
            case RawResponse():
                return step
            case dict():
                return RawResponse(body=step)
            case str():
                return render_reply(ScriptedReply(step), request)
        return render_reply(step, request)

    def close(self):
        self._clients.close()
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _bind_unused_port():
    """Return a server on a port that no earlier server had, because the product caches calibration by origin."""
    while (server := _Server(("127.0.0.1", 0), _Handler)).server_port in _used_ports:
        server.server_close()
    _used_ports.add(server.server_port)
    return server


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = RecordedRequest(self.command, self.path, headers, body=self._read_body(), api=self._detect_api())
        try:
            self._write_response(self.server.upstream.handle_request(request))
        except OSError:
            request.disconnected.set()
            self.close_connection = True

    do_GET = do_PUT = do_DELETE = do_POST

    def _detect_api(self):
        if self.command != "POST":
            return None
        path = _strip_query(self.path)
        return next((api for pattern, api in _API_BY_PATH_PATTERN.items() if re.search(pattern, path)), None)

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size)
            self.rfile.readline()
        self.rfile.readline()
        return body

    def _write_response(self, response):
        if not isinstance(response.body, list):
            body = _encode_body(response.body)
            self._write_head(response, "application/json", {"Content-Length": len(body)})
            self.wfile.write(body)
            return
        self._write_head(response, "text/event-stream", {"Transfer-Encoding": "chunked"})
        for chunk in response.body:
            if callable(chunk):
                chunk()
            elif data := _encode_body(chunk):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
                if response.delay_seconds:
                    time.sleep(response.delay_seconds)
        self.wfile.write(b"0\r\n\r\n")

    def _write_head(self, response, content_type, framing_headers):
        headers = {"Content-Type": content_type, "X-Request-Id": "req_1", **response.headers, **framing_headers}
        if not self.server.upstream.keep_alive:
            headers["Connection"] = "close"
        self.send_response(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


def _strip_query(target):
    path, _, _ = target.partition("?")
    return path


def _encode_body(value):
    if isinstance(value, bytes):
        return value
    return (value if isinstance(value, str) else json.dumps(value)).encode()


def render_reply(reply, request):
    """Return the HTTP response that carries `reply` in the format of `request`."""
    fields = request.json
    body, events = REPLY_BUILDERS[request.api](_apply_defaults(reply, request), fields)
    if request.target.endswith("/converse-stream"):
        return RawResponse(200, list(map(encode_aws_frame, events)), AWS_STREAM_HEADERS, reply.delay_seconds)
    if request.api == "ollama" and fields.get("stream", True):
        lines = [json.dumps(event) + "\n" for event in events]
        return RawResponse(200, lines, {"Content-Type": "application/x-ndjson"}, reply.delay_seconds)
    is_gemini_stream = "streamGenerateContent" in request.target
    if is_gemini_stream and "alt=sse" not in request.target:
        return RawResponse(
            200, _encode_json_array(events), {"Content-Type": "application/json"}, delay_seconds=reply.delay_seconds
        )
    if not (fields.get("stream") or is_gemini_stream):
        return RawResponse(200, body)
    chunks = [_encode_sse_event(event) for event in events]
    if request.api == "openai-chat":
        chunks.append("data: [DONE]\n\n")
    return RawResponse(200, chunks, delay_seconds=reply.delay_seconds)


def _apply_defaults(reply, request):
    if reply.input_tokens is None:
        reply = replace(reply, input_tokens=len(request.body.split()) * 4 // 3)
    if reply.output_tokens is None:
        output = reply.text + reply.reasoning + "".join(arguments for _, arguments in reply.tool_calls)
        reply = replace(reply, output_tokens=len(output) // _CHARACTERS_PER_TOKEN + 1)
    return reply


def _encode_json_array(events):
    first, *rest = (json.dumps(event, indent=1) + "\r\n" for event in events)
    return ["[" + first, *("," + element for element in rest), "]"]


def _encode_sse_event(event):
    name_line = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name_line}data: {json.dumps(event)}\n\n"
