"""Every page of `windowfit ui` in Chromium, on records of real calls to llama.cpp."""

import csv
import json
import re
import subprocess
import tomllib
from pathlib import Path

import pytest
from dashboard_pages import WINDOWFIT_COMMAND, copy_to_clipboard, download_file, get_card, get_tile_value, run_dashboard
from openai import OpenAI
from playwright.sync_api import expect
from proxies import run_proxy_process, wait_for_records

from windowfit import Budget, DoesNotFit, call, fit, lore, wrap
from windowfit.store import Store

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"
MARKUP = '<img src=x onerror="alert(1)">'
WITH_USAGE = {"include_usage": True}
PAGE_NAMES = ["Overview", "Calls", "Playground", "Lorebooks", "Curves", "Planning"]
UNLABELLED_CONTROL = re.compile(r"- (button|textbox|spinbutton|combobox|switch|slider)(:|$| \[)", re.MULTILINE)
HISTORY = [
    {"role": role, "content": f"Note {index}: the {role} says that the roses by the wall need water every morning."}
    for index in range(10)
    for role in ("user", "assistant")
]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("dashboard")


@pytest.fixture(scope="module")
def recorded_responses(directory, llama):
    """Six short streamed calls, six whose history is cut and whose reply hits its limit, and one that is refused."""
    budget = Budget(window=llama.window, max_input=200, prices=(10, 30), tokenizer=llama.tokenizer)
    (directory / "windowfit.toml").write_text("[alerts]\nmin_calls = 5\n")
    with Store(directory / "calls.db") as store:
        client = wrap(OpenAI(base_url=f"{llama.url}/v1", api_key="none"), budget, store=store)

        def send_request(task, history, question):
            with call(tags={"task": task}):
                messages = [*history, {"role": "user", "content": question}]
                request = {"model": llama.model, "messages": messages, "max_tokens": 4, "temperature": 0}
                if history:
                    return client.chat.completions.create(**request)
                return [*client.chat.completions.create(**request, stream=True, stream_options=WITH_USAGE)][-1]

        responses = [send_request(MARKUP, [], "Tell me a long story.") for _ in range(6)]
        responses += [send_request("garden", HISTORY, "Tell me a long story.") for _ in range(6)]
        with pytest.raises(DoesNotFit):
            send_request("garden", [], "Why? " * 400)
    return responses


@pytest.fixture(scope="module")
def origin(directory, recorded_responses):
    with run_dashboard(directory) as url:
        yield url


def test_overview_shows_totals_and_filters_by_tag(page, origin, recorded_responses):
    page.goto(origin)
    expected_cost = (
        sum(
            10 * response.usage.prompt_tokens + 30 * response.usage.completion_tokens for response in recorded_responses
        )
        / 1e6
    )
    expect(get_tile_value(page, "Calls")).to_have_text("13")
    assert float(get_tile_value(page, "Cost").inner_text().removeprefix("$")) == pytest.approx(expected_cost, rel=0.05)
    expect(page.get_by_role("img", name="Chart of")).to_have_count(6)
    expect(get_card(page, "Cut rate by section")).to_contain_text("History46.2%")
    expect(get_card(page, "Alerts")).to_contain_text("history")

    page.get_by_label("Tag", exact=True).select_option(f"task={MARKUP}")
    expect(get_tile_value(page, "Calls")).to_have_text("6")
    get_card(page, "By tag").get_by_role("link", name=MARKUP).click()
    expect(get_card(page, "6 calls")).to_contain_text(MARKUP)


def test_calls_page_filters_exports_and_shows_a_call(page, origin, recorded_responses):
    page.goto(f"{origin}#calls")
    with download_file(page, page.get_by_role("link", name="Export CSV")).open(encoding="utf-8-sig") as file:
        assert len(list(csv.DictReader(file))) == 13
    page.get_by_label("Only with cuts").click()
    get_card(page, "6 calls").get_by_role("link").first.click()
    expect(get_tile_value(page, "Input")).to_have_text(str(recorded_responses[-1].usage.prompt_tokens))
    expect(get_card(page, "Window").get_by_role("img", name=re.compile("Question.*Output reserve 4"))).to_be_visible()
    expect(get_card(page, "Cuts").get_by_role("row").nth(1)).to_contain_text(
        re.compile(r"messages\[0:\d+\]dropped.*\w")
    )

    page.get_by_role("link", name="All calls").click()
    page.get_by_label("Outcome").select_option("refused")
    expect(get_card(page, "6 calls")).to_be_hidden()
    page.get_by_role("link", name="Show all calls").click()
    expect(get_card(page, "13 calls")).to_be_visible()

    page.get_by_label("Outcome").select_option("refused")
    get_card(page, "1 call").get_by_role("link").click()
    expect(get_card(page, "Refusal")).to_contain_text(re.compile(r"needs [\d,]+ input tokens and 200 are available"))


