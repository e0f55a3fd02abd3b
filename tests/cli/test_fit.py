import json
from pathlib import Path

import pytest
from conversations import APIS, User, build_chat_turns, build_request_body, generate_prose
from upstream import RawResponse, Upstream

from windowfit import Budget, count, fit

BOOK_PATH = Path(__file__).parents[2] / "examples" / "saltmere.json"
SHORT_REQUEST = build_request_body("openai-chat", [User("When is my refund paid? Café")])
LONG_REQUEST = build_request_body("openai-chat", build_chat_turns(30))
OVERSIZED_QUESTION_REQUEST = build_request_body("openai-chat", [User(generate_prose(3000))])


def encode_json_lines(*values):
    return "".join(json.dumps(value) + "\n" for value in values)


def get_last_message_text(result):
    return json.loads(result.stdout)["messages"][-1]["content"]


@pytest.mark.parametrize("api", APIS)
def test_request_goes_to_stdout_and_report_to_stderr(run_cli, api):
    body = build_request_body(api, build_chat_turns(30))
    fitted = fit(body, Budget(max_input=1500))
    result = run_cli("fit", "--max-input", "1,500", stdin=body)
    assert json.loads(result.stdout) == fitted.request != body
    assert result.stderr == f"{fitted.report}\n"


def test_report_can_be_json_or_suppressed(run_cli):
    report = json.loads(run_cli("fit", "--max-input", 1500, "--json", stdin=LONG_REQUEST).stderr)
    assert report["input_tokens"] <= 1500 < report["input_tokens_before"] == count(LONG_REQUEST).tokens
    assert run_cli("fit", "-q", stdin=LONG_REQUEST).stderr == ""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_file_encodings_and_line_endings_are_accepted(run_cli, encoding, newline):
    Path("IN.JSON").write_text(json.dumps(SHORT_REQUEST, indent=1, ensure_ascii=False), encoding, newline=newline)
    Path("Refunds.MD").write_text("# Refunds\n\nThey take six days.\nCafé vouchers too.", encoding, newline=newline)
    question = get_last_message_text(run_cli("fit", "IN.JSON", "--documents", "Refunds.MD"))
    assert "# Refunds\n\nThey take six days.\nCafé vouchers too." in question
    assert "[Refunds.MD]" in question
    assert question.endswith("When is my refund paid? Café")


def test_failed_request_in_json_lines_prints_null(run_cli):
    result = run_cli(
        "fit",
        "--max-input",
        1500,
        stdin=encode_json_lines(SHORT_REQUEST, OVERSIZED_QUESTION_REQUEST)
        + "\n"
        + encode_json_lines({"a": 1}, LONG_REQUEST),
        exit_code=3,
    )
    outputs = list(map(json.loads, result.stdout.splitlines()))
    assert outputs == [SHORT_REQUEST, None, None, fit(LONG_REQUEST, Budget(max_input=1500)).request]
    assert "line 2: The request needs" in result.stderr
    assert "line 4:" in result.stderr
    assert result.stderr.endswith("2 of 4 requests failed.\n")


@pytest.mark.parametrize("key", ["body", "params", "request"])
def test_batch_line_keeps_its_envelope_and_stays_one_line(run_cli, key):
    Path("batch.jsonl").write_text(encode_json_lines({"custom_id": "a", key: LONG_REQUEST}))
    [line] = run_cli("fit", "batch.jsonl", "--max-input", 1500).stdout.splitlines()
    assert json.loads(line) == {"custom_id": "a", key: fit(LONG_REQUEST, Budget(max_input=1500)).request}


def test_documents_examples_facts_and_pinned_messages_are_included(run_cli):
    Path("docs/.git").mkdir(parents=True)
    Path("docs/hours.txt").write_text("The ferry leaves at nine.")
    Path("docs/.git/hidden.txt").write_text("Not for the model.")
    Path("more.jsonl").write_text(
        encode_json_lines({"id": "fares", "text": "The ferry costs 4 euros."}, "Dogs ride the ferry.")
    )
    Path("pairs.jsonl").write_text(encode_json_lines(["Hello", "Ahoy"]))
    options = ["--documents", "docs", "--documents", "more.jsonl", "--examples", "pairs.jsonl"]
    options += ["--keep", "3,4", "--max-input", 2500]
    result = run_cli("fit", *options, "--fact", "Berth 7 is closed.", stdin=LONG_REQUEST)
    contents = [message["content"] for message in json.loads(result.stdout)["messages"]]
    assert contents[1:3] == ["Hello", "Ahoy"]
    for text in ("[hours.txt]", "leaves at nine", "[fares]", "Dogs ride", "Berth 7 is closed."):
        assert text in contents[-1]
    assert all(LONG_REQUEST["messages"][index]["content"] in "".join(contents) for index in (3, 4))
    assert LONG_REQUEST["messages"][6]["content"] not in contents
    assert "Not for the model" not in result.stdout


def test_empty_document_list_prints_warning(run_cli):
    Path("empty.jsonl").touch()
    assert (
        "empty.jsonl contains no document"
        in run_cli("fit", "-q", "--documents", "empty.jsonl", stdin=SHORT_REQUEST).stderr
    )


def test_lore_timers_persist_between_runs(run_cli):
    options = ("fit", "--lore", BOOK_PATH, "--char", "Tobin", "--user", "Mika")
    first, later = (build_request_body("openai-chat", [User(text)]) for text in ("Who is Odile?", "Go on."))
    assert "trusts Tobin, but not yet Mika" in run_cli(*options, "--lore-state", "state.json", stdin=first).stdout
    assert "trusts Tobin" in run_cli(*options, "--lore-state", "state.json", stdin=later).stdout
    assert "trusts Tobin" not in run_cli(*options, stdin=later).stdout


