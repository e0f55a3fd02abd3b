"""What is particular to Bedrock's Converse and to boto3. The tests that take `APIS` cover the rest."""

import base64
import io
import json
from contextlib import closing

import boto3
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.exceptions import EventStreamError
from calls.sdks import RecordingStore, create_bedrock_client
from conversations import (
    MODELS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    build_tool_definition,
    generate_log,
    generate_png,
    generate_prose,
)
from providers import find_violations, join_scalars
from proxies import build_long_chat, run_proxy_thread
from upstream import AWS_STREAM_HEADERS, RawResponse, ScriptedReply
from upstream_formats import encode_aws_frame

from windowfit import Budget, DoesNotFit, InvalidSetting, call, count, fit, wrap
from windowfit.proxy import ProxySettings

API = "bedrock-converse"
LONG_REQUEST = build_request_body(API, build_chat_turns(40))
SHORT_REQUEST = build_request_body(API, [User("When does the ferry leave?")])


def create_client(server, budget=None, max_attempts=1, **options):
    return wrap(server.register_client(create_bedrock_client(server.url, max_attempts)), budget, **options)


def build_error(status, error_type, message):
    return RawResponse(status, {"message": message}, {"x-amzn-ErrorType": error_type})


def has_valid_signature(server, received):
    _, signed_names, signature = received.headers["authorization"].split(", ")
    headers = {name: received.headers[name] for name in signed_names.removeprefix("SignedHeaders=").split(";")}
    request = AWSRequest("POST", server.url + received.target, headers, received.body)
    request.context["timestamp"] = headers["x-amz-date"]
    signer = SigV4Auth(Credentials("made-up", "made-up"), "bedrock", "us-east-1")
    string_to_sign = signer.string_to_sign(request, signer.canonical_request(request))
    return signature == f"Signature={signer.signature(string_to_sign, request)}"


def test_the_signature_covers_each_fitted_request(server):
    client = create_client(server, Budget(max_input=3000), summarize="us.anthropic.claude-haiku-4-5-20251001-v1:0")
    list(client.converse_stream(**LONG_REQUEST)["stream"])
    summary_request, *_, reply_request = server.calls
    assert summary_request.target.endswith("/converse")
    assert "haiku" in summary_request.target
    assert reply_request.target.endswith("/converse-stream")
    assert count(reply_request.json, model=MODELS[API]).upper <= 3000
    assert all(has_valid_signature(server, received) for received in server.calls)


def test_the_original_client_is_unchanged_and_a_second_wrapper_replaces_the_first(server):
    original = server.register_client(create_bedrock_client(server.url))
    rewrapped = wrap(wrap(original, Budget(max_input=500)), Budget(max_input=3000))
    original.converse(**LONG_REQUEST)
    response = rewrapped.converse(**LONG_REQUEST)
    assert server.calls[0].json["messages"] == LONG_REQUEST["messages"]
    assert 500 < count(server.calls[1].json, model=MODELS[API]).upper <= 3000
    assert type(rewrapped) is type(original)
    assert any(name.startswith("x-windowfit-") for name in response["ResponseMetadata"]["HTTPHeaders"])


def test_a_client_of_another_service_is_rejected(server):
    client = boto3.client("s3", "us-east-1", endpoint_url=server.url, aws_access_key_id="a", aws_secret_access_key="b")
    with pytest.raises(InvalidSetting, match="bedrock-runtime"):
        wrap(client)


def test_errors_and_retries_are_those_of_boto3(server):
    client = create_client(server, max_attempts=2)
    server.script.extend([build_error(429, "ThrottlingException", "Too many tokens, please wait."), "OK."])
    assert client.converse(**SHORT_REQUEST)["ResponseMetadata"]["RetryAttempts"] == 1
    server.script.append(build_error(400, "ValidationException", "The model identifier is invalid."))
    with pytest.raises(client.exceptions.ValidationException, match="identifier is invalid"):
        client.converse_stream(**SHORT_REQUEST)
    with pytest.raises(DoesNotFit), call(budget=Budget(max_input=5)):
        client.converse(**SHORT_REQUEST)


def test_an_overflow_inside_a_stream_is_retried_and_a_later_error_is_forwarded(server):
    start = encode_aws_frame({"messageStart": {"role": "assistant"}})
    text = encode_aws_frame({"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Half"}}})
    overflow = encode_aws_frame(
        {"validationException": {"message": "Input is too long for requested model."}}, "exception"
    )
    failure = encode_aws_frame({"modelStreamErrorException": {"message": "The model failed."}}, "exception")
    server.script.extend(
        RawResponse(200, frames, AWS_STREAM_HEADERS) for frames in ([start, overflow], [start, text, failure])
    )
    events = create_client(server).converse_stream(**LONG_REQUEST)["stream"]
    with closing(events), pytest.raises(EventStreamError, match="The model failed"):
        list(events)
    assert len(server.calls[1].body) < len(server.calls[0].body)


