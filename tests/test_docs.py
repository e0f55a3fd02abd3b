"""The manual's examples run, its links resolve, and it lists every setting and command."""

import os
import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from upstream import Upstream

from windowfit import Budget, Quota
from windowfit.calls.record import Record
from windowfit.proxy import ProxySettings

ROOT = Path(__file__).parent.parent
README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, ROOT / "CHANGELOG.md", *MANUAL_PAGES]
for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@for_each_page
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    namespace = {"__name__": "__main__"}
    # The examples do not close their clients, so the server leaves them no connection to pool.
    with Upstream(keep_alive=False) as server:
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        for block in re.finditer(r"(?ms)^```python\n(?P<code>.*?)^```", text):
            padding = "\n" * text.count("\n", 0, block.start("code"))  # Aligns tracebacks with the page.
            exec(compile(padding + block["code"], str(page), "exec"), namespace)


@for_each_page
def test_the_links_resolve(page):
    text = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text(encoding="utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_links_every_page():
    text = README.read_text(encoding="utf-8")
    assert [page.name for page in MANUAL_PAGES if f"(docs/{page.name})" not in text] == []


def test_the_pages_that_the_source_names_exist():
    paths = [path for pattern in ("*.py", "*.js", "*.html") for path in (ROOT / "src").rglob(pattern)]
    names = {name for path in paths for name in re.findall(r"docs/(\w+\.md)", path.read_text(encoding="utf-8"))}
    assert names
    assert names <= {page.name for page in MANUAL_PAGES}


@pytest.mark.parametrize(
    ("settings_class", "page_name"),
    [(Budget, "reference.md"), (Quota, "quotas.md"), (ProxySettings, "proxy.md"), (Record, "records.md")],
)
def test_every_field_is_documented(settings_class, page_name):
    text = (ROOT / "docs" / page_name).read_text(encoding="utf-8")
    names = {field.name for field in fields(settings_class)} - {"alerts"}  # `[alerts]` is a table of its own.
    assert sorted(name for name in names if f"`{name}`" not in text) == []


def test_every_command_is_documented():
    result = subprocess.run([sys.executable, "-m", "windowfit.cli", "--help"], capture_output=True, text=True)
    _, _, listing = result.stdout.partition("Commands:")
    names = re.findall(r"(?m)^  (\w+)", listing)
    text = (ROOT / "docs" / "cli.md").read_text(encoding="utf-8")
    assert names
    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_readme_shows_the_report_that_its_command_prints():
    command, expected_output = re.search(
        r"(?ms)^\$ (windowfit fit .*?)\n(.*?)^```", README.read_text(encoding="utf-8")
    ).groups()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = command.replace("> fitted.json", "")
    environment = os.environ | {"PATH": path}
    result = subprocess.run(command, shell=True, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert set(expected_output.splitlines()) - {"..."} <= set(result.stderr.splitlines())
