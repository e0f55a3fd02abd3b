import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.script import ScriptDirectory

from store.contract import StoreContract
from store.quota_contract import QuotaContract
from store.upgrade_contract import UpgradeContract
from windowfit import insight
from windowfit.calls.record import Record
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.store import Store, StoreError, database, writer


@pytest.fixture
def url(tmp_path):
    return str(tmp_path / "calls.db")


class TestSqlite(StoreContract, QuotaContract, UpgradeContract):
    pass


def test_records_are_buffered_during_an_outage_and_overflow_is_counted(tmp_path, caplog):
    blocking_file = tmp_path / "directory"
    blocking_file.touch()
    with Store(blocking_file / "calls.db", queue_size=3) as store:
        for _ in range(5):
            store.record(Record())
        assert not store.flush(0.1)
        assert (store.pending, store.lost) == (3, 2)
        assert store.get_tenant_id("a") != store.get_tenant_id("b")
        with pytest.raises(StoreError, match="Cannot use the store"):
            store.load("", ["key"])
        blocking_file.unlink()
        assert store.flush()
        assert insight.stats(store)["requests"] == 3
    assert "2 call records were lost in total" in caplog.text


def test_records_lost_to_a_full_disk_are_counted(url, caplog):
    store = Store(url)
    store.add([Record()])
    store.database.close()
    sa.event.listen(
        store.database._engine, "connect", lambda connection, _: connection.execute("PRAGMA max_page_count = 1")
    )
    for _ in range(400):
        store.record(Record(notes=["x" * 900]))
    store.close(timeout=0.5)
    assert "disk is full" in caplog.text
    assert "Lost 400 call records" in caplog.text
    with Store(url) as reopened_store:
        assert (store.lost, insight.stats(reopened_store)["requests"]) == (400, 1)


def test_malformed_record_does_not_discard_its_batch(url):
    with Store(url) as store:
        for record in (Record(), Record(tags=None), Record(time=time.time() * 1000), Record()):
            store.record(record)
        assert store.flush()
        assert (insight.stats(store)["requests"], store.lost) == (2, 2)


def test_record_does_not_block_on_a_locked_database(url):
    with Store(url) as store, closing(sqlite3.connect(url)) as connection:
        store.ping()
        connection.execute("BEGIN IMMEDIATE")
        store.record(Record())
        assert not store.flush(0.1)
        assert insight.stats(store)["requests"] == 0
        connection.rollback()
        assert store.flush()
        assert insight.stats(store)["requests"] == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_process_writes_its_records(url):
    script = (
        "import os, sys; from windowfit.store import Store; from windowfit.calls.record import Record\n"
        "store = Store(sys.argv[1]); store.record(Record(model='parent')); store.flush()\n"
        "if os.fork(): os.wait()\n"
        "else: store.record(Record(model='child'))"
    )
    subprocess.run([sys.executable, "-c", script, url], check=True, timeout=60)
    with Store(url) as store:
        assert [call["model"] for call in insight.calls(store)["calls"]] == ["child", "parent"]


def test_keep_days_prunes_in_the_background(url, monkeypatch):
    monkeypatch.setattr(writer, "_FIRST_MAINTENANCE_DELAY_SECONDS", 0)
    with Store(url, keep_days=2) as store:
        store.add([Record(time=time.time() - 3 * 86_400), Record(id="recent", time=time.time() - 86_400)])
        store.record(Record(id="new"))
        for _ in range(200):
            ids = [call["id"] for call in insight.calls(store)["calls"]]
            if ids == ["new", "recent"]:
                break
            time.sleep(0.05)
        assert ids == ["new", "recent"]
        time.sleep(0.6)  # Let the idle writer thread exit.
        store.record(Record(id="later"))
        assert store.flush()
        assert insight.call(store, "later")


def test_file_is_private_and_contains_no_credential(url):
    with Store(url) as store:
        store.record(Record(tenant=store.get_tenant_id("sk-very-secret")))
    assert b"very-secret" not in Path(url).read_bytes()
    assert os.name == "nt" or Path(url).stat().st_mode & 0o077 == 0


def test_revision_constant_is_the_newest_migration():
    assert ScriptDirectory(Path(database.__file__).with_name("migrations")).get_current_head() == database.REVISION


def test_first_release_database_opens(url):
    """Never regenerate the dump: it represents users' existing databases."""
    with closing(sqlite3.connect(url)) as connection:
        connection.executescript(Path(__file__).with_name("schema_0001.sql").read_text())
    with Store(url, create=False) as store:
        call = insight.call(store, "first")
        assert (str(call["cost"]), call["cuts"][0]["before"], call["scores"]) == ("0.01875", 900, {"quality": 0.5})
        assert insight.stats(store)["input_tokens"]["total"] == 3000
        assert store.load(store.get_tenant_id("key"), ["k"]) == {"k": {"summary": "so far"}}


@pytest.mark.parametrize(
    "invalid_url",
    ["mysql://u:hunter2@h/d", "postgresql://u:hunter2@h:x/d", "postgresql://u:a@hunter2@h/d", "sqlite://", ":memory:"],
)
def test_invalid_url_error_omits_the_password(invalid_url):
    with pytest.raises(InvalidSetting) as exception_info:
        Store(invalid_url)
    assert "hunter2" not in str(exception_info.value)


def test_displayed_url_omits_the_password():
    assert Store("postgres://u:hunter2@db/d?password=hunter2").url == "postgresql://u:***@db/d"


def test_non_database_file_is_not_modified(url):
    Path(url).write_text("notes\n" * 100)
    with Store(url) as store, pytest.raises(StoreError, match="not a database"):
        store.ping()
    assert Path(url).read_text() == "notes\n" * 100


@pytest.mark.parametrize("value", [float("nan"), float("inf"), "good", None])
def test_score_must_be_a_finite_number(url, value):
    with pytest.raises(InvalidInput, match="must be a number"):
        Store(url).score("id", value)
