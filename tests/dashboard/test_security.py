import gzip
import socket

import pytest
from click.testing import CliRunner

from windowfit.cli import main
from windowfit.dashboard import build_server_url, create_app, resolve_token
from windowfit.errors import InvalidSetting

TOKEN = "a-token-for-these-tests"
ACTIVATION_FORM = {"books": [], "message": "", "chat_budget": 0}


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:9000", "127.0.0.1:1", "[::1]:8788"])
def test_loopback_hosts_are_accepted(start_dashboard, host):
    assert start_dashboard().send("/", Host=host).status == 200


@pytest.mark.parametrize("host", ["site.example", "localhost.site.example", "127.0.0.1.site.example:80", "[", ""])
def test_other_hosts_are_refused(start_dashboard, host):
    assert start_dashboard().send("/api/choices", Host=host).status in (400, 403)


def test_cross_origin_requests_are_refused(start_dashboard):
    client = start_dashboard()
    assert client.send("/api/lore/activate", ACTIVATION_FORM, Origin=f"http://127.0.0.1:{client.port}").status == 200
    for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
        assert client.send("/api/lore/activate", ACTIVATION_FORM, Origin=origin).status == 403
    assert client.send("/api/lore/activate", ACTIVATION_FORM, Content_Type="text/plain").status == 415
    assert client.send("/api/choices", Sec_Fetch_Site="cross-site").status == 403


@pytest.mark.parametrize("path", ["/ui/", "/ui"])
def test_another_site_may_link_to_the_index_page(start_dashboard, path):
    assert start_dashboard(prefix="/ui/").send(path, Sec_Fetch_Site="cross-site").status in (200, 302)


@pytest.mark.parametrize("path", ["/", "/static/main.js", "/api/choices", "/missing"])
def test_every_response_has_the_security_headers(start_dashboard, path):
    headers = start_dashboard().send(path).headers
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert "unsafe" not in headers["Content-Security-Policy"]
    assert headers["X-Content-Type-Options"] == "nosniff"


def test_files_outside_the_static_directory_are_not_served(start_dashboard):
    assert start_dashboard().send("/static/../security.py").status == 404


def test_a_non_loopback_host_requires_a_token(start_dashboard, monkeypatch):
    monkeypatch.delenv("WINDOWFIT_UI_TOKEN", raising=False)
    with pytest.raises(InvalidSetting, match="needs a token"):
        create_app(None, host="0.0.0.0")
    with pytest.raises(InvalidSetting, match="16 characters"):
        create_app(None, token="short")
    assert resolve_token("::1") is None
    assert resolve_token("0.0.0.0") != resolve_token("0.0.0.0")

    client = start_dashboard(token=TOKEN)
    for path in ("/", "/?token=wrong", "/?token=%C3%A9", "/static/main.js", "/api/choices"):
        assert client.send(path).status == 401
    assert client.send("/api/choices", Authorization=f"Bearer {TOKEN}", Host="team.example").status == 200


def test_a_token_in_the_query_sets_a_session_cookie(start_dashboard):
    client = start_dashboard(token=TOKEN, prefix="/ui/")
    assert client.send(f"/ui?token={TOKEN}").headers["Location"].endswith(f"ui/?token={TOKEN}")
    response = client.send(f"/ui/?token={TOKEN}")
    cookie = response.headers["Set-Cookie"]
    assert (response.status, response.headers["Location"]) == (303, "./")
    assert "HttpOnly" in cookie
    assert TOKEN not in cookie
    assert "Path" not in cookie
    assert client.send("/ui/api/choices", Cookie=cookie.partition(";")[0]).status == 200


def test_a_configured_token_is_omitted_from_the_url(monkeypatch):
    assert build_server_url("::1", 80, TOKEN) == f"http://[::1]:80/?token={TOKEN}"
    monkeypatch.setenv("WINDOWFIT_UI_TOKEN", TOKEN)
    assert resolve_token("127.0.0.1") == TOKEN
    assert build_server_url("0.0.0.0", 80, TOKEN, "/ui/") == "http://localhost:80/ui/"


def test_a_mounted_app_keeps_its_body_limit(start_dashboard):
    client = start_dashboard(prefix="/ui/")
    assert client.send("/ui/api/lore/activate", ACTIVATION_FORM | {"message": "x " * 5000}).status == 200
    declared_size_response = client.send("/ui/api/lore/activate", b"", Content_Length=str(65 << 20))
    gzip_response = client.send("/ui/api/lore/activate", gzip.compress(b" " * (65 << 20), 1), Content_Encoding="gzip")
    for response in (declared_size_response, gzip_response):
        assert response.status == 413
        assert "64 MB" in response.text


@pytest.mark.parametrize("body", [b"{", b"[]", b"\xff", b"[" * 100_000, b'{"\\ud83d": 1}'], ids=range(5))
def test_a_malformed_body_returns_400_with_a_message(start_dashboard, body):
    response = start_dashboard().send("/api/fit", body)
    assert (response.status, response.text.endswith(".")) == (400, True)


def test_the_error_for_a_port_in_use_names_the_option(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        _, port = listener.getsockname()
        result = CliRunner().invoke(main, ["ui", f"--port={port}", f"--store={tmp_path}/a.db"])
    assert result.exit_code == 2
    assert "--port" in result.stderr
