import json

import pytest
from conversations import User, build_request_body, generate_prose


@pytest.mark.parametrize(
    "arguments", [("--inline-documents", "notes,context"), ("--set", 'inline_documents=[["<context>", "</context>"]]')]
)
def test_marked_region_is_cut(run_cli, arguments):
    context = "\n\n".join([*(generate_prose(200, seed) for seed in range(30)), "The password is SECRET-1."])
    body = build_request_body("openai-chat", [User(f"<context>{context}</context> What is the password?")])
    result = run_cli("fit", "--max-input", 900, *arguments, stdin=body)
    assert "SECRET-1" in json.loads(result.stdout)["messages"][-1]["content"]
    assert "passages omitted" in result.stdout
