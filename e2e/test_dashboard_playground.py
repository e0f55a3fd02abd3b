"""The Playground's two views in Chromium."""

import json
import re
from pathlib import Path

import pytest
from cli.test_replay import build_claude_log
from dashboard_pages import copy_to_clipboard, get_card, get_tile_value, run_dashboard
from playwright.sync_api import expect

from windowfit import Budget, fit
from windowfit.insight.replay import fit_step, parse_transcript, replay_transcripts

DOCUMENTS_PATH = Path(__file__).parents[1] / "examples" / "helpdesk-documents.jsonl"
SETTINGS_TOML = 'max_input = 90000\n\n[models."gpt-*"]\nmax_input = 80000\n\n[alerts]\nmin_calls = 5\n'
SHORT_REQUEST = {"model": "gpt-4o", "messages": [{"role": "user", "content": "How long do I have to return a part?"}]}
LOG_ENTRIES = build_claude_log()
LOG_FILE = {"name": "session.jsonl", "mimeType": "", "buffer": "\n".join(map(json.dumps, LOG_ENTRIES)).encode("utf-16")}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    directory = tmp_path_factory.mktemp("playground")
    (directory / "windowfit.toml").write_text(SETTINGS_TOML)
    with run_dashboard(directory) as url:
        yield url


@pytest.fixture
def editor(page, origin):
    """The request editor, once the sample is fitted."""
    page.goto(f"{origin}#playground")
    expect(get_tile_value(page, "Sent")).to_be_visible()
    return page.get_by_label("Request JSON")


def copy_request(page):
    return json.loads(copy_to_clipboard(page, "request"))


def paste_over_text(page, editor, text):
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    editor.press("ControlOrMeta+a")
    editor.press("ControlOrMeta+v")


def test_copied_settings_can_be_appended_to_an_existing_file(page, editor, tmp_path):
    page.get_by_label("Section to cut first").select_option("history")
    page.get_by_text("Minimum and maximum tokens by section").click()
    page.get_by_label("Documents max").fill("120")
    path = tmp_path / "windowfit.toml"
    path.write_text(SETTINGS_TOML + copy_to_clipboard(page, "settings"))
    documents = json.loads(page.get_by_label("Documents JSON").input_value())
    fitted = fit(json.loads(editor.input_value()), Budget.load(path), documents=documents)
    assert fitted.report.input_budget == 700
    assert fitted.request == copy_request(page)


def test_a_typed_model_is_copied_and_a_paste_clears_it(page, editor):
    page.get_by_label("Model").fill("gpt-4.1")
    assert copy_request(page)["model"] == "gpt-4.1"
    paste_over_text(page, editor, json.dumps(SHORT_REQUEST))
    expect(page.get_by_label("Model")).to_be_empty()
    assert copy_request(page) == SHORT_REQUEST


def test_a_paste_inside_the_sample_is_inserted_and_keeps_its_documents(page, editor):
    page.get_by_label("Model").fill("gpt-4.1")
    page.evaluate("navigator.clipboard.writeText('\"seed\": 7,')")
    editor.evaluate("editor => { editor.focus(); editor.setSelectionRange(1, 1); }")
    page.keyboard.press("ControlOrMeta+v")
    request = copy_request(page)
    assert (request["seed"], request["model"]) == (7, "gpt-4.1")
    assert "<documents>" in request["messages"][-1]["content"]


@pytest.mark.parametrize("is_deleted_first", [False, True])
def test_typing_over_the_sample_removes_its_documents(page, editor, is_deleted_first):
    editor.press("ControlOrMeta+a")
    if is_deleted_first:
        editor.press("Delete")
    editor.press_sequentially(json.dumps(SHORT_REQUEST))
    assert copy_request(page) == SHORT_REQUEST


@pytest.mark.parametrize("card_title", ["Request", "Documents"])
def test_json_lines_of_documents_load_as_with_fit(page, editor, card_title):
    editor.fill(json.dumps(SHORT_REQUEST))
    page.get_by_label("Input budget in tokens").fill("400")
    get_card(page, card_title).locator("input[type=file]").set_input_files(DOCUMENTS_PATH)
    expect(page.get_by_label("Documents JSON")).not_to_be_empty()
    documents = map(json.loads, DOCUMENTS_PATH.read_text().splitlines())
    assert copy_request(page) == fit(SHORT_REQUEST, Budget(max_input=400), documents=documents).request


def test_an_invalid_setting_blocks_the_result(page, editor):
    page.get_by_label("Margin").fill("-5")
    expect(page.get_by_role("alert")).to_contain_text("Margin: ")
    expect(page.get_by_role("button", name="Copy settings")).to_be_disabled()
    page.get_by_label("Margin").fill("5")
    assert "margin = 5" in copy_to_clipboard(page, "settings")


def test_a_log_is_replayed_and_stepped_through(page, editor):
    get_card(page, "Request").locator("input[type=file]").set_input_files(LOG_FILE)
    expect(get_card(page, "Log")).to_contain_text("20 calls · claude-sonnet-4-5")
    transcripts = [parse_transcript(LOG_ENTRIES)]
    for max_input in (8000, 4000):
        page.get_by_label("Input budget in tokens").fill(str(max_input))
        [series] = replay_transcripts(transcripts, [max_input]).budgets
        row = get_card(page, "Budget").get_by_role("row", name=re.compile(f"^{max_input:,} "))
        expect(row).to_contain_text(f"{series.totals.cut_count}{series.totals.input_tokens:,}")
    expect(get_card(page, "Budget").get_by_role("row", name=re.compile("^8,000 "))).to_be_visible()

    get_card(page, "Cache hits").locator(".column").nth(14).click()
    page.get_by_role("button", name="Previous").click()
    expect(page.get_by_label("Step number")).to_have_value("14")
    call = series.calls[13]
    expected_usage = f"Fitted: {call.input_tokens:,} tokens, {call.cached_tokens / call.input_tokens:.1%} cached"
    expect(get_card(page, "Step")).to_contain_text(expected_usage)
    assert copy_request(page) == fit_step(transcripts, 14, 4000).request

    page.get_by_label("Model").fill("claude-haiku-4-5")  # The server has not cached the log for this model.
    assert copy_request(page)["model"] == "claude-haiku-4-5"
    page.get_by_label("Input budget in tokens").fill("5")
    expect(get_card(page, "Budget")).to_contain_text("20 of 20 calls did not fit")
    expect(get_card(page, "Step")).to_contain_text("It does not fit.")


def test_an_invalid_log_is_reported_and_the_sample_opens(page, origin):
    page.goto(f"{origin}#playground?view=log")
    page.locator("input[type=file]").first.set_input_files(LOG_FILE | {"buffer": b"[1]"})
    expect(page.get_by_role("alert")).to_contain_text("session.jsonl, entry 1")
    page.get_by_role("button", name="Try a sample conversation").click()
    expect(page.get_by_role("img", name="Chart of")).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)
