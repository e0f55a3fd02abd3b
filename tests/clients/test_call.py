"""The options and reports of `call`, the store, and monitoring."""

import asyncio
import gc
from contextlib import closing
from pathlib import Path

import openai
import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY
from proxies import build_long_chat, run_proxy_thread, wait_for_records
from upstream import ScriptedReply

from windowfit import Budget, Document, DoesNotFit, call, lore, wrap
from windowfit.calls import HttpRequest
from windowfit.cli.http_transport import UrllibTransport
from windowfit.errors import InvalidSetting
from windowfit.proxy import ProxySettings
from windowfit.store import Store

BUDGET = Budget(max_input=1500)
LONG_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}


def build_request(question):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}


def test_options_apply_to_each_request_in_the_block_and_none_after_it(server, openai_client):
    completions = wrap(openai_client, tags={"app": "shop"}).chat.completions
    documents = (Document(text, id="refunds") for text in ["Refunds take five days."])
    with call(documents=documents, tags={"task": "support"}) as outer:
        completions.create(**build_request("How long do refunds take?"))
        with call(facts=["The plan is Pro."], tier="classify", tenant="acme") as inner:
            completions.create(**build_request("And my refund?"))
    completions.create(**build_request("Hello"))
    assert [(b"five days" in request.body, b"is Pro" in request.body) for request in server.calls] == [
        (True, False),
        (True, True),
        (False, False),
    ]
    assert (inner.report.output_limit, inner.record.tenant) == (64, "acme")
    assert inner.record.tags == {"app": "shop", "task": "support"}
    assert outer.id == inner.id


def test_lore_is_added_to_the_request(server, openai_client):
    book = lore.load(Path(__file__).parents[2] / "examples" / "saltmere.json")
    with call(lore=lore.Lore([book])) as scope:
        wrap(openai_client).chat.completions.create(**build_request("Tell me of the lighthouse."))
    assert b"dark for nine nights" in server.calls[0].body
    assert "lighthouse" in [entry.id for entry in scope.fitted.lore.included]


def test_an_invalid_argument_raises_on_entering_the_block():
    with pytest.raises(InvalidSetting, match="output must be a whole number"), call(tier=0):
        pass


def test_an_undefined_tier_raises_before_a_request_is_sent(server, openai_client):
    with call(tier="clasify"), pytest.raises(InvalidSetting, match="Did you mean 'classify'"):
        wrap(openai_client, BUDGET).chat.completions.create(**LONG_REQUEST)
    assert not server.calls


def test_tasks_do_not_share_their_options(server):
    names = ["Ada", "Bram", "Cleo"]

    async def send_request(client, name):
        with call(facts=[f"The customer is {name}."], tags={"customer": name}) as scope:
            await asyncio.sleep(0)
            await client.chat.completions.create(**build_request("Who am I?"), user=name)
        return scope.record.tags["customer"]

    async def send_concurrently():
        async with wrap(openai.AsyncOpenAI()) as client:
            return await asyncio.gather(*(send_request(client, name) for name in names))

    assert asyncio.run(send_concurrently()) == names
    for request in server.calls:
        assert [name for name in names if f"is {name}".encode() in request.body] == [request.json["user"]]


def test_a_ranker_may_use_the_wrapped_client(server, openai_client):
    client = wrap(openai_client, Budget(max_input=300))

    def score_texts(question, texts):
        client.chat.completions.create(**build_request("Rank these."))
        return range(len(texts))

    with call(
        documents=[message["content"] for message in build_long_chat(8)], rank={"documents": score_texts}
    ) as scope:
        client.chat.completions.create(**build_request("Where are the leeks?"))
    assert server.calls[0].json == build_request("Rank these.")
    assert scope.report.sections["documents"] > 0


def test_a_summary_model_is_called_through_the_same_client(server, anthropic_client):
    server.default = lambda request: "The gardener listed the beds." if "haiku" in request.json["model"] else "OK."
    client = wrap(anthropic_client, Budget(max_input=2500), summarize="claude-haiku-4-5")
    with client.messages.stream(model="claude-sonnet-4-6", max_tokens=100, messages=build_long_chat()) as stream:
        assert stream.get_final_text() == "OK."
    assert b"The gardener listed the beds." in server.calls[-1].body