def test_planning_computes_forecast_and_capacity(page, origin):
    page.goto(f"{origin}#planning")
    forecast = get_card(page, "Cost forecast")
    capacity = get_card(page, "Capacity")
    expect(get_card(page, "Output limits")).to_contain_text("garden")
    expect(forecast.get_by_role("alert")).to_have_count(0)
    forecast.get_by_label("source").select_option("typed")
    forecast.get_by_label("What if input were").fill("2200")
    expect(get_tile_value(forecast, "Saved a day")).to_have_text("$800.00")
    expect(get_tile_value(forecast, "A day")).to_have_text("$5,400.00")

    expect(capacity.get_by_role("row", name="P99")).to_be_visible()
    capacity.get_by_label("source").select_option("typed")
    capacity.get_by_label("KV cache").fill("38000")
    expect(capacity.get_by_role("row").nth(1).get_by_role("cell").last).to_have_text("10")


def test_playground_fits_the_sample_and_an_opened_request(page, origin, tmp_path):
    page.goto(f"{origin}#playground")
    result = get_card(page, "Result")
    slider = page.get_by_role("slider")
    for status in ("kept", "shortened", "dropped"):
        expect(result.get_by_text(status, exact=True).first).to_be_visible()
    slider.press("End")
    expect(get_tile_value(page, "Saved")).to_have_text("0.0%")
    slider.press("Home")
    page.get_by_role("button", name="Raise the budget").click()
    expect(result.get_by_text("dropped", exact=True).first).to_be_visible()

    request = {"model": "gpt-4o", "seed": 2**62 + 1, "messages": [*HISTORY, {"role": "user", "content": MARKUP}]}
    (tmp_path / "request.json").write_text(json.dumps(request), encoding="utf-16")
    get_card(page, "Request").locator("input[type=file]").set_input_files(tmp_path / "request.json")
    expect(result).to_contain_text(MARKUP)
    expect(page.get_by_label("Documents JSON")).to_be_empty()
    page.get_by_label("Input budget in tokens").fill("250")
    expected = fit(request, Budget(max_input=250))
    expect(get_tile_value(page, "Sent")).to_have_text(str(expected.report.input_tokens))
    assert json.loads(copy_to_clipboard(page, "request")) == expected.request
    assert tomllib.loads(copy_to_clipboard(page, "settings")) == {"models": {"gpt-4o": {"max_input": 250}}}
    for view, text in (("What is sent", MARKUP), ("Cuts", expected.report.cuts[0].reason), ("JSON", str(2**62 + 1))):
        result.get_by_role("button", name=view).click()
        expect(result.get_by_role("group", name=view)).to_contain_text(text)

    data_transfer = page.evaluate_handle("const d = new DataTransfer(); d.items.add(new File(['{'], 'cut.json')); d")
    get_card(page, "Request").dispatch_event("drop", {"dataTransfer": data_transfer})
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    expect(page.get_by_role("button", name="Copy request")).to_be_disabled()


def test_lorebooks_page_edits_previews_and_downloads_a_book(page, origin):
    page.goto(f"{origin}#lorebooks")
    markup_book = {"name": MARKUP, "entries": [{"name": MARKUP, "keys": ["lighthouse"], "content": MARKUP}]}
    files = {
        "a.json": (EXAMPLES_DIRECTORY / "saltmere.json").read_bytes(),
        "b.json": json.dumps(markup_book).encode(),
        "c.png": b"\x89PNG\r\n\x1a\n",
    }
    page.locator("input[type=file]").set_input_files(
        [{"name": name, "mimeType": "", "buffer": content} for name, content in files.items()]
    )
    book = get_card(page, "Saltmere")
    context = get_card(page, "Active Context")
    expect(page.get_by_role("alert")).to_contain_text("c.png: The PNG is cut off")
    page.get_by_label("Message").fill("What does the charter say about the lighthouse?")
    expect(context).to_contain_text(MARKUP)
    expect(context).to_contain_text("1 matching lore entry was skipped by token budget.")
    expect(context).to_contain_text("raise the Token Budget of Saltmere (150)")
    get_card(page, MARKUP).get_by_role("button", name="Close").click()

    def expect_entry_count(count):
        expect(context.get_by_role("status")).to_contain_text(re.compile(f"^{count} entr"))

    book.get_by_label("Token Budget").fill("500")
    expect_entry_count(4)
    for switch in (book.get_by_label("Recursive"), book.get_by_label("Recursion for The lighthouse")):
        switch.uncheck()
        expect_entry_count(3)
        switch.check()
        expect_entry_count(4)
    page.get_by_label("Lorebook Token Budget").fill("60")
    expect(context).to_contain_text("Reason: chat budget")
    book.get_by_label("Entry Limit").fill("1")
    expect(context).to_contain_text("Reason: entry limit")

    book.get_by_label("Max Depth").fill("7")
    book.get_by_label("Recursion for Odile").check()
    downloaded_book = lore.load(download_file(page, book.get_by_role("button", name="Download")))
    assert (downloaded_book.token_budget, downloaded_book.entry_limit, downloaded_book.max_recursion_depth) == (
        500,
        1,
        7,
    )
    assert [entry.id for entry in downloaded_book.entries if not entry.prevent_recursion] == ["lighthouse", "odile"]


