"""Replies that are cut by `length`, as the official SDKs receive them."""

import json
import random
import struct
import threading
from decimal import Decimal
from itertools import pairwise

import anthropic
import httpx2
import openai
import pytest
from calls.sdks import SdkReply, get_output_limit
from proxies import build_long_chat
from upstream import APIS, RawResponse, RecordedRequest, ScriptedReply, render_reply
from upstream_formats import encode_chunk_frame

from windowfit import Budget, ReplyCut, Section, WindowfitError, count, wrap

for_each_api = pytest.mark.parametrize("api", APIS)
with_and_without_stream = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
WORDS = [
    "bean",
    "pea",
    "leek",
    "kale",
    "chard",
    "garlic",
    "squash",
    "onion",
    "灯台の光",
    "naïve",
    "🌱",
    "needs",
    "water,",
    "sun.",
    "and\n\nthe\n",
    "",
    "(shade)",
]
BEDS_JSON = '{"beds": [1, 2, 3]}'


def generate_words(rng, word_count=160):
    """Return random words. Every third has a number, so that no passage occurs twice."""
    words = []
    for index in range(word_count):
        word = rng.choice(WORDS)
        number = rng.randrange(1000)
        words.append(word if index % 3 else f"{word}{number}")
    return " ".join(words).strip()


def split_into_rounds(text, rng):
    """Yield `text` in random rounds. Each later round starts at the cut, or up to 400 characters before it."""
    cuts = sorted(rng.sample(range(20, len(text) - 20, 13), rng.randint(1, 4)))
    for start, end in pairwise([0, *cuts, len(text)]):
        overlap_length = rng.choice([0, rng.randint(12, 40), rng.randint(40, 400)])
        # With nothing repeated, a round that opens as the last one ended cannot be told from an overlap.
        if not overlap_length and any(
            text[start - size : start] == text[start : start + size] for size in range(1, 12)
        ):
            overlap_length = 12
        stop = "stop" if end == len(text) else "length"
        yield ScriptedReply(
            text[max(start - overlap_length, 0) : end], stop, output_tokens=50, chunk_length=rng.choice([1, 7, 300])
        )


@for_each_api
@pytest.mark.parametrize("kind", ["wrap", "async", "proxy"])
def test_a_text_cut_at_random_points_arrives_exactly(server, create_adapter, api, kind):
    adapter = create_adapter(kind, on_length="continue", max_rounds=5)
    rng = random.Random(api + kind)
    rounds = []
    for trial in range(10):
        text = generate_words(rng)
        script = list(split_into_rounds(text, rng))
        server.script.extend(script)
        reply = adapter.send_request(api, stream=trial % 2 == 1)
        assert (reply, reply.output_tokens) == (SdkReply(text, "stop", []), 50 * len(script))
        rounds.append(len(script))
    records = (
        adapter.proxy.wait_for_records(10)
        if kind == "proxy"
        else [convert_record(record) for record in adapter.records]
    )
    expected = [(round_count, 50 * round_count, "stop") for round_count in rounds]
    assert [(record["rounds"], record["output_tokens"], record["stop"]) for record in records] == expected


def convert_record(record):
    return {name: getattr(record, name) for name in record.__slots__}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("Say hel", "lo to all.", "Say hello to all."),
        ("It costs 10", "0 euros.", "It costs 100 euros."),
        ("Water the toma", "tomatoes.", "Water the tomatoes."),
        ("I saw a ", "apple.", "I saw a apple."),
        ("I saw a ", "a bird.", "I saw a bird."),
        ("One two ", " three.", "One two three."),
        ("def f():\n  ", "  pass", "def f():\n    pass"),
        ("A rule: ------", "------ and on.", "A rule: ------------ and on."),
        ("The first bed is dry, and the second", "", "The first bed is dry, and the second"),
        (
            "The first bed is dry, and the second bed is",
            "Sure, here is the rest:\n\nThe first bed is dry, and the second bed is wet.",
            "The first bed is dry, and the second bed is wet.",
        ),
    ],
)
def test_the_overlap_between_rounds_is_removed(server, create_adapter, first, second, expected):
    server.script.extend([ScriptedReply(first, "length"), second])
    assert create_adapter(on_length="continue").send_request("openai-chat", stream=True).text == expected


