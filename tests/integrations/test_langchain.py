"""`FitMiddleware` in real LangChain agents, with each provider's chat model and a scripted server."""

import asyncio

import pytest
from calls.sdks import get_output_limit
from conversations import generate_log, generate_prose
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.tools import StructuredTool, tool
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from providers import find_provider_violations, join_scalars
from proxies import build_long_chat
from upstream import ScriptedReply, Upstream

from windowfit import Budget, DoesNotFit, InvalidSetting, Quota, count
from windowfit.integrations.langchain import FitMiddleware

MODELS = {"openai-chat": "gpt-4o", "anthropic": "claude-sonnet-4-5", "gemini": "gemini-2.5-flash"}
CHAT_MODEL_CLASSES = {"openai-chat": ChatOpenAI, "anthropic": ChatAnthropic, "gemini": ChatGoogleGenerativeAI}
MAX_INPUT = 2000
LOG = f"{generate_log(300)}\nERROR the pump is dry\n{generate_log(300)}"


@tool
def read_log() -> str:
    """Return the log of the pump."""
    return LOG


@pytest.fixture
def server():
    with Upstream(keep_alive=False) as server:  # The chat models do not close their clients.
        yield server


def create_chat_model(server, api, **settings):
    base_url = f"{server.url}/v1" if api == "openai-chat" else server.url
    return CHAT_MODEL_CLASSES[api](**{"model": MODELS[api], "api_key": "made-up", "base_url": base_url} | settings)


def run_agent(chat_model, messages, tools=(), budget=None, **options):
    middleware = FitMiddleware(budget or Budget(max_input=MAX_INPUT))
    return create_agent(chat_model, list(tools), middleware=[middleware], **options).invoke({"messages": messages})


@pytest.mark.parametrize("api", MODELS)
def test_each_step_fits_and_the_state_keeps_the_whole_history(server, api):
    server.script.extend([ScriptedReply("", tool_call=("read_log", "{}")), "The pump is dry."])
    state = run_agent(create_chat_model(server, api), build_long_chat(), [read_log], system_prompt="Be brief.")
    assert len(server.calls) == 2
    for request in server.calls:
        assert count(request.json, api=api, model=MODELS[api]).tokens <= MAX_INPUT
        assert find_provider_violations(api, request.json) == []
        assert all(text in join_scalars(request.json) for text in ("Be brief.", "Which bed needs water?"))
        assert b"langchain_index" not in request.body
    assert b"the pump is dry" in server.calls[1].body
    assert len(state["messages"]) == len(build_long_chat()) + 3
    assert [message.text for message in state["messages"][-2:]] == [LOG, "The pump is dry."]


def test_an_async_agent_reports_each_fit(server):
    reports = []
    middleware = FitMiddleware(Budget(max_input=MAX_INPUT), on_report=reports.append)
    agent = create_agent(create_chat_model(server, "openai-chat"), middleware=[middleware])
    asyncio.run(agent.ainvoke({"messages": build_long_chat()}))
    assert [report.input_tokens for report in reports] == [count(server.calls[0].json).tokens]
    assert reports[0].cuts


def test_a_request_that_fits_is_sent_as_without_the_middleware(server):
    chat_model = create_chat_model(server, "anthropic")
    create_agent(chat_model, [read_log]).invoke({"messages": build_long_chat(2)})
    run_agent(chat_model, build_long_chat(2), [read_log])
    assert server.calls[0].json == server.calls[1].json


@pytest.mark.parametrize(("model", "is_thinking_kept"), [("claude-sonnet-4-5", True), ("claude-opus-5-5", False)])
def test_a_cut_keeps_the_blocks_of_claude_that_are_still_valid(server, model, is_thinking_kept):
    thinking = {"type": "thinking", "thinking": "Read the log first.", "signature": "c2ln"}
    tool_use = {"type": "tool_use", "id": "toolu_1", "name": "read_log", "input": {}}
    step = AIMessage([thinking, tool_use], tool_calls=[{"id": "toolu_1", "name": "read_log", "args": {}}])
    messages = [HumanMessage("Why did it stop?"), step, ToolMessage(LOG, tool_call_id="toolu_1", status="error")]
    instructions = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    chat_model = create_chat_model(server, "anthropic", model=model, max_tokens=100)
    run_agent(chat_model, messages, [read_log], system_prompt=SystemMessage(instructions))
    sent = server.calls[0].json
    assert sent["system"] == instructions
    assert (thinking in sent["messages"][1]["content"]) == is_thinking_kept
    assert sent["messages"][2]["content"][0]["is_error"] is True
    assert find_provider_violations("anthropic", sent) == []


def test_tools_are_fitted_and_still_run(server):
    unused_tools = [
        StructuredTool.from_function(lambda: "", name=f"tool_{index}", description=generate_prose(200, index))
        for index in range(30)
    ]
    server.script.append(ScriptedReply("", tool_call=("read_log", "{}")))
    state = run_agent(
        create_chat_model(server, "openai-chat"), ["Read the log of the pump."], [*unused_tools, read_log]
    )
    assert all(count(request.json).tokens <= MAX_INPUT for request in server.calls)
    assert state["messages"][-2].text == LOG


@pytest.mark.parametrize("api", MODELS)
def test_the_output_cap_reaches_the_provider(server, api):
    run_agent(create_chat_model(server, api, max_tokens=5000), ["Hello."], budget=Budget(output_cap=300))
    assert get_output_limit(server.calls[0]) == 300


def test_the_profile_of_an_unknown_model_gives_its_window(server):
    chat_model = create_chat_model(server, "openai-chat", model="in-house", profile={"max_input_tokens": 1000})
    with pytest.raises(DoesNotFit):
        run_agent(chat_model, [generate_prose(2000)], budget=Budget())
    assert server.calls == []


def test_a_budget_with_quotas_is_rejected_since_they_would_not_be_enforced():
    with pytest.raises(InvalidSetting, match="quotas cannot be enforced"):
        FitMiddleware(Budget(quotas=[Quota(period="day", max_cost=5)]))