def test_closing_a_stream_aborts_the_upstream_request_and_writes_the_record(server):
    store = RecordingStore()
    server.script.append(ScriptedReply(generate_prose(2000), delay_seconds=0.005))
    stream = create_client(server, store=store).converse_stream(**SHORT_REQUEST)["stream"]
    next(iter(stream))
    stream.close()
    assert server.calls[0].disconnected.wait(10)
    assert len(store.records) == 1


def test_invoke_model_is_fitted_for_claude_and_forwarded_for_other_models(server):
    client = create_client(server, Budget(window=2000))
    body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 50, "messages": build_long_chat()})
    response = client.invoke_model(modelId=MODELS[API], body=io.BytesIO(body.encode()))
    assert json.load(response["body"])["content"][0]["text"] == "OK."
    assert len(server.calls[0].body) < len(body) / 2
    server.script.append({"embedding": [0.5]})
    response = client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body='{"inputText": "beans"}')
    assert json.load(response["body"]) == {"embedding": [0.5]}


def test_cache_points_are_added_until_the_model_rejects_them(server):
    message = "You invoked an unsupported model or your request did not allow prompt caching."
    server.script.append(build_error(403, "AccessDeniedException", message))
    create_client(server).converse(**LONG_REQUEST)
    assert [b"cachePoint" in request.body for request in server.calls] == [True, False]
    assert find_violations(API, LONG_REQUEST, LONG_REQUEST | server.calls[0].json) == []


def test_the_cache_point_of_the_tools_outlasts_a_dropped_tool():
    tools = [build_tool_definition(f"tool_{index}", generate_prose(60, index)) for index in range(30)]
    request = build_request_body(API, [User("Which berth is free?")], tools=tools)
    request["toolConfig"]["tools"].append({"cachePoint": {"type": "default"}})
    fitted = fit(request, Budget(max_input=1200)).request
    assert len(fitted["toolConfig"]["tools"]) < len(tools)
    assert fitted["toolConfig"]["tools"][-1] == {"cachePoint": {"type": "default"}}
    assert find_violations(API, request, fitted) == []


def test_binary_arguments_are_counted_like_their_base64():
    request = build_request_body(API, [User("What is this?", generate_png(512))])
    size = count(request)
    request["messages"][0]["content"][0]["image"]["source"]["bytes"] = base64.b64decode(generate_png(512))
    assert count(request) == size
    assert size.tokens > count(SHORT_REQUEST).tokens + 200


def test_a_search_result_from_a_tool_is_shortened_and_stays_citable():
    request = build_request_body(API, [User("Which berth?"), ToolStep(["unused"])], tools=[build_tool_definition()])
    search_result = {"source": "log", "title": "Berths", "content": [{"text": generate_log(400)}]}
    request["messages"][-1]["content"][0]["toolResult"]["content"] = [{"searchResult": search_result}]
    fitted = fit(request, Budget(max_input=1500)).request
    [block] = fitted["messages"][-1]["content"][0]["toolResult"]["content"]
    assert block["searchResult"]["title"] == "Berths"
    assert "omitted" in block["searchResult"]["content"][0]["text"]


def test_bound_reasoning_is_removed_after_a_cut():
    turns = [*build_chat_turns(20), Assistant("At six.", thought="Check the timetable."), User("And tomorrow?")]
    request = build_request_body(API, turns, modelId="us.anthropic.claude-opus-5-5")
    assert "Check the timetable." not in join_scalars(fit(request, Budget(max_input=1500)).request)


def test_a_fallback_model_replaces_model_id():
    fallback_model = "us.amazon.nova-pro-v1:0"
    budget = Budget(overflow="refuse", fallback_models=[fallback_model], models={MODELS[API]: {"window": 1000}})
    assert fit(LONG_REQUEST, budget).request == LONG_REQUEST | {"modelId": fallback_model}


def test_boto3_raises_its_own_errors_for_those_of_the_proxy(server, tmp_path):
    budget = Budget(max_input=200, on_length="raise")
    settings = ProxySettings(upstream=server.url, budget=budget, port=0, store=str(tmp_path / "calls.db"))
    server.script.append(ScriptedReply("At", stop="length"))
    with run_proxy_thread(settings) as proxy:
        client = server.register_client(create_bedrock_client(proxy.url))
        with pytest.raises(client.exceptions.ValidationException, match="max_input"):
            client.converse(**build_request_body(API, [User(generate_prose(900))]))
        events = client.converse_stream(**SHORT_REQUEST)["stream"]
        with closing(events), pytest.raises(EventStreamError, match="on_length"):
            list(events)
