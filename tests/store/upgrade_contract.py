"""A store that release 0.1.0 wrote, opened by this version. A subclass supplies the fixture `url`."""

import json
from pathlib import Path

import sqlalchemy as sa

from windowfit import insight
from windowfit.store import Store, database, rollups, schema

# Never regenerate this dump: it represents users' existing databases. Its last line has the statistics of 0.1.0.
*ROW_LINES, STATS_LINE = map(json.loads, Path(__file__).with_name("store_0001.jsonl").read_text().splitlines())


def restore_dump(url):
    with Store(url) as store, store.database.begin_write() as connection:
        metadata = sa.MetaData()
        metadata.reflect(connection)
        assert "windowfit_quota_counters" not in metadata.tables
        for line in ROW_LINES:
            row = line["row"]
            if "histograms" in row:
                row = row | {"histograms": bytes.fromhex(row["histograms"])}
            connection.execute(metadata.tables[line["table"]].insert(), row)


class UpgradeContract:
    def test_store_of_the_first_release_keeps_its_calls_rollups_scores_and_state(self, url, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(database, "REVISION", "0001")
            restore_dump(url)
        monkeypatch.setattr(rollups, "MAX_EXACT_CALLS", 5)
        with Store(url, create=False) as store:
            with store.database.begin_read() as connection:
                rollup_count = connection.scalar(sa.select(sa.func.count()).select_from(schema.rollups))
            assert rollup_count == sum(line["table"] == schema.rollups.name for line in ROW_LINES) > 0
            stats = json.loads(insight.to_json(insight.stats(store)))
            assert {name: stats[name] for name in STATS_LINE["stats"]} == STATS_LINE["stats"]
            assert (stats["expansions"], stats["savings"]) == (0, {"enforced": [], "shadow": []})
            oldest_call = insight.calls(store)["calls"][-1]
            assert oldest_call.items() >= {"uncut_cost": None, "shadow": False, "scores": {"quality": 0.5}}.items()
            assert store.load(store.get_tenant_id("key"), ["k"]) == {"k": {"summary": "so far"}}
