"""`windowfit run` reaches the upstream through the HTTP proxy that the program would have used."""

import base64
import os
import sys

import pytest
from upstream import Upstream

POST_SOURCE = """
import json, os, urllib.request
body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hello"}]}).encode()
urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body).close()
"""
RUN_ARGUMENTS = ("run", "--window", 8000, "--", sys.executable, "-c", POST_SOURCE)


@pytest.fixture
def server(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with Upstream() as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def http_proxy():
    with Upstream() as http_proxy:
        yield http_proxy


@pytest.fixture
def remote_server(server, monkeypatch):
    """`server`, which `run` treats as another machine."""
    monkeypatch.setattr("windowfit.launcher.session.is_loopback", lambda _: False)
    return server


@pytest.mark.parametrize(
    ("variable", "scheme"), [("http_proxy", "http://"), ("HTTP_PROXY", ""), ("ALL_PROXY", "http://")]
)
def test_the_environments_proxy_gets_the_call(run_cli, remote_server, http_proxy, monkeypatch, variable, scheme):
    monkeypatch.setenv(variable, http_proxy.url.replace("http://", f"{scheme}ada:secret@"))
    run_cli(*RUN_ARGUMENTS)
    [call] = http_proxy.calls
    assert call.target == f"{remote_server.url}/v1/chat/completions"
    assert call.headers["proxy-authorization"] == f"Basic {base64.b64encode(b'ada:secret').decode()}"
    assert remote_server.calls == []


def test_a_host_in_no_proxy_is_reached_directly(run_cli, remote_server, http_proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", http_proxy.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    run_cli(*RUN_ARGUMENTS)
    assert (len(remote_server.calls), http_proxy.calls) == (1, [])


def test_a_loopback_upstream_is_reached_directly(run_cli, server, http_proxy, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", http_proxy.url)
    run_cli(*RUN_ARGUMENTS)
    assert (len(server.calls), http_proxy.calls) == (1, [])


def test_a_projects_settings_file_cannot_name_the_proxy(run_cli, remote_server, http_proxy, tmp_path):
    (tmp_path / "windowfit.toml").write_text(f'[serve]\nhttp_proxy = "{http_proxy.url}"')
    run_cli(*RUN_ARGUMENTS)
    assert (len(remote_server.calls), http_proxy.calls) == (1, [])


def test_a_socks_proxy_is_an_error_that_omits_its_password(run_cli, remote_server, http_proxy, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", http_proxy.url.replace("http://", "socks5://ada:secret@"))
    result = run_cli(*RUN_ARGUMENTS, exit_code=2)
    assert "ALL_PROXY must start with http://" in result.stderr
    assert "NO_PROXY" in result.stderr
    assert "secret" not in result.stderr
