import json

import pytest
from conversations import APIS, Assistant, ToolStep, User, build_request_body, build_tool_definition, generate_prose
from providers import find_violations

from windowfit import Budget, Section, count, fit

OWN_NAMES = ["run", "open_file", "patch", "look_up", "find"]
TASK = User("Something is wrong with the worker. Sort it out.")
SEARCH_TOOLS = {
    "anthropic": {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
    "openai-responses": {"type": "tool_search"},
}


def build_tools(names, words=40):
    return [build_tool_definition(name, generate_prose(words, seed)) for seed, name in enumerate(names)]


def build_steps(step_count):
    return [ToolStep([generate_prose(250, seed)]) for seed in range(step_count)]


def fit_tool_names(api, turns, tools, **settings):
    fitted = fit(build_request_body(api, turns, tools=tools), Budget(**settings), api=api)
    dropped_names = {cut.place for cut in fitted.report.cuts if cut.action == "dropped"}
    return [tool["name"] for tool in tools if tool["name"] not in dropped_names]


OWN_TOOLS = build_tools(OWN_NAMES, words=150)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "tools",
    [
        OWN_TOOLS + build_tools(f"crm_list_{index}" for index in range(200)),
        build_tools(f"server{index // 2}__list_{index}" for index in range(200)) + OWN_TOOLS,
        OWN_TOOLS + build_tools(f"listRegion{index}" for index in range(200)),
    ],
    ids=["family", "namespaces first", "order only"],
)
def test_the_own_tools_stay_and_the_set_is_constant_during_a_task(api, tools):
    first, *later = (fit_tool_names(api, [TASK, *build_steps(n)], tools, max_input=12_000) for n in (0, 1, 8, 60))
    assert set(OWN_NAMES) < set(first)
    assert len(first) < len(tools)
    assert later == [first] * 3


def test_history_is_cut_for_own_tools_above_the_minimum_share():
    tools = build_tools(OWN_NAMES, words=700) + build_tools(f"crm_list_{index}" for index in range(200))
    assert set(OWN_NAMES) < set(fit_tool_names("openai-chat", [TASK, *build_steps(60)], tools, max_input=10_000))


def test_tools_that_fitted_at_the_start_of_a_task_all_stay():
    tools = build_tools(["look_up", *(f"listRegion{index}" for index in range(60))])
    max_input = 2 * count(build_request_body("openai-chat", [TASK], tools=tools)).upper
    assert len(fit_tool_names("openai-chat", [TASK, *build_steps(60)], tools, max_input=max_input)) == len(tools)


@pytest.mark.parametrize("question_count", [5, 200])
def test_a_called_tool_stays_through_questions_that_need_other_tools(question_count):
    tools = build_tools(["look_up"]) + [build_tool_definition(f"get{i}", f"Reads gauge g{i}x.") for i in range(200)]
    turns = [TASK, *build_steps(1)]
    for index in range(question_count):
        turns += [Assistant("Done."), User(f"And g{index}x?")]
    names = fit_tool_names("openai-chat", turns, tools, sections={"tools": Section(max=160)})
    assert {"look_up", f"get{question_count - 1}"} <= set(names)


@pytest.mark.parametrize("api", SEARCH_TOOLS)
def test_tools_are_deferred_only_if_the_provider_can_search_for_them(api):
    tools = [build_tool_definition(f"listRegion{index}", "Lists.") for index in range(40)]
    for seed, tool in enumerate(tools):
        tool["parameters"] = {
            "type": "object",
            "properties": {"region": {"type": "string", "description": generate_prose(300, seed)}},
        }
    request = build_request_body(api, [TASK], tools=tools)
    if api == "anthropic":
        request["tools"][-1]["cache_control"] = {"type": "ephemeral"}
    assert "defer_loading" not in json.dumps(fit(request, Budget(max_input=6000)).request)

    request["tools"].insert(0, SEARCH_TOOLS[api])
    fitted = fit(request, Budget(max_input=6000))
    deferred_tools = [tool for tool in fitted.request["tools"] if tool.get("defer_loading")]
    assert len(fitted.request["tools"]) == 41
    assert 0 < len(deferred_tools) < 40
    assert [tool["name"] for tool in deferred_tools] == [c.place for c in fitted.report.cuts if c.action == "deferred"]
    assert "cache_control" not in json.dumps(deferred_tools)
    assert json.dumps(fitted.request).count("cache_control") == json.dumps(request).count("cache_control")
    assert not find_violations(api, request, fitted.request)