@for_each_api
@with_and_without_stream
def test_by_default_a_cut_reply_passes_and_is_recorded_as_length(server, create_adapter, api, stream):
    server.default = ScriptedReply("Half", "length")
    adapter = create_adapter()
    assert adapter.send_request(api, stream=stream) == SdkReply("Half", "length", [])
    assert (adapter.records[0].stop, len(server.calls)) == ("length", 1)


@for_each_api
@with_and_without_stream
def test_raising_attaches_the_partial_text(server, create_adapter, api, stream):
    server.script.extend([ScriptedReply("The first half", "length"), "All of it."])
    adapter = create_adapter(on_length={"extract": "raise"}, output="extract")
    with pytest.raises(ReplyCut) as raised:
        adapter.send_request(api, stream=stream)
    assert raised.value.text == "The first half"
    assert adapter.send_request(api, stream=stream) == SdkReply("All of it.", "stop", [])
    assert [(record.outcome, record.stop) for record in adapter.records] == [("error", "length"), ("answered", "stop")]


@for_each_api
@with_and_without_stream
def test_the_proxy_reports_reply_cut_in_the_providers_format(server, create_adapter, api, stream):
    server.default = ScriptedReply("The first half", "length")
    with pytest.raises(Exception, match="The reply was cut off") as raised:
        create_adapter("proxy", on_length="raise").send_request(api, stream=stream)
    if api in ("ollama", "bedrock-converse"):  # Their SDKs keep only the message of an error.
        return
    details = getattr(raised.value, "body", None) or raised.value.details
    assert details.get("error", details)["partial_text"] == "The first half"


@with_and_without_stream
def test_a_reply_that_is_not_cut_passes_byte_for_byte(server, create_adapter, stream):
    events = [b': hello\n\ndata: {"choices": [{"delta": {"content":"A"}}]}\r\n\r\n', b'data:{"choices": [{"finish_r']
    events += [b'eason": "stop"}]}\n\n', b"data: [DONE]\n\n"]
    body = events if stream else b'{"choices": [ {"finish_reason": "stop", "message": {"content": "A"}} ]}'
    server.default = RawResponse(200, body)
    request = {"model": "gpt-4o", "messages": build_long_chat(0), "stream": stream}
    reply = create_adapter("proxy", on_length="continue", stream_cap=50).proxy.send(request)
    assert reply.body == (b"".join(body) if stream else body)


@pytest.mark.parametrize(("model", "is_prefilled"), [("claude-sonnet-4-5", True), ("claude-sonnet-4-6", False)])
def test_a_prefill_is_used_only_where_it_is_supported(server, create_adapter, model, is_prefilled):
    server.script.extend([ScriptedReply("Beans.\n\n", "length"), "\n\nPeas." if is_prefilled else "Beans.\n\nPeas."])
    assert create_adapter(on_length="continue").send_request("anthropic", model=model).text == "Beans.\n\nPeas."
    turns = [(turn["role"], turn["content"]) for turn in server.calls[1].json["messages"]]
    assert turns[1] == ("assistant", "Beans.")
    assert [role for role, _ in turns[2:]] == ([] if is_prefilled else ["user"])


@pytest.mark.parametrize(("reasoning", "last_role"), [("", "assistant"), ("Hm.", "user")])
def test_llama_cpp_gets_a_prefill_unless_the_model_thinks(server, create_adapter, reasoning, last_role):
    def add_llama_cpp_header(scripted_reply):
        return lambda received: RawResponse(200, render_reply(scripted_reply, received).body, {"Server": "llama.cpp"})

    server.script.extend(
        map(
            add_llama_cpp_header,
            [ScriptedReply("Beans, then leeks,", "length", None, reasoning), ScriptedReply("Beans, then leeks, kale.")],
        )
    )
    assert create_adapter(on_length="continue").send_request("openai-chat").text == "Beans, then leeks, kale."
    assert server.calls[1].json["messages"][-1]["role"] == last_role


