"""What the model fetched is sent again on the conversation's later steps, and is stored as positions only."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from conversations import MODELS, TURN_FIELDS, ToolStep, User, build_request_body, build_tool_definition, generate_prose
from providers import find_provider_violations, get_turns, join_scalars
from upstream import APIS, RawResponse, ScriptedReply

from windowfit import Budget, count, fit

SECRET = "The spare key lies beneath the green watering can."
MAX_INPUT = 4000
FETCH = ("expand_context", '{"query": "watering can"}')
LOOK_UP = ("look_up", '{"berth": 4}')
PATHS = {
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "anthropic": "/v1/messages",
    "gemini": f"/v1beta/models/{MODELS['gemini']}:generateContent",
    "ollama": "/api/chat",
    "bedrock-converse": f"/model/{MODELS['bedrock-converse']}/converse",
}
each_api = pytest.mark.parametrize("api", APIS)


def parse_reply(api, body):
    """Return the messages of a response, and the messages of the result of its call."""
    result = generate_prose(40, len(json.dumps(body)))
    match api:
        case "openai-chat":
            message = body["choices"][0]["message"]
            return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result}]
        case "openai-responses":
            call_id = body["output"][-1]["call_id"]
            return [*body["output"], {"type": "function_call_output", "call_id": call_id, "output": result}]
        case "anthropic":
            block = {"type": "tool_result", "tool_use_id": body["content"][-1]["id"], "content": result}
            return [{"role": "assistant", "content": body["content"]}, {"role": "user", "content": [block]}]
        case "gemini":
            part = {"functionResponse": {"name": "look_up", "response": {"output": result}}}
            return [body["candidates"][0]["content"], {"role": "user", "parts": [part]}]
        case "ollama":
            return [body["message"], {"role": "tool", "tool_name": "look_up", "content": result}]
    message = body["output"]["message"]
    block = {"toolUseId": message["content"][-1]["toolUse"]["toolUseId"], "content": [{"text": result}]}
    return [message, {"role": "user", "content": [{"toolResult": block}]}]


class Agent:
    """A client that appends each reply and its result to the history. Every step is checked."""

    def __init__(self, api, server, proxy, **fields):
        results = [generate_prose(150, seed) for seed in range(60)]
        results[5] = f"{generate_prose(70)} {SECRET} {generate_prose(70, 1)}"
        turns = [User("Check the handbook."), *(ToolStep([text], thought="Next.") for text in results)]
        self.body = build_request_body(api, turns, tools=[build_tool_definition()], **fields)
        self.body |= {"stream": False} if api == "ollama" else {}
        self._api = api
        self._server = server
        self.proxy = proxy

    def run_step(self, *replies):
        """Return the messages of each request that the upstream received for this step."""
        api = self._api
        call_count = len(self._server.calls)
        self._server.script += replies or [build_step(call_count)]
        response = self.proxy.send(self.body, PATHS[api])
        assert b"expand_context" not in response.body
        self.body[TURN_FIELDS[api]] += parse_reply(api, response.json)
        requests = [call.json for call in self._server.calls[call_count:]]
        for request in requests:
            assert find_provider_violations(api, request) == [] or "block_binding" in json.dumps(request)
            assert count(request, api=api).upper <= MAX_INPUT
        return [remove_breakpoints(get_turns(api, request)) for request in requests]


def build_step(number):
    return ScriptedReply("", tool_call=LOOK_UP, reasoning=f"Step {number}.")


def build_fetch(call=FETCH, **fields):
    return ScriptedReply("", tool_call=call, reasoning="It was omitted.", **fields)


def remove_breakpoints(messages):
    text = re.sub(r', "cache_control": \{[^}]*\}|, \{"cachePoint": \{[^}]*\}\}', "", json.dumps(messages))
    return json.loads(text)


def find_secret(messages):
    return [index for index, message in enumerate(messages) if SECRET in join_scalars(message)]


@pytest.fixture
def create_agent(server, create_adapter):
    proxy = create_adapter("proxy", max_input=MAX_INPUT, expand=True, discover=False).proxy
    return lambda api, **fields: Agent(api, server, proxy, **fields)


@each_api
def test_the_fetched_text_keeps_its_position_and_the_prefix_its_bytes(create_agent, api):
    agent = create_agent(api)
    first, second = agent.run_step(build_fetch(), build_step(1))
    [third], [fourth] = agent.run_step(), agent.run_step()

    assert (find_secret(first), find_secret(second)) == ([], [len(second) - 1])
    assert find_secret(third) == find_secret(fourth) == find_secret(second)
    assert second[: len(first)] == third[: len(first)] == first
    assert fourth[: len(third)] == third
    if api in ("anthropic", "bedrock-converse", "openai-responses"):  # The reasoning returns to its own step.
        assert third[: len(second)] == [{key: item[key] for key in item.keys() - {"status"}} for item in second]


@each_api
def test_the_result_of_a_mixed_reply_arrives_on_the_next_step(create_agent, api):
    agent = create_agent(api)
    [first] = agent.run_step(build_fetch(parallel_calls=(LOOK_UP,)))
    [second] = agent.run_step()
    assert (len(find_secret(first)), len(find_secret(second))) == (0, 1)


@each_api
def test_a_failed_call_leaves_the_later_requests_valid(create_agent, api):
    agent = create_agent(api)
    agent.run_step(build_fetch(("expand_context", '{"query": "zeppelin"}')), build_fetch(), build_step(1))
    [messages] = agent.run_step()
    assert "zeppelin" not in join_scalars(messages)
    assert len(find_secret(messages)) == 1


def test_references_index_the_messages_of_the_client_after_earlier_expansions(create_agent):
    agent = create_agent("openai-chat")
    agent.run_step(build_fetch(), build_step(1))
    messages = agent.body["messages"]
    messages[-1]["content"] = generate_prose(6000)
    reference = f"m{len(messages) - 1}"
    first, second = agent.run_step(build_fetch(("expand_context", json.dumps({"ref": reference}))), build_step(2))
    assert f"ref {reference}]" in first[-1]["content"]
    _, _, page = second[-1]["content"].partition("\n")
    assert page
    assert generate_prose(6000).startswith(page)


def test_the_fetched_text_outlasts_the_next_cut_and_is_then_dropped(create_agent):
    agent = create_agent("openai-chat")
    agent.run_step(build_fetch(), build_step(1))
    has_secret = [bool(find_secret(*agent.run_step())) for _ in range(60)]
    assert all(has_secret[:8])
    assert has_secret == sorted(has_secret, reverse=True)
    assert not has_secret[-1]


def test_earlier_fetched_text_does_not_displace_the_newest_result(create_agent):
    agent = create_agent("openai-chat", system=generate_prose(2700))
    fetch = build_fetch(("expand_context", '{"ref": "m2-60"}'), input_tokens=3300)
    agent.run_step(fetch, fetch, ScriptedReply("", tool_call=LOOK_UP, input_tokens=3300))
    agent.body["messages"][-1]["content"] = generate_prose(330)
    without_steps = fit(agent.body, Budget(max_input=MAX_INPUT, expand=True)).request["messages"]
    [messages] = agent.run_step()
    assert len(messages[-1]["content"]) > 0.45 * len(without_steps[-1]["content"])


def test_another_conversation_does_not_get_the_step(create_agent):
    agent = create_agent("openai-chat")
    agent.run_step(build_fetch(), build_step(1))
    agent.body["messages"][1]["content"] = "Check the register."
    assert find_secret(*agent.run_step()) == []


def test_the_provider_is_asked_to_drop_bound_thinking_that_an_edit_invalidates(server, create_agent):
    agent = create_agent("anthropic", model="claude-opus-5-5", thinking={"type": "adaptive"})
    for message in agent.body["messages"][1::2]:
        del message["content"][0]
    _, second = agent.run_step(build_fetch(), build_step(1))
    assert second[-2]["content"][0]["signature"] == build_fetch().signature
    assert server.calls[-1].json["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}


def test_a_repeated_query_has_the_words_that_the_request_has(create_agent):
    agent = create_agent("openai-chat")
    agent.run_step(build_fetch(("expand_context", '{"query": "where are spare keys, key?"}')), build_step(1))
    [messages] = agent.run_step()
    [index] = find_secret(messages)
    assert messages[index - 1]["tool_calls"][0]["function"]["arguments"] == '{"query": "spare key"}'


def test_reasoning_whose_hidden_call_is_lost_is_removed_after_the_provider_rejects_it(server, create_agent):
    agent = create_agent("openai-responses")
    agent.run_step(build_fetch(), build_step(1))
    agent.body["input"][0]["content"] = "Check the register."  # The state of this conversation is not found.
    first_reasoning, second_reasoning, _, _ = agent.body["input"][-4:]
    message = f"Item '{first_reasoning['id']}' of type 'reasoning' was provided without its required following item."
    rejected, accepted = agent.run_step(RawResponse(400, {"error": {"message": message}}), build_step(2))
    assert accepted == [item for item in rejected if item != first_reasoning]
    assert second_reasoning in accepted


def test_the_store_has_no_text_of_the_prompt_or_of_the_model(create_agent, tmp_path):
    agent = create_agent("anthropic")
    agent.run_step(build_fetch(), build_step(1))
    assert find_secret(*agent.run_step())
    agent.proxy.wait_for_records(2)
    with closing(sqlite3.connect(tmp_path / "calls.db")) as connection:
        dump = "\n".join(connection.iterdump())
    assert "expansions:" in dump
    assert not re.search("watering|spare key|It was omitted", dump)
