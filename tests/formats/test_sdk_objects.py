"""`fit` accepts the objects of each official SDK, and that SDK accepts the fitted request."""

from contextlib import ExitStack

import anthropic
import openai
import pydantic
import pytest
from conversations import generate_prose
from google import genai
from google.genai import types
from providers import join_scalars
from upstream import ScriptedReply, Upstream

from windowfit import Budget, count, fit

BUDGET = Budget(max_input=900)
TOOL_CALL_REPLY = ScriptedReply("", "tool_call", ("look_up", '{"berth": 4}'))


@pytest.fixture
def server():
    with Upstream(*[ScriptedReply(generate_prose(300, index)) for index in range(4)], TOOL_CALL_REPLY) as server:
        yield server


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


def assert_fitted_request_arrived(server, api):
    sent_body = server.calls[-1].json
    assert "Earlier messages were left out" in join_scalars(sent_body)
    assert "Berth 4 is free." in join_scalars(sent_body)
    assert count(sent_body, api=api, model=sent_body.get("model", "gemini-2.5-flash")).upper <= 900


def test_chat_completions_sdk_objects_round_trip(server, exit_stack):
    client = exit_stack.enter_context(openai.OpenAI(base_url=server.url + "/v1", api_key="k"))
    messages = []
    for index in range(5):
        messages.append({"role": "user", "content": f"Question {index}"})
        messages.append(client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message)
    messages.append({"role": "tool", "tool_call_id": messages[-1].tool_calls[0].id, "content": "Berth 4 is free."})
    body = {"model": "gpt-4o", "messages": tuple(messages), "tools": openai.omit, "max_tokens": openai.NOT_GIVEN}
    assert fit(body).request == body
    client.chat.completions.create(**fit(body, BUDGET).request)
    assert_fitted_request_arrived(server, "openai-chat")


def test_responses_sdk_objects_round_trip(server, exit_stack):
    client = exit_stack.enter_context(openai.OpenAI(base_url=server.url + "/v1", api_key="k"))
    items = []
    for index in range(5):
        items.append({"role": "user", "content": f"Question {index}"})
        items += client.responses.create(model="gpt-4.1", input=items).output
    items.append({"type": "function_call_output", "call_id": items[-1].call_id, "output": "Berth 4 is free."})
    client.responses.create(**fit({"model": "gpt-4.1", "input": iter(items)}, BUDGET).request)
    assert_fitted_request_arrived(server, "openai-responses")


def test_anthropic_sdk_objects_round_trip(server, exit_stack):
    client = exit_stack.enter_context(anthropic.Anthropic(base_url=server.url, api_key="k"))
    messages = []
    body = {"model": "claude-opus-4-6", "max_tokens": 500, "messages": messages, "system": anthropic.omit}
    for index in range(5):
        messages.append({"role": "user", "content": f"Question {index}"})
        messages.append({"role": "assistant", "content": client.messages.create(**body).content})
    result = {"type": "tool_result", "tool_use_id": messages[-1]["content"][-1].id, "content": "Berth 4 is free."}
    messages.append({"role": "user", "content": [result]})
    client.messages.create(**fit(body, BUDGET).request)
    assert_fitted_request_arrived(server, "anthropic")


def test_gemini_sdk_objects_round_trip(server, exit_stack):
    def look_up(berth: int) -> str:
        """Look a berth up."""

    client = exit_stack.enter_context(genai.Client(api_key="k", http_options={"base_url": server.url}))
    contents = []
    config = types.GenerateContentConfig(
        system_instruction="Be brief.", tools=[look_up], automatic_function_calling={"disable": True}
    )
    body = {"model": "gemini-2.5-flash", "contents": contents, "config": config}
    for index in range(5):
        contents.append(f"Question {index}")
        contents.append(client.models.generate_content(**body).candidates[0].content)
    contents.append(types.Part.from_function_response(name="look_up", response={"output": "Berth 4 is free."}))
    client.models.generate_content(**fit(body, Budget(max_input=900, output=300)).request)
    assert_fitted_request_arrived(server, "gemini")
    assert server.calls[-1].json["generationConfig"]["maxOutputTokens"] == 300
    assert config.max_output_tokens is None


def test_a_class_counts_as_its_schema():
    class Crossing(pydantic.BaseModel):
        harbour: str
        hours: int

    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Plan it."}], "response_format": Crossing}
    assert count(body).sections["response_format"] > 30
    assert fit(body).request["response_format"] is Crossing
