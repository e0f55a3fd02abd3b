"""Compare the proxy with LiteLLM on 50 KB requests, which LiteLLM only forwards.

Run: python benchmarks/proxy.py [PART ...]

The parts are speed, memory, streams, huge, flood, workers and overhead, which also times `wrap`. Each proxy has one
worker in front of the same loopback mock, and windowfit records each call in SQLite. `e2e/setup litellm` installs
LiteLLM. CPU time and memory are read from /proc. FLOOD_SECONDS sets the duration of each flood, and FLOOD_NAME, such as
"gzip", selects some. BENCHMARK_STORE and WORKER_COUNTS, such as "1 2 4", set the store and the worker counts of the
part `workers`.
"""

import asyncio
import gzip
import io
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp
from harness import time_call
from proxy_flood import run_flood
from proxy_servers import API_KEY, LITELLM_PATH, RESPONSE_TEXT, start_litellm, start_mock, start_windowfit
from texts import CHAT_ROLES, SENTENCE_BUILDERS

HEADERS = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
REQUEST_BYTES = 50_000
MIN_CHAT_BYTES = REQUEST_BYTES * 0.88
MAX_CHAT_BYTES = REQUEST_BYTES * 1.12
ACTIVE_CHAT_COUNT = 64
CONNECTION_COUNT = 16
ROUND_COUNT = 5
THROUGHPUT_REQUEST_COUNT = 320
LATENCY_REQUEST_COUNT = 64
STREAM_COUNT = 200
MEMORY_CALL_COUNT = 20_000
MEMORY_SAMPLE_COUNT = 20
FLOOD_SECONDS = 30
MEGABYTE = 1 << 20
# The largest requests that the default max_body_mb admits.
MAX_BODY_BYTES = 64 * MEGABYTE
MAX_CONTAINER_COUNT = 2_000_000
MAX_MESSAGE_COUNT = 1_000_000
# Just under the size from which every request is fitted in a thread.
MAX_INLINE_BODY_BYTES = 120 * 1024


class OverheadCase(NamedTuple):
    label: str
    token_count: int
    model: str
    run_count: int
    is_streamed: bool = False


OVERHEAD_CASES = (
    OverheadCase("200 tokens", 200, "gpt-4.1", 200),
    OverheadCase("200 tokens, streamed", 200, "gpt-4.1", 200, is_streamed=True),
    OverheadCase("a million, which fit", 10**6, "gpt-4.1", 3),
    OverheadCase("a million, streamed", 10**6, "gpt-4.1", 3, is_streamed=True),
    OverheadCase("a million, cut to 128,000", 10**6, "gpt-4o-mini", 3),
)


def encode_request(messages, extra_fields="", model="gpt-4o"):
    """Return a request body. `messages` are JSON texts, and `extra_fields` is JSON members with a trailing comma."""
    return f'{{{extra_fields}"model":"{model}","max_tokens":200,"messages":[{",".join(messages)}]}}'.encode()


def format_stream_fields(stream_count, event_count):
    return f'"stream":true,"user":"{stream_count} {event_count}",'


class ChatGenerator:
    """Generates messages as JSON texts. A message repeats only when a chat resends its history."""

    def __init__(self, language="english"):
        self._rng = random.Random(0)
        self._serial_numbers = itertools.count()
        self._sentences = SENTENCE_BUILDERS[language]()

    def generate_message(self, role):
        text = " ".join(self._rng.choices(self._sentences, k=6))
        return json.dumps({"role": role, "content": f"Note {next(self._serial_numbers)}. {text}"}, ensure_ascii=False)

    def generate_history(self, min_length):
        """Return complete exchanges of at least `min_length` characters in total."""
        messages = []
        length = 0
        while length < min_length:
            for role in CHAT_ROLES:
                messages.append(self.generate_message(role))
                length += len(messages[-1]) + len(",")
        return messages

    def generate_chat(self, min_length):
        """Return a history followed by a user message."""
        return [*self.generate_history(min_length), self.generate_message("user")]

    def iter_new_chats(self):
        """Yield request bodies that share no message."""
        while True:
            yield encode_request(self.generate_chat(REQUEST_BYTES))

    def iter_running_chats(self):
        """Return the request bodies of 64 chats in rotation. Each grows from 44 KB to 56 KB, and is then replaced."""
        chats = [self._iter_turns(REQUEST_BYTES * self._rng.uniform(0.88, 1.1)) for _ in range(ACTIVE_CHAT_COUNT)]
        return map(next, itertools.cycle(chats))

    def _iter_turns(self, initial_length):
        messages = self.generate_history(initial_length)
        while True:
            while sum(map(len, messages)) < MAX_CHAT_BYTES:
                messages.append(self.generate_message("user"))
                yield encode_request(messages)
                messages.append(self.generate_message("assistant"))
            messages = self.generate_history(MIN_CHAT_BYTES)


