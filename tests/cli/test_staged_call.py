import json
import re
from pathlib import Path

import pytest
from conversations import APIS, MODELS, generate_prose
from readers import get_prompt_text, is_final, reply_with_notes, reply_with_section
from upstream import RawResponse, ScriptedReply, Upstream

TEXT = "\n\n".join([*(generate_prose(330, seed) for seed in range(20)), "The password is SECRET-1."])
QUESTION = "What is the password?"
LIMIT_OPTIONS = ("--window", 2000, "--output", 200)
READ_ARGUMENTS = ("read", QUESTION, "terms.txt", *LIMIT_OPTIONS)


@pytest.fixture
def server(run_cli):
    Path("terms.txt").write_text(TEXT)
    with Upstream(default=reply_with_notes) as server:
        yield server


def get_endpoint_options(server):
    return "--model", "gpt-4o", "--endpoint", server.url


def list_filenames():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("api", APIS)
def test_read_prints_answer_and_range_of_each_call(run_cli, server, api):
    result = run_cli(
        *READ_ARGUMENTS, "--model", MODELS[api], "--api", api, "--endpoint", server.url, "--instructions", "Be brief."
    )
    assert result.stdout == "Answer: SECRET-1\n"
    assert all(call.api == api and "Be brief." in get_prompt_text(call) for call in server.calls)
    part_count = len(server.calls) - 1
    assert result.stderr.startswith(f"Reading {part_count} parts in stages")
    assert f":{len(TEXT)}]: read by call {part_count} of {part_count}" in result.stderr
    assert f"Calls: {part_count + 1}, {'cost unknown' if api == 'ollama' else 'costing'}" in result.stderr
    assert list_filenames() == ["terms.txt"]


def test_read_accepts_stdin_and_prints_json(run_cli, server):
    result = run_cli("read", QUESTION, *LIMIT_OPTIONS, *get_endpoint_options(server), "--json", "-q", stdin=TEXT)
    output = json.loads(result.stdout)
    assert (output["text"], output["stop"], output["rounds"]) == ("Answer: SECRET-1", "stop", len(server.calls))
    assert output["report"]["cuts"][0]["place"].startswith("input[0:")
    assert result.stderr == ""


@pytest.mark.parametrize("command", ["read", "write"])
@pytest.mark.parametrize("window", [2000, 50_000])
def test_plan_sends_nothing_and_bounds_calls_and_cost(run_cli, server, command, window):
    server.default = lambda call: reply_with_section(call) if is_final(call) else reply_with_notes(call)
    arguments = (
        command,
        QUESTION,
        "terms.txt",
        *LIMIT_OPTIONS,
        "--window",
        window,
        *get_endpoint_options(server),
        "--json",
    )
    plan = json.loads(run_cli(*arguments, "--plan").stdout)
    assert not server.calls + server.other_requests
    output = json.loads(run_cli(*arguments, "--max-cost", plan["cost"] + 1e-6).stdout)
    assert output["rounds"] <= plan["calls"] <= plan["most_calls"]
    assert 0 < output["cost"] <= plan["cost"]


def test_same_command_resumes_from_checkpoint(run_cli, server):
    error_response = RawResponse(401, {"error": {"message": "No."}})
    server.default = lambda call: error_response if "SECRET" in get_prompt_text(call) else "Nothing."
    failed_result = run_cli(*READ_ARGUMENTS, *get_endpoint_options(server), exit_code=6)
    first_run_call_count = len(server.calls)
    assert failed_result.stdout == ""
    assert "answered 401: No. Set WINDOWFIT_API_KEY" in failed_result.stderr
    with Path(re.search(r"windowfit-unfinished-\w+\.jsonl", failed_result.stderr)[0]).open("a") as file:
        file.write('\n{"half a li')
    server.default = reply_with_notes
    assert run_cli(*READ_ARGUMENTS, *get_endpoint_options(server)).stdout == "Answer: SECRET-1\n"
    assert len(server.calls) == first_run_call_count + 2
    assert list_filenames() == ["terms.txt"]


@pytest.mark.parametrize(
    ("model", "field"), [("gpt-4o", "temperature=0.25"), ("gemini-2.0-flash", "generationConfig.temperature=0.25")]
)
def test_sampling_field_is_sent_in_every_call(run_cli, server, model, field):
    run_cli(*READ_ARGUMENTS, *get_endpoint_options(server), "--model", model, "--field", field)
    assert {call.json.get("generationConfig", call.json)["temperature"] for call in server.calls} == {0.25}


def test_status_429_is_retried(run_cli, server):
    server.script.append(RawResponse(429, {"error": {"message": "Slow down."}}, {"Retry-After": "0"}))
    assert run_cli(*READ_ARGUMENTS, *get_endpoint_options(server)).stdout == "Answer: SECRET-1\n"


def test_truncated_answer_is_continued_or_fails(run_cli, server):
    server.script += [ScriptedReply("The password is written ", stop="length"), "on the door."]
    assert (
        run_cli("read", QUESTION, *get_endpoint_options(server), stdin="A door.").stdout
        == "The password is written on the door.\n"
    )
    server.default = lambda call: ScriptedReply(generate_prose(21, len(server.calls)), stop="length")
    assert "cut off" in run_cli("read", QUESTION, *get_endpoint_options(server), stdin="A door.", exit_code=6).stderr


def test_staged_call_writes_one_record(run_cli, server):
    run_cli(*READ_ARGUMENTS, *get_endpoint_options(server), "--store", "calls.db")
    [record] = json.loads(run_cli("calls", "--store", "calls.db", "--json").stdout)["calls"]
    assert record["rounds"] == len(server.calls)


def test_write_joins_the_sections(run_cli, server):
    server.default = reply_with_section
    result = run_cli("write", "Report on the harbour.", "--sections", 2, *get_endpoint_options(server))
    assert result.stdout == "## Tides\n\nAll about Tides.\n\n## Ropes; Boats\n\nAll about Ropes; Boats.\n"
    assert "[3/3] section 2 of 2" in result.stderr


def test_invalid_input_is_rejected_before_any_call(run_cli, server):
    Path("blank.txt").write_text(" \n")
    assert (
        "no text in blank.txt"
        in run_cli("read", "Why?", "blank.txt", *get_endpoint_options(server), exit_code=4).stderr
    )
    assert "--endpoint" in run_cli(*READ_ARGUMENTS, "--model", "gpt-4o", exit_code=2).stderr
    assert (
        "Raise max_cost"
        in run_cli(*READ_ARGUMENTS, *get_endpoint_options(server), "--max-cost", "0.02", exit_code=6).stderr
    )
    assert "is a file" in run_cli("read", "terms.txt", "blank.txt", *get_endpoint_options(server), exit_code=2).stderr
    assert not server.calls
