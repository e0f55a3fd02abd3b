"""`Budget(expand=True)` in a live call: windowfit answers the tool, and the client gets one reply without it."""

import json
import re
import threading
from contextlib import closing, suppress
from dataclasses import replace
from decimal import Decimal

import openai
import pytest
from calls.sdks import MODELS
from conversations import build_chat_turns, build_request_body, generate_prose
from providers import find_provider_violations, get_turns, join_scalars
from upstream import APIS, RawResponse, ScriptedReply, build_overflow_error, render_reply

from windowfit import Budget, Quota, ReplyCut, count, wrap
from windowfit.store import Store

SECRET = "The spare key lies beneath the green watering can."
SETTINGS = {"max_input": 2000, "expand": True, "discover": False}
FETCH = ("expand_context", '{"query": "watering can"}')
WATER = ("water", '{"beds": [1]}')
each_api = pytest.mark.parametrize("api", APIS)
each_mode = pytest.mark.parametrize("stream", [False, True], ids=["buffered", "streamed"])


def build_messages():
    texts = [generate_prose(150, seed) for seed in range(60)]
    texts[7] = f"{generate_prose(70, 100)} {SECRET} {generate_prose(70, 101)}"
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [*messages, {"role": "user", "content": "How do I get in?"}]


def list_violations(api, request):
    """The path has the model of a Converse request."""
    return find_provider_violations(api, request | ({"modelId": "m"} if api == "bedrock-converse" else {}))


def can_expand(received):
    """Return whether the request has the tool, and allows calling it."""
    fields = received.json
    tools = json.dumps([fields.get("tools"), fields.get("toolConfig")])
    return "expand_context" in tools and "none" not in json.dumps([fields.get("tool_choice"), tools]).lower()


def expand_if_possible(received):
    return ScriptedReply("", tool_call=FETCH) if can_expand(received) else ScriptedReply("Under the can.")


@pytest.fixture
def client(server):
    sdk_client = server.register_client(openai.OpenAI(api_key="k", base_url=f"{server.url}/v1", max_retries=0))
    return wrap(sdk_client, Budget(**SETTINGS))


@each_api
@each_mode
@pytest.mark.parametrize("kind", ["wrap", "async", "proxy"])
def test_the_client_gets_one_reply_with_the_usage_of_all_rounds(server, create_adapter, api, stream, kind):
    server.script += [
        ScriptedReply("Let me check. ", tool_call=FETCH, reasoning="It was said earlier.", output_tokens=30),
        ScriptedReply("Under the can.", reasoning="There it is.", output_tokens=12),
    ]
    adapter = create_adapter(kind, **SETTINGS)

    reply = adapter.send_request(api, build_messages(), stream=stream)

    assert (reply.text, reply.stop, reply.tool_calls) == ("Let me check. Under the can.", "stop", [])
    assert reply.output_tokens == 42
    first, second = (call.json for call in server.calls)
    assert SECRET not in join_scalars(first)
    assert SECRET in join_scalars(get_turns(api, second)[-1])
    assert "It was said earlier." in join_scalars(second)
    assert list_violations(api, second) == []
    if kind != "proxy":
        [record] = adapter.records
        assert (record.expansions, record.rounds, record.stop, record.outcome) == (1, 2, "stop", "answered")


@each_api
def test_a_streamed_round_is_sent_back_like_a_buffered_one(server, create_adapter, api):
    adapter = create_adapter(**SETTINGS)
    steps = []
    for stream in (False, True):
        server.script += [ScriptedReply("Checking.", tool_call=FETCH, reasoning="Omitted.", chunk_length=99), "Done."]
        adapter.send_request(api, build_messages(), stream=stream)
        first, second = (get_turns(api, call.json) for call in server.calls[-2:])
        steps.append(re.sub(r"_\d+", "", json.dumps(second[len(first) :], sort_keys=True)))
    assert steps[0] == steps[1]
    is_signed = api in ("anthropic", "gemini", "bedrock-converse")
    assert (ScriptedReply(reasoning="Omitted.").signature in steps[0]) == is_signed


@each_api
@each_mode
@pytest.mark.parametrize("calls", [(FETCH, WATER), (WATER, FETCH, WATER)], ids=["first", "between"])
def test_a_mixed_reply_has_only_the_calls_of_the_client(server, create_adapter, api, stream, calls):
    server.script.append(ScriptedReply("Both.", tool_call=calls[0], parallel_calls=calls[1:]))
    adapter = create_adapter(**SETTINGS)
    reply = adapter.send_request(api, build_messages(), stream=stream, reply_kind="tools")
    assert (reply.text, list(map(json.loads, reply.tool_calls))) == ("Both.", [{"beds": [1]}] * calls.count(WATER))
    assert (len(server.calls), adapter.records[0].expansions, adapter.records[0].stop) == (1, 1, "tool_call")