class LoadResult(NamedTuple):
    requests_per_second: float
    median_latency_ms: float
    cpu_ms_per_request: float


async def run_load(session, server, bodies, connection_count):
    """Send `bodies` over `connection_count` connections. Exit if a request fails, or windowfit cuts no history."""
    pending_bodies = iter(bodies)
    latencies = []
    expected_content = RESPONSE_TEXT.encode()

    async def run_client():
        for body in pending_bodies:
            send_time = time.perf_counter()
            async with session.post(server.url, data=body) as response:
                content = await response.read()
            latencies.append(time.perf_counter() - send_time)
            is_windowfit = "x-windowfit-id" in response.headers
            is_history_cut = "history" in response.headers.get("x-windowfit-cut", "")
            if expected_content not in content or (is_windowfit and not is_history_cut):
                sys.exit(f"Unexpected response from {server.url}: {response.status} {content[:500]}")

    start = time.perf_counter()
    start_cpu_seconds = server.read_cpu_seconds()
    await asyncio.gather(*(run_client() for _ in range(connection_count)))
    return LoadResult(
        requests_per_second=len(latencies) / (time.perf_counter() - start),
        median_latency_ms=1000 * statistics.median(latencies),
        cpu_ms_per_request=1000 * (server.read_cpu_seconds() - start_cpu_seconds) / len(latencies),
    )


async def measure_median_load(session, servers, bodies):
    """Return each server's median result over all rounds but the first, which is the warm-up."""
    rounds_by_server = {name: [] for name in servers}
    for _ in range(1 + ROUND_COUNT):
        throughput_bodies = list(itertools.islice(bodies, THROUGHPUT_REQUEST_COUNT))
        latency_bodies = list(itertools.islice(bodies, LATENCY_REQUEST_COUNT))
        for name, server in servers.items():
            concurrent = await run_load(session, server, throughput_bodies, CONNECTION_COUNT)
            sequential = await run_load(session, server, latency_bodies, 1)
            rounds_by_server[name].append(concurrent._replace(median_latency_ms=sequential.median_latency_ms))
    return {
        name: LoadResult(*map(statistics.median, zip(*rounds[1:], strict=True)))
        for name, rounds in rounds_by_server.items()
    }


async def measure_speed(session, servers, generator):
    print(f"Medians of {ROUND_COUNT} rounds in turn; throughput at {CONNECTION_COUNT} connections, latency at one")
    print(f"{'':14}{'':11}{'requests/s':>11}{'added ms':>10}{'CPU ms':>8}")
    workloads = {"running chats": generator.iter_running_chats(), "all text new": generator.iter_new_chats()}
    for label, bodies in workloads.items():
        results = await measure_median_load(session, servers, bodies)
        baseline_ms = results.pop("mock").median_latency_ms
        rows = {
            name: (result.requests_per_second, result.median_latency_ms - baseline_ms, result.cpu_ms_per_request)
            for name, result in results.items()
        }
        for name, row in rows.items():
            print("{:14}{:11}{:11.0f}{:10.1f}{:8.1f}".format(label, name, *row))
        if "LiteLLM" in rows:
            ratios = (value / peer_value for value, peer_value in zip(rows["windowfit"], rows["LiteLLM"], strict=True))
            print("{:14}{:11}{:11.2f}{:10.2f}{:8.2f}".format(label, "ratio", *ratios))


