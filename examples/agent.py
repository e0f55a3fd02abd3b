"""A tool loop whose tool result exceeds the input budget. Truncation keeps the log's start, end and errors.

export OPENAI_BASE_URL=http://127.0.0.1:8080/v1 OPENAI_API_KEY=none
python examples/agent.py MODEL
"""

import sys

from openai import OpenAI

from windowfit import Budget, call, wrap

MAX_STEPS = 5
TOOLS = [{"type": "function", "function": {"name": "read_log", "description": "Gives the jobs' log."}}]


def read_log():
    lines = [f"job {job_id} finished" for job_id in range(5000)]
    lines[3100] = "ERROR job 3100 failed: the disk is full"
    return "\n".join(lines)


client = wrap(OpenAI(), Budget(max_input=700, output=100))
# The first tool call is scripted, because the smallest models make none.
tool_calls = [{"id": "first", "type": "function", "function": {"name": "read_log", "arguments": "{}"}}]
messages = [{"role": "user", "content": "Why did a job fail?"}, {"role": "assistant", "tool_calls": tool_calls}]

for _ in range(MAX_STEPS):
    messages += [{"role": "tool", "tool_call_id": tool_call["id"], "content": read_log()} for tool_call in tool_calls]
    with call() as current_call:
        response = client.chat.completions.create(model=sys.argv[1], messages=messages, tools=TOOLS, temperature=0)
    messages.append(response.choices[0].message.to_dict())
    tool_calls = messages[-1].get("tool_calls")
    if not tool_calls:
        break

print(messages[-1]["content"])
print(current_call.report, file=sys.stderr)
