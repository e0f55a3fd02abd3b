"""The proxy's processes: several workers on one port, and the processes for large requests."""

import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from proxies import CHAT_PATH, build_long_chat, run_proxy_process, wait_for_records
from upstream import RawResponse

from windowfit import count
from windowfit.store import Store

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The tests find child processes in /proc.")

SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}
LARGE_REQUEST = {"model": "gpt-4o", "messages": build_long_chat(), "user": "a" * (2 << 20)}


def list_descendants(pid):
    child_pids = [int(text) for text in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    return [*child_pids, *(descendant for child_pid in child_pids for descendant in list_descendants(child_pid))]


def is_running(pid):
    try:
        return "\nState:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return False


def has_loaded_tokenizer(pid):
    return "splintr" in Path(f"/proc/{pid}/maps").read_text()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def sum_metric(proxy, name):
    families = text_string_to_metric_families(proxy.send(path="/_windowfit/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    assert samples
    return sum(sample.value for sample in samples)


@pytest.fixture
def start_workers(server, tmp_path):
    def start_workers(worker_count, **popen_arguments):
        options = ["--upstream", server.url, "--store", tmp_path / "calls.db", "--max-input", 1500]
        return run_proxy_process(*options, "--workers", worker_count, **popen_arguments)

    return start_workers


def test_workers_share_a_port_sum_their_metrics_and_are_replaced(start_workers, server):
    with start_workers(2) as proxy:
        assert {proxy.send(SHORT_REQUEST).status for _ in range(30)} == {200}
        assert {sum_metric(proxy, "windowfit_calls_total") for _ in range(10)} == {30}
        original_pids = list_descendants(proxy.process.pid)
        assert len(original_pids) == 4
        assert sum(map(has_loaded_tokenizer, original_pids)) == 2  # Both workers have fitted requests.
        for pid in original_pids:
            os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, original_pids)))
        assert {proxy.send(body).status for body in [SHORT_REQUEST] * 9 + [LARGE_REQUEST]} == {200}
        wait_until(lambda: sum_metric(proxy, "windowfit_calls_total") == 40)
        wait_until(lambda: sum_metric(proxy, "windowfit_calls_in_progress") == 0)
        assert sum_metric(proxy, "windowfit_lost_records_total") == 0

        command = [sys.executable, "-m", "windowfit.cli", "serve", "--upstream", server.url, "--workers", "2"]
        _, _, port = proxy.url.rpartition(":")
        result = subprocess.run([*command, "--port", port], capture_output=True, text=True, timeout=30)
        assert "Cannot listen" in result.stderr


@pytest.mark.parametrize("worker_count", [1, 2])
def test_sigterm_drains_small_and_large_requests(start_workers, server, tmp_path, worker_count):
    resume_streams = threading.Event()
    event = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}, "finish_reason": "stop"}]}\n\n'
    server.default = RawResponse(200, [event, lambda: resume_streams.wait(30), b"data: [DONE]\n\n"])
    with (
        start_workers(worker_count, start_new_session=True) as proxy,
        closing(proxy.open_connection()) as small_connection,
        closing(proxy.open_connection()) as large_connection,
    ):
        small_connection.request("POST", CHAT_PATH, json.dumps(SHORT_REQUEST | {"stream": True}))
        large_connection.request("POST", CHAT_PATH, json.dumps(LARGE_REQUEST | {"stream": True}))
        responses = [small_connection.getresponse(), large_connection.getresponse()]
        pids = list_descendants(proxy.process.pid)
        os.killpg(proxy.process.pid, signal.SIGTERM)  # As systemd does.

        def is_port_closed():
            try:
                proxy.send(path="/_windowfit/health")
            except ConnectionError as error:
                return isinstance(error, ConnectionRefusedError)
            return False

        wait_until(is_port_closed)
        resume_streams.set()
        assert [response.read() for response in responses] == [event + b"data: [DONE]\n\n"] * 2
        assert proxy.process.wait(30) == 0
    assert not any(map(is_running, pids))
    with Store(tmp_path / "calls.db") as store:
        assert [record["outcome"] for record in wait_for_records(store, 2)] == ["answered"] * 2


@pytest.mark.parametrize("worker_count", [1, 2])
def test_no_process_or_file_outlives_a_killed_proxy(start_workers, tmp_path, worker_count):
    temporary_directory = tmp_path.parent / f"tmp{worker_count}"
    temporary_directory.mkdir()
    with start_workers(worker_count, env=os.environ | {"TMPDIR": str(temporary_directory)}) as proxy:
        assert proxy.send(LARGE_REQUEST).status == 200
        pids = list_descendants(proxy.process.pid)
        assert len(pids) == 2 * worker_count
        proxy.process.kill()
        wait_until(lambda: not any(map(is_running, pids)))
    assert list(temporary_directory.iterdir()) == []


def test_a_large_request_is_fitted_in_another_process(start_workers, server):
    body = json.dumps(LARGE_REQUEST).encode()
    with start_workers(1) as proxy:
        for response in (proxy.send(body), proxy.send(gzip.compress(body), headers={"Content-Encoding": "gzip"})):
            assert "history" in response.headers["x-windowfit-cut"]
        assert all(count(request.json).tokens <= 1500 for request in server.calls)
        assert server.calls[0].headers["authorization"] == "Bearer made-up"

        *_, large_request_pid = list_descendants(proxy.process.pid)
        os.kill(large_request_pid, signal.SIGSTOP)
        with closing(proxy.open_connection()) as connection:
            connection.request("POST", CHAT_PATH, body)
            assert proxy.send(SHORT_REQUEST).status == 200
            assert len(server.calls) == 3
            os.kill(large_request_pid, signal.SIGKILL)
            assert connection.getresponse().status == 200  # The connection has waited for the replacement.