@pytest.mark.parametrize(
    "call", [{"function": 1.5}, {"function": None}, {"function": {"arguments": [[]]}}, {"index": {}}]
)
def test_a_malformed_round_is_an_upstream_error(server, create_adapter, call):
    choices = [{"delta": {"content": "Two.", "tool_calls": [{"index": 0} | call] * 2}}, {"finish_reason": "tool_calls"}]
    server.script.extend(
        [
            ScriptedReply("One. ", "length"),
            RawResponse(200, [f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices]),
        ]
    )
    with pytest.raises(WindowfitError, match="does not follow its format"):
        create_adapter(on_length="continue").send_request("openai-chat", stream=True)


@for_each_api
def test_a_continuation_has_the_task_the_openings_and_the_tail_within_the_budget(server, create_adapter, api):
    rng = random.Random(0)
    parts = [
        f"\n\n# Chapter {number}\n{generate_words(rng, 200).replace(chr(10), ' ')} end{number}" for number in range(8)
    ]
    server.script.extend([*(ScriptedReply(part, "length") for part in parts[:-1]), parts[-1]])
    adapter = create_adapter(on_length="continue", max_rounds=8, max_input=1500)
    assert adapter.send_request(api, build_long_chat(), limit=500).text == "".join(parts)
    assert all(count(received.json, api=api, model=adapter.records[0].model).upper <= 1500 for received in server.calls)
    last = server.calls[-1].body
    assert all(text in last for text in (b"Which bed needs water?", b"# Chapter 0", b"end6"))
    assert b"end2" not in last


@with_and_without_stream
@pytest.mark.parametrize(
    ("build_later_reply", "call_count", "cause"),
    [
        (lambda text, rng: ScriptedReply(generate_words(rng, 20), "length"), 3, "max_rounds"),
        (lambda text, rng: ScriptedReply(text[:400], "length"), 2, "repeat itself"),
        (
            lambda text, rng: ScriptedReply(" Then" + " water the beans and the peas," * 30, "length"),
            2,
            "repeat itself",
        ),
        (lambda text, rng: RawResponse(429, {"error": {"message": "Slow down."}}), 2, "429"),
    ],
)
def test_a_text_that_cannot_be_finished_ends_as_length(
    server, create_adapter, stream, build_later_reply, call_count, cause
):
    rng = random.Random(1)
    text = generate_words(rng)
    server.script.append(ScriptedReply(text, "length"))
    server.default = lambda received: build_later_reply(text, rng)
    adapter = create_adapter(on_length="continue", max_rounds=3)
    reply = adapter.send_request("anthropic", stream=stream)
    assert (reply.stop, reply.text.count(text[:100]), len(server.calls)) == ("length", 1, call_count)
    [record] = adapter.records
    assert (record.outcome, record.stop) == ("answered", "length")
    assert cause in record.notes[-1]


def test_a_continuation_that_ends_prematurely_is_an_error(server, create_adapter):
    server.script.extend(
        [ScriptedReply("Half", "length"), RawResponse(200, ['data: {"choices": [{"delta": {"content": "way"}}]}\n\n'])]
    )
    with pytest.raises(openai.APIError, match="no complete response"):
        create_adapter("proxy", on_length="continue").send_request("openai-chat", stream=True)


def test_max_cost_covers_every_round(server, create_adapter):
    rng = random.Random(2)
    server.default = lambda received: ScriptedReply(
        generate_words(rng, 30), "length", input_tokens=count(received.json).tokens, output_tokens=100
    )
    adapter = create_adapter(on_length="continue", max_rounds=50, max_cost="0.006")
    assert adapter.send_request("openai-chat").stop == "length"
    [record] = adapter.records
    assert Decimal("0.003") < record.cost <= Decimal("0.006")
    assert record.cost == (record.input_tokens * Decimal("2.5") + record.output_tokens * 10) / 10**6
    assert "max_cost" in record.notes[-1]


