import csv
import io
import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest
from click.testing import CliRunner
from store.traffic import generate_records

from windowfit import insight
from windowfit.calls.record import Record
from windowfit.cli import main
from windowfit.fitting.cuts import Cut
from windowfit.store import Store

RECORDS = list(generate_records(400, days=0.5))


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("WINDOWFIT_STORE", "WINDOWFIT_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    with Store() as store:
        store.add(RECORDS)
        yield store


def run_command(command_line, exit_code=0):
    result = CliRunner().invoke(main, command_line.split())
    assert result.exit_code == exit_code, result.output
    return result.stdout if exit_code <= 1 else result.stderr


def test_stats_as_json():
    stats = json.loads(run_command("stats --store sqlite:///windowfit.db --by day --json"))
    assert stats["requests"] == 400
    assert list(stats["stops"]) == ["stop", "length", "tool_call", "filter", "other"]
    assert stats["input_tokens"]["total"] == sum(record.input_tokens or 0 for record in RECORDS)
    assert stats["by"]["day"][0]["key"].endswith("T00:00:00Z")


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("stats --by Model,week --by tag:task", "unknown"),
        ("stats --tag task=nothing", "No calls match"),
        ("calls --cut --limit 3", "gpt-4o"),
        (f"calls {RECORDS[0].id}", "instructions=420"),
        ("cost --new-input 2200", "The change saves"),
        ("cost --calls 100,000 --input 3,000 --output 800 --prices 10,30 --new-input 2200", "saves $800.00"),
        ("cost --calls 100000 --input 3000 --output 800 --prices 10,30 --json", '"total": 5400.0'),
        ("cost --calls 100000 --input 3000 --output 800 --prices 10,30,cny", "5,400.00 CNY"),
        ("cost --calls 1000000 --input 1 --output 0 --model gpt-4o", "2.50"),
        ("capacity --kv-gib 1 --kv-shape 32,8,128", "Requests that fit the cache"),
        ("capacity --per-minute 600 --input 3,000/6,000/9,200 --output 800", "6,000,000"),
        ("advice", "99% of replies need"),
        ("alerts --length-rate 1 --refusal-rate 1", "No alerts"),
        ("alerts --min-calls 401", "Too few calls to evaluate the rules: 400"),
        ("alerts --prometheus", "WindowfitRepliesCutOff"),
        ("prune --before 0d --dry-run", "Would delete 400 calls"),
    ],
)
def test_command_output(command_line, expected):
    assert expected in run_command(command_line)


def test_alerts_exit_with_status_1():
    assert "task=report" in [alert["subject"] for alert in json.loads(run_command("alerts --json", 1))["alerts"]]


@pytest.mark.parametrize(
    ("command_line", "exit_code", "expected"),
    [
        ("stats --since yesterday", 2, "such as 30m"),
        ("stats --since 1h --until 2h", 2, "must be before"),
        ("stats --by modle", 2, "Did you mean 'model'"),
        ("stats --tag task", 2, "NAME=VALUE"),
        ("calls --cursor junk", 2, "earlier page"),
        ("calls nothing", 4, "has no call"),
        ("score nothing 1", 4, "has no call"),
        ("cost --calls 5 --input 5", 2, "need all of"),
        ("cost --calls 5 --input 5 --output 5 --model own", 2, "price of 'own' is unknown"),
        ("cost --calls 5 --input 5 --output 5 --prices 1,1 --since 7d", 2, "--since chooses records"),
        ("capacity --per-minute 5 --input 5 --output 5 --tag a=b", 2, "--tag chooses records"),
        ("capacity --per-minute 5 --input 9/5/1 --output 5", 2, "rising"),
        ("prune --before 3M", 2, "must be an age"),
        ("prune --before 30", 2, "must be an age"),
        ("prune --before 2999-01-01", 2, "in the future"),
        ("export --out windowfit.db", 2, "the store itself"),
        ("export --out no/such.csv", 2, "cannot be written"),
    ],
)
def test_invalid_input_is_reported_and_leaves_the_store_unchanged(store, command_line, exit_code, expected):
    assert expected in run_command(command_line, exit_code)
    assert insight.stats(store)["requests"] == 400


