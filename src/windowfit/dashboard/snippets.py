"""The commands and code that an empty page suggests. They name this server's store and directory."""

import json
import shlex
from pathlib import Path

from windowfit.insight.curves import DEFAULT_RUNS_DIRECTORY
from windowfit.store import Store

_SAMPLE_CASES = (
    {
        "question": "How long do refunds take?",
        "answer": "6 days",
        "documents": ["Parcels leave on the next working day.", "Refunds take 6 days."],
    },
    {"question": "When do you open?", "answer": "9:30", "documents": ["We open at 9:30.", "We close at 18:00."]},
)


def build_store_snippets(store: Store) -> dict[str, str]:
    """Return the Python code and the shell command that record calls in `store`. A password is masked."""
    location = store.url.removeprefix("sqlite:///")
    imports = "from openai import OpenAI\nfrom windowfit import wrap"
    return {
        "location": location,
        "wrap": f"{imports}\n\nclient = wrap(OpenAI(), store={json.dumps(location, ensure_ascii=False)})",
        "serve": f"windowfit serve --upstream https://api.openai.com --store {shlex.quote(location)}",
    }


def build_curve_snippets(directory: Path) -> dict[str, str]:
    """Return a file of cases, and the command that saves their curve in `directory`."""
    command = "windowfit curve cases.jsonl --model gpt-4o --budgets 0,50,100"
    if directory != DEFAULT_RUNS_DIRECTORY:
        command += f" --save {shlex.quote(str(directory.absolute() / 'first-run.json'))}"
    return {"cases": "\n".join(map(json.dumps, _SAMPLE_CASES)), "command": command, "directory": str(Path.cwd())}