@for_each_api
@with_and_without_stream
def test_cut_json_is_retried_with_a_higher_limit(server, create_adapter, api, stream):
    server.script.extend(
        [ScriptedReply(BEDS_JSON[:12], "length", output_tokens=100), ScriptedReply(BEDS_JSON, output_tokens=150)]
    )
    adapter = create_adapter(on_length="continue")
    reply = adapter.send_request(api, stream=stream, reply_kind="json")
    assert (reply, reply.output_tokens) == (SdkReply(BEDS_JSON, "stop", []), 250)
    assert list(map(get_output_limit, server.calls)) == [100, 400]
    assert [(record.rounds, record.retries, record.stop, record.output_tokens) for record in adapter.records] == [
        (2, 1, "stop", 250)
    ]


@for_each_api
@with_and_without_stream
@pytest.mark.parametrize("text", ["", "I will water them."])
def test_a_cut_tool_call_never_reaches_the_client(server, create_adapter, api, stream, text):
    cut = ScriptedReply(text, "length", ("water", BEDS_JSON[:12]))
    server.script.extend([cut, ScriptedReply(text, tool_call=("water", BEDS_JSON))])
    adapter = create_adapter(on_length="continue")
    assert adapter.send_request(api, stream=stream, reply_kind="tools") == SdkReply(text, "stop", [BEDS_JSON])
    assert adapter.records[0].stop == "tool_call"
    expected_limit = 100 if api in ("gemini", "ollama") and text else 400  # These send no part of a call.
    assert get_output_limit(server.calls[1]) == expected_limit


@for_each_api
@with_and_without_stream
@pytest.mark.parametrize("reply_kind", ["json", "tools"])
def test_a_value_that_never_fits_the_output_max_fails(server, create_adapter, api, stream, reply_kind):
    server.default = (
        ScriptedReply(BEDS_JSON[:12], "length")
        if reply_kind == "json"
        else ScriptedReply("", "length", ("water", BEDS_JSON[:12]))
    )
    adapter = create_adapter(on_length="continue", sections={"output": Section(max=500)})
    with pytest.raises(ReplyCut, match="500 tokens is the most"):
        adapter.send_request(api, stream=stream, reply_kind=reply_kind)
    assert list(map(get_output_limit, server.calls)) == [100, 400, 500]
    assert (adapter.records[0].outcome, adapter.records[0].stop) == ("error", "length")


@for_each_api
@with_and_without_stream
@pytest.mark.parametrize("stop", ["length", "stop"])
def test_a_limit_spent_on_reasoning_is_a_length_failure(server, create_adapter, api, stream, stop):
    reasoning = ScriptedReply("", stop, reasoning="Let me think.", output_tokens=100)
    server.script.extend([reasoning, ScriptedReply("Bed two.", reasoning="Again."), reasoning])
    assert create_adapter(on_length="continue").send_request(api, stream=stream) == SdkReply("Bed two.", "stop", [])
    assert get_output_limit(server.calls[1]) == 400
    adapter = create_adapter()
    adapter.send_request(api, stream=stream)
    assert adapter.records[0].stop == "length"


@for_each_api
@pytest.mark.parametrize("kind", ["wrap", "async", "proxy"])
def test_a_capped_stream_ends_upstream_and_reads_as_length(server, create_adapter, api, kind):
    text = "water the beans " * 300
    server.default = ScriptedReply(text, delay_seconds=0.002)
    adapter = create_adapter(kind, stream_cap=30)
    reply = adapter.send_request(api, stream=True, limit=2000)
    assert (reply.stop, text.startswith(reply.text)) == ("length", True)
    assert 27 <= count(reply.text, model=server.calls[0].json.get("model", "gemini-2.5-flash")).tokens <= 31
    assert server.calls[0].disconnected.wait(10)
    record = adapter.proxy.wait_for_records()[0] if kind == "proxy" else convert_record(adapter.records[0])
    assert (record["outcome"], record["stop"], record["output_tokens"]) == ("answered", "length", None)
    assert 27 <= record["estimated_output"] <= 31


@pytest.mark.parametrize("chunk_length", [1, 5, 1000])
def test_a_server_that_ignores_the_limit_is_held_to_it_exactly(server, create_adapter, chunk_length):
    server.default = ScriptedReply(generate_words(random.Random(3), 1500), chunk_length=chunk_length)
    reply = create_adapter(stream_cap="limit").send_request("openai-chat", stream=True, limit=700)
    assert reply.stop == "length"
    assert 695 <= count(reply.text, model="gpt-4o").tokens <= 700