def test_missing_store_is_not_created(tmp_path):
    assert "There is no store" in run_command("stats --store typo.db", 6)
    assert not (tmp_path / "typo.db").exists()


def test_weeks_start_on_monday_and_times_accept_offsets(store):
    times = [
        datetime(2026, 2, 28, 23, tzinfo=UTC),
        datetime(2026, 3, 1, 23, tzinfo=UTC),
        datetime(2026, 3, 2, tzinfo=UTC),
    ]
    store.add(Record(time=time.timestamp(), model="dated") for time in times)
    groups = json.loads(run_command("stats --model dated --by week,month --json"))["by"]

    def get_request_counts(grouping):
        return [(group["key"][:10], group["requests"]) for group in groups[grouping]]

    assert get_request_counts("week") == [("2026-02-23", 2), ("2026-03-02", 1)]
    assert get_request_counts("month") == [("2026-02-01", 1), ("2026-03-01", 2)]
    assert json.loads(run_command("stats --model dated --since 2026-03-02T00:00+01:00 --json"))["requests"] == 2


def test_export_includes_scores():
    run_command(f"score {RECORDS[0].id} -1 --name thumbs")
    calls = [json.loads(line) for line in run_command("export --format jsonl").splitlines()]
    assert (len(calls), calls[0]["scores"]) == (400, {"thumbs": -1})


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "a;=1", "a\r=1", "＝1"])
def test_exported_cells_are_not_formulas(store, tmp_path, text):
    store.add([Record(model=text, tenant=text, served_model=text, tags={"t": text})])
    run_command("export --out calls.csv")
    content = (tmp_path / "calls.csv").read_bytes().decode("utf-8-sig")
    for delimiter in ",;\t":
        cells = [
            cell.strip() for row in csv.reader(io.StringIO(content, newline=""), delimiter=delimiter) for cell in row
        ]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@＝"))]
    assert list(csv.DictReader(io.StringIO(content, newline="")))[-1]["model"].replace("'", "") == text


def test_terminal_control_characters_are_escaped(store):
    store.add([Record(id="odd", model="\x1b[2J[bold]x", tags={"task": "\x1b]0;x\a"})])
    for command_line in ("stats --by model,tag:task", "calls", "calls odd"):
        output = run_command(command_line)
        assert "\\x1b[2J[bold]x" in output
        assert "\x1b" not in output


def test_cost_from_arguments_needs_no_database_library():
    script = "import sys; sys.modules['sqlalchemy'] = None; from windowfit.cli import main; main()"
    for command_line, exit_code in (("cost --calls 1 --input 1 --output 1 --model gpt-4o", 0), ("stats", 5)):
        assert (
            subprocess.run([sys.executable, "-c", script, *command_line.split()], capture_output=True).returncode
            == exit_code
        )


def test_no_csv_cell_exceeds_the_limit_of_excel(store):
    cuts = [Cut("documents", f"🌹{index}", "dropped", 90, 0, "ranked too low; -" * 5) for index in range(400)]
    tags = {f"tag{index}": "🌹" * 150 for index in range(150)}
    store.add([Record(model="large", cuts=cuts, tags=tags, notes=[f"{index} " * 300 for index in range(90)])])
    [row] = csv.DictReader(io.StringIO(run_command("export --model large")))
    assert max(len(cell.encode("utf-16-le")) // 2 for cell in row.values()) in range(32_000, 32_768)
    *kept_cuts, merged_cut = json.loads(row["cuts"])
    assert (merged_cut["place"], merged_cut["before"]) == (f"{400 - len(kept_cuts)} more", 90 * (400 - len(kept_cuts)))
    assert "JSON Lines" in json.loads(row["tags"])["omitted"]
    assert "JSON Lines" in json.loads(row["notes"])[-1]
    assert len(json.loads(run_command("export --model large --format jsonl"))["cuts"]) == 400
