"""Tests that must pass on every database. A subclass of `StoreContract` supplies the fixture `url`."""

import subprocess
import sys
import time
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from store.traffic import generate_records
from windowfit import insight
from windowfit.calls.record import Record
from windowfit.fitting.cuts import Cut
from windowfit.insight import Filter
from windowfit.store import Store, StoreError, rollups, schema

END_TIME = datetime(2026, 3, 4, 12, 30, tzinfo=UTC)
RECORDS = list(generate_records(1500, days=4, end_time=END_TIME.timestamp()))
MEASURE_GETTERS = {
    "input_tokens": lambda record: record.input_tokens,
    "cached_tokens": lambda record: record.cached_tokens,
    "output_tokens": lambda record: record.output_tokens,
    "first_token": lambda record: record.first_token,
    "latency": lambda record: record.latency if record.outcome == "answered" else None,
}
GROUP_KEY_GETTERS = {
    "model": lambda record: record.model,
    "tenant": lambda record: record.tenant,
    "tag:task": lambda record: record.tags["task"],
    "hour": lambda record: datetime.fromtimestamp(record.time // 3600 * 3600, UTC),
    "day": lambda record: datetime.fromtimestamp(record.time // 86_400 * 86_400, UTC),
}


def assert_stats_match(stats, records, tolerance):
    assert stats["requests"] == len(records)
    assert stats["stops"]["length"] == sum(record.stop == "length" for record in records)
    assert (stats["cost"]["total"] or 0) == sum(record.cost or 0 for record in records)
    assert stats["cut_calls"] == sum(bool(record.cuts) for record in records)
    history_tokens = sum(record.sections.get("history", 0) for record in records)
    assert stats["sections"].get("history", {"total": 0})["total"] == history_tokens
    cut_tokens = [cut.before for record in records for cut in record.cuts if cut.section == "documents"]
    document_cuts = stats["cuts"].get("documents", {"calls": 0, "tokens": 0})
    assert (document_cuts["calls"], document_cuts["tokens"]) == (len(cut_tokens), sum(cut_tokens))
    for name, get_measure in MEASURE_GETTERS.items():
        values = [value for record in records if (value := get_measure(record)) is not None]
        assert stats[name]["total"] == pytest.approx(sum(values), rel=1e-12)
        expected = pytest.approx(list(numpy.percentile(values, [50, 95, 99])), rel=tolerance) if values else [None] * 3
        assert [stats[name][level] for level in ("p50", "p95", "p99")] == expected


def assert_query_matches(store, records, tolerance, by=(), **filters):
    where = Filter(**filters)
    since, until = (bound / 1e6 for bound in where.time_range)
    matching_records = [
        record
        for record in records
        if since <= record.time < until
        and where.model in (None, record.model)
        and where.tenant in (None, record.tenant)
        and where.tags.items() <= record.tags.items()
    ]
    stats = insight.stats(store, where, by)
    assert matching_records
    assert_stats_match(stats, matching_records, tolerance)
    for name, groups in stats["by"].items():
        assert {group["key"] for group in groups} == set(map(GROUP_KEY_GETTERS[name], matching_records))
        for group in groups:
            assert_stats_match(
                group,
                [record for record in matching_records if GROUP_KEY_GETTERS[name](record) == group["key"]],
                tolerance,
            )


def count_rows(store, table):
    with store.database.begin_read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(table))


class StoreContract:
    @pytest.fixture
    def store(self, url):
        with Store(url) as store:
            yield store

    @pytest.fixture
    def short_spans(self, monkeypatch):
        """Lower the thresholds, so that a few hundred calls use rollups."""
        monkeypatch.setattr(rollups, "MAX_EXACT_CALLS", 100)
        monkeypatch.setattr(rollups, "MAX_SPAN_CALLS", 300)
        monkeypatch.setattr(rollups, "_MAX_PRESELECTED_IDS", 50)

    def test_record_round_trips(self, store):
        cuts = [Cut("history", "messages[2:14]", "dropped", 900, 40, "over budget")]
        record = replace(RECORDS[0], cuts=cuts, notes=["é 灯台"], cost=Decimal("123456.000000018751"), retries=2)
        store.record(record)
        assert store.flush()
        stored = insight.call(store, record.id)
        assert stored.pop("time").timestamp() == pytest.approx(record.time, abs=1e-6, rel=0)
        window_use = (record.input_tokens + record.output_reserve) / record.window
        expected = asdict(record) | {"scores": {}, "window_use": pytest.approx(window_use, abs=1e-4)}
        del expected["cuts"][0]["messages"]  # not stored, because `place` has the same information
        assert stored == {name: value for name, value in expected.items() if name != "time"}

    @pytest.mark.parametrize("call_count", [6, 600], ids=["exact", "rollups"])
    @pytest.mark.usefixtures("short_spans")
    def test_savings_and_expansions_are_summed_by_mode(self, store, call_count):
        costs = {
            "cost": Decimal("0.015000000002"),
            "uncut_cost": Decimal("0.030000000004"),
            "expected_cost": Decimal("0.007500000001"),
        }
        templates = [
            {**costs, "expansions": 2},
            {**costs, "shadow": True},
            {**costs, "shadow": True},
            {**costs, "outcome": "error"},
            {"uncut_cost": Decimal(9)},
            {},
        ]
        store.add(Record(id=str(index), time=1e9 + index, **templates[index % 6]) for index in range(call_count))
        stats = insight.stats(store)
        repeat_count = call_count // len(templates)
        [enforced], [shadow] = stats["savings"]["enforced"], stats["savings"]["shadow"]
        assert (enforced["calls"], enforced["share"]) == (repeat_count, 0.5)
        assert shadow["saved"] == 3 * enforced["saved"] == 2 * repeat_count * Decimal("0.022500000003")
        assert stats["expansions"] == stats["shadow_calls"] == 2 * stats["expanded_calls"] == 2 * repeat_count
        assert insight.call(store, "0").items() >= templates[0].items()
        header, first_row, *_ = "".join(insight.export(store)).splitlines()
        assert header.endswith("silently_cut,window_use,scores,uncut_cost,expected_cost,shadow,expansions")
        assert first_row.endswith("0.030000000004,0.007500000001,False,2")

    def test_calls_can_be_filtered_by_cut_section(self, store):
        store.add(RECORDS[:300])
        expected = {record.id for record in RECORDS[:300] if any(cut.section == "history" for cut in record.cuts)}
        page = insight.calls(store, cut_section="History", limit=300)
        assert {call["id"] for call in page["calls"]} == expected != set()
        assert "".join(insight.export(store, format="jsonl", cut_section="history")).count("\n") == len(expected)

    def test_max_groups_keeps_the_largest_groups_of_a_tag_with_many_values(self, store):
        records = enumerate(generate_records(600))
        store.add(replace(record, tags={"user": f"u{index % 150:03}"}) for index, record in records)
        store.add(replace(record, tags={"user": "frequent"}) for record in generate_records(30, seed=1))
        limited_stats = insight.stats(store, by=["tag:user", "tenant"], max_groups=2)
        full_stats = insight.stats(store, by=["tag:user", "tenant"])
        assert (limited_stats["requests"], limited_stats["group_counts"]) == (630, {"tag:user": 151, "tenant": 3})
        assert limited_stats["by"] == {grouping: groups[:2] for grouping, groups in full_stats["by"].items()}

    def test_duplicate_record_is_stored_once(self, store):
        for record in RECORDS[:5] * 2:
            store.record(record)
        store.flush()
        store.add(RECORDS[:7])
        assert (insight.stats(store)["requests"], store.lost) == (7, 0)

    @pytest.mark.parametrize("text", ["a\0b", "\ud83d", "x" * 100_000, "'; --", 'a"b\\.c', "灯台 é\n"], ids=range(6))
    def test_arbitrary_text_round_trips_and_can_be_filtered(self, store, text):
        store.add([Record(model=text, tenant=text, tags={text: text}), Record(model=text + "2", tags={text: "2"})])
        for filters in ({"model": text}, {"tenant": text}, {"tags": {text: text}}):
            assert insight.stats(store, Filter(**filters))["requests"] == 1
        store.save(text, "key", {"summary": text})
        assert store.load(text, ["key"]) == {"key": {"summary": text}}
        assert store.load(text + "2", ["key"]) == {}

    def test_out_of_range_values_are_stored_as_unknown(self, store):
        store.add([Record(input_tokens=10**30, output_tokens=-1, latency=float("nan"), window=0, estimated_input=5)])
        stats = insight.stats(store)
        assert (stats["requests"], stats["input_tokens"]["count"], stats["latency"]["p50"]) == (1, 0, None)

    def test_state_is_replaced_and_shared_between_stores(self, store, url):
        store.save("a", "k", [1])
        store.save("a", "k", {"z": 1, "a": None})
        with Store(url) as other_store:
            assert list(other_store.load("a", ["k", "missing"])["k"].items()) == [("z", 1), ("a", None)]
            assert other_store.load("a", []) == {}
            assert (
                other_store.get_tenant_id("Bearer one")
                == store.get_tenant_id("Bearer one")
                != store.get_tenant_id("Bearer two")
            )

    def test_score_can_precede_its_call(self, store):
        store.score("early", 0.2)
        store.score("early", 0.9)
        store.score("early", 4, name="stars")
        store.add([Record(id="early")])
        assert insight.call(store, "early")["scores"] == {"quality": 0.9, "stars": 4}

    def test_concurrent_processes_share_one_schema_and_secret(self, url):
        script = (
            "import sys, alembic.command\n"
            "from windowfit.store import Store; from windowfit.calls.record import Record\n"
            "store = Store(sys.argv[1]); print(flush=True); input(); store.ping(); print(store.get_tenant_id('key'))\n"
            "for _ in range(50): store.record(Record())"  # The process exits without closing the store.
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [subprocess.Popen([sys.executable, "-c", script, url], **pipes) for _ in range(3)]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            print(file=process.stdin, flush=True)
        outputs = [process.communicate() for process in processes]
        assert len({stdout for stdout, _ in outputs}) == 1
        assert [process.returncode for process in processes] == [0] * 3
        with Store(url) as store:
            assert insight.stats(store)["requests"] == 150

    def test_migrations_match_the_schema(self, store):
        with store.database.begin_read() as connection:
            context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
            assert compare_metadata(context, schema.metadata) == []

    def test_newer_schema_is_rejected(self, store, url):
        with store.database.begin_write() as connection:
            connection.exec_driver_sql(f"UPDATE {schema.VERSION_TABLE} SET version_num = '9999'")
        with Store(url) as older_store, pytest.raises(StoreError, match="Upgrade windowfit"):
            older_store.ping()

    def test_costs_in_different_currencies_are_not_summed(self, store):
        costs = [("a", 2, "USD"), ("a", 3, "USD"), ("b", 70, "CNY"), ("free", 0, "EUR")]
        store.add(Record(model=model, cost=Decimal(cost), currency=currency) for model, cost, currency in costs)
        stats = insight.stats(store, by="model")
        assert (stats["cost"]["total"], stats["cost"]["by_currency"]) == (None, {"CNY": 70, "USD": 5})
        by_model = [(group["cost"]["total"], group["cost"]["currency"]) for group in stats["by"]["model"]]
        assert by_model == [(5, "USD"), (70, "CNY"), (0, "EUR")]

    def test_percentiles_match_numpy(self, store):
        store.add(RECORDS)
        assert_query_matches(store, RECORDS, 1e-9, by=("day", "model", "tag:task", "tenant"))
        assert_query_matches(
            store, RECORDS, 1e-9, model="gpt-4o", tags=["task=report"], since=END_TIME - timedelta(days=1)
        )

    @pytest.mark.usefixtures("short_spans")
    def test_rollups_keep_totals_exact_and_percentiles_within_one_percent(self, store):
        records = RECORDS + list(
            generate_records(700, days=0.02, end_time=END_TIME.timestamp() - 86_400, seed=1)
        )  # the second part is a burst
        store.add(records)
        assert_query_matches(store, records, 0.01, by=("day", "model", "tag:task"))
        assert count_rows(store, schema.spans) > 6
        assert_query_matches(store, records, 0.01, by="hour", since="2026-03-03T09:17", until="2026-03-03T15:01")
        assert_query_matches(store, records, 0.01, by="model", tenant="team-1", since="2026-03-01T03:00")
        assert_query_matches(store, records, 0.01, by="tenant", model="local", tags={"task": "search"})
        assert_query_matches(store, records, 0.01, tags={"user": RECORDS[0].tags["user"]})

    @pytest.mark.usefixtures("short_spans")
    def test_rollups_are_invalidated_by_late_records_and_pruning(self, store):
        store.add(RECORDS[::2])
        insight.stats(store)
        store.add(RECORDS[1:200:2])
        stored_records = RECORDS[::2] + RECORDS[1:200:2]
        assert_query_matches(store, stored_records, 0.01, by="day")
        before = END_TIME - timedelta(days=2)
        store.prune(before)
        assert_query_matches(
            store, [record for record in stored_records if record.time >= before.timestamp()], 0.01, by="day"
        )

    def test_prune_deletes_only_expired_rows(self, store):
        store.add([*(Record(id=f"old{index}", time=1e9 + index) for index in range(2500)), Record(id="new")])
        store.score("old7", 1)
        store.score("new", 1)
        store.save("", "k", 1)
        yesterday = datetime.now(UTC) - timedelta(days=1)
        expected = {"calls": 2500, "scores": 1, "state": 0}
        assert store.prune(yesterday, dry_run=True) == expected
        assert store.prune(yesterday) == expected
        assert insight.call(store, "new")["scores"] == {"quality": 1}
        assert store.prune(datetime.now(UTC)) == {"calls": 1, "scores": 1, "state": 1}

    def test_pagination_and_export_include_all_calls_with_equal_timestamps(self, store):
        store.add(Record(id=f"c{index:04}", time=1e9 + index // 700) for index in range(2000))
        ids = []
        page = {"next": None}
        while not ids or page["next"]:
            page = insight.calls(store, cursor=page["next"], limit=400)
            ids += [call["id"] for call in page["calls"]]
        assert ids == [f"c{index:04}" for index in reversed(range(2000))]
        assert [line[:5] for line in "".join(insight.export(store)).splitlines()[1:]] == ids[::-1]

    def test_choices_list_models_tags_and_tenants(self, store):
        store.add(RECORDS)
        choices = insight.choices(store)
        assert choices["models"] == ["claude-sonnet-4-5", "gpt-4o", "gpt-4o-mini", "local"]
        assert choices["tags"]["task"] == ["classify", "report", "search", "support"]
        assert (len(choices["tags"]["user"]), len(choices["tenants"])) == (200, 3)

    def test_alerts_and_advice_read_tags_and_scores(self, store):
        for age_seconds, score in ((3 * 86_400, 0.9), (60, 0.6)):
            records = [
                Record(time=time.time() - age_seconds, tags={"task": "faq"}, stop="stop", output_tokens=100)
                for _ in range(30)
            ]
            store.add(records)
            for record in records:
                store.score(record.id, score)
        [alert] = insight.alerts(store)
        assert (alert["rule"], alert["subject"], alert["value"]) == ("quality", "task=faq", pytest.approx(1 / 3))
        assert [(task["task"], task["proposed"]) for task in insight.advice(store)] == [("faq", 128)]
