import pytest
from conversations import generate_prose

from windowfit import Budget, count, fit


@pytest.mark.parametrize("max_input", [400, 20_000])
def test_report_ignores_later_changes_to_tools_and_schema(max_input):
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    functions = [
        {"name": f"tool_{seed}", "description": generate_prose(40, seed), "parameters": schema} for seed in range(20)
    ]
    request = {
        "model": "gpt-4o",
        "messages": [{"role": "user", "content": "Hello"}],
        "tools": [{"type": "function", "function": function} for function in functions],
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
    }
    expected_sizes = count(request).sections
    report = fit(request, Budget(max_input=max_input)).report

    schema["properties"]["notes"] = {"type": "string", "description": generate_prose(200)}

    assert report.before == expected_sizes