def test_curves_page_compares_saved_runs(page, origin, directory):
    command = [*WINDOWFIT_COMMAND, "curve", EXAMPLES_DIRECTORY / "helpdesk-cases.csv", "--model=gpt-4o", "--json"]
    command += ["--documents", EXAMPLES_DIRECTORY / "helpdesk-documents.jsonl"]
    runs = {}
    for name, budgets in (("coarse", "50,200,800"), ("fine", "50,100,200,400")):
        process = subprocess.run(
            [*command, f"--name={name}", f"--budgets={budgets}"], cwd=directory, capture_output=True
        )
        runs[name] = json.loads(process.stdout)
    page.goto(f"{origin}#curves")
    for name, run in runs.items():
        expect(get_card(page, name)).to_contain_text(run["reason"])
        expect(get_card(page, name).get_by_role("row", name="recommended")).to_contain_text(str(run["recommended"]))
    expect(get_card(page, "Input tokens").locator(".tick").last).to_have_text(re.compile(r"\d00|K"))
    evidence = get_card(page, "Evidence kept")
    expect(evidence.locator("polyline")).to_have_count(2)
    page.get_by_role("checkbox", name="coarse").click()
    expect(evidence.locator("polyline")).to_have_count(1)
    evidence.get_by_text("Show as a table").click()
    expect(evidence.get_by_role("row").last).to_contain_text(
        f"400{runs['fine']['points'][-1]['evidence']['value']:.1%}"
    )


def test_every_page_works_by_keyboard_in_both_themes_and_on_a_phone(page, origin):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(origin)
    for _ in ("skip link", "logo"):
        page.keyboard.press("Tab")
    for name in PAGE_NAMES:
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text(name)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not UNLABELLED_CONTROL.search(page.locator("body").aria_snapshot())

    page.get_by_label("Period").focus()
    page.keyboard.press("ArrowDown")
    page.wait_for_url(re.compile("since=30d"))
    expect(page.locator("main")).not_to_have_attribute("aria-busy", "true")
    expect(page.get_by_label("Period")).to_be_focused()

    light = "rgb(246, 247, 249)"
    dark = "rgb(14, 16, 22)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_the_proxy_serves_the_dashboard_and_stores_no_prompt(page, llama, tmp_path):
    options = [f"--upstream={llama.url}", "--store=calls.db", "--max-input=200", "--prices=70,210,CNY", "--dashboard"]
    with run_proxy_process(*options, cwd=tmp_path) as proxy:
        client = OpenAI(base_url=f"{proxy.url}/v1", api_key="a-made-up-key")
        messages = [*HISTORY, {"role": "user", "content": "When do the roses need water?"}]
        usage = client.chat.completions.create(model=llama.model, messages=messages, max_tokens=4).usage
        with Store(tmp_path / "calls.db") as store:
            [record] = wait_for_records(store)
        page.goto(f"{proxy.url}/_windowfit")
        expect(get_tile_value(page, "Cost")).to_contain_text("CN¥")
        page.goto(f"{proxy.url}/_windowfit/#calls?id={record['id']}")
        expect(get_tile_value(page, "Input")).to_have_text(str(usage.prompt_tokens))
        expect(get_card(page, "Cuts")).to_contain_text("History")
    database_bytes = b"".join(path.read_bytes() for path in tmp_path.glob("calls.db*"))
    assert record["id"].encode() in database_bytes
    assert not re.search(b"roses|made-up-key", database_bytes)


def test_a_first_visit_with_a_token_and_no_records(page, tmp_path):
    token = "a-token-for-this-test"
    with run_dashboard(tmp_path, WINDOWFIT_UI_TOKEN=token) as origin:
        assert page.goto(origin).status == 401
        page.goto(f"{origin}?token={token}")
        expect(page.get_by_text("windowfit serve")).to_be_visible()
        assert token not in page.url
        page.get_by_role("link", name="Curves").click()
        expect(page.get_by_text("No curves are saved yet")).to_be_visible()
        page.get_by_role("link", name="Planning").click()
        expect(get_tile_value(page, "A day")).to_have_text("$5,400.00")
        page.get_by_role("link", name="Lorebooks").click()
        page.get_by_role("button", name="Try a sample book").click()
        expect(get_card(page, "Active Context")).to_contain_text("skipped by token budget")
