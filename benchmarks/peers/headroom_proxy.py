"""Runs headroom's proxy on loopback, and records what it forwards."""

import json
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
from proxy_servers import API_KEY, RESPONSE_TEXT, start_server

from peers.fitters import HEADROOM_OFFLINE_VARIABLES, Fitter
from peers.messages import MODEL, TIKTOKEN_CACHE_DIRECTORY, build_message

HEADERS = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}


def start_headroom(upstream_origin, directory):
    """Start headroom's proxy with its defaults, except that it is offline and has no rate limit."""
    options = ["--no-telemetry", "--no-subscription-tracking", "--no-rate-limit", "--host", "127.0.0.1"]
    options += ["--openai-api-url", upstream_origin, "--anthropic-api-url", upstream_origin, "--port"]
    # Without a local vocabulary, headroom would estimate its counts.
    vocabulary_directory = str(TIKTOKEN_CACHE_DIRECTORY)
    command = [Path(sys.executable).with_name("headroom"), "proxy", *options]
    return start_server(command, directory, TIKTOKEN_CACHE_DIR=vocabulary_directory, **HEADROOM_OFFLINE_VARIABLES)


class _RecordingHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.last_request = json.loads(body)
        choice = {"index": 0, "message": build_message("assistant", RESPONSE_TEXT), "finish_reason": "stop"}
        usage = {"prompt_tokens": len(body) // 4, "completion_tokens": 4}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"object": "chat.completion", "choices": [choice], "usage": usage}).encode())

    def log_message(self, *args):
        """Log nothing."""


class HeadroomProxyFitter(Fitter):
    """The proxy is what headroom recommends for coding agents. It compresses their runs more than the library does."""

    def __init__(self):
        self._upstream = HTTPServer(("127.0.0.1", 0), _RecordingHandler)
        threading.Thread(target=self._upstream.serve_forever, daemon=True).start()
        self._stack = ExitStack()
        self._client = self._stack.enter_context(httpx.Client(headers=HEADERS, timeout=None, trust_env=False))
        directory = self._stack.enter_context(tempfile.TemporaryDirectory())
        upstream_origin = f"http://127.0.0.1:{self._upstream.server_port}"
        self._proxy = self._stack.enter_context(start_headroom(upstream_origin, directory))

    def count_request(self, request):
        raise NotImplementedError("Counts are measured with headroom's library, not its proxy.")

    def trim_history(self, history, max_tokens):
        self._upstream.last_request = None
        self._client.post(self._proxy.url, json={"model": MODEL, "messages": history}).raise_for_status()
        return self._upstream.last_request["messages"]

    def close(self):
        self._stack.close()
        self._upstream.shutdown()
        self._upstream.server_close()
