"""The state that one call saves for the next, and the contents of its record."""

import json
from decimal import Decimal

import pytest
from calls.sdks import MODELS, RecordingStore
from proxies import build_long_chat
from upstream import APIS, RawResponse, ScriptedReply

from windowfit import call, lore

CHAT = "openai-chat"
SUMMARY = "The gardener listed the beds."


def reply_or_summarize(received):
    is_summary = b"Summarize the conversation" in received.body
    return ScriptedReply(SUMMARY, output_tokens=7) if is_summary else ScriptedReply(output_tokens=3)


def get_summary_requests(server):
    return [received for received in server.calls if b"Summarize the conversation" in received.body]


def append_turn(chat, question="And then?"):
    return [*chat, {"role": "assistant", "content": "OK."}, {"role": "user", "content": question}]


@pytest.mark.parametrize("api", APIS)
def test_a_summary_is_paid_for_once_and_belongs_to_its_tenant(server, create_adapter, api):
    server.default = reply_or_summarize
    store = RecordingStore()
    for tenant, chat in [
        ("acme", build_long_chat()),
        ("acme", append_turn(build_long_chat())),
        ("other", append_turn(build_long_chat())),
    ]:
        options = {"store": store, "tenant": tenant, "summarize": MODELS[api]}
        create_adapter(options=options, max_input=2500).send_request(api, chat, stream=True)
        assert SUMMARY.encode() in server.calls[-1].body
    # The catalogue lacks Ollama's model, so `max_input` also limits the summariser, which then needs two requests.
    summarized_call = (3, 17) if api == "ollama" else (2, 10)
    assert [(record.rounds, record.output_tokens) for record in store.records] == [
        summarized_call,
        (1, 3),
        summarized_call,
    ]
    assert not any(
        received.json.get("stream") or "stream" in received.target for received in get_summary_requests(server)
    )


def test_a_failed_summary_falls_back_to_the_digest(server, create_adapter):
    server.script.append(RawResponse(500, {"error": {"message": "Down."}}))
    adapter = create_adapter(options={"summarize": "gpt-4o-mini"}, max_input=2500)
    assert adapter.send_request(CHAT, build_long_chat()).text == "OK."
    assert "(500)" in " ".join(adapter.records[0].notes)


def test_the_callers_own_summariser_counts_toward_the_cost(server, create_adapter):
    server.default = ScriptedReply(input_tokens=2000, output_tokens=0)
    adapter = create_adapter(options={"summarize": lambda prompt: SUMMARY}, max_input=2500)
    adapter.send_request(CHAT, build_long_chat())
    assert Decimal("0.005") + Decimal("0.004") < adapter.records[0].cost < Decimal("0.02")


def test_a_failing_state_store_does_not_fail_the_call(server, create_adapter):
    def raise_os_error(*_):
        raise OSError

    server.default = reply_or_summarize
    store = RecordingStore()
    store.load = store.save = store.record = raise_os_error
    with call() as current:
        assert (
            create_adapter(options={"store": store, "summarize": "gpt-4o"}, max_input=2500)
            .send_request(CHAT, build_long_chat())
            .text
            == "OK."
        )
    assert "could not be saved" in " ".join(current.record.notes)


def test_lore_timers_step_once_for_each_reply_however_often_it_is_regenerated(server, create_adapter):
    book = lore.load({"entries": {"0": {"uid": 0, "key": ["owl"], "content": "Owls nest here.", "cooldown": 1}}})
    adapter = create_adapter(options={"lore": lore.Lore([book])})
    first = [{"role": "user", "content": "An owl!"}]
    second = append_turn(first, "The owl again.")
    for chat in (first, first, second, second, append_turn(second, "Still an owl.")):
        adapter.send_request(CHAT, chat)
    assert [b"Owls nest" in received.body for received in server.calls] == [True, True, False, False, True]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [False, True])
def test_a_record_has_usage_and_no_text(server, create_adapter, api, stream):
    server.default = ScriptedReply("Bed two.", input_tokens=1400, output_tokens=20, cached_tokens=1024)
    adapter = create_adapter(max_input=1500, prices={"input": 2, "output": 10, "cached_input": 1})
    adapter.send_request(api, build_long_chat(), stream=stream)
    [record] = adapter.records
    assert (record.api, record.model, record.streamed, record.status) == (api, MODELS[api], stream, 200)
    cached_tokens = 0 if api == "ollama" else 1024  # Ollama does not report them.
    assert (record.input_tokens, record.cached_tokens, record.output_tokens) == (1400, cached_tokens, 20)
    assert record.cost == Decimal((1400 - cached_tokens) * 2 + cached_tokens + 200) / 10**6
    assert record.served_model == {"gemini": "scripted", "bedrock-converse": None}.get(api, MODELS[api])
    assert (record.first_token is not None) == stream
    assert record.cuts[0].section == "history"
    assert not any(text in repr(record) for text in ("Row", "Bed two", "Which bed"))


def test_a_stream_without_a_stop_reason_is_an_error(server, create_adapter):
    server.default = RawResponse(200, [f"data: {json.dumps({'choices': [{'delta': {'content': 'One two'}}]})}\n\n"])
    proxy = create_adapter("proxy").proxy
    proxy.send({"model": "gpt-4o", "messages": build_long_chat(0), "stream": True})
    [record] = proxy.wait_for_records()
    assert (record["outcome"], record["stop"], record["output_tokens"], record["estimated_output"]) == (
        "error",
        None,
        None,
        2,
    )
