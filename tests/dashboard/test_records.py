import csv
import io
import time
from decimal import Decimal

import pytest

from windowfit.calls.record import Record
from windowfit.fitting.cuts import Cut
from windowfit.store import Store

CUT = Cut("history", "messages[1:5]", "dropped", 900, 0, "too old")


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "calls.db") as store:
        store.add(
            Record(
                id=f"call-{index}",
                time=time.time() - 3600 * index,
                model="priced" if index % 2 else "=unpriced()",
                tags={"task": "support" if index < 30 else "search"},
                stop="length" if index < 10 else "stop",
                cuts=[CUT] if index < 5 else [],
                input_tokens=3000,
                output_tokens=800,
                latency=2.0,
                cost=Decimal("0.054") if index % 2 else None,
            )
            for index in range(120)
        )
        yield store


@pytest.mark.parametrize(
    ("query", "expected_count"),
    [("since=all", 120), ("since=24h", 24), ("model=priced", 60), ("tag=task%3Dsupport&model=priced", 15)],
)
def test_filters_apply_to_stats_and_exports(start_dashboard, store, query, expected_count):
    client = start_dashboard(store)
    assert client.send(f"/api/stats?{query}").json["requests"] == expected_count
    assert len(client.send(f"/api/export?format=jsonl&{query}").text.splitlines()) == expected_count


def test_an_unknown_cost_stays_unknown(start_dashboard, store):
    groupings = start_dashboard(store).send("/api/stats?group=task").json["by"]
    assert {row["key"]: row["cost"]["total"] for row in groupings["model"]} == {"priced": 3.24, "=unpriced()": None}
    assert {row["key"] for row in groupings["tag:task"]} == {"support", "search"}


def test_calls_are_paged_and_filtered(start_dashboard, store):
    client = start_dashboard(store)
    call_ids = []
    cursor = ""
    while cursor is not None:
        page = client.send(f"/api/calls?cursor={cursor}" if cursor else "/api/calls").json
        call_ids += [call["id"] for call in page["calls"]]
        cursor = page["next"]
    assert call_ids == [f"call-{index}" for index in range(120)]
    assert len(client.send("/api/calls?stop=length").json["calls"]) == 10
    assert len(client.send("/api/export?format=jsonl&stop=length&cut=true").text.splitlines()) == 5
    assert len(client.send("/api/calls?cut=true").json["calls"]) == 5
    assert client.send("/api/call?id=call-1").json["cuts"][0]["reason"] == "too old"
    assert client.send("/api/call?id=none").json is None


def test_exported_cells_cannot_be_formulas(start_dashboard, store):
    response = start_dashboard(store).send("/api/export?format=csv")
    rows = list(csv.reader(io.StringIO(response.text)))
    assert (len(rows), response.headers["Content-Disposition"]) == (121, 'attachment; filename="calls.csv"')
    assert response.text.startswith("\ufeffid,")
    assert "unpriced" in response.text
    assert not [cell for row in rows for cell in row if cell.startswith("=")]


def test_a_manual_forecast_needs_no_store(start_dashboard):
    query = "calls=100000&input=3000&output=800&input_price=10&output_price=30&new_input=2200"
    forecast = start_dashboard().send(f"/api/forecast/typed?{query}").json
    assert (forecast["per_day"], forecast["changed"]["saving"]) == (5400, 800)


@pytest.mark.parametrize(
    "path",
    [
        "stats?since=yesterdayish",
        "stats?period=year",
        "stats?store=other.db",
        "calls?cursor=nonsense",
        "calls?stop=nonsense",
        "export?since=yesterdayish",
        "forecast/records?input_price=1",
        "forecast/records?input_price=x&output_price=1",
        "capacity/records?per_minute=nan",
    ],
)
def test_an_invalid_query_returns_400(start_dashboard, store, path):
    assert start_dashboard(store).send(f"/api/{path}").status == 400


def test_a_store_failure_returns_503(start_dashboard, tmp_path):
    (tmp_path / "calls.db").write_text("This is no database. " * 100)
    with Store(tmp_path / "calls.db") as store:
        response = start_dashboard(store).send("/api/choices")
    assert (response.status, "Cannot use the store" in response.text) == (503, True)
