import json
import os
import subprocess
import sys

import pytest

from windowfit.cli import COMMANDS

MODULE_ARGUMENTS = ["-m", "windowfit.cli"]
PROGRAM = [sys.executable, *MODULE_ARGUMENTS]


def get_imported_modules(*arguments, stdin=""):
    command = [sys.executable, "-X", "importtime", *MODULE_ARGUMENTS, *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, check=True)
    return {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_has_help(run_cli, name):
    assert f"  {name} " in run_cli("--help").stdout
    assert run_cli(name, "--help").stdout.startswith(f"Usage: windowfit {name}")


def test_misspelled_command_gets_suggestion(run_cli):
    assert "Did you mean 'count'?" in run_cli("cuont", exit_code=2).stderr


def test_help_imports_no_command():
    modules = {name for name in get_imported_modules("--help") if name.startswith("windowfit")}
    assert modules == {
        "windowfit",
        "windowfit.cli",
        "windowfit.cli.errors",
        "windowfit.cli.terminal",
        "windowfit.errors",
        "windowfit.lazy",
    }


def test_basic_fit_imports_no_slow_module():
    body = json.dumps({"model": "gpt-4o", "messages": [{"role": "user", "content": "Hi"}]})
    modules = get_imported_modules("fit", stdin=body)
    assert "splintr" in modules
    assert not modules & {"pydantic", "sqlalchemy", "aiohttp", "PIL", "pypdf", "asyncio", "rich.console", "http.client"}


def test_non_ascii_text_is_preserved_in_ascii_locale():
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "灯台"}]}
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*PROGRAM, "fit", "--fact", "Café"]
    result = subprocess.run(command, input=json.dumps(body).encode(), capture_output=True, env=environment, check=True)
    assert json.loads(result.stdout)["messages"][0]["content"] == "<facts>\nCafé\n</facts>\n\n灯台"


def test_broken_pipe_prints_no_traceback():
    with subprocess.Popen([*PROGRAM, "models", "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"{\n"
        process.stdout.close()
        assert process.stderr.read() == b""
