"""The CPU time of windowfit's and headroom's proxies for each call of real agent runs, in front of a loopback mock."""

import asyncio
import json
import sys
import tempfile
from contextlib import ExitStack

import aiohttp
from harness import print_row
from proxy_servers import RESPONSE_TEXT, start_mock, start_windowfit

from peers.headroom_proxy import HEADERS, start_headroom
from peers.messages import MODEL, find_request_ends, iter_rows

BUDGETS = (16_000, 48_000, 120_000)
# One run is as long as all the others together.
MAX_CALLS_PER_RUN = 100
# Each proxy finishes its records after it has responded.
SETTLE_SECONDS = 1


def iter_bodies(runs):
    for run in runs:
        for end in find_request_ends(run["messages"])[:MAX_CALLS_PER_RUN]:
            yield json.dumps({"model": MODEL, "messages": run["messages"][:end]}).encode()


async def send_bodies(servers, bodies):
    """Send each body to each server in turn. Return, by server name, the total input tokens that the mock reported."""
    input_tokens = dict.fromkeys(servers, 0)
    async with aiohttp.ClientSession(headers=HEADERS) as session:
        for body in bodies:
            for name, server in servers.items():
                async with session.post(server.url, data=body) as response:
                    text = await response.text()
                if RESPONSE_TEXT not in text:
                    sys.exit(f"Unexpected response from {name}: {response.status} {text[:500]}")
                input_tokens[name] += json.loads(text)["usage"]["prompt_tokens"]
    await asyncio.sleep(SETTLE_SECONDS)
    return input_tokens


def print_proxy_comparison():
    with ExitStack() as stack:

        def create_directory():
            return stack.enter_context(tempfile.TemporaryDirectory())

        mock = stack.enter_context(start_mock(create_directory()))
        proxies = {
            f"windowfit, {budget:,}": stack.enter_context(
                start_windowfit(mock.origin, create_directory(), max_input_tokens=budget)
            )
            for budget in BUDGETS
        }
        proxies["headroom"] = stack.enter_context(start_headroom(mock.origin, create_directory()))
        # Each proxy loads its tokenizer and parsers on a run that is not measured.
        warm_up_run = max(iter_rows("agent_swe"), key=lambda run: len(run["messages"]))
        asyncio.run(send_bodies(proxies, iter_bodies([warm_up_run])))
        initial_seconds = {name: proxy.read_cpu_seconds() for name, proxy in proxies.items()}
        bodies = list(iter_bodies(iter_rows("agent_runs")))
        input_tokens = asyncio.run(send_bodies(proxies | {"mock": mock}, bodies))
        cpu_seconds = {name: proxy.read_cpu_seconds() - initial_seconds[name] for name, proxy in proxies.items()}
        print(f"{len(bodies)} calls of {sum(map(len, bodies)) / len(bodies) / 1000:.0f} KB on average\n")
        print_row("", "CPU a call, ms", "Ratio to headroom", "Bytes forwarded, %", "Peak memory, MB")
        print("|---|--:|--:|--:|--:|")
        for name, proxy in proxies.items():
            print_row(
                name,
                f"{1000 * cpu_seconds[name] / len(bodies):.1f}",
                f"{cpu_seconds[name] / cpu_seconds['headroom']:.2f}",
                f"{100 * input_tokens[name] / input_tokens['mock']:.0f}",
                f"{proxy.read_peak_megabytes():.0f}",
            )
