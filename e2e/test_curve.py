"""`windowfit curve` against a real llama.cpp server."""

import csv
import json
import subprocess
import sys
from pathlib import Path

from PIL import Image

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


def build_case(llama, question, answer, *evidence):
    request = {"model": llama.model, "temperature": 0, "messages": [{"role": "user", "content": question}]}
    return {"request": request, "answer": answer, "evidence": evidence}


def test_documents_increase_the_accuracy_of_a_real_model(llama, tmp_path):
    rows = list(csv.reader((EXAMPLES_DIRECTORY / "helpdesk-cases.csv").read_text().splitlines()))[1::2]
    cases_path = tmp_path / "cases.jsonl"
    cases_path.write_text("\n".join(json.dumps(build_case(llama, *row)) for row in rows))
    command = [sys.executable, "-m", "windowfit.cli", "curve", cases_path, "--budgets", "0,120", "--json", "--yes"]
    command += ["--documents", EXAMPLES_DIRECTORY / "helpdesk-documents.jsonl"]
    command += ["--endpoint", llama.url, "--model", llama.model]
    command += ["--window", str(llama.window), "--tokenizer", llama.tokenizer, "--output", "40", "--plot", "curve.png"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "24 calls to" in process.stderr

    curve = json.loads(process.stdout)
    without_documents, with_documents = curve["points"]
    assert without_documents["evidence"]["value"] == 0 < with_documents["evidence"]["value"]
    assert without_documents["accuracy"]["value"] < with_documents["accuracy"]["value"]
    assert curve["recommended"] == 120
    assert with_documents["p95_latency"]["value"] > 0
    # The estimate uses the local token count, and the points use the server's.
    total_input_tokens = round(len(rows) * (without_documents["input_tokens"] + with_documents["input_tokens"]))
    assert f"{total_input_tokens:,} input tokens" in process.stderr
    with Image.open(tmp_path / "curve.png") as image:
        assert image.width > image.height
