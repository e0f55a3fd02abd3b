"""The health, metrics and dashboard routes."""

from prometheus_client.parser import text_string_to_metric_families
from proxies import build_long_chat
from upstream import RawResponse, ScriptedReply, build_overflow_error

LONG_REQUEST = {"model": "gpt-4o", "messages": build_long_chat()}
METRICS_PATH = "/_windowfit/metrics"


def scrape_metrics(proxy):
    """Return each sample's value, by its name and its label values in the order of their names."""
    families = text_string_to_metric_families(proxy.send(path=METRICS_PATH).body.decode())
    return {
        (sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_calls_cuts_tokens_and_cost(proxy, server):
    server.script.extend(
        [ScriptedReply(stop="length", input_tokens=1200, output_tokens=7), build_overflow_error(2400), "OK."]
    )
    server.script.append(RawResponse(404, {"error": {"message": "No such model."}}))
    for model in ("gpt-4o", "gpt-4o", "gtp-4o"):
        proxy.send(LONG_REQUEST | {"model": model})
    samples = scrape_metrics(proxy)
    assert samples["windowfit_calls_total", "openai-chat", "gpt-4o", "answered"] == 2
    assert samples["windowfit_calls_total", "openai-chat", "other", "error"] == 1
    assert samples["windowfit_stops_total", "gpt-4o", "length"] == 1
    assert samples["windowfit_cut_calls_total", "gpt-4o", "history"] == 2
    assert samples["windowfit_overflows_total", "gpt-4o"] == 1
    assert samples["windowfit_tokens_total", "input", "gpt-4o"] > 1200
    assert samples["windowfit_cost_total", "USD", "gpt-4o"] > 1200 * 2.5e-6
    assert samples["windowfit_latency_seconds_count", "gpt-4o"] == 2
    assert samples[("windowfit_lost_records_total",)] == samples[("windowfit_calls_in_progress",)] == 0


def test_the_metrics_need_the_token_if_one_is_set(start_proxy, monkeypatch):
    monkeypatch.setenv("WINDOWFIT_UI_TOKEN", "a-long-enough-token")
    proxy = start_proxy()
    assert proxy.send(path=METRICS_PATH).status == 401
    assert proxy.send(path=METRICS_PATH, headers={"Authorization": "Bearer a-long-enough-token"}).status == 200
    assert proxy.send(path="/_windowfit/health").json == {"status": "ok", "store": "ok"}


def test_a_store_that_cannot_be_opened_fails_no_call(start_proxy, tmp_path):
    (tmp_path / "broken.db").write_text("This is no database. " * 50)
    proxy = start_proxy(store=str(tmp_path / "broken.db"))
    assert proxy.send(LONG_REQUEST).status == 200
    health = proxy.send(path="/_windowfit/health")
    assert (health.status, health.json["store"]) == (200, "down")
    proxy.store.close(timeout=0)


def test_the_dashboard_is_served_only_when_enabled(start_proxy, server):
    assert start_proxy().send(path="/_windowfit/").status == 404
    proxy = start_proxy(dashboard=True)
    assert b"<html" in proxy.send(path="/_windowfit/").body
    assert proxy.send(path="/_windowfit/health").status == proxy.send(path=METRICS_PATH).status == 200
    assert server.other_requests == []
    assert proxy.send(LONG_REQUEST).status == 200
