"""Input above a limit is rejected, and worst-case input within it is fitted, under limits on memory and CPU time."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs resource limits")

PROGRAM = """
import functools, itertools, resource
from windowfit import Budget, WindowfitError, count, fit

resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
user = {"role": "user", "content": "And then?"}
assistant = {"role": "assistant", "content": "Rain."}

def build_calls(ids):
    tool_calls = [{"id": str(id), "type": "function", "function": {"name": "f", "arguments": "{}"}} for id in ids]
    return {"role": "assistant", "tool_calls": tool_calls}

def build_result(id, text="Fine."):
    return {"role": "tool", "tool_call_id": str(id), "content": text}

def build_schema(depth):
    return functools.reduce(lambda inner, _: {"type": "object", "properties": {"a": inner}}, range(depth), {})

def try_fit(messages=(user,), limit=2000, tools=None, **options):
    request = {"model": "gpt-4o", "messages": list(messages), "tools": tools}
    return f"fits: {fit(request, Budget(window=10**7, max_input=limit), **options).report.upper <= limit}"

try:
    print(%s)
except WindowfitError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("try_fit([user] * 1_000_001)", "limit of 1,000,000 entries"),
        ("try_fit([user, build_calls([1]), build_result(1, 'a ' * 50_000_001)])", "limit of 100,000,000 bytes"),
        ("count('a ' * 50_000_001)", "limit of 100,000,000 characters"),
        ("try_fit(tools=[{'type': 'function', 'function': {'name': 'f'}}] * 20_001)", "limit of 20,000 tools"),
        ("try_fit(tools=[{'type': 'function', 'function': {'name': 'f', 'parameters': build_schema(900)}}])", "nested"),
        ("try_fit(facts={'deep': build_schema(200_000)})", "nested"),
        ("try_fit(documents=['A text.'] * 100_001)", "limit of 100,000 documents"),
        ("try_fit(examples=[('In.', 'Out.')] * 10_001)", "limit of 10,000 examples"),
        ("try_fit(facts=itertools.repeat('It rains.'))", "limit of 1,000,000 entries"),
        ("try_fit([user, assistant] * 50_000, 400_000, keep=range(0, 100_000, 3))", "fits: True"),
        ("try_fit([user, build_calls([1]), *[build_result(1), user] * 50_000, assistant, user])", "fits: True"),
        (
            "try_fit([user, build_calls(range(9999)), *[build_result(id, 'a ' * 400) for id in range(9999)]], 10**6)",
            "fits: True",
        ),
        ("try_fit([user, build_calls([1]), build_result(1, '[' * 10**6)])", "fits: True"),
    ],
)
def test_large_input_is_rejected_or_fitted_within_the_resource_limits(expression, expected):
    assert expected in subprocess.check_output([sys.executable, "-c", PROGRAM % expression], text=True)