async def measure_memory(session, servers, generator):
    proxy = servers["windowfit"]
    bodies = generator.iter_running_chats()

    async def measure_peak_megabytes():
        samples = []
        for _ in range(MEMORY_SAMPLE_COUNT):
            batch = itertools.islice(bodies, MEMORY_CALL_COUNT // MEMORY_SAMPLE_COUNT)
            await run_load(session, proxy, batch, CONNECTION_COUNT)
            samples.append(proxy.read_proportional_megabytes())
        return max(samples)

    # The first pass fills the cache. Usage falls at each eviction, so only the peaks are comparable.
    warm_megabytes = await measure_peak_megabytes()
    final_megabytes = await measure_peak_megabytes()
    print(
        f"Memory: {warm_megabytes:.0f} MB once warm, at most {final_megabytes:.0f} MB "
        f"in {MEMORY_CALL_COUNT:,} more calls ({final_megabytes / warm_megabytes - 1:+.1%}). "
        f"The sum of the processes' peak RSS is {proxy.read_peak_megabytes():.0f} MB"
    )


async def read_event_times(session, server, body):
    """Return the arrival time of each event of a stream. Exit if the stream is incomplete."""
    arrival_times = []
    last_event = b""
    async with session.post(server.url, data=body) as response:
        async for line in response.content:
            if line.strip():
                arrival_times.append(time.perf_counter())
                last_event = line
    if last_event.strip() != b"data: [DONE]":
        sys.exit(f"A stream ended with {last_event[:500]}")
    return arrival_times


async def measure_streams(session, servers, generator):
    stream_fields = format_stream_fields(STREAM_COUNT, event_count=100)
    bodies = [encode_request(generator.generate_chat(REQUEST_BYTES), stream_fields) for _ in range(STREAM_COUNT)]
    streams = await asyncio.gather(*(read_event_times(session, servers["windowfit"], body) for body in bodies))
    times = list(itertools.chain.from_iterable(streams))
    seconds = max(times) - min(times)
    print(f"Streams: {len(streams)} open at once, and all ended well: {len(times):,} events in {seconds:.1f} s")


async def measure_huge_request(session, servers, generator):
    """Time a 20 MB request, and the longest pause that it causes in a concurrent stream."""
    proxy = servers["windowfit"]
    question = generator.generate_message("user")
    huge_body = encode_request([*generator.generate_history(20_000_000), question])
    stream_body = encode_request([question], format_stream_fields(stream_count=1, event_count=1_000_000))
    pauses = []
    async with session.post(proxy.url, data=stream_body) as response:
        await response.content.readline()
        load_task = asyncio.create_task(run_load(session, proxy, [io.BytesIO(huge_body)], 1))
        while not load_task.done():
            start = time.perf_counter()
            await response.content.readline()
            pauses.append(time.perf_counter() - start)
    latency_ms = (await load_task).median_latency_ms
    print(f"A 20 MB chat took {latency_ms:,.0f} ms. A stream beside it paused {1000 * max(pauses):.0f} ms at most")


async def measure_flood(session, servers, generator):
    """Time one tenant's calls while another sends bodies as fast as it can. Each flood has a new proxy."""
    seconds = float(os.environ.get("FLOOD_SECONDS", FLOOD_SECONDS))
    largest_body = encode_request(generator.generate_chat(MAX_BODY_BYTES - REQUEST_BYTES))
    containers = f'"metadata":[{",".join(["{}"] * MAX_CONTAINER_COUNT)}],'
    roles = itertools.islice(itertools.cycle(CHAT_ROLES), MAX_MESSAGE_COUNT - 1)
    short_messages = [json.dumps({"role": role, "content": f"Note {index}"}) for index, role in enumerate(roles)]
    floods = {
        "none": None,
        "64 MB chats": largest_body,
        "64 MB chats, gzip": gzip.compress(largest_body, compresslevel=1),
        "2 million objects, gzip": gzip.compress(encode_request(generator.generate_chat(0), containers)),
        "A million messages, gzip": gzip.compress(encode_request(short_messages), compresslevel=1),
        "1 MB chats": encode_request(generator.generate_chat(MEGABYTE - REQUEST_BYTES)),
        "120 KB chats": encode_request(generator.generate_chat(MAX_INLINE_BODY_BYTES)),
    }
    print(f"{'Flood':26}{'calls':>6}{'p50 ms':>8}{'p99 ms':>8}{'max ms':>8}{'peak MB':>9}  the flood's statuses")
    for label, flood_body in floods.items():
        if os.environ.get("FLOOD_NAME", "") not in label:
            continue
        with tempfile.TemporaryDirectory() as directory, start_windowfit(servers["mock"].origin, directory) as proxy:
            bodies = generator.iter_running_chats()
            await run_load(session, proxy, itertools.islice(bodies, ACTIVE_CHAT_COUNT), 1)
            latencies_ms, statuses = await run_flood(session, proxy.url, bodies, flood_body, seconds)
            p99_ms = statistics.quantiles(latencies_ms, n=100, method="inclusive")[-1]
            figures = (statistics.median(latencies_ms), p99_ms, max(latencies_ms), proxy.read_peak_megabytes())
            print("{:26}{:6}{:8.1f}{:8.1f}{:8.1f}{:9.0f}  {}".format(label, len(latencies_ms), *figures, statuses))


async def measure_workers(session, servers, generator):
    """Measure the throughput and the CPU time for each call, from which docs/proxy.md derives its sizing."""
    store_url = os.environ.get("BENCHMARK_STORE")
    store_options = ["--store", store_url] if store_url else []
    print(f"{'Workers':9}{'':14}{'requests/s':>11}{'CPU ms':>8}{'MB':>6}")
    for worker_count in os.environ.get("WORKER_COUNTS", "1 2").split():
        with (
            tempfile.TemporaryDirectory() as directory,
            start_windowfit(servers["mock"].origin, directory, "--workers", worker_count, *store_options) as proxy,
        ):
            workloads = {"running chats": generator.iter_running_chats(), "all text new": generator.iter_new_chats()}
            for label, bodies in workloads.items():
                [result] = (await measure_median_load(session, {"windowfit": proxy}, bodies)).values()
                figures = (result.requests_per_second, result.cpu_ms_per_request, proxy.read_proportional_megabytes())
                print("{:9}{:14}{:11.0f}{:8.1f}{:6.0f}".format(worker_count, label, *figures))


def measure_added_ms(routes, language, case):
    """Return the median latency that `wrap` and the proxy add, each to a first turn and to the next turn."""
    from windowfit import count

    generator = ChatGenerator(language)
    sample = generator.generate_history(100_000)
    length = case.token_count * sum(map(len, sample)) / count(json.loads(encode_request(sample))).tokens
    latencies = defaultdict(list)
    extra_fields = format_stream_fields(stream_count=1, event_count=0) if case.is_streamed else ""
    for _ in range(case.run_count):
        messages = generator.generate_chat(length)
        turns = {"first": messages[:-2], "next": messages}
        for (route, (client, url)), turn in itertools.product(routes.items(), turns):
            body = encode_request(turns[turn], extra_fields, case.model)
            response, latency_ms = time_call(time.perf_counter, client.post, url, content=body)
            response.raise_for_status()
            latencies[route, turn].append(latency_ms)
    medians = {key: statistics.median(values) for key, values in latencies.items()}
    return [medians[route, turn] - medians["direct", turn] for route in ("wrap", "proxy") for turn in ("first", "next")]


async def measure_overhead(session, servers, generator):
    """Measure through httpx, which is the layer at which `wrap` intercepts the OpenAI and Gemini SDKs."""
    import httpx2

    from windowfit import wrap

    print(f"{'Added ms, medians':36}{'wrap':>8}{'next turn':>10}{'proxy':>8}{'next turn':>10}")
    with httpx2.Client(headers=HEADERS, timeout=None, trust_env=False) as client:
        routes = {
            "direct": (client, servers["mock"].url),
            "wrap": (wrap(client), servers["mock"].url),
            "proxy": (client, servers["windowfit"].url),
        }
        for case, language in itertools.product(OVERHEAD_CASES, SENTENCE_BUILDERS):
            if case.is_streamed and language != "english":
                continue
            added_ms = measure_added_ms(routes, language, case)
            print("{:9}{:27}{:8.1f}{:10.1f}{:8.1f}{:10.1f}".format(language, case.label, *added_ms))


PARTS = {
    "speed": measure_speed,
    "memory": measure_memory,
    "streams": measure_streams,
    "huge": measure_huge_request,
    "flood": measure_flood,
    "workers": measure_workers,
    "overhead": measure_overhead,
}


async def main(parts):
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        mock = stack.enter_context(start_mock(directory))
        servers = {"mock": mock, "windowfit": stack.enter_context(start_windowfit(mock.origin, directory))}
        if measure_speed in parts:
            if LITELLM_PATH.exists():
                servers["LiteLLM"] = stack.enter_context(start_litellm(mock.origin, directory))
            else:
                print("Skipped the comparison with LiteLLM. To install it, run: e2e/setup litellm")
        generator = ChatGenerator()
        async with aiohttp.ClientSession(headers=HEADERS, connector=aiohttp.TCPConnector(limit=0)) as session:
            for measure_part in parts:
                await measure_part(session, servers, generator)


if __name__ == "__main__":
    if Path("/proc/self/stat").exists():
        asyncio.run(main([PARTS[name] for name in sys.argv[1:] or PARTS]))
    else:
        print("Skipped: this benchmark reads /proc, which only Linux has.")
