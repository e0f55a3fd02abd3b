"""Drives a real coding agent through `windowfit run`, against a scripted upstream on loopback.

    python agent_session.py CLIENT PROGRAM DIRECTORY

It writes DIRECTORY/session.json. It is a separate program so that it can run in a network namespace.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from providers import get_turns
from upstream import ScriptedReply, Upstream

from windowfit import count

MAX_INPUT = 32_000
STEP_COUNT = 60
CORRECTION_STEP = 30
"""The last step before the user's correction."""
EXPANSION_STEP = 55
TASK = "Audit every ledger file under books/ and list the entries that lack a receipt."
CORRECTION = "Correction: ignore entries below 40 euros, and never edit books/ledger_07.txt."
OPEN_PLAN_ITEM = "Write the list of unreceipted entries to audit.md"
FINAL_ANSWER = "The audit is complete."
_LINES_PER_FILE = 60
_TIMEOUT_SECONDS = 300
_CACHE_MARKER = re.compile(r', "cache_control": \{[^}]*\}')


def build_ledger_line(file_number, line_number):
    amount = (file_number * 7919 + line_number * 104729) % 9973
    return f"Entry {file_number}-{line_number}: paid {amount} euros to supplier {amount % 89} for order {amount * 31}."


OMITTED_LINE = build_ledger_line(3, _LINES_PER_FILE // 2)
EXPANSION_QUERY, _, _ = OMITTED_LINE.partition(" paid")


@dataclass
class Agent:
    """How to configure and drive one client. `{url}` in `config_text` is the upstream."""

    config_path: str
    config_text: str
    start_arguments: list[str]
    resume_arguments: list[str]
    plan_call: tuple[str, dict]
    build_read_call: Callable[[Path], tuple[str, dict]]
    variables: dict[str, str] = field(default_factory=dict)


_CODEX_CONFIG = """
model = "gpt-5"
model_provider = "scripted"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel = { exporter = "none", metrics_exporter = "none" }
tools.update_plan.enabled = true

[features]
apps = false
plugins = false
remote_plugin = false
statsig_gates = false
daemon_auto_start = false
daemon_updates = false

[model_providers.scripted]
name = "scripted"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
"""
_OPENCODE_CONFIG = {
    "$schema": "https://opencode.ai/config.json",
    "model": "anthropic/claude-sonnet-4-6",
    "enabled_providers": ["anthropic"],
    "snapshot": False,
    "provider": {"anthropic": {"options": {"baseURL": "{url}/v1"}}},
}
_GEMINI_CONFIG = {
    "general": {"enableAutoUpdate": False},
    "privacy": {"usageStatisticsEnabled": False},
    "telemetry": {"enabled": False},
    "tools": {"allowed": ["write_todos"]},
    "model": {"name": "gemini-2.5-pro", "disableLoopDetection": True},
}
_OPENCODE_FEATURES = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")

AGENTS = {
    "codex": Agent(
        ".codex/config.toml",
        _CODEX_CONFIG,
        ["exec", "--skip-git-repo-check"],
        ["exec", "--skip-git-repo-check", "resume", "--last"],
        ("update_plan", {"plan": [{"step": OPEN_PLAN_ITEM, "status": "pending"}]}),
        lambda path: ("exec_command", {"cmd": f"cat books/{path.name}", "login": False}),
        {"OPENAI_API_KEY": "made-up"},
    ),
    "opencode": Agent(
        ".config/opencode/opencode.json",
        json.dumps(_OPENCODE_CONFIG),
        ["run"],
        ["run", "--continue"],
        ("todowrite", {"todos": [{"content": OPEN_PLAN_ITEM, "status": "pending", "priority": "high"}]}),
        lambda path: ("read", {"filePath": str(path)}),
        {"ANTHROPIC_API_KEY": "made-up", **{f"OPENCODE_DISABLE_{name}": "1" for name in _OPENCODE_FEATURES}},
    ),
    "gemini": Agent(
        ".gemini/settings.json",
        json.dumps(_GEMINI_CONFIG),
        ["--prompt"],
        ["--resume", "latest", "--prompt"],
        ("write_todos", {"todos": [{"description": OPEN_PLAN_ITEM, "status": "pending"}]}),
        lambda path: ("read_file", {"file_path": str(path)}),
        {"GEMINI_API_KEY": "made-up", "GOOGLE_GEMINI_BASE_URL": "{url}", "GEMINI_CLI_TRUST_WORKSPACE": "true"},
    ),
}


class ScriptedModel:
    """Makes a plan, reads one file in each step, and stops once for the correction. It bills with a prompt cache."""

    def __init__(self, agent, project_directory):
        self.steps = []
        self._agent = agent
        self._project_directory = project_directory
        self._step = 1
        self._has_expanded = False
        self._previous_text = ""

    def __call__(self, request):
        if not request.json.get("tools"):  # The client asks for a title.
            return "Ledger audit"
        model = request.json.get("model") or _GEMINI_CONFIG["model"]["name"]
        input_tokens = count(request.json, api=request.api, model=model).tokens
        self.steps.append({"step": self._step, "api": request.api, "tokens": input_tokens, "request": request.json})
        reply = self._build_reply()
        reply.input_tokens = input_tokens
        reply.cached_tokens = int(reply.input_tokens * self._measure_cached_share(request))
        reply.chunk_length = 200
        return reply

    def _measure_cached_share(self, request):
        """Return the share of the prompt that is a prefix of the previous one."""
        fields = request.json
        header = [fields.get(key) for key in ("tools", "instructions", "system", "systemInstruction")]
        text = _CACHE_MARKER.sub("", json.dumps([header, get_turns(request.api, fields)]))
        shared_text = os.path.commonprefix([self._previous_text, text])  # noqa: RUF071, these are not paths
        self._previous_text = text
        return len(shared_text) / len(text)

    def _build_reply(self):
        step = self._step
        if step == EXPANSION_STEP and not self._has_expanded:
            self._has_expanded = True
            call = "expand_context", json.dumps({"query": EXPANSION_QUERY})
            return ScriptedReply("I will check an earlier entry.", tool_call=call, reasoning="That file was omitted.")
        self._step += 1
        if step == CORRECTION_STEP:
            return ScriptedReply("Half of the files are read.")
        if step >= STEP_COUNT:
            return ScriptedReply(FINAL_ANSWER)
        path = get_ledger_path(self._project_directory, step)
        name, arguments = self._agent.plan_call if step == 1 else self._agent.build_read_call(path)
        return ScriptedReply("", tool_call=(name, json.dumps(arguments)))


def get_ledger_path(project_directory, number):
    return project_directory / "books" / f"ledger_{number:02}.txt"


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def run_session(agent, program, directory):
    """Run the task and then the correction, and return what the upstream and the user saw."""
    home_directory = directory / "home"
    project_directory = directory / "project"
    for number in range(STEP_COUNT):
        lines = [build_ledger_line(number, line_number) for line_number in range(_LINES_PER_FILE)]
        write_file(get_ledger_path(project_directory, number), "\n".join(lines))

    model = ScriptedModel(agent, project_directory)
    with Upstream(default=model) as server:
        config_path = home_directory / agent.config_path
        config_text = agent.config_text.replace("{url}", server.url)
        write_file(config_path, config_text)
        environment = {
            "HOME": str(home_directory),
            "PATH": os.environ["PATH"],
            "npm_config_registry": server.url,  # opencode installs its plugin package in the background.
            **{name: value.replace("{url}", server.url) for name, value in agent.variables.items()},
        }
        windowfit = Path(sys.executable).with_name("windowfit")
        runs = []
        for arguments in ([*agent.start_arguments, TASK], [*agent.resume_arguments, CORRECTION]):
            result = subprocess.run(
                [windowfit, "run", "--max-input", str(MAX_INPUT), "--", program, *arguments],
                cwd=project_directory,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_SECONDS,
            )
            runs.append({"exit_code": result.returncode, "stdout": result.stdout, "stderr": result.stderr})
    is_config_unchanged = config_path.read_text(encoding="utf-8") == config_text
    return {"steps": model.steps, "runs": runs, "is_config_unchanged": is_config_unchanged}


if __name__ == "__main__":
    client_name, program_path, output_directory = sys.argv[1:]
    session = run_session(AGENTS[client_name], program_path, Path(output_directory))
    write_file(Path(output_directory, "session.json"), json.dumps(session))
