"""Replies that an output limit of windowfit's cuts off, tiers of the user's own, and ids of continued replies."""

import json
import pickle
import re

import openai
import pytest
from calls.sdks import SdkReply, get_output_limit
from upstream import APIS, ScriptedReply, render_reply

from windowfit import Budget, InvalidSetting, ReplyCut, Section, call, fit, wrap

BEDS_JSON = '{"beds": [1, 2, 3]}'
CUT_JSON = ScriptedReply(BEDS_JSON[:11], "length")
CUT_TOOL_CALL = ScriptedReply("", "length", tool_call=("water", BEDS_JSON[:11]))
LOWERED = {"sections": {"output": Section(max=50)}}
for_each_api = pytest.mark.parametrize("api", APIS)
with_and_without_stream = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses", "gemini"])
@pytest.mark.parametrize("reply_kind", ["json", None])
def test_json_that_a_written_limit_cuts_off_is_retried_with_a_higher_one(server, create_adapter, api, reply_kind):
    server.script += [CUT_JSON, BEDS_JSON]
    reply = create_adapter(output="extract").send_request(api, limit=None, reply_kind=reply_kind)
    assert reply == SdkReply(BEDS_JSON, "stop", [])
    assert get_output_limit(server.calls[1]) >= 2 * get_output_limit(server.calls[0])


@for_each_api
@with_and_without_stream
@pytest.mark.parametrize(("reply", "reply_kind"), [(CUT_JSON, "json"), (CUT_TOOL_CALL, "tools")], ids=["json", "call"])
def test_a_value_that_a_lowered_limit_cuts_off_raises(server, create_adapter, api, stream, reply, reply_kind):
    server.default = reply
    with pytest.raises(ReplyCut, match="50 tokens was set by the budget"):
        create_adapter(**LOWERED).send_request(api, stream=stream, reply_kind=reply_kind)
    assert len(server.calls) == 1


@for_each_api
@with_and_without_stream
@pytest.mark.parametrize(
    ("reply", "settings"),
    [
        (ScriptedReply("[She smiles.] The bed", "length"), LOWERED),
        (CUT_JSON, {}),
        (CUT_JSON, LOWERED | {"on_length": "pass"}),
    ],
    ids=["prose", "client's limit", "pass"],
)
def test_other_cut_replies_are_passed_on(server, create_adapter, api, stream, reply, settings):
    server.default = reply
    assert create_adapter(**settings).send_request(api, stream=stream) == SdkReply(reply.text, "length", [])


def test_a_users_tier_sets_the_limit_and_the_policy(server, create_adapter):
    settings = {"tiers": {"Short-Note": 80, "extract": 900}, "on_length": {"short_note": "raise"}}
    models = {"gpt-4.1": {"tiers": {"short_note": 120}}}
    server.default = ScriptedReply("The bed", "length")
    for model, expected_limit in (("gpt-4o", 80), ("gpt-4.1", 120)):
        with call(tier="short-note"), pytest.raises(ReplyCut):
            create_adapter(**settings, models=models).send_request("openai-chat", limit=None, model=model)
        assert get_output_limit(server.calls[-1]) == expected_limit
    budget = pickle.loads(pickle.dumps(Budget(output="extract", **settings)))
    assert fit({"model": "gpt-4o", "input": "Hello."}, budget).report.output_limit == 900


def test_a_proxys_client_selects_a_tier_of_the_server(server, create_adapter):
    adapter = create_adapter("proxy", tiers={"title": 20})
    adapter.send_request("openai-chat", limit=None, extra_body={"windowfit": {"tier": "title"}})
    assert get_output_limit(server.calls[0]) == 20
    with pytest.raises(openai.BadRequestError, match="title"):
        adapter.send_request("openai-chat", limit=None, extra_body={"windowfit": {"tier": "titel"}})


@pytest.mark.parametrize(
    "settings",
    [
        {"tiers": ["title"]},
        {"tiers": {"title": 0}},
        {"tiers": {"500": 20}},
        {"output": "title"},
        {"on_length": {"title": "raise"}},
    ],
)
def test_invalid_and_undefined_tiers_are_refused(settings):
    with pytest.raises(InvalidSetting, match=next(iter(settings))):
        Budget(**settings)


@with_and_without_stream
def test_the_id_of_a_continued_response_leads_to_its_last_round(server, create_adapter, stream):
    def build_response(request):
        number = len(server.calls)
        response = render_reply(ScriptedReply(f"Part {number} of it. ", "length" if number == 1 else "stop"), request)
        if isinstance(response.body, dict):
            return response.body | {"id": f"resp_round_{number}"}
        response.body = [re.sub(r'"resp_\w+"', f'"resp_round_{number}"', chunk) for chunk in response.body]
        return response

    server.default = build_response
    base_client = server.register_client(openai.OpenAI(api_key="k", base_url=server.url + "/v1"))
    client = wrap(base_client, Budget(on_length="continue", discover=False))
    if stream:
        with client.responses.stream(model="gpt-4o", input="Which bed?") as events:
            response = events.get_final_response()
    else:
        response = client.responses.create(model="gpt-4o", input="Which bed?")
    client.responses.create(model="gpt-4o", input="Why?", previous_response_id=response.id)
    assert server.calls[-1].json["previous_response_id"] == "resp_round_2"


def test_a_thread_gets_no_second_round(server, create_adapter):
    server.default = ScriptedReply("The bed", "length")
    reply = create_adapter(on_length="continue").send_request("anthropic", extra_body={"thread": {"type": "create"}})
    assert (reply.stop, len(server.calls)) == ("length", 1)


@pytest.mark.parametrize("policy", ["auto", "raise", "continue"])
def test_the_gemini_sdk_resumes_a_reply_by_its_continuation_token(server, create_adapter, policy):
    def build_part(text, **ending):
        usage = {"promptTokenCount": 5, "candidatesTokenCount": 5}
        return {"candidates": [{"content": {"parts": [{"text": text}]}, **ending}], "usageMetadata": usage}

    server.script.append(build_part(BEDS_JSON[:11], finishReason="CONTINUATION", continuationToken="dG9r"))
    server.script.append(build_part(BEDS_JSON[11:], finishReason="STOP"))
    reply = create_adapter(output=100, on_length=policy).send_request("gemini", limit=None, reply_kind="json")
    assert json.loads(reply.text) == json.loads(BEDS_JSON)
    assert server.calls[1].json["continuationToken"] == "dG9r"
