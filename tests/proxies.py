"""Starts a proxy for a test: in a thread, which is fast, or in a subprocess, which can receive signals."""

import asyncio
import http.client
import json
import queue
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from windowfit import insight
from windowfit.proxy.server import run_server
from windowfit.store import Store

CHAT_PATH = "/v1/chat/completions"
_POLL_SECONDS = 0.01
_MAX_POLLS = 1000
_START_TIMEOUT_SECONDS = 30
_EXIT_TIMEOUT_SECONDS = 40
_REQUEST_TIMEOUT_SECONDS = 60


@dataclass
class ProxyResponse:
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class RunningProxy:
    """A proxy at `url`. One in a thread has `store`, and one in a subprocess has `process`."""

    url: str
    store: Store | None = None
    process: subprocess.Popen | None = None

    def open_connection(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=_REQUEST_TIMEOUT_SECONDS)

    def send(self, body=None, path=CHAT_PATH, headers=None, method=None):
        """Send one request on a new connection, and return the response. A dict as `body` is sent as JSON."""
        if isinstance(body, dict):
            body = json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": "Bearer made-up", **(headers or {})}
        with closing(self.open_connection()) as connection:
            connection.request(method or ("POST" if body else "GET"), path, body, headers)
            response = connection.getresponse()
            return ProxyResponse(response.status, response.headers, response.read())

    def wait_for_records(self, expected=1):
        return wait_for_records(self.store, expected)


def wait_for_records(store, expected=1):
    """Return the records in `store`, oldest first, once there are `expected` of them or the wait times out."""
    for _ in range(_MAX_POLLS):
        store.flush()
        newest_first = insight.calls(store)["calls"]
        if len(newest_first) >= expected:
            break
        time.sleep(_POLL_SECONDS)
    return newest_first[::-1]


def _extract_url(announcement):
    return re.search(r"http://\S+", announcement).group()


@contextmanager
def run_proxy_thread(settings):
    """Run a proxy with `settings` in a thread of this process."""
    signals = asyncio.Queue()
    announcements = queue.Queue()
    with closing(asyncio.new_event_loop()) as loop, Store(settings.store) as store:
        server = run_server(settings, store, signals, announcements.put)
        thread = threading.Thread(target=loop.run_until_complete, args=[server])
        thread.start()
        try:
            yield RunningProxy(_extract_url(announcements.get(timeout=_START_TIMEOUT_SECONDS)), store)
        finally:
            for _ in range(2):  # The second signal skips draining.
                loop.call_soon_threadsafe(signals.put_nowait, signal.SIGTERM)
            thread.join()


@contextmanager
def run_proxy_process(*options, **popen_arguments):
    """Run `windowfit serve` with `options` in a subprocess."""
    command = [sys.executable, "-m", "windowfit.cli", "serve", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_arguments) as process:
        try:
            yield RunningProxy(_extract_url(process.stdout.readline()), process=process)
        finally:
            process.terminate()
            try:
                process.wait(_EXIT_TIMEOUT_SECONDS)
            finally:
                process.kill()


def build_long_chat(turn_count=40, question="Which bed needs water?"):
    """Return `turns` chat messages of about 110 tokens each, followed by `question`."""
    plants = ["beans", "peas", "leeks", "kale", "chard", "garlic", "squash", "onions"]
    messages = []
    for turn in range(turn_count):
        text = " ".join(f"Row {row} of bed {turn} has {plants[(turn + row) % len(plants)]}." for row in range(10))
        messages.append({"role": "assistant" if turn % 2 else "user", "content": text})
    return [*messages, {"role": "user", "content": question}]
