import http.client
import json
import threading
from contextlib import closing

import pytest
from cli.test_replay import build_claude_log, build_codex_log

from windowfit import Budget, cache, insight
from windowfit.dashboard import replays
from windowfit.insight.replay import fit_step, parse_transcript, replay_transcripts

ENTRIES = build_claude_log()
LOG = {"name": "log.jsonl", "text": "\r\n".join(map(json.dumps, ENTRIES))}


def get_last_line(response):
    return json.loads(response.text.splitlines()[-1])


def test_a_replay_and_a_step_match_the_library(start_dashboard):
    server_budget = Budget(models={"claude-*": {"prices": [1, 2], "cache": True, "max_input": 9000}})
    client = start_dashboard(budget=server_budget)
    description = client.send("/api/log/open", LOG).json
    assert (description["call_count"], description["max_input"]) == (20, 9000)

    form = {"name": LOG["name"], "digest": description["digest"], "max_input": 4000, "settings": {"cache": False}}
    transcripts = [parse_transcript(ENTRIES, LOG["name"])]
    expected_budget = Budget(prices=[1, 2], cache=False)
    expected_replay = replay_transcripts(transcripts, [4000], expected_budget).to_dict()
    assert get_last_line(client.send("/api/log/replay", form))["result"] == json.loads(insight.to_json(expected_replay))
    step = client.send("/api/log/step", form | {"step": 15}).json
    assert json.loads(step["request"]) == fit_step(transcripts, 15, 4000, expected_budget).request


@pytest.mark.parametrize("endpoint", ["step", "replay"])
def test_an_uncached_log_is_requested_again(start_dashboard, endpoint):
    client = start_dashboard()
    digest = client.send("/api/log/open", LOG).json["digest"]
    cache.clear()
    form = {"name": LOG["name"], "max_input": 4000} | ({"step": 1} if endpoint == "step" else {})
    assert client.send(f"/api/log/{endpoint}", form | {"digest": digest}).status == 409
    assert client.send(f"/api/log/{endpoint}", form | LOG).status == 200
    assert client.send(f"/api/log/{endpoint}", form | {"digest": digest}).status == 200


@pytest.mark.parametrize("entries", [build_claude_log(3), build_codex_log(80)], ids=["small", "large"])
def test_the_initial_budget_is_below_the_largest_call(start_dashboard, entries):
    description = start_dashboard().send("/api/log/open", {"name": "log", "text": json.dumps(entries)}).json
    assert 0 < description["max_input"] < description["max_size"]


def test_an_incomplete_last_line_is_a_warning(start_dashboard):
    description = start_dashboard().send("/api/log/open", LOG | {"text": LOG["text"] + '\n{"type": "us'}).json
    assert "the last line is incomplete" in description["warning"]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [({"text": ""}, "no call"), ({"text": "[1]"}, "entry 1"), ({"step": 21}, "from 1 to 20"), ({"step": 0}, "got 0")],
)
def test_invalid_input_returns_400(start_dashboard, fields, expected_message):
    response = start_dashboard().send("/api/log/step", LOG | {"max_input": 4000, "step": 1} | fields)
    assert response.status == 400
    assert expected_message in response.text


def test_a_replay_reports_progress_and_stops_when_the_client_disconnects(start_dashboard, monkeypatch):
    stop_event = threading.Event()

    def replay_until_cancelled(transcripts, budgets, budget, report_progress):
        try:
            while not stop_event.wait(0.01):
                report_progress(1, 20)
        finally:
            stop_event.set()

    monkeypatch.setattr(replays, "replay_transcripts", replay_until_cancelled)
    with closing(http.client.HTTPConnection("127.0.0.1", start_dashboard().port, timeout=10)) as connection:
        body = json.dumps(LOG | {"max_input": 4000})
        connection.request("POST", "/api/log/replay", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            assert json.loads(response.readline()) == {"progress": [1, 20]}
    has_stopped = stop_event.wait(10)
    stop_event.set()
    assert has_stopped
