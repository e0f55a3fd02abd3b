"""The real Codex CLI, opencode and Gemini CLI each finish a scripted task through `windowfit run`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from agent_session import (
    AGENTS,
    CORRECTION,
    CORRECTION_STEP,
    EXPANSION_STEP,
    FINAL_ANSWER,
    MAX_INPUT,
    OMITTED_LINE,
    OPEN_PLAN_ITEM,
    STEP_COUNT,
    TASK,
)
from providers import find_provider_violations, join_scalars

from windowfit.insight.replay import parse_transcript, replay_transcripts

ROOT = Path(__file__).parents[1]
PROGRAM_DIRECTORY = ROOT / ".e2e" / "agents" / "node_modules" / ".bin"
NAMESPACE_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def get_isolation_command():
    """Return the prefix that runs a command with only a loopback interface, or none if the system cannot do that."""
    try:
        subprocess.run([*NAMESPACE_COMMAND, "true"], capture_output=True, check=True)
    except OSError, subprocess.CalledProcessError:
        return []
    return NAMESPACE_COMMAND


@pytest.fixture(scope="module", params=AGENTS)
def session(request, tmp_path_factory):
    program = PROGRAM_DIRECTORY / request.param
    if not program.exists():
        pytest.fail(f"{request.param} is missing. Run e2e/setup.", pytrace=False)
    directory = tmp_path_factory.mktemp(request.param)
    command = [sys.executable, ROOT / "tests" / "agent_session.py", request.param, program, directory]
    environment = {"PATH": os.environ["PATH"]}
    subprocess.run([*get_isolation_command(), *command], env=environment, check=True)
    result = json.loads((directory / "session.json").read_text(encoding="utf-8"))
    return result | {"directory": directory}


def test_the_agent_finishes_and_its_configuration_is_unchanged(session):
    _, last_run = session["runs"]
    assert [run["exit_code"] for run in session["runs"]] == [0, 0]
    assert FINAL_ANSWER in last_run["stdout"]
    assert session["steps"][-1]["step"] == STEP_COUNT
    assert f"windowfit: {STEP_COUNT - CORRECTION_STEP} calls, {STEP_COUNT - CORRECTION_STEP} cut" in last_run["stderr"]
    assert session["is_config_unchanged"]


def test_each_request_is_valid_and_fits(session):
    for step in session["steps"]:
        assert find_provider_violations(step["api"], step["request"]) == []
        assert step["tokens"] <= MAX_INPUT


def test_each_request_has_the_task_the_correction_and_the_open_plan(session):
    first_steps = {TASK: 1, OPEN_PLAN_ITEM: 2, CORRECTION: CORRECTION_STEP + 1}
    missing_texts = [
        (step["step"], text)
        for step in session["steps"]
        for text, first_step in first_steps.items()
        if step["step"] >= first_step and text not in join_scalars(step["request"])
    ]
    assert missing_texts == []


def test_one_expansion_returns_omitted_text_unseen_by_the_client(session):
    before, after = (join_scalars(step["request"]) for step in session["steps"] if step["step"] == EXPANSION_STEP)
    assert OMITTED_LINE not in before
    assert OMITTED_LINE in after
    assert "1 expanded" in session["runs"][-1]["stderr"]

    client_files = [path.read_bytes() for path in (session["directory"] / "home").rglob("*") if path.is_file()]
    assert any(CORRECTION.encode() in content for content in client_files)  # The client's history is among them.
    assert not any(b"expand_context" in content for content in client_files)


@pytest.mark.parametrize("session", ["codex"], indirect=True)
def test_codex_logs_the_uncut_usage_and_its_log_can_be_replayed(session):
    [log_path] = (session["directory"] / "home" / ".codex" / "sessions").rglob("*.jsonl")
    transcript = parse_transcript([json.loads(line) for line in log_path.read_bytes().splitlines()])
    logged_sizes = [call.billed_input_tokens for call in transcript.calls]
    replayed_sizes = [call.input_tokens for call in replay_transcripts([transcript], []).uncut.calls]
    assert len(logged_sizes) == STEP_COUNT
    assert logged_sizes[-1] > 2 * MAX_INPUT
    assert replayed_sizes == pytest.approx(logged_sizes, rel=0.02)
