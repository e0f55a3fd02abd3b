from decimal import Decimal

import pytest
from conversations import build_chat_turns, build_request_body
from upstream import RawResponse, ScriptedReply

from windowfit import count

PRICES = {"input": 10, "output": 50, "cached_input": 1}
REQUEST = build_request_body("openai-chat", build_chat_turns(80))


def test_a_server_that_never_reports_cached_tokens_saves_the_omitted_input(server, create_adapter):
    server.default = lambda received: ScriptedReply(input_tokens=count(received.json).tokens)
    adapter = create_adapter(max_input=6000, prices=PRICES)
    adapter.send_request("openai-chat", REQUEST["messages"])
    (record,) = adapter.records
    assert record.uncut_cost - record.cost == Decimal(count(REQUEST).tokens - record.input_tokens) * 10 / 1_000_000
    assert record.expected_cost == record.cost


@pytest.mark.parametrize(
    ("ttl", "speed", "write_price"), [("5m", "standard", 20), ("1h", "standard", 40), ("1h", "fast", 80)]
)
def test_uncut_cache_writes_have_the_billed_ttl_and_service_tier(server, create_adapter, ttl, speed, write_price):
    usage = {"input_tokens": 0, "cache_creation_input_tokens": 3000, "output_tokens": 0, "speed": speed}
    server.default = RawResponse(200, {"content": [], "stop_reason": "end_turn", "usage": usage})
    adapter = create_adapter(max_input=3000, prices={"input": 10, "output": 50, "cache_write": 20})
    messages = [{"role": "user", "content": turn["content"]} for turn in REQUEST["messages"]]
    adapter.send_request("anthropic", messages, extra_body={"cache_control": {"type": "ephemeral", "ttl": ttl}})
    (record,) = adapter.records
    uncut_tokens = 3000 + count({"model": record.model, "messages": messages}).tokens - record.estimated_input
    assert record.cost * 1_000_000 == 3000 * write_price
    assert float(record.uncut_cost) * 1_000_000 == pytest.approx(uncut_tokens * write_price, rel=0.01)


def test_a_cut_that_misses_the_cache_has_a_negative_saving(server, create_adapter):
    server.script.append(ScriptedReply(input_tokens=2000, cached_tokens=1024))
    server.default = lambda received: ScriptedReply(input_tokens=count(received.json).tokens)
    adapter = create_adapter(max_input=6000, prices=PRICES)
    adapter.send_request("openai-chat", REQUEST["messages"][:1])
    adapter.send_request("openai-chat", REQUEST["messages"])
    _, record = adapter.records
    cached_cost = Decimal(count(REQUEST).tokens + 50 * record.output_tokens) / 1_000_000
    assert cached_cost < record.uncut_cost < cached_cost * Decimal("1.2")
    assert record.expected_cost < record.uncut_cost < record.cost


def test_without_a_cached_price_the_saving_is_the_omitted_input(server, create_adapter):
    server.default = lambda received: ScriptedReply(input_tokens=count(received.json).tokens)
    adapter = create_adapter(max_input=6000, prices=(10, 50))
    adapter.send_request("openai-chat", REQUEST["messages"])
    (record,) = adapter.records
    assert record.uncut_cost - record.cost == Decimal(count(REQUEST).tokens - record.input_tokens) * 10 / 1_000_000
    assert record.expected_cost == record.cost


def test_a_call_without_cuts_saves_nothing(create_adapter):
    adapter = create_adapter()
    adapter.send_request("openai-chat", REQUEST["messages"])
    (record,) = adapter.records
    assert record.uncut_cost == record.expected_cost == record.cost > 0
