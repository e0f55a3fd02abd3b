"""The settings of quotas, `windowfit quotas`, and webhooks."""

import json
import pickle
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from click.testing import CliRunner
from proxies import run_proxy_thread
from upstream import RawResponse

from windowfit import Budget, InvalidSetting, Quota, insight
from windowfit.calls.quota_store import QuotaCounter
from windowfit.calls.record import Record
from windowfit.cli import main
from windowfit.proxy import ProxySettings
from windowfit.store import notifications

QUOTA_TABLE = '[[quotas]]\nscope = "tenant"\nperiod = "month"\nmax_cost = 50\n'
QUOTA = Quota(scope="tenant", period="month", max_cost=50)
HOOK_PATH = "/hook/secret-token"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WINDOWFIT_STORE", "WINDOWFIT_CONFIG"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def rules(server):
    server.routes[HOOK_PATH] = RawResponse(200, b"ok")
    return insight.Rules(webhook=server.url + HOOK_PATH)


def add_usage(store, quota, scope_value, amount, when=None):
    counter = QuotaCounter(quota, scope_value, quota.get_period(when or datetime.now(UTC)).end)
    store.quota_counters.add_usage({counter: quota.encode_amount(amount)})
    store.quota_counters.flush_changes()


def read_messages(server):
    return [request.json["text"] for request in server.other_requests if request.target == HOOK_PATH]


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(main, command_line.split())
    assert result.exit_code == exit_code, result.output
    return result.output


def test_settings_file_is_normalized():
    Path("a.toml").write_text('\ufeff[[Quotas]]\r\nScope = "Tag: Team"\r\nperiod = "Day"\r\nmax-cost = 0.1\r\n')
    budget = Budget.load("a.toml")
    assert budget.quotas == (Quota(scope="tag:Team", period="day", max_cost=Decimal("0.1")),)
    assert pickle.loads(pickle.dumps(budget)) == budget


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[quotas]\nperiod = 'day'", r"start each with \[\[quotas\]\]"),
        ("[[quotas]]\nmax_cost = 1", r"quotas\[0\].period is missing"),
        ("[[quotas]]\nperiod = 'week'\nmax_cost = 1", "period cannot be 'week'"),
        ("[[quotas]]\nperiod = 'day'", "max_cost or max_tokens must be set"),
        ("[[quotas]]\nperiod = 'day'\nmax_tokens = 1.5", "max_tokens must be an integer"),
        ("[[quotas]]\nperiod = 'day'\nmax_cost = nan", "amount of money"),
        ("[[quotas]]\nperiod = 'day'\nmax_cost = 1\nscope = 'tag:'", "scope cannot be"),
        (QUOTA_TABLE + "max_tokens = 5", "not both"),
        (QUOTA_TABLE + "thresholds = [80]", "fraction above 0"),
        (QUOTA_TABLE + "step_down = {at = 0.5}", "needs max_input, model or both"),
        (QUOTA_TABLE + "limits = {north = -1}", 'limits."north" must be'),
        (QUOTA_TABLE * 2, "of an earlier quota"),
        ("[models.x]\nquotas = []", "quotas is unknown"),
        ("[serve.tenants.x]\nquotas = []", "quotas is unknown"),
        ("[serve]\nmode = 'shadow'\n" + QUOTA_TABLE, "enforces no quota"),
        ("[alerts]\nwebhook = 'file:///secret-token'", "webhook must be an http"),
    ],
)
def test_invalid_settings_are_rejected(text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(InvalidSetting, match=message) as exception_info:
        ProxySettings.load("a.toml", Budget.load("a.toml"), upstream="http://127.0.0.1")
    assert "secret-token" not in str(exception_info.value)


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        ("hour", "2028-02-29T23", "2028-03-01"),
        ("day", "2028-02-29", "2028-03-01"),
        ("month", "2028-02-01", "2028-03-01"),
    ],
)
def test_periods_are_calendar_periods_in_utc(period, start, end):
    actual = Quota(period=period, max_tokens=1).get_period(datetime.fromisoformat("2028-03-01T08:30+09:00"))
    assert actual == tuple(datetime.fromisoformat(text).replace(tzinfo=UTC) for text in (start, end))


def test_forecast_extends_the_rate_of_this_period_only(store, monkeypatch):
    class FixedDatetime(datetime):
        @classmethod
        def now(cls, tz):
            return datetime(2027, 4, 11, tzinfo=tz)

    monkeypatch.setattr("windowfit.insight.quota_usage.datetime", FixedDatetime)
    add_usage(store, QUOTA, "north", 25, datetime(2027, 4, 2, tzinfo=UTC))
    add_usage(store, QUOTA, "north", 40, datetime(2027, 3, 31, tzinfo=UTC))
    [entry] = insight.get_quota_usage(store, [QUOTA])
    assert (entry["used"], entry["left"], entry["forecast"]) == (25, 25, 75)
    assert entry["exhaustion_time"] == datetime(2027, 4, 21, tzinfo=UTC)


