"""LangChain and pydantic-ai work through a wrapped client."""

import asyncio

import httpx2
import openai
import pytest
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_openai import ChatOpenAI
from proxies import build_long_chat
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from upstream import ScriptedReply

from windowfit import Budget, DoesNotFit, call, count, wrap
from windowfit.errors import InvalidSetting

BUDGET = Budget(max_input=1500)
REPLY_TEXT = "The second bed is dry."


async def invoke_and_close(model, close_client):
    """Return the text of one async call. An async client must be closed in the event loop that used it."""
    try:
        return (await model.ainvoke(build_long_chat())).text
    finally:
        await close_client()


def test_langchain_with_openai(server):
    http_client = server.register_client(wrap(httpx2.Client(), BUDGET))
    async_client = wrap(httpx2.AsyncClient(), BUDGET)
    model = ChatOpenAI(model="gpt-4o", http_client=http_client, http_async_client=async_client)
    with call(facts=["The hose leaks."]):
        assert model.invoke(build_long_chat()).text == REPLY_TEXT
        assert "".join(chunk.text for chunk in model.stream(build_long_chat())) == REPLY_TEXT
        assert asyncio.run(invoke_and_close(model, async_client.aclose)) == REPLY_TEXT
    assert len(server.calls) == 3
    for request in server.calls:
        assert count(request.json).tokens <= 1500
        assert b"hose" in request.body
    with pytest.raises(DoesNotFit):
        model.invoke("water the beans " * 2000)
    with pytest.raises(InvalidSetting, match="wrap the client that it uses"):
        wrap(model)


def test_langchain_with_gemini_takes_the_client_after_construction(server):
    model = ChatGoogleGenerativeAI(model="gemini-2.5-flash", base_url=server.url)
    original_client = server.register_client(model.client)
    model.client = wrap(original_client, BUDGET)
    assert model.invoke(build_long_chat()).text == REPLY_TEXT
    assert asyncio.run(invoke_and_close(model, original_client.aio.aclose)) == REPLY_TEXT
    assert [count(request.json, model="gemini-2.5-flash").tokens <= 1500 for request in server.calls] == [True] * 2


def test_pydantic_ai_with_an_oversized_tool_result(server):
    client = wrap(openai.AsyncOpenAI(), BUDGET)
    agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)))

    @agent.tool_plain
    def read_log() -> str:
        return "\n".join(message["content"] for message in build_long_chat())

    async def run_agent():
        async with client:
            return await agent.run("Which bed needs water?")

    server.script.append(ScriptedReply("", stop="tool_call", tool_call=("read_log", "{}")))
    with call() as scope:
        assert asyncio.run(run_agent()).output == REPLY_TEXT
    assert [cut.section for cut in scope.report.cuts] == ["tool_results"]
    assert count(server.calls[1].json).tokens <= 1500
