import asyncio
import http.client
import json
import threading
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import pytest
from aiohttp import web

from windowfit.dashboard import create_app

TIMEOUT_SECONDS = 20
PARENT_MAX_BODY_BYTES = 1000


@dataclass(frozen=True)
class DashboardResponse:
    status: int
    headers: http.client.HTTPMessage
    text: str
    json: Any


@dataclass(frozen=True)
class DashboardClient:
    port: int

    def send(self, path, body=None, **headers):
        """GET `path`, or POST `body` to it. Underscores in the names of `headers` stand for hyphens."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        method = "GET" if body is None else "POST"
        content = json.dumps(body) if isinstance(body, dict) else body
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)) as connection:
            connection.request(method, path, content, {"Content-Type": "application/json"} | headers)
            response = connection.getresponse()
            text = response.read().decode()
        is_json = response.headers.get_content_type() == "application/json"
        return DashboardResponse(response.status, response.headers, text, json.loads(text) if is_json else None)


@pytest.fixture
def start_dashboard():
    """A function that starts a dashboard on loopback, mounted at `prefix` if that is set, and returns a client."""
    loop = asyncio.new_event_loop()
    runners = []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    async def start_listening(app):
        runner = web.AppRunner(app, shutdown_timeout=0.1)
        runners.append(runner)
        await runner.setup()
        site = web.TCPSite(runner, "127.0.0.1", 0)
        await site.start()
        [(_, port)] = runner.addresses
        return port

    def start_server(store=None, *, prefix=None, **options):
        app = create_app(store, **options)
        if prefix:
            parent_app = web.Application(client_max_size=PARENT_MAX_BODY_BYTES)
            parent_app.add_subapp(prefix, app)
            app = parent_app
        return DashboardClient(asyncio.run_coroutine_threadsafe(start_listening(app), loop).result())

    yield start_server
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()
