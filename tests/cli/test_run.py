"""`windowfit run`: the process, and the configuration of each client. e2e/test_agents.py runs the real clients."""

import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from upstream import ScriptedReply, Upstream

from windowfit import insight
from windowfit.launcher import create_client
from windowfit.store import Store

RUN_COMMAND = [sys.executable, "-m", "windowfit.cli", "run"]
PROXY_URL = "http://127.0.0.1:1/proxy"
POST_SOURCE = """
import json, os, sys, urllib.request
messages = [{"role": ("user", "assistant")[n % 2], "content": f"Line {n} of the chat. " * 20} for n in range(101)]
body = json.dumps({"model": "gpt-4o", "messages": messages}).encode()
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
response = urllib.request.urlopen(urllib.request.Request(url, body, {"Authorization": "Bearer secret"}))
open("usage.json", "w").write(json.dumps(json.load(response)["usage"]))
sys.exit(7)
"""
SIGNAL_SOURCE = """
import signal, sys, time
received = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: received.append(1))
open("ready", "w").close()
while not received:
    time.sleep(0.01)
time.sleep(0.3)
sys.exit(10 * sys.stdin.isatty() + len(received))
"""


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """The upstream of every SDK. The test runs in an empty project, with an empty home directory and environment."""
    search_path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    for name in os.environ.keys() - {"PYTHONPATH"}:
        monkeypatch.delenv(name)
    with Upstream(default=ScriptedReply(input_tokens=1900)) as server:
        for name, value in {"HOME": str(tmp_path / "home"), "PATH": search_path, **server.environment}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)
        yield server


def write_file(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def install_program(name, script=""):
    write_file(f"bin/{name}", f"#!/bin/sh\n{script}\n")
    Path("bin", name).chmod(0o755)


def configure_client(*command, script=""):
    """Return the base URL of each endpoint of `command`, and its launch with `PROXY_URL` for each."""
    install_program(command[0], script)
    client = create_client(command)
    urls = {endpoint.name: endpoint.url for endpoint in client.find_endpoints()}
    return urls, client.build_launch(dict.fromkeys(urls, PROXY_URL))


def wait_until_ready():
    deadline = time.monotonic() + 60
    while not Path("ready").exists():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_calls_are_fitted_and_summarized_and_the_exit_code_is_passed_on(run_cli, server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/gateway/v1")
    monkeypatch.setenv("http_proxy", server.url)  # The program must bypass it to reach windowfit.
    result = run_cli("run", "--max-input", 2000, "--", sys.executable, "-c", POST_SOURCE, exit_code=7)
    [call] = server.calls
    assert (call.target, call.headers["authorization"]) == ("/gateway/v1/chat/completions", "Bearer secret")
    assert len(call.body) < 10_000
    assert "windowfit: 1 call, 1 cut. Sent 1,900 input tokens, and cut " in result.stderr
    assert json.loads(Path("usage.json").read_text())["prompt_tokens"] > 10_000
    assert os.listdir() == ["usage.json"]


def test_a_store_gets_the_billed_usage(run_cli):
    run_cli("run", "--max-input", 2000, "--store", "calls.db", sys.executable, "-c", POST_SOURCE, exit_code=7)
    with Store("calls.db") as store:
        [call] = insight.calls(store)["calls"]
    assert call["input_tokens"] == 1900


@pytest.mark.parametrize("options", [("--set", "report_uncut_usage=false"), ("--config", "off.toml")])
def test_an_explicit_setting_outranks_the_default_of_run(run_cli, options):
    write_file("off.toml", "report_uncut_usage = false")
    run_cli("run", "--max-input", 2000, *options, "--", sys.executable, "-c", POST_SOURCE, exit_code=7)
    assert json.loads(Path("usage.json").read_text())["prompt_tokens"] == 1900


@pytest.mark.parametrize(("options", "expected_count"), [((), 1), (("--max-cost", "1"), 0)])
def test_codex_can_compact_remotely_unless_spending_is_capped(run_cli, server, options, expected_count):
    source = """
import json, sys, urllib.request
url = json.loads(sys.argv[-1].partition("=")[2]) + "/responses/compact"
urllib.request.urlopen(url, json.dumps({"model": "gpt-5", "input": "word " * 5000}).encode())
"""
    server.routes["/v1/responses/compact"] = {"output": []}
    write_file("home/.codex/config.toml", f"openai_base_url = '{server.url}/v1'")
    arguments = ("--max-input", 2000, *options, "--client", "codex", "--", sys.executable, "-c", source)
    run_cli("run", *arguments, exit_code=1 - expected_count)
    assert [request.target for request in server.other_requests].count("/v1/responses/compact") == expected_count


def test_a_project_dotenv_needs_an_explicit_upstream(run_cli, server, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    write_file(".env", f"\ufeffexport OPENAI_BASE_URL='{server.url}/other'\r\n")
    assert "pass its URL as --upstream" in run_cli("run", "--", "true", exit_code=2).stderr
    run_cli("run", "--upstream", server.url, "--", sys.executable, "-c", POST_SOURCE, exit_code=7)
    assert [call.target for call in server.calls] == ["/v1/chat/completions"]


def test_an_invalid_base_url_is_not_repeated(run_cli, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "sk-secret")
    message = run_cli("run", "--", "true", exit_code=2).stderr
    assert "OPENAI_BASE_URL must start with http" in message
    assert "sk-secret" not in message


def test_exit_codes_follow_the_shell(run_cli):
    write_file("notes.txt", "")
    assert "There is no program" in run_cli("run", "--", "no-such-program", exit_code=127).stderr
    assert "not an executable" in run_cli("run", "--", "./notes.txt", exit_code=126).stderr
    assert "No call reached the proxy" in run_cli("run", "--", "sh", "-c", "kill -9 $$", exit_code=137).stderr


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_is_forwarded(signal_number):
    command = [*RUN_COMMAND, "-q", "--", sys.executable, "-c", SIGNAL_SOURCE]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as process:
        wait_until_ready()
        process.send_signal(signal_number)
    assert process.returncode == 1


def test_the_program_has_the_terminal_and_gets_ctrl_c_once():
    controller, terminal = pty.openpty()
    login_source = "import os, sys; os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", login_source, *RUN_COMMAND, "-q", "--", sys.executable, "-c", SIGNAL_SOURCE]
    with subprocess.Popen(command, stdin=terminal) as process:
        wait_until_ready()
        os.write(controller, b"\x03")
    os.close(controller)
    os.close(terminal)
    assert process.returncode == 11


def test_codex_uses_its_profile_and_its_overrides():
    providers = "".join(f"[model_providers.{name}]\nbase_url = 'http://{name}.test/v1'\n" for name in "abc")
    write_file("home/.codex/config.toml", f"model_provider = 'a'\n{providers}")
    write_file("home/.codex/work.config.toml", "model_provider = 'b'")
    assert configure_client("codex", "-p", "work")[0] == {"model_providers.b.base_url": "http://b.test/v1"}
    assert configure_client("codex", "--config=model_provider=c")[0] == {
        "model_providers.c.base_url": "http://c.test/v1"
    }
    _, launch = configure_client("codex", "exec", "--", "-p")
    assert launch.command == ["codex", "exec", "-c", f'model_providers.a.base_url="{PROXY_URL}"', "--", "-p"]


@pytest.mark.parametrize(("status", "host"), [("Logged in using ChatGPT", "chatgpt.com"), ("", "api.openai.com")])
def test_the_default_upstream_of_codex_follows_its_login(status, host):
    urls, _ = configure_client("codex", script=f"echo {status} >&2")
    assert urls["openai_base_url"].startswith(f"https://{host}/")


def test_claude_code_settings_outrank_the_environment(server):
    urls, launch = configure_client("claude")
    assert (urls, launch.command) == ({"ANTHROPIC_BASE_URL": server.url}, ["claude"])
    write_file("home/.claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": "http://gateway.test"}})
    urls, launch = configure_client("claude")
    assert urls == {"ANTHROPIC_BASE_URL": "http://gateway.test"}
    assert launch.command == ["claude", "--settings", json.dumps({"env": {"ANTHROPIC_BASE_URL": PROXY_URL}})]


