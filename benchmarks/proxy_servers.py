"""The processes of the proxy benchmark. As a program, it runs the mock upstream: python proxy_servers.py PORT"""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

LITELLM_PATH = Path(__file__).parents[1] / ".e2e" / "bin" / "litellm"
CHAT_PATH = "/v1/chat/completions"
API_KEY = "sk-made-up-for-the-benchmark"
RESPONSE_TEXT = "The second bed."
MAX_INPUT_TOKENS = 6000

_EVENT_INTERVAL_SECONDS = 0.01
_STREAM_FIELD_SEARCH_BYTES = 40  # The mock looks for `stream` only at the ends of a body, to avoid parsing it.
_CPU_TICK_FIELDS = slice(11, 13)  # utime and stime, counted from the field after the command in /proc/PID/stat.
_RESPONSE_FIELDS = {"id": "chatcmpl-1", "created": 1, "model": "gpt-4o"}
# LiteLLM downloads each of these unless it is told to use its local copy.
_LITELLM_DOWNLOADS = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)


def _encode_event(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    chunk = _RESPONSE_FIELDS | {"object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk)}\n\n".encode()


def run_mock(port):
    """Serve Chat Completions with no delay.

    A streaming request sets `user` to "STREAM_COUNT EVENT_COUNT". Its response starts once STREAM_COUNT such streams
    are open, and has an event every 10 ms.
    """
    choice = {"index": 0, "message": {"role": "assistant", "content": RESPONSE_TEXT}, "finish_reason": "stop"}
    barriers = {}

    async def handle_chat(request):
        body = await request.read()
        if b'"stream"' not in body[:_STREAM_FIELD_SEARCH_BYTES] + body[-_STREAM_FIELD_SEARCH_BYTES:]:
            input_tokens = len(body) // 4
            usage = {"prompt_tokens": input_tokens, "completion_tokens": 4, "total_tokens": input_tokens + 4}
            completion = {"object": "chat.completion", "choices": [choice], "usage": usage}
            return web.json_response(_RESPONSE_FIELDS | completion)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        stream_count, event_count = map(int, json.loads(body)["user"].split())
        await barriers.setdefault(stream_count, asyncio.Barrier(stream_count)).wait()
        for _ in range(event_count):
            await response.write(_encode_event({"content": "word "}))
            await asyncio.sleep(_EVENT_INTERVAL_SECONDS)
        await response.write(_encode_event({}, "stop") + b"data: [DONE]\n\n")
        return response

    app = web.Application(client_max_size=1 << 30)
    app.router.add_post(CHAT_PATH, handle_chat)
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, handler_cancellation=True)


class ServerProcess:
    def __init__(self, origin, pid):
        self.origin = origin
        self.url = origin + CHAT_PATH
        self._pid = pid

    def read_cpu_seconds(self):
        """Return the CPU time of the process and its descendants."""
        tick_count = 0
        for directory in _list_proc_directories(self._pid):
            _, _, fields = (directory / "stat").read_text().rpartition(")")
            tick_count += sum(map(int, fields.split()[_CPU_TICK_FIELDS]))
        return tick_count / os.sysconf("SC_CLK_TCK")

    def read_proportional_megabytes(self):
        """Return the sum of PSS over the process and its descendants, in which a page that they share counts once."""
        return self._sum_megabytes("smaps_rollup", "Pss")

    def read_peak_megabytes(self):
        """Return the sum of the processes' peak RSS. It is an upper bound: a shared page counts once for each."""
        return self._sum_megabytes("status", "VmHWM")

    def _sum_megabytes(self, filename, field_name):
        texts = [(directory / filename).read_text() for directory in _list_proc_directories(self._pid)]
        return sum(int(re.search(rf"\n{field_name}:\s+(\d+)", text).group(1)) for text in texts) / 1024


def _list_proc_directories(pid):
    directories = [Path(f"/proc/{pid}")]
    for child_pid in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        directories += _list_proc_directories(child_pid)
    return directories


@contextmanager
def start_server(command, directory, **variables):
    """Run `command` with a free port as its last argument, and yield the process once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
    # A minimal environment keeps the user's API keys from the server.
    environment = {"PATH": os.environ["PATH"], "HOME": directory, **variables}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([*command, str(port)], cwd=directory, env=environment, stdout=log, stderr=log)
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield ServerProcess(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.kill()
            process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_mock(directory):
    return start_server([sys.executable, Path(__file__).resolve()], directory)


def start_windowfit(upstream_origin, directory, *extra_options, max_input_tokens=MAX_INPUT_TOKENS):
    options = [
        *extra_options,
        "--upstream",
        upstream_origin,
        "--set",
        f"models.gpt-4o.max_input={max_input_tokens}",
        "--port",
    ]
    return start_server([sys.executable, "-m", "windowfit.cli", "serve", *options], directory)


def start_litellm(upstream_origin, directory):
    model = {"model": "openai/gpt-4o", "api_base": f"{upstream_origin}/v1", "api_key": "made-up"}
    config = {
        "model_list": [{"model_name": "gpt-4o", "litellm_params": model}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": API_KEY},
    }
    Path(directory, "litellm.yaml").write_text(json.dumps(config))
    offline_variables = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS} | {"HF_HUB_OFFLINE": "1"}
    command = [LITELLM_PATH, "--config", "litellm.yaml", "--telemetry", "False", "--host", "127.0.0.1", "--port"]
    return start_server(command, directory, LITELLM_MODE="PRODUCTION", LITELLM_LOG="ERROR", **offline_variables)


if __name__ == "__main__":
    run_mock(int(sys.argv[1]))
