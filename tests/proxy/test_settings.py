"""The settings file, tenants, and the `windowfit` field of a body."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner
from proxies import build_long_chat

from windowfit import cache, count
from windowfit.cli import main

LONG_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}
BOOK_PATH = Path(__file__).parents[2] / "examples" / "saltmere.json"


def build_request(question, **field):
    return {"model": "gpt-4o", "messages": [{"role": "user", "content": question}], "windowfit": field}


def test_the_field_supplies_fit_options_and_is_not_forwarded(proxy, server):
    documents = [{"id": "refunds", "text": "Refunds take five days."}]
    field = {"documents": documents, "facts": ["The plan is Pro."], "tier": "classify", "tags": {"task": "support"}}
    assert proxy.send(build_request("How long do refunds take?", **field)).status == 200
    proxy.send(build_request("Hello"))
    extended, plain = server.calls
    assert b"Refunds take five days." in extended.body
    assert b"The plan is Pro." in extended.body
    assert extended.json.get("max_completion_tokens", extended.json.get("max_tokens")) == 64
    assert "windowfit" not in extended.json
    assert plain.json.keys() == {"model", "messages"}
    assert proxy.wait_for_records()[0]["tags"] == {"task": "support"}


@pytest.mark.parametrize(
    ("config", "client_budget", "expected"),
    [
        ("max_input = 1500", {"max_input": 900}, 900),
        ("max_input = 1500", {"max_input": 9000}, 1500),
        ("max_input = 1500", {"max_input": None}, 1500),
        ("window = 3000", {"window": 9000, "margin": 0}, 1800),
        ("window = 3000", {"window": 2500, "margin": 500}, 1000),
        ("max_input = 900\n[models.'gpt*']\nmax_input = 2000", {"max_input": 1200}, 1200),
        ("max_input = 2000\n[models.'gpt*']\nmax_input = 900", {"max_input": 1200}, 900),
        ("max_cost = 0.015\nprices = [10, 1]", {"max_cost": 5}, 1400),
    ],
)
def test_the_tighter_budget_applies(start_proxy, server, config, client_budget, expected):
    proxy = start_proxy(config)
    assert proxy.send(LONG_REQUEST | {"windowfit": {"budget": client_budget}}).status == 200
    assert count(server.calls[0].json).tokens <= proxy.wait_for_records()[0]["input_budget"] == expected


def test_a_sections_max_can_only_be_lowered(start_proxy):
    proxy = start_proxy("[sections.history]\nmax = 1500")
    for max_tokens in (500, 9000):
        proxy.send(LONG_REQUEST | {"windowfit": {"budget": {"sections": {"history": {"max": max_tokens}}}}})
    lower, higher = (record["sections"]["history"] for record in proxy.wait_for_records(2))
    assert lower <= 500 < higher <= 1500


def test_a_field_that_could_loosen_the_budget_or_name_a_file_or_host_is_rejected(start_proxy, server):
    proxy = start_proxy("max_input = 1500\noverflow = 'refuse'\n[sections.history]\nmax = 1500")
    cases = [
        ({"budget": {"tokenizer": str(BOOK_PATH.parent)}}, "Only the server sets tokenizer"),
        ({"budget": {"Prices": [0, 0]}}, "Only the server sets prices"),
        ({"budget": {"models": {"gpt-4o": {"max_input": 9000}}}}, "Only the server sets models"),
        ({"budget": {"fallback_models": ["o1-pro"]}}, "Only the server sets fallback_models"),
        ({"budget": {"window": 10**6}}, "Set max_input"),
        ({"budget": {"overflow": "stages"}}, "can only be the server's"),
        ({"budget": {"on_length": "continue"}}, "can only be the server's"),
        ({"budget": {"sections": {"history": {"max": 1.0}}}}, "as tokens"),
        ({"budget": {"sections": {"output": {"min": 9000}}}}, "Only the server sets `min`"),
        ({"budget": {"max_input": "many"}}, "windowfit.budget.max_input must be"),
        ({"lore": {"books": [str(BOOK_PATH)]}}, "no lorebook called"),
        ({"upstream": server.url}, "windowfit.upstream is unknown"),
        ({"models": ["o1-pro"]}, "windowfit.models is unknown"),
        ({"summarize": "o1-pro"}, "windowfit.summarize is unknown"),
        ({"tenant": "acme"}, "windowfit.tenant is unknown"),
        ({"document": []}, "Did you mean 'documents'"),
        ({"documents": str(BOOK_PATH)}, "must be a list"),
        ({"tags": {"task": "a" * 500}}, "tags must be"),
    ]
    for field, message in cases:
        response = proxy.send(build_request("Hello", **field))
        assert (response.status, message in response.json["error"]["message"]) == (400, True), response.body
    assert server.calls == []
    assert {record["tenant"] for record in proxy.wait_for_records(len(cases))} == {proxy.store.get_tenant_id("made-up")}


def test_malformed_values_in_the_field_never_cause_a_server_error(start_proxy, tmp_path):
    shutil.copy(BOOK_PATH, tmp_path)
    proxy = start_proxy("[serve.lorebooks]\ntown = 'saltmere.json'\n[serve.lore]\nbooks = ['town']")
    values = [1, -1, 1e99, True, "", "\ud83d", [None], [[1]], [{}], ["x"], {"a": {"b": []}}]
    keys = ("documents", "examples", "facts", "keep", "lore", "tier", "tags", "budget")
    lore_keys = ("books", "location", "user", "variables", "macros", "seed", "chat_budget")
    budget_keys = ("sections", "cut_order", "max_cost", "on_length", "output")
    for value in values:
        fields = [{key: value} for key in keys]
        fields += [{"lore": {key: value}} for key in lore_keys]
        fields += [{"budget": {key: value}} for key in budget_keys]
        for field in fields:
            assert proxy.send(build_request("Hello", **field)).status in (200, 400), field


def test_lorebooks_are_selected_by_their_configured_names(start_proxy, server, tmp_path):
    shutil.copy(BOOK_PATH, tmp_path)
    proxy = start_proxy("[serve.lorebooks]\ntown = 'saltmere.json'")
    proxy.send(build_request("Tell me of the lighthouse."))
    proxy.send(build_request("Tell me of the lighthouse.", lore={"books": ["town"], "user": "Mika"}))
    assert [b"dark for nine nights" in request.body for request in server.calls] == [False, True]


def test_the_servers_lore_budget_cannot_be_raised(start_proxy, server, tmp_path):
    shutil.copy(BOOK_PATH, tmp_path)
    proxy = start_proxy("[serve.lorebooks]\ntown = 'saltmere.json'\n[serve.lore]\nbooks = ['town']\nchat_budget = 5")
    for chat_budget in (0, 9000):
        assert proxy.send(build_request("Tell me of the lighthouse.", lore={"chat_budget": chat_budget})).status == 200
        assert b"dark for nine nights" not in server.calls[-1].body


def test_a_tenant_is_the_header_or_else_a_hash_of_every_key(start_proxy):
    proxy = start_proxy(
        "max_input = 2000\n[models.gpt-4o]\nmax_input = 1800\n"
        "[serve]\ntenant_header = 'X-Tenant'\n[serve.tenants.acme]\nmax_input = 900"
    )
    for headers in ({"X-Tenant": "acme"}, {"X-Tenant": "bolt"}, {}, {}, {"api-key": "mine"}):
        proxy.send(LONG_REQUEST, headers=headers)
    stored_records = proxy.wait_for_records(5)
    acme, bolt, key_hash, repeated_hash, other_hash = (record["tenant"] for record in stored_records)
    assert (acme, bolt, key_hash) == ("acme", "bolt", repeated_hash)
    assert key_hash != other_hash
    assert "made-up" not in key_hash
    assert [record["input_budget"] for record in stored_records] == [900, 1800, 1800, 1800, 1800]
    assert proxy.send(LONG_REQUEST, headers={"X-Tenant": "a" * 65}).status == 400


def test_a_summary_is_made_once_for_each_tenant_and_reaches_no_other(start_proxy, server):
    proxy = start_proxy("max_input = 2500\n[serve]\nsummary_model = 'gpt-4o-mini'")

    def summarize_for_key(request):
        key = request.headers["authorization"].removeprefix("Bearer ")
        return f"The gardener of {key} listed the beds."

    server.default = summarize_for_key
    was_summarized = []
    for key in ("north", "north", "south"):
        server.calls.clear()
        proxy.send(LONG_REQUEST, headers={"Authorization": f"Bearer {key}"})
        assert f"gardener of {key}".encode() in server.calls[-1].body
        was_summarized.append(any(request.json["model"] == "gpt-4o-mini" for request in server.calls))
    assert was_summarized == [True, False, True]


@pytest.fixture
def restore_cache_limit():
    max_bytes = cache.get_max_bytes()
    yield
    cache.set_max_bytes(max_bytes)


@pytest.mark.usefixtures("restore_cache_limit")
@pytest.mark.parametrize("cache_bytes", [0, 100_000])
def test_cache_bytes_limits_the_cache_of_the_process(start_proxy, server, cache_bytes):
    proxy = start_proxy(f"max_input = 1500\n[serve]\ncache_bytes = {cache_bytes}")
    assert cache.get_max_bytes() == cache_bytes
    assert proxy.send(LONG_REQUEST).status == 200
    assert cache.get_used_bytes() <= cache_bytes
    assert count(server.calls[0].json).tokens <= 1500


@pytest.mark.usefixtures("restore_cache_limit")
def test_without_cache_bytes_the_limit_is_unchanged(start_proxy):
    cache.set_max_bytes(123_456)
    start_proxy()
    assert cache.get_max_bytes() == 123_456


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        ([], "", "--upstream"),
        (["--upstream", "localhost:8080"], "", "http://"),
        (["--upstream", "http://127.0.0.1:9/v1"], "", "Use http://127.0.0.1:9, and end the clients' base URL with /v1"),
        (["--upstream", "http://me:secret@127.0.0.1:9"], "", "cannot contain a password"),
        ([], "[serve]\nupstrem = 'x'", "Did you mean 'upstream'"),
        ([], "[serve]\nport = 'x'", "serve.port must be"),
        ([], "[serve]\ncache_bytes = -1", "serve.cache_bytes must be an integer from 0"),
        ([], "[serve]\ntenant_header = 'X-Api-Key'", "names a credential"),
        ([], "[serve.tenants.acme]\nmax_input = 0", 'serve.tenants."acme".max_input must be'),
        ([], "[serve.lorebooks]\ntown = 'none.json'", "none.json"),
        (["--upstream", "http://127.0.0.1:9"], "[serve.lore]\nbooks = ['town']", "no lorebook called 'town'"),
    ],
)
def test_an_invalid_setting_fails_at_startup(tmp_path, monkeypatch, options, config, message):
    monkeypatch.chdir(tmp_path)
    Path("windowfit.toml").write_text(config)
    result = CliRunner().invoke(main, ["serve", *options])
    assert result.exit_code in (2, 4)
    assert message in result.stderr
    assert "secret" not in result.stderr
