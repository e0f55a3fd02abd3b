import pickle
from decimal import Decimal

import pytest
from conversations import APIS, build_chat_turns, build_request_body, generate_prose

from windowfit import Budget, fit

PRICES = {"input": 10, "output": 50, "cached_input": 1, "cache_write": 12}
MILLION = Decimal(1_000_000)


def build_chat(api, **fields):
    return build_request_body(api, build_chat_turns(80), **fields)


@pytest.mark.parametrize("api", APIS)
def test_the_stable_prefix_has_the_cached_price(api):
    fields = {"cache_control": {"type": "ephemeral"}} if api == "anthropic" else {}
    body = build_chat(api, **fields)
    if api == "bedrock-converse":
        body["messages"][-1]["content"].append({"cachePoint": {"type": "default"}})
    report = fit(body, Budget(max_input=6000, prices=PRICES), api=api).report
    assert 1 < report.expected_cost * MILLION / report.input_tokens < 4
    assert 1 < report.uncut_cost * MILLION / sum(report.before.values()) < 1.5
    assert Decimal(report.to_dict()["uncut_cost"]) == pickle.loads(pickle.dumps(report)).uncut_cost
    assert f"expected input cost {report.expected_cost:.4f} USD, uncut {report.uncut_cost:.4f}" in str(report)


def test_claude_caches_nothing_without_a_breakpoint():
    report = fit(build_chat("anthropic"), Budget(max_input=6000, prices=PRICES)).report
    assert report.expected_cost == report.input_tokens * 10 / MILLION
    assert report.uncut_cost == sum(report.before.values()) * 10 / MILLION


def test_a_cut_that_moves_on_every_turn_can_cost_more_than_no_cut():
    report = fit(build_chat("openai-chat"), Budget(max_input=6000, cache=False, prices=PRICES)).report
    assert report.expected_cost > report.uncut_cost


def test_documents_on_a_first_turn_have_the_full_price():
    request = build_request_body("openai-chat", build_chat_turns(0))
    documents = [generate_prose(200, seed) for seed in range(30)]
    report = fit(request, Budget(max_input=2000, prices=PRICES), documents=documents).report
    assert report.uncut_cost == sum(report.before.values()) * 10 / MILLION


def test_the_costs_are_equal_without_a_cut_and_unknown_without_prices():
    report = fit(build_chat("openai-chat")).report
    assert report.expected_cost == report.uncut_cost > 0
    report = fit(build_chat("openai-chat") | {"model": "local"}, Budget(window=4000)).report
    assert report.expected_cost is report.uncut_cost is None