def test_summary_is_generated_once_and_then_read_from_file(run_cli, monkeypatch):
    monkeypatch.setenv("WINDOWFIT_API_KEY", "made-up")
    with Upstream(default="They talked about ropes.") as server:
        options = ("--summarize", "gpt-4o-mini", "--endpoint", server.url, "--summary", "summary.json")
        first, second = (run_cli("fit", "--max-input", 2000, *options, stdin=LONG_REQUEST) for _ in range(2))
    assert "They talked about ropes." in first.stdout == second.stdout
    assert [call.headers["authorization"] for call in server.calls] == ["Bearer made-up"]
    assert json.loads(Path("summary.json").read_text())["version"] == 1


def test_provider_key_is_not_sent_to_other_origin_and_401_prints_hint(run_cli, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    with Upstream(default=RawResponse(401, {"error": {"message": "No key."}})) as server:
        result = run_cli(
            "fit", "--max-input", 2000, "--summarize", "gpt-4o-mini", "--endpoint", server.url, stdin=LONG_REQUEST
        )
    assert "authorization" not in server.calls[0].headers
    assert "Set WINDOWFIT_API_KEY" in result.stderr
    assert "The extracted digest stands in" in result.stderr


def test_options_override_settings_file(run_cli, monkeypatch):
    def get_input_budget(*options):
        return json.loads(run_cli("fit", "--json", *options, stdin=SHORT_REQUEST).stderr)["input_budget"]

    Path("windowfit.toml").write_text('max_input = 900\n[models."gpt-4*"]\nmax_input = 800\n')
    Path("other.toml").write_text("window = 8192\n")
    assert get_input_budget() == 800
    assert get_input_budget("--model", "claude-sonnet-4-5", "--api", "openai-chat") == 900
    assert get_input_budget("--max-input", 700) == get_input_budget("--set", "max-input=700") == 700
    assert get_input_budget("--config", "other.toml") == 8192 - 100 - 200
    monkeypatch.setenv("WINDOWFIT_CONFIG", "other.toml")
    assert get_input_budget("--margin", 0) == 8192 - 100


def test_set_option_accepts_nested_key(run_cli):
    report = json.loads(run_cli("fit", "--json", "--set", "sections.history.max=600", stdin=LONG_REQUEST).stderr)
    assert 0 < report["sections"]["history"]["after"] <= 600


@pytest.mark.parametrize(
    ("options", "stdin", "exit_code", "message"),
    [
        (["--max-input", 500], OVERSIZED_QUESTION_REQUEST, 3, "500 are available"),
        (["--max-input", 1500, "--overflow", "refuse"], LONG_REQUEST, 3, 'overflow="cut"'),
        (["--max-imput", 5], SHORT_REQUEST, 2, "--max-input"),
        (["--max-input", "lots"], SHORT_REQUEST, 2, "max_input must be a whole number"),
        (["--set", "marjin=3"], SHORT_REQUEST, 2, "Did you mean 'margin'?"),
        (["--set", "margin"], SHORT_REQUEST, 2, "NAME=VALUE"),
        (["--window", 1000, "--output", 2000], SHORT_REQUEST, 2, "leave no input"),
        (["--model", "home-made"], SHORT_REQUEST, 2, "Set `window`"),
        (["--config", "missing.toml"], SHORT_REQUEST, 2, "missing.toml"),
        (["--keep", "first"], SHORT_REQUEST, 2, "indexes of messages"),
        (["--summarize", "gpt-4o"], SHORT_REQUEST, 2, "--endpoint"),
        (["--summarize", "gpt-4o", "--endpoint", "localhost"], SHORT_REQUEST, 2, "must be a URL"),
        (["--documents", "-"], SHORT_REQUEST, 2, "only once"),
        (["--keep", 9], SHORT_REQUEST, 4, "keep[0] is 9"),
        (["missing.json"], "", 4, "missing.json cannot be read"),
        (["."], "", 4, "cannot be read"),
        ([], "", 4, "contains no request"),
        ([], '{\n"model": }', 4, "line 2, column 10"),
        ([], '{"messages": [], "seed": NaN}', 4, "contains NaN"),
        ([], b'{"model": "caf\xe9"}', 4, "not UTF-8"),
        ([], SHORT_REQUEST["messages"], 4, "only messages"),
        ([], {"model": "gpt-4o", "messages": [{"role": "user", "content": 5}]}, 4, "messages[0].content"),
        ([], "42", 4, "A request is an object"),
        pytest.param([], "[" * 100_000, 4, "nested", id="deep"),
    ],
)
def test_error_prints_one_line_and_sets_exit_code(run_cli, options, stdin, exit_code, message):
    result = run_cli("fit", *options, stdin=stdin, exit_code=exit_code)
    [line] = result.stderr.splitlines()
    assert message in line
    assert result.stdout == ""


def test_control_characters_are_escaped_and_round_trip(run_cli):
    body = {"model": "x\x1b[2J", "messages": [{"role": "user", "content": "a\x9b2J \u202e \ud83d 灯台"}]}
    result = run_cli("fit", "--window", 4000, stdin=body)
    assert json.loads(result.stdout) == body
    assert not set(result.output) & set("\x1b\x9b\u202e")
    assert "灯台" in result.stdout
