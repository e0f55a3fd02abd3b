import json

import pytest
from conversations import APIS, build_chat_turns, build_request_body

from windowfit import count


@pytest.mark.parametrize("api", APIS)
def test_request_is_counted_by_section(run_cli, api):
    body = build_request_body(api, build_chat_turns(3))
    size = count(body)
    output = json.loads(run_cli("count", "--json", stdin=body).stdout)
    assert (output["tokens"], output["upper"], output["sections"]) == (size.tokens, size.upper, size.sections)
    total_line, *section_lines = run_cli("count", stdin=body).stdout.splitlines()
    assert f"{size.tokens} tokens" in total_line
    assert total_line.startswith("about") != size.exact
    assert [line.split()[0] for line in section_lines] == ["instructions", "history", "question"]


def test_plain_text_is_counted(run_cli):
    assert run_cli("count", "--model", "gpt-4o", stdin="hello world").output == "2 tokens\n"
    assert run_cli("count", "--tokenizer", "cl100k_base", stdin="hello world").output == "2 tokens\n"
    assert "Add --model" in run_cli("count", stdin="hello world").stderr


@pytest.mark.parametrize("text", ['{"name": "a"}', "{{char}} waves.", '{"name": "a"}\n{"name": "b"}'])
def test_non_request_json_requires_text_option(run_cli, text):
    assert "add --text" in run_cli("count", stdin=text, exit_code=4).stderr
    expected = count(text, model="gpt-4o").tokens
    assert run_cli("count", "--text", "--model", "gpt-4o", stdin=text).stdout == f"{expected} tokens\n"


def test_json_lines_print_one_count_per_request(run_cli):
    bodies = [build_request_body(api, build_chat_turns(2)) for api in APIS]
    lines = run_cli("count", "--json", stdin="\n".join(map(json.dumps, bodies))).stdout.splitlines()
    assert [json.loads(line)["tokens"] for line in lines] == [count(body).tokens for body in bodies]
