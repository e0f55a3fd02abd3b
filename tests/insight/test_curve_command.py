import csv
import io
import json
from pathlib import Path
from unittest.mock import ANY

import pytest
from click.testing import CliRunner
from PIL import Image
from upstream import APIS, RawResponse, ScriptedReply, Upstream

from windowfit import Budget
from windowfit.cli import main
from windowfit.insight.curves import Sweep, load_saved_runs

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
CASES_CSV = (EXAMPLES_DIRECTORY / "helpdesk-cases.csv").read_text()
HEADER, *ROWS = csv.reader(io.StringIO(CASES_CSV))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WINDOWFIT_CONFIG", raising=False)
    Path("cases.csv").write_text(CASES_CSV)


def run_curve(options="", exit_code=0, cases="cases.csv"):
    documents = str(EXAMPLES_DIRECTORY / "helpdesk-documents.jsonl")
    arguments = f"{cases} --budgets 40,400 --model gpt-4o {options}"
    result = CliRunner().invoke(main, ["curve", "--documents", documents, *arguments.split()])
    assert result.exit_code == exit_code, result.output
    return result


def get_points(options="", **kwargs):
    return json.loads(run_curve(f"--json {options}", **kwargs).stdout)["points"]


def test_curve_is_printed_saved_and_plotted():
    assert "Recommended: sections.documents.max = 400" in run_curve("--plot curve.png").stdout
    curves, _ = load_saved_runs()
    assert [(curve.name, curve.cases) for curve in curves] == [("cases-documents", 24)]
    with Image.open("curve.png") as image:
        assert len(image.getcolors(1 << 20)) > 10


def encode_semicolon_csv():
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=";").writerows([[name.upper() for name in HEADER], [""] * 4, *ROWS])
    return buffer.getvalue().encode("utf-8-sig")


def encode_utf16_json_lines():
    cases = [{"question": question, "answer": answer, "evidence": evidence} for question, answer, *evidence in ROWS]
    return "\r\n\r\n".join(map(json.dumps, cases)).encode("utf-16")


def encode_csv_with_preamble():
    return f"sep=,\r\nQuestion bank; March,,,\r\n,,,\r\n{CASES_CSV}".encode()


@pytest.mark.parametrize("encode_cases", [encode_semicolon_csv, encode_utf16_json_lines, encode_csv_with_preamble])
def test_case_file_encodings_and_dialects(encode_cases):
    Path("saved.txt").write_bytes(encode_cases())
    for point, expected_point in zip(get_points(cases="saved.txt"), get_points(), strict=True):
        assert point == expected_point | {"failures": ANY}  # The line numbers differ.


def test_exit_status_is_1_below_floor_or_baseline():
    run_curve("--budgets 40 --floor 99%", exit_code=1)
    run_curve("--save before.json")
    assert "Nothing fell" in run_curve("--against before.json").stdout
    assert "At 400, evidence fell" in run_curve("--against before.json --max-input 90", exit_code=1).stdout
    assert "would overwrite" in run_curve("--against before.json --save before.json", exit_code=2).stderr


def test_cost_is_shown_and_nothing_is_sent_without_confirmation():
    with Upstream() as server:
        stderr = run_curve(f"--endpoint {server.url} --prices 10,30 --output 50", exit_code=2).stderr
    assert "48 calls" in stderr
    assert "and at most" in stderr
    assert not server.calls


@pytest.mark.parametrize("api", APIS)
def test_endpoint_replies_are_measured(api):
    with Upstream(default=ScriptedReply("45 days [returns]", input_tokens=100, output_tokens=10)) as server:
        last_point = get_points(f"--endpoint {server.url} --api {api} --prices 10,30 --workers 4 --yes")[-1]
    assert {call.api for call in server.calls} == {api}
    assert all(b"Answer briefly" in call.body for call in server.calls)
    assert ("max_tokens" in server.calls[0].json) == (api == "anthropic")
    assert (last_point["accuracy"]["value"], last_point["citations"]["value"], float(last_point["cost"])) == (
        1 / 24,
        2 / 24,
        0.0013,
    )
    assert last_point["p95_latency"]["value"] > 0


def test_command_resumes_after_a_failure():
    with Upstream(*["OK."] * 10, RawResponse(400, {"error": {"message": "No credit."}})) as server:
        assert "10 of 48 calls are done" in run_curve(f"--endpoint {server.url} --yes", exit_code=6).stderr
        assert "Resuming: 10 of 48" in run_curve(f"--endpoint {server.url} --yes").stderr
    assert len(server.calls) == 49
    assert not list(Path().rglob("unfinished-*"))


def test_custom_grader(monkeypatch):
    monkeypatch.syspath_prepend("unused")  # so that the command's addition to the path is undone
    Path("lenient.py").write_text("def judge(case, reply):\n    return reply == 'OK.'\n")
    with Upstream() as server:
        assert get_points(f"--endpoint {server.url} --grader lenient:judge --yes")[0]["accuracy"]["value"] == 1


@pytest.mark.parametrize(
    ("content", "options", "exit_code", "message"),
    [
        ("question,answer\nWhy?,1,2\n", "", 4, "cases.csv, line 2: it has more cells"),
        ('question,answer\n"Why?,1\n', "", 4, "not valid CSV"),
        ("query,answer\nWhy?,1\n", "", 4, "It has: query, answer"),
        ("", "", 4, "holds no cases"),
        (CASES_CSV, "--budgets 1,000,2,000", 2, "no thousands separator"),
        (CASES_CSV, "--floor 90", 2, "such as 0.9 or 90%"),
        (CASES_CSV, "--plot curve.bmp", 2, ".png, .svg, .pdf"),
    ],
    ids=range(7),
)
def test_invalid_input_is_reported(content, options, exit_code, message):
    Path("cases.csv").write_text(content)
    assert message in run_curve(options, exit_code).stderr


def test_failed_cases_are_reported_for_each_budget():
    output = run_curve("--failures").stdout
    [curve], _ = load_saved_runs()
    small_point, _ = curve.points
    [group] = small_point.failures
    assert (group.reason, curve.cases_file) == ("evidence_cut", "cases.csv")
    assert group.count == len(group.cases) == round(24 * (1 - small_point.evidence.value))
    assert f"At 40, evidence cut: {group.cases[0]}, " in output
    for location in group.cases:
        question, *_ = ROWS[int(location.removeprefix("line ")) - 2]
        assert f"{location} (evidence cut) {question}" in output
        assert question not in json.dumps(curve.to_dict())


def test_each_failure_has_its_reason():
    documents = ["Refunds take 6 days."]
    cases = [
        {"question": "How long do refunds take?", "answer": "6 days", "documents": documents},
        {"question": "And returns?", "answer": "9 days", "evidence": "9 days", "documents": documents},
        {"question": "Why? " * 500, "answer": "6 days", "documents": documents},
    ]
    curve = Sweep(cases, [0, 100], budget=Budget(max_input=300), model="gpt-4o").run(lambda _: "I do not know.")
    assert [{group.reason: group.cases for group in point.failures} for point in curve.points] == [
        {"refused": ["cases[2]"], "evidence_absent": ["cases[1]"], "evidence_cut": ["cases[0]"]},
        {"refused": ["cases[2]"], "evidence_absent": ["cases[1]"], "wrong_answer": ["cases[0]"]},
    ]


def test_costs_have_their_currency():
    assert "$0.00" in run_curve().stdout
    assert " CNY" in run_curve("--prices 70,210,CNY").stdout
