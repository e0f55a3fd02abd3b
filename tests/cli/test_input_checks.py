import pytest

CSV_CASES = 'question,evidence\n"How long?\n```\nrefund()\n```",take 6 days\n'
JSON_CASES = '{"question": "How long?", "evidence": "take 6 days"}\n'


@pytest.mark.parametrize("cases", [CSV_CASES, JSON_CASES])
@pytest.mark.parametrize(
    "template", ["{}", "```text\n{}```\n", "Here they are:\r\n\r\n~~~\r\n{}~~~\r\nAnything else?\r\n"]
)
def test_markdown_fence_around_cases_is_ignored(run_cli, tmp_path, cases, template):
    cases_path, documents_path = tmp_path / "cases.txt", tmp_path / "documents.txt"
    cases_path.write_text(template.format(cases))
    documents_path.write_text("Refunds take 6 days.")
    result = run_cli("curve", cases_path, "--documents", documents_path, "--model", "gpt-4o", "--budgets", "60,100")
    assert ": 1 case" in result.stdout


@pytest.mark.parametrize("arguments", [("read", "Why?"), ("write", "A poem."), ("fit",), ("count",)])
def test_unknown_api_is_a_usage_error_whatever_the_input(run_cli, arguments):
    result = run_cli(*arguments, "missing.txt", "--model", "gpt-4o", "--api", "unknown", exit_code=2)
    assert "There is no api 'unknown'" in result.stderr
