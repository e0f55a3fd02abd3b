"""An agent of the OpenAI Agents SDK whose tool result exceeds the input budget. Every step of its run is fitted.

export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=none
python examples/openai_agents.py MODEL
"""

import asyncio
import sys

from agents import Agent, Runner, function_tool, set_default_openai_client, set_tracing_disabled
from openai import AsyncOpenAI

from windowfit import Budget, call, wrap


@function_tool
def read_log() -> str:
    """Return the log of the nightly jobs."""
    lines = [f"job {job_id} finished" for job_id in range(5000)]
    lines[3100] = "ERROR job 3100 failed: the disk is full"
    return "\n".join(lines)


async def run_agent(model):
    set_tracing_disabled(True)  # Traces go to OpenAI, whichever server runs the model.
    async with wrap(AsyncOpenAI(), Budget(max_input=700, output=100)) as client:
        set_default_openai_client(client, use_for_tracing=False)
        agent = Agent(name="Operator", instructions="Answer from the log.", model=model, tools=[read_log])
        with call() as current_call:
            result = await Runner.run(agent, "Why did a job fail?")
    print(result.final_output)
    print(current_call.report, file=sys.stderr)


asyncio.run(run_agent(sys.argv[1]))