def test_quotas_command_reads_the_store_of_the_settings_file(store):
    assert "Add [[quotas]] to windowfit.toml" in run_command("quotas", 2)
    Path("windowfit.toml").write_text(
        QUOTA_TABLE + "[[quotas]]\nperiod = 'day'\nmax_tokens = 9000\n[serve]\nstore = 'calls.db'"
    )
    add_usage(store, QUOTA, "north\x1b[2J", Decimal("12.5"))
    _, tenant_row, total_row = run_command("quotas").splitlines()
    assert "month $50.00 $12.50 25.0% $0.00 $37.50" in " ".join(tenant_row.split())
    assert "\x1b" not in tenant_row
    assert "9,000 tokens" in total_row
    assert [float(entry["left"]) for entry in json.loads(run_command("quotas --json"))["quotas"]] == [37.5, 9000]


def test_run_rejects_quotas_without_a_persistent_store(server):
    Path("windowfit.toml").write_text(QUOTA_TABLE)
    assert "Quotas are counted in a store" in run_command(f"run --upstream {server.url} -- true", 2)


def test_each_threshold_and_alert_is_sent_once_and_escaped(store, server, rules):
    add_usage(store, QUOTA, "<!channel>", 41)
    add_usage(store, QUOTA, "south", 39)
    store.add(Record(model="gpt-4o", stop="stop", expansions=index % 2) for index in range(60))
    assert [insight.send_notifications(store, rules, [QUOTA]).sent_count for _ in range(2)] == [2, 0]
    quota_message, alert_message = sorted(read_messages(server))
    assert "quota of tenant '&lt;!channel&gt;' has reached 80%. It has used 41 USD of 50 USD" in quota_message
    assert "gpt-4o: 30 of 60 calls fetched text that had been cut (50.0%).\nThe budget is too tight" in alert_message
    add_usage(store, QUOTA, "south", 1)
    assert insight.send_notifications(store, rules, [QUOTA]).sent_count == 1


@pytest.mark.parametrize("status", [302, 429, 500])
def test_failed_delivery_is_retried_after_a_delay(store, server, rules, monkeypatch, status):
    Path("windowfit.toml").write_text(f"{QUOTA_TABLE}[alerts]\nwebhook = '{rules.webhook}'")
    add_usage(store, QUOTA, "north", 45)
    server.routes[HOOK_PATH] = RawResponse(status, headers={"Location": "/other", "Retry-After": "30"})
    output = run_command("alerts --notify --store calls.db", 6)
    assert f"The webhook answered {status}" in output
    assert "secret-token" not in output + repr(rules)
    server.routes[HOOK_PATH] = RawResponse(200, b"ok")
    assert "sent: 0" in run_command("alerts --notify --store calls.db")
    later_timestamp = int((datetime.now(UTC) + timedelta(seconds=31)).timestamp() * 1e6)
    monkeypatch.setattr(notifications, "get_current_timestamp", lambda: later_timestamp)
    assert "sent: 1" in run_command("alerts --notify --store calls.db")
    assert [request.target for request in server.other_requests] == [HOOK_PATH] * 2


def test_two_proxies_notify_once(store, server, rules):
    budget = Budget(quotas=[Quota(period="month", max_tokens=120)])
    settings = ProxySettings(upstream=server.url, budget=budget, port=0, store=store.url, alerts=rules)
    request = {"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100}
    with run_proxy_thread(settings) as first_proxy, run_proxy_thread(settings) as second_proxy:
        assert first_proxy.send(request).status == 200
        first_proxy.store.quota_counters.flush_changes()
        assert second_proxy.send(request).status == 429
        deadline = time.monotonic() + 20
        while len(read_messages(server)) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.5)
    assert [message.partition(".")[0] for message in sorted(read_messages(server))] == [
        "windowfit: The monthly quota of all calls has reached 80%",
        "windowfit: The monthly quota of all calls has refused a call",
    ]


def test_stats_command_shows_savings(store):
    costs = {"uncut_cost": Decimal(4), "expected_cost": Decimal(1)}
    store.add([Record(cost=Decimal(5), **costs), Record(cost=Decimal(4), shadow=True, **costs)])
    output = run_command("stats --store calls.db")
    assert "Saved   -$1.00 of $4.00 uncut (-25.0%)" in output
    assert "Shadow  would save $3.00 of $4.00 uncut (75.0%)" in output
