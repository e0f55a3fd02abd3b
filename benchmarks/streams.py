"""Measure the time that `wrap` adds to a stream. Run: python benchmarks/streams.py [CHUNKS ...]

The server runs in this process, so only the CPU time of the calling thread is measured.
"""

import itertools
import sys
import time
from pathlib import Path

import httpx2
from harness import parse_sizes, print_row

from windowfit import Budget, wrap

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from upstream import ScriptedReply, Upstream

RUN_COUNT = 2
CHUNK_TEXT = "a word, "
CAP_TOKENS_PER_CHUNK = 4  # More than a chunk holds, so the stream is counted but never cut.
CHAT_BODY = {"messages": [{"role": "user", "content": "Go on."}], "stream": True}
REQUESTS = {
    "openai-chat": ("/v1/chat/completions", CHAT_BODY | {"model": "gpt-4o"}),
    "openai-responses": ("/v1/responses", {"model": "gpt-4o", "input": "Go on.", "stream": True}),
    "anthropic": ("/v1/messages", CHAT_BODY | {"model": "claude-sonnet-4-6", "max_tokens": 1000}),
    "gemini": ("/v1beta/models/gemini-2.5-flash:streamGenerateContent?alt=sse", {"contents": "Go on."}),
}


def measure_stream_seconds(client, api, chunk_count):
    path, body = REQUESTS[api]
    with Upstream(ScriptedReply(CHUNK_TEXT * chunk_count)) as server:
        start = time.thread_time()
        with client.stream("POST", server.url + path, json=body) as response:
            received_bytes = sum(map(len, response.iter_bytes()))
        seconds = time.thread_time() - start
    assert received_bytes > len(CHUNK_TEXT) * chunk_count
    return seconds


def measure_chunk_microseconds(client, api, chunk_count):
    return 1e6 * min(measure_stream_seconds(client, api, chunk_count) for _ in range(RUN_COUNT)) / chunk_count


def main():
    print("| Format | Chunks | Relayed, µs a chunk | Counted for a cap, µs a chunk |\n|---|--:|--:|--:|")
    for api, chunk_count in itertools.product(REQUESTS, parse_sizes(1000, 100_000)):
        with httpx2.Client(trust_env=False) as plain_client:
            relaying_client = wrap(plain_client, Budget(discover=False))
            counting_client = wrap(plain_client, Budget(discover=False, stream_cap=CAP_TOKENS_PER_CHUNK * chunk_count))
            baseline, relayed, counted = (
                measure_chunk_microseconds(client, api, chunk_count)
                for client in (plain_client, relaying_client, counting_client)
            )
        print_row(api, f"{chunk_count:,}", f"{relayed - baseline:.0f}", f"{counted - baseline:.0f}")


if __name__ == "__main__":
    main()