def test_a_cap_covers_all_the_rounds_of_a_stream(server, create_adapter):
    rng = random.Random(4)
    server.default = lambda received: ScriptedReply(generate_words(rng, 30), "length")
    reply = create_adapter(on_length="continue", max_rounds=20, stream_cap=150).send_request("openai-chat", stream=True)
    assert (reply.stop, 1 < len(server.calls) < 5) == ("length", True)
    assert 140 <= count(reply.text, model="gpt-4o").tokens <= 151


def test_a_stream_that_may_be_continued_is_forwarded_as_it_arrives(server, create_adapter):
    chunk_received = threading.Event()
    wait_results = []
    first = b'data: {"choices": [{"index": 0, "delta": {"content": "One"}}]}\n\n'
    server.default = RawResponse(
        200, [first, lambda: wait_results.append(chunk_received.wait(10)), b"data: [DONE]\n\n"]
    )
    connection = create_adapter("proxy", on_length="continue").proxy.open_connection()
    request = {"model": "gpt-4o", "messages": build_long_chat(0), "stream": True}
    connection.request("POST", "/v1/chat/completions", json.dumps(request))
    response = connection.getresponse()
    assert response.read(len(first)) == first
    chunk_received.set()
    assert (response.read(), wait_results) == (b"data: [DONE]\n\n", [True])
    connection.close()


@pytest.mark.parametrize(
    ("config", "parts"), [({}, ["One and ", "two."]), ({"responseMimeType": "text/x.enum"}, ["two."])]
)
def test_geminis_array_stream_stays_one_array(server, create_adapter, config, parts):
    server.script.extend([ScriptedReply("One and ", "length"), "two."])
    request = {"contents": [{"parts": [{"text": "Count."}]}], "generationConfig": {"maxOutputTokens": 9, **config}}
    path = "/v1beta/models/gemini-2.5-flash:streamGenerateContent"
    events = create_adapter("proxy", on_length="continue").proxy.send(request, path).json
    texts = [part["text"] for event in events for part in event["candidates"][0]["content"]["parts"]]
    assert (list(filter(None, texts)), events[-1]["candidates"][0]["finishReason"]) == (parts, "STOP")


def build_aws_stream(scripted_reply):
    """Return the events of `scripted_reply` as a Bedrock stream."""
    events = render_reply(scripted_reply, RecordedRequest("POST", "", {}, b'{"stream": true}', "anthropic")).body
    frames = [encode_chunk_frame(event.partition("data: ")[2]) for event in events]
    return RawResponse(200, frames, {"Content-Type": "application/vnd.amazon.eventstream"})


def test_a_bedrock_stream_is_continued_in_its_binary_frames(server):
    rounds = iter([ScriptedReply("The first bed ", "length"), ScriptedReply("first bed is dry.")])
    model = "anthropic.claude-sonnet-4-6"
    server.routes[f"/model/{model}/invoke-with-response-stream"] = lambda received: build_aws_stream(next(rounds))
    keys = {"aws_access_key": "made-up", "aws_secret_key": "made-up", "aws_region": "us-east-1"}
    client = wrap(anthropic.AnthropicBedrock(base_url=server.url, **keys), Budget(on_length="continue"))
    with client.messages.stream(model=model, max_tokens=9, messages=build_long_chat(0)) as stream:
        message = stream.get_final_message()
    assert (message.content[0].text, message.stop_reason) == ("The first bed is dry.", "end_turn")


def test_a_damaged_bedrock_frame_is_passed_on(server):
    payload = b'{"bytes": "A"}'
    frame = struct.pack(">III", 16 + len(payload), 0, 0) + payload + bytes(4)
    path = "/model/anthropic.claude-sonnet-4-6/invoke-with-response-stream"
    server.routes[path] = RawResponse(200, [frame], {"Content-Type": "application/vnd.amazon.eventstream"})
    request = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 9, "messages": build_long_chat(0)}
    with wrap(httpx2.Client()) as client, client.stream("POST", server.url + path, json=request) as response:
        chunks = response.iter_bytes()
        assert next(chunks) == frame
        with pytest.raises(ConnectionError, match="before it was complete"):
            next(chunks)
