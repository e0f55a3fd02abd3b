"""Runs a program of examples/ against a server."""

import os
import subprocess
import sys
from pathlib import Path

_EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def run_example(url, name, *arguments, stdin=""):
    """Run the example `name` with `url` as its OpenAI origin, and return the completed process."""
    command = [sys.executable, _EXAMPLES_DIRECTORY / name, *arguments]
    environment = os.environ | {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"}
    return subprocess.run(command, input=stdin, env=environment, capture_output=True, text=True, check=True)
