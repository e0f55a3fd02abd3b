"""The load of the proxy benchmark's part `flood`: one tenant at a fixed rate, beside another at its maximum rate.

As a program, it sends the flood until its input ends: python proxy_flood.py URL BODY_FILE
"""

import asyncio
import io
import json
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from subprocess import PIPE

import aiohttp

_CALLS_PER_SECOND = 20
_FLOOD_CONNECTION_COUNT = 8
_MAX_CACHED_BODY_BYTES = 32 << 20
_GZIP_MAGIC = b"\x1f\x8b"


async def run_flood(session, url, bodies, flood_body, seconds):
    """Send `bodies` for `seconds`, while another key repeats `flood_body`, if there is one.

    Return the latencies of `bodies` in milliseconds, and the count of each status of the flood. A latency starts at the
    scheduled send time, so a stall counts for every call that it delays.
    """
    if flood_body is None:
        return await _measure_latencies_ms(session, url, bodies, seconds), {}
    with tempfile.NamedTemporaryFile() as body_file:
        body_file.write(flood_body)
        body_file.flush()
        # In this process, the flood's own uploads would add to the measured latencies.
        command = [sys.executable, __file__, url, body_file.name]
        process = await asyncio.create_subprocess_exec(*command, stdin=PIPE, stdout=PIPE)
        await process.stdout.readline()
        try:
            latencies_ms = await _measure_latencies_ms(session, url, bodies, seconds)
        finally:
            output, _ = await process.communicate(b"")
    return latencies_ms, json.loads(output)


async def _measure_latencies_ms(session, url, bodies, seconds):
    start_time = time.perf_counter()
    call_tasks = []
    for index in range(int(seconds * _CALLS_PER_SECOND)):
        body = next(bodies)
        send_time = start_time + index / _CALLS_PER_SECOND
        await asyncio.sleep(send_time - time.perf_counter())
        call_tasks.append(asyncio.create_task(_measure_latency_ms(session, url, body, send_time)))
    return await asyncio.gather(*call_tasks)


async def _measure_latency_ms(session, url, body, send_time):
    async with session.post(url, data=body) as response:
        content = await response.read()
    if not response.ok:
        sys.exit(f"The flood made another tenant's call fail: {response.status} {content[:500]}")
    return 1000 * (time.perf_counter() - send_time)


def _renew_messages(body):
    """Return `body` with another first word in each message, so that the proxy has none of them in its cache."""
    if body.startswith(_GZIP_MAGIC) or len(body) > _MAX_CACHED_BODY_BYTES:
        return body
    return body.replace(b'"Note ', b'"%04x ' % random.getrandbits(16))


async def _send_flood(session, url, body, statuses):
    """Send `body` until cancelled, and ignore Retry-After."""
    headers = {"Authorization": "Bearer sk-made-up-for-the-flood"}
    if body.startswith(_GZIP_MAGIC):
        headers["Content-Encoding"] = "gzip"
    while True:
        try:
            async with session.post(url, data=io.BytesIO(_renew_messages(body)), headers=headers) as response:
                await response.read()
            statuses[response.status] += 1
        except aiohttp.ClientError:
            statuses["disconnected"] += 1


async def main(url, body_path):
    body = await asyncio.to_thread(Path(body_path).read_bytes)
    statuses = Counter()
    async with aiohttp.ClientSession() as session:
        tasks = [asyncio.create_task(_send_flood(session, url, body, statuses)) for _ in range(_FLOOD_CONNECTION_COUNT)]
        print("Started", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    print(json.dumps(statuses))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
