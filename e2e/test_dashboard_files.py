"""The Lorebooks and Curves pages in Chromium, on the files that users open and save."""

import json
import shlex
import subprocess

import pytest
from dashboard_pages import WINDOWFIT_COMMAND, download_file, get_card, run_dashboard
from playwright.sync_api import expect

from windowfit import lore

UNNAMED_BOOK = {"entries": {"0": {"uid": 0, "key": ["harbour"], "content": "The harbour freezes in winter."}}}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    with run_dashboard(tmp_path_factory.mktemp("lorebooks")) as url:
        yield url


@pytest.fixture
def open_book(page, origin):
    """A function that opens a JSON value as a file on the Lorebooks page."""
    page.goto(f"{origin}#lorebooks")

    def open_file(file_name, document):
        file = {"name": file_name, "mimeType": "", "buffer": json.dumps(document).encode()}
        page.locator("input[type=file]").set_input_files(file)

    return open_file


def test_an_unnamed_book_is_named_after_its_file_and_saved_under_a_stable_name(page, open_book):
    file_name, document = "North Coast.JSON", UNNAMED_BOOK
    for _ in ("original", "download"):
        open_book(file_name, document)
        book = get_card(page, "North Coast")
        page.get_by_label("Message").fill("The harbour?")
        expect(get_card(page, "Active Context")).to_contain_text("North Coast · ")
        with page.expect_download() as download:
            book.get_by_role("button", name="Download").click()
        file_name, document = download.value.suggested_filename, json.loads(download.value.path().read_bytes())
        assert (file_name, lore.load(document).name) == ("North Coast.marinara.json", "North Coast")
        book.get_by_role("button", name="Close").click()


def test_an_invalid_limit_blocks_the_preview_and_the_download(page, open_book):
    open_book("coast.json", UNNAMED_BOOK)
    for invalid_text in ("11", "", "2.5"):
        page.get_by_label("Max Depth").fill(invalid_text)
        expect(page.get_by_role("alert")).to_contain_text("Max Depth: ")
        expect(page.get_by_role("button", name="Download")).to_be_disabled()
        page.get_by_label("Max Depth").fill("4")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_role("button", name="Download")).to_be_enabled()


def test_unloading_asks_for_confirmation_until_the_edits_are_downloaded(page, open_book):
    is_unload_prevented = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    open_book("coast.json", UNNAMED_BOOK)
    expect(get_card(page, "coast")).to_be_visible()
    assert not page.evaluate(is_unload_prevented)
    page.get_by_label("Max Depth").fill("4")
    assert page.evaluate(is_unload_prevented)
    download_file(page, page.get_by_role("button", name="Download"))
    assert not page.evaluate(is_unload_prevented)


def test_a_disabled_book_an_empty_card_and_a_duplicate_are_reported(page, open_book):
    disabled_book = lore.to_marinara(lore.Book([lore.Entry(content="Text", keys=["a"])], name="Off", enabled=False))
    open_book("off.json", disabled_book)
    expect(get_card(page, "Off")).to_contain_text("This book is disabled")
    open_book("card.json", {"spec": "chara_card_v2", "data": {"name": "Odile"}})
    expect(get_card(page, "Odile")).to_contain_text("This character card has no lorebook")
    open_book("copy.json", disabled_book)
    expect(page.get_by_text("copy.json is already open, as Off.")).to_be_visible()
    expect(get_card(page, "Off")).to_have_count(1)


def test_the_advice_on_a_large_book_has_no_python(page, open_book):
    entries = [{"keys": ["harbour"], "content": f"Boat {index} is moored at the north pier."} for index in range(40)]
    open_book("boats.json", {"token_budget": 30, "entries": entries})
    page.get_by_label("Message").fill("The harbour?")
    expect(get_card(page, "Active Context")).to_contain_text("keeps losing entries. Narrow their keys")
    expect(get_card(page, "Active Context")).not_to_contain_text("mode=")


@pytest.mark.parametrize("options", [(), ("--curves=saved runs",)], ids=["default", "custom"])
def test_the_suggested_command_saves_a_curve_with_its_failed_cases(page, tmp_path, options):
    (tmp_path / "saved runs").mkdir()
    with run_dashboard(tmp_path, *options) as origin:
        page.goto(f"{origin}#curves")
        expect(page.locator("pre")).to_have_count(2)
        cases, command = page.locator("pre").all_text_contents()
        (tmp_path / "cases.jsonl").write_text(cases)
        _, *arguments = shlex.split(command)
        subprocess.run([*WINDOWFIT_COMMAND, *arguments], cwd=tmp_path, check=True, capture_output=True)

        run = get_card(page, "cases-documents")
        run.get_by_text("At 0: 2 cases").click()
        expect(run.get_by_text("Evidence cut: line 1, line 2")).to_be_visible()
        expect(run).to_contain_text("$0.000")
        expect(get_card(page, "Cost of a call, USD")).to_be_visible()