def test_a_stream_that_is_closed_dropped_or_cancelled_ends_upstream_and_is_recorded(server, openai_client, tmp_path):
    server.default = ScriptedReply("word " * 5000, delay_seconds=0.01)
    with Store(tmp_path / "calls.db") as store:
        completions = wrap(openai_client, store=store).chat.completions
        completions.create(**build_request("Go on."), stream=True).close()
        next(completions.create(**build_request("Go on."), stream=True))
        gc.collect()

        async def cancel_stream(client):
            async with await client.chat.completions.create(**build_request("Go on."), stream=True) as stream:
                async for _ in stream:
                    asyncio.current_task().cancel()

        async_client = wrap(openai.AsyncOpenAI(), store=store)
        with asyncio.Runner() as runner:
            with pytest.raises(asyncio.CancelledError):
                runner.run(cancel_stream(async_client))
            assert [request.disconnected.wait(10) for request in server.calls] == [True] * 3
            runner.run(async_client.close())
        assert [record["outcome"] for record in wait_for_records(store, 3)] == ["cancelled"] * 3


def test_no_file_is_written_unless_a_store_is_configured(openai_client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wrap(openai_client).chat.completions.create(**build_request("Hello"))
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("WINDOWFIT_STORE", str(tmp_path / "calls.db"))
    with call() as scope:
        wrap(openai_client).chat.completions.create(**build_request("Hello"))
    with Store() as store:
        assert [record["id"] for record in wait_for_records(store)] == [scope.id]


def test_metrics_go_to_the_default_registry(openai_client):
    for _ in range(2):
        wrap(openai_client, BUDGET, metrics=True).chat.completions.create(**LONG_REQUEST | {"model": "counted"})
    assert REGISTRY.get_sample_value("windowfit_cut_calls_total", {"model": "counted", "section": "history"}) == 2


def test_wrap_and_the_proxy_write_a_child_of_the_callers_span(server, openai_client, tmp_path, monkeypatch):
    exporter = InMemorySpanExporter()
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # The public setter works only once in a process.
    server.default = ScriptedReply(input_tokens=1200, output_tokens=7, cached_tokens=1024, stop="length")
    client = wrap(openai_client, BUDGET)
    with provider.get_tracer("app").start_as_current_span("turn") as turn_span:
        stream = client.chat.completions.create(**LONG_REQUEST, stream=True, stream_options={"include_usage": True})
    list(stream)
    parent = turn_span.get_span_context()
    with run_proxy_thread(
        ProxySettings(upstream=server.url, budget=BUDGET, port=0, store=str(tmp_path / "calls.db"))
    ) as proxy:
        proxy.send(LONG_REQUEST, headers={"traceparent": f"00-{parent.trace_id:032x}-{parent.span_id:016x}-01"})
    with pytest.raises(DoesNotFit):
        client.chat.completions.create(**build_request("water the beans " * 2000))

    _, wrap_span, proxy_span, refused_span = exporter.get_finished_spans()
    for span in (wrap_span, proxy_span):
        assert (span.name, span.kind, span.parent.span_id) == ("chat gpt-4o", trace.SpanKind.CLIENT, parent.span_id)
        usage = [span.attributes[f"gen_ai.usage.{kind}_tokens"] for kind in ("input", "output", "cache_read.input")]
        assert usage == [1200, 7, 1024]
        assert span.attributes["gen_ai.usage.cache_write.input_tokens"] == 0
        assert span.attributes["gen_ai.provider.name"] == "openai"
        assert span.attributes["gen_ai.response.finish_reasons"] == ("length",)
        assert "Which bed" not in span.to_json()
    assert (refused_span.attributes["error.type"], refused_span.status.is_ok) == ("refused", False)

    client.chat.completions.create(**LONG_REQUEST | {"model": "anthropic.claude-haiku-4-5-20251001-v1:0"})
    assert exporter.get_finished_spans()[-1].attributes["gen_ai.provider.name"] == "aws.bedrock"


def test_the_urllib_transport_returns_an_error_status_as_a_response(server):
    with closing(UrllibTransport(server.url).send(HttpRequest("GET", "/none", {"x-api-key": "k"}))) as response:
        assert (response.status, server.other_requests[0].headers["x-api-key"]) == (404, "k")
        assert b"No such path" in b"".join(iter(response.read, b""))
