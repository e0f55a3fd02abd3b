import json

import pytest
from click.testing import CliRunner

from windowfit.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch):
    """Return a function that runs the program in an empty directory and asserts its exit code.

    A dict or a list as `stdin` is encoded as JSON.
    """
    monkeypatch.chdir(tmp_path)
    for name in ("WINDOWFIT_CONFIG", "WINDOWFIT_API_KEY", "WINDOWFIT_STORE", "WINDOWFIT_DEBUG"):
        monkeypatch.delenv(name, raising=False)

    def invoke_main(*arguments, stdin=None, exit_code=0):
        if isinstance(stdin, dict | list):
            stdin = json.dumps(stdin)
        result = CliRunner().invoke(main, list(map(str, arguments)), input=stdin, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke_main