@each_api
@each_mode
def test_a_call_of_the_client_can_follow_an_expansion(server, create_adapter, api, stream):
    server.script += [ScriptedReply("", tool_call=FETCH, parallel_calls=(FETCH,)), ScriptedReply("", tool_call=WATER)]
    adapter = create_adapter(**SETTINGS)
    reply = adapter.send_request(api, build_messages(), stream=stream, reply_kind="tools")
    assert (reply.text, list(map(json.loads, reply.tool_calls))) == ("", [{"beds": [1]}])
    assert adapter.records[0].expansions == 2


@each_api
def test_a_stream_is_forwarded_while_each_round_still_runs(server, create_adapter, api):
    texts = [b"Checking", b"Found"]
    arrivals = {text: threading.Event() for text in texts}
    results = []

    def build_step(text, **fields):
        def build_response(received):
            response = render_reply(ScriptedReply(text.decode() + " " * 8 + "more", **fields), received)
            response.body.insert(-1, lambda: results.append(arrivals[text].wait(5)))
            return response

        return build_response

    adapter = create_adapter("proxy", **SETTINGS)
    adapter.send_request(api, build_messages(), stream=True)
    server.script += [build_step(texts[0], tool_call=FETCH), build_step(texts[1])]
    body = build_request_body(api, build_chat_turns(40))
    body |= {} if api in ("gemini", "bedrock-converse") else {"stream": True}
    with closing(adapter.proxy.open_connection()) as connection:
        connection.request("POST", server.calls[0].target, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        output = b""
        while chunk := response.read1():
            output += chunk
            for text in texts:
                if text in output:
                    arrivals[text].set()
    assert results == [True, True]
    assert b"expand_context" not in output
    assert b"watering" not in output


@pytest.mark.parametrize("api", [api for api in APIS if api != "bedrock-converse"])
@pytest.mark.parametrize("reply_kind", [None, "tools"])
def test_the_model_must_answer_in_the_last_round(server, create_adapter, api, reply_kind):
    server.default = expand_if_possible
    adapter = create_adapter(**SETTINGS, max_rounds=3)
    assert adapter.send_request(api, build_messages(), reply_kind=reply_kind).text == "Under the can."
    assert list(map(can_expand, server.calls)) == [True, True, False]
    last_request = server.calls[-1].json
    assert "No further omitted text" in join_scalars(get_turns(api, last_request)[-1])
    assert ('"water"' in json.dumps(last_request)) == bool(reply_kind)
    for call in server.calls:
        assert count(call.json, api=api, model=MODELS[api]).upper <= SETTINGS["max_input"]


@each_api
@each_mode
def test_a_model_that_ignores_the_limit_ends_as_a_truncated_reply(server, create_adapter, api, stream):
    server.default = ScriptedReply("Checking.\n", tool_call=FETCH)
    reply = create_adapter(**SETTINGS, max_rounds=2).send_request(api, build_messages(), stream=stream)
    assert (reply.text, reply.stop, reply.tool_calls, len(server.calls)) == ("Checking.\n" * 2, "length", [], 2)


def test_a_reply_with_nothing_but_hidden_calls_raises(server, create_adapter):
    server.default = ScriptedReply("", tool_call=FETCH)
    with pytest.raises(ReplyCut, match="max_rounds"):
        create_adapter(**SETTINGS).send_request("openai-chat", build_messages())
    assert len(server.calls) == Budget().max_rounds


@pytest.mark.parametrize(("max_cost", "round_count"), [("0.002", 1), ("0.0035", 2), ("1", 4)])
def test_max_cost_leaves_enough_for_the_answer(server, create_adapter, max_cost, round_count):
    def reply_with_full_input(received):
        return replace(expand_if_possible(received), input_tokens=count(received.json).tokens)

    server.default = reply_with_full_input
    adapter = create_adapter(**SETTINGS, max_cost=max_cost, prices=(1, 1))
    assert adapter.send_request("openai-chat", build_messages()).text == "Under the can."
    assert len(server.calls) == round_count
    assert adapter.records[0].cost <= Decimal(max_cost)


def test_a_quota_leaves_enough_for_the_answer(server, create_adapter, tmp_path):
    server.default = lambda received: replace(expand_if_possible(received), input_tokens=count(received.json).tokens)
    with Store(str(tmp_path / "calls.db")) as store:
        adapter = create_adapter(options={"store": store}, **SETTINGS, quotas=[Quota(period="month", max_tokens=3500)])
        assert adapter.send_request("openai-chat", build_messages()).text == "Under the can."
    assert list(map(can_expand, server.calls)) == [True, False]


@pytest.mark.parametrize(
    ("settings", "fields"),
    [({"max_rounds": 1}, {}), ({}, {"n": 2}), ({"on_length": "outline"}, {})],
    ids=["one round", "choices", "outline"],
)
def test_the_tool_is_not_added_where_it_could_not_be_answered(server, create_adapter, settings, fields):
    with suppress(ReplyCut):
        create_adapter(**SETTINGS | settings).send_request("openai-chat", build_messages(), **fields)
    assert server.calls
    assert not any(re.search(rb"expand_context|ref m\d", call.body) for call in server.calls)


@pytest.mark.parametrize(("question_words", "has_step"), [(1200, True), (1330, False)])
def test_the_model_must_answer_if_the_result_does_not_fit(server, create_adapter, question_words, has_step):
    server.script.append(ScriptedReply(generate_prose(100), tool_call=("expand_context", '{"ref": "m1-9"}')))
    messages = [*build_messages()[:-1], {"role": "user", "content": generate_prose(question_words)}]
    assert create_adapter(**SETTINGS).send_request("openai-chat", messages).text.endswith("OK.")
    assert list(map(can_expand, server.calls)) == [True, False]
    assert (b"does not fit in the budget" in server.calls[1].body) == has_step
    assert count(server.calls[1].json).upper <= SETTINGS["max_input"]


def test_a_client_keeps_its_own_tool_of_the_same_name(server, client):
    server.script.append(ScriptedReply("", tool_call=FETCH))
    tools = [{"type": "function", "function": {"name": "expand_context", "description": "Searches the wiki."}}]
    reply = client.chat.completions.create(model="gpt-4o", messages=build_messages(), tools=tools)
    assert reply.choices[0].message.tool_calls[0].function.name == "expand_context"
    [call] = server.calls
    assert call.json["tools"] == tools
    assert not re.search(rb"ref m\d", call.body)


@pytest.mark.parametrize(
    ("arguments", "message"), [("{", "not valid JSON"), ('{"ref": "m999"}', "No text has the ref")]
)
def test_wrong_arguments_get_a_result_that_says_so(server, create_adapter, arguments, message):
    server.script.append(ScriptedReply("", tool_call=("expand_context", arguments)))
    create_adapter(**SETTINGS).send_request("openai-chat", build_messages())
    assert message in server.calls[1].json["messages"][-1]["content"]
    assert list_violations("openai-chat", server.calls[1].json) == []


@each_api
@each_mode
def test_a_reply_is_continued_before_and_after_an_expansion(server, create_adapter, api, stream):
    server.script += [
        ScriptedReply("One ", stop="length", output_tokens=1),
        ScriptedReply("two. ", tool_call=FETCH, output_tokens=2),
        ScriptedReply("Three ", stop="length", output_tokens=4),
        ScriptedReply("four.", output_tokens=8),
    ]
    adapter = create_adapter(**SETTINGS, on_length="continue")
    reply = adapter.send_request(api, build_messages(), stream=stream)
    assert (reply.text, reply.stop, reply.tool_calls, reply.output_tokens) == ("One two. Three four.", "stop", [], 15)
    assert SECRET in join_scalars(server.calls[-1].json)
    assert adapter.records[0].stop == "stop"


@each_api
@each_mode
def test_a_truncated_hidden_call_stays_hidden(server, create_adapter, api, stream):
    server.script.append(ScriptedReply("Checking.", stop="length", tool_call=("expand_context", '{"que')))
    reply = create_adapter(**SETTINGS, on_length="pass").send_request(api, build_messages(), stream=stream)
    assert (reply.text, reply.stop, reply.tool_calls) == ("Checking.", "length", [])


@each_mode
def test_an_error_in_a_later_round_reaches_the_client(server, create_adapter, stream):
    server.script += [ScriptedReply("", tool_call=FETCH), RawResponse(503, {"error": {"message": "Overloaded."}})]
    adapter = create_adapter("proxy", **SETTINGS)
    with pytest.raises(openai.APIError, match=r"503"):
        adapter.send_request("openai-chat", build_messages(), stream=stream)
    assert adapter.proxy.wait_for_records()[0]["outcome"] == "error"


def test_an_overflow_in_a_later_round_is_retried_with_the_fetched_text(server, create_adapter):
    server.script += [ScriptedReply("", tool_call=FETCH), build_overflow_error(1800), "Done."]
    assert create_adapter(**SETTINGS).send_request("openai-chat", build_messages()).text == "Done."
    assert SECRET in server.calls[2].json["messages"][-1]["content"]
    assert len(server.calls[2].body) < len(server.calls[1].body)


def test_a_response_without_an_expansion_keeps_its_bytes(server, client):
    stream = (
        b': ping\r\n\r\ndata: {"choices": [{"delta": {"content": "a"},  "finish_reason": "stop"}]}\n\ndata: [DONE]\n\n'
    )
    server.default = RawResponse(body=[bytes([byte]) for byte in stream])
    create = client.chat.completions.with_streaming_response.create
    with create(model="gpt-4o", messages=build_messages(), stream=True) as response:
        assert response.read() == stream
    assert can_expand(server.calls[0])


def test_a_call_whose_name_arrives_in_fragments_stays_hidden(server, client):
    functions = [{"name": "expand_"}, {"name": "context"}, {"arguments": FETCH[1]}]
    choices = [{"delta": {"tool_calls": [{"index": 0, "function": function}]}} for function in functions]
    choices.append({"delta": {}, "finish_reason": "stop"})
    server.script.append(RawResponse(body=[f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]))
    chunks = list(client.chat.completions.create(model="gpt-4o", messages=build_messages(), stream=True))
    assert not any(chunk.choices[0].delta.tool_calls for chunk in chunks)
    assert list_violations("openai-chat", server.calls[1].json) == []


def test_a_json_array_stream_stays_valid(server, create_adapter):
    server.script += [ScriptedReply("", tool_call=FETCH), "Under the can."]
    path = f"/v1beta/models/{MODELS['gemini']}:streamGenerateContent"
    events = (
        create_adapter("proxy", **SETTINGS).proxy.send(build_request_body("gemini", build_chat_turns(40)), path).json
    )
    assert "".join(event["candidates"][0]["content"]["parts"][0]["text"] for event in events) == "Under the can."


@each_mode
def test_a_response_does_not_echo_the_tool(server, client, stream):
    def echo_tools(received):
        response = render_reply(ScriptedReply(), received)
        tools = f'"tools": {json.dumps(received.json["tools"])}'
        if stream:
            return replace(response, body=[chunk.replace('"tools": []', tools) for chunk in response.body])
        return replace(response, body=json.dumps(response.body).replace('"tools": []', tools))

    server.default = echo_tools
    with client.responses.with_streaming_response.create(model="gpt-4o", input=build_messages(), stream=stream) as raw:
        assert b"expand_context" not in raw.read()


@each_mode
def test_previous_response_id_refers_to_the_last_round(server, client, stream):
    response_ids = []

    def reply_with_id(received):
        response = render_reply(ScriptedReply("Done."), received)
        response_ids.append(re.search(r"resp_\d+", str(response.body))[0])
        return response

    server.script += [ScriptedReply("", tool_call=FETCH), reply_with_id]
    result = client.responses.create(model="gpt-4o", input=build_messages(), stream=stream)
    response = list(result)[-1].response if stream else result
    client.responses.create(model="gpt-4o", input="Thanks.", previous_response_id=response.id)
    assert [server.calls[-1].json["previous_response_id"]] == response_ids


def test_a_stored_response_gets_a_result_for_its_hidden_call(server, client):
    server.script.append(ScriptedReply("", tool_call=FETCH, parallel_calls=(WATER,)))
    response = client.responses.create(model="gpt-4o", input=build_messages())
    [call] = response.output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Watered."}
    client.responses.create(model="gpt-4o", input=[result], previous_response_id=response.id)
    hidden_result, client_result = server.calls[-1].json["input"]
    assert (hidden_result["type"], client_result) == ("function_call_output", result)
    assert hidden_result["call_id"] != call.call_id


def test_the_texts_of_two_rounds_are_separate_paragraphs(server, create_adapter):
    server.script += [ScriptedReply("Checking.", tool_call=FETCH), "Found."]
    assert create_adapter(**SETTINGS).send_request("openai-chat", build_messages()).text == "Checking.\n\nFound."


@each_api
def test_a_structured_reply_has_no_text_of_an_earlier_round(server, create_adapter, api):
    server.script += [ScriptedReply("Checking.", tool_call=FETCH), '{"beds": [1]}']
    reply = create_adapter(**SETTINGS).send_request(api, build_messages(), reply_kind="json")
    assert reply.text == '{"beds": [1]}' or not can_expand(server.calls[0])
