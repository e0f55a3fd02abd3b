"""The instructions that Anthropic adds for citations and task budgets are counted."""

import pytest

from windowfit import Budget, count, fit

QUESTION = {"type": "text", "text": "How long do refunds take?"}


def build_request(is_enabled, is_in_tool_result=False, source_count=1):
    sources = [
        {
            "type": "search_result",
            "source": f"kb/{index}",
            "title": f"Depot {index}",
            "content": [{"type": "text", "text": f"Refunds from depot {index} take {index} working days."}],
            "citations": {"enabled": is_enabled},
        }
        for index in range(source_count)
    ]
    messages = [{"role": "user", "content": [*sources, QUESTION]}]
    if is_in_tool_result:
        messages = [
            {"role": "user", "content": [QUESTION]},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "search", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "call_1", "content": sources}]},
        ]
    return {"model": "claude-haiku-4-5", "max_tokens": 100, "messages": messages}


@pytest.mark.parametrize("is_in_tool_result", [False, True])
@pytest.mark.parametrize("source_count", [1, 20])
def test_citations_add_their_instructions_once(is_in_tool_result, source_count):
    with_citations = count(build_request(True, is_in_tool_result, source_count))
    without_citations = count(build_request(False, is_in_tool_result, source_count))
    assert with_citations.sections["instructions"] == 540
    assert without_citations.sections["instructions"] == 0


@pytest.mark.parametrize("is_in_tool_result", [False, True])
def test_a_fit_leaves_tokens_for_the_citation_instructions(is_in_tool_result):
    fitted = fit(build_request(True, is_in_tool_result, source_count=100), Budget(max_input=1200))
    size = count(fitted.request)
    assert size.sections["instructions"] == 540
    assert size.upper <= 1200
    assert "working days" in str(fitted.request)


def test_a_task_budget_adds_its_instructions():
    request = build_request(False)
    task_budget = {"output_config": {"task_budget": {"type": "tokens", "total": 20_000}}}
    assert count(request | task_budget).tokens == count(request).tokens + 40