def test_gemini_reads_the_dotenv_in_its_home_directory(monkeypatch):
    monkeypatch.delenv("GOOGLE_GEMINI_BASE_URL")
    write_file("home/.gemini/.env", "GOOGLE_GEMINI_BASE_URL=http://gateway.test")
    urls, launch = configure_client("gemini")
    assert urls == {"GOOGLE_GEMINI_BASE_URL": "http://gateway.test"}
    assert launch.variables["GOOGLE_GEMINI_BASE_URL"] == PROXY_URL


def test_aider_files_outrank_the_environment(server):
    write_file(".aider.conf.yml", "openai-api-base: http://local.test/v1\nset-env:\n  - COLOR=1")
    write_file(".env", "ANTHROPIC_API_BASE=http://gateway.test")
    urls, launch = configure_client("aider")
    assert (urls["OPENAI_API_BASE"], urls["ANTHROPIC_API_BASE"]) == ("http://local.test/v1", "http://gateway.test")
    assert {f"--set-env={name}={PROXY_URL}" for name in urls} <= set(launch.command)
    assert launch.variables == {"COLOR": "1"}


@pytest.mark.parametrize(
    ("name", "path", "content", "expected_message"),
    [
        ("codex", "home/.codex/config.toml", "model_provider = 'ollama'", "no base_url"),
        ("codex", "home/.codex/config.toml", "key = sk-secret", "syntax error"),
        ("claude", "home/.claude/settings.json", {"env": {"CLAUDE_CODE_USE_BEDROCK": "1"}}, "only Anthropic's API"),
        ("claude", ".claude/settings.json", {"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.1:1"}}, "--upstream"),
        (
            "gemini",
            "home/.gemini/settings.json",
            '//\n{"security":{"auth":{"selectedType":"oauth-personal"}}}',
            "login",
        ),
        ("aider", ".aider.conf.yml", "openai-api-base: !!bool maybe", "syntax error"),
        ("aider", ".aider.conf.yml", "port: !!int ''", "syntax error"),
        ("aider", ".aider.conf.yml", 'set-env: ["COLOR=\\0"]', "NAME=VALUE"),
        ("opencode", "unused", "", "`opencode models --verbose` failed"),
    ],
)
def test_a_configuration_that_cannot_be_redirected_is_refused(run_cli, name, path, content, expected_message):
    write_file(path, content)
    install_program(name)
    message = run_cli("run", "--", name, exit_code=2).stderr
    assert expected_message in message
    assert "sk-secret" not in message
