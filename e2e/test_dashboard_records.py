"""The Overview, Calls and Planning pages in Chromium, on synthetic records."""

import csv
import re
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from dashboard_pages import download_file, get_card, get_tile_value, run_dashboard
from openai import OpenAI
from playwright.sync_api import expect
from proxies import run_proxy_process
from upstream import Upstream

from windowfit import Budget, QuotaExceeded, call, wrap
from windowfit.calls.record import Record
from windowfit.fitting.cuts import Cut
from windowfit.store import Store

SECONDS_PER_DAY = 86_400
EXCEL_MAX_CELL_LENGTH = 32_767
LONG_MODEL = "accounts_example_models_" + "llama_v3p1_405b_instruct_" * 6
HISTORY_CUT = Cut("history", "messages[1:5]", "dropped", 900, 0, "oldest turns")
DOCUMENT_CUTS = [Cut("documents", f"d{index}", "dropped", 90, 0, "ranked low " * 6) for index in range(400)]
QUOTA_TOML = '[[quotas]]\nscope = "tenant"\nperiod = "month"\nmax_tokens = 2000\n'
SHORT_REQUEST = {"model": "gpt-4o", "max_tokens": 10, "messages": [{"role": "user", "content": "Hello. " * 300}]}
# The elements that a user would have to scroll sideways, or whose content is clipped.
FIND_OVERFLOWS = """() => [...document.querySelectorAll("html, nav, .card, .table-container, .outline")]
  .filter((element) => element.scrollWidth > element.clientWidth + 1)
  .map((element) => element.ariaLabel ?? element.outerHTML.slice(0, 80))"""


def build_record(age_days, **fields):
    defaults = {"model": "gpt-4o", "input_tokens": 3000, "output_tokens": 800, "latency": 2.0, "stop": "stop"}
    return Record(time=time.time() - age_days * SECONDS_PER_DAY, **defaults | fields)


def build_costs(cost, uncut_cost, expected_cost):
    return {"cost": Decimal(cost), "uncut_cost": Decimal(uncut_cost), "expected_cost": Decimal(expected_cost)}


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A dashboard with one call a day, from twelve days ago until three days ago."""
    directory = tmp_path_factory.mktemp("records")
    with Store(directory / "calls.db") as store:
        store.add(build_record(age_days) for age_days in range(8, 13))
        store.add(
            [
                build_record(3, id="many-cuts", model=LONG_MODEL, cuts=DOCUMENT_CUTS, tags={"task": LONG_MODEL}),
                build_record(4, cuts=[HISTORY_CUT], expansions=2, input_tokens=9000, **build_costs(1, 4, 1)),
                build_record(5, cuts=[HISTORY_CUT], shadow=True, output_tokens=4000, **build_costs(8, 8, 6)),
                build_record(6, cuts=[HISTORY_CUT], currency="EUR", **build_costs(3, 2, 2)),
            ]
        )
    with run_dashboard(directory) as url:
        yield url


def test_the_time_axis_covers_the_period_and_ends_today(page, origin):
    page.goto(origin)
    chart = get_card(page, "Calls")
    chart.get_by_text("Show as a table").click()
    days = [datetime.now(UTC) - timedelta(days=age_days) for age_days in range(7, -1, -1)]
    expect(chart.locator("tbody td:first-child")).to_have_text([f"{day:%b} {day.day}" for day in days])
    expect(chart.locator("tbody td:last-child")).to_have_text(["–", "1", "1", "1", "1", "–", "–", "–"])


def test_overview_shows_savings_expansions_and_a_small_sample(page, origin):
    page.goto(origin)
    savings = get_card(page, "Savings")
    for label, amount in (("Saved", "$3.00"), ("Would save", "$2.00"), ("Extra cost", "€1.00")):
        expect(get_tile_value(savings, label)).to_have_text(amount)
    expect(get_tile_value(page, "Expansions")).to_have_text("2")
    expect(get_card(page, "Alerts")).to_contain_text("Too few calls to evaluate the rules: 0")
    expect(get_card(page, "Alerts")).not_to_contain_text("none open")


def test_a_cut_section_links_to_its_calls_and_their_export_fits_excel(page, origin):
    page.goto(origin)
    get_card(page, "Cut rate by section").get_by_role("link", name="History").click()
    expect(get_card(page, "3 calls")).to_be_visible()
    page.get_by_label("Cut section").select_option("documents")
    expect(get_card(page, "1 call")).to_be_visible()
    with download_file(page, page.get_by_role("link", name="Export CSV")).open(encoding="utf-8-sig") as file:
        [row] = csv.DictReader(file)
    assert row["id"] == "many-cuts"
    assert max(map(len, row.values())) <= EXCEL_MAX_CELL_LENGTH


def test_text_that_is_typed_during_a_redraw_is_kept(page, origin):
    page.goto(f"{origin}#calls")
    expect(get_card(page, "4 calls")).to_be_visible()
    held_routes = []
    page.route("**/api/calls?*", lambda route: held_routes.append(route), times=1)
    with page.expect_request("**/api/calls?*"):
        page.get_by_label("Period").select_option("30d")
    page.get_by_label("Call id").press_sequentially("many-")
    held_routes.pop().continue_()
    expect(get_card(page, "9 calls")).to_be_visible()
    page.keyboard.type("cut\n")
    expect(page.get_by_text("There is no such call")).to_be_visible()
    page.keyboard.type("s\n")
    expect(page.get_by_role("heading", level=1)).to_have_text(LONG_MODEL)


def test_capacity_rows_add_up_and_an_invalid_number_blocks_the_result(page, origin):
    page.goto(f"{origin}#planning")
    capacity = get_card(page, "Capacity")
    capacity.get_by_label("Calls a minute").fill("100")
    expect(capacity).to_contain_text("At 100 calls a minute")
    for name in ("Mean", "P50", "P95", "P99"):
        cells = capacity.get_by_role("row", name=name).get_by_role("cell").all_inner_texts()
        _, input_tokens, output_tokens, _, _, rate, *_ = (text.replace(",", "") for text in cells)
        assert int(rate) == 100 * (int(input_tokens) + int(output_tokens))

    capacity.get_by_label("Calls a minute").fill("-5")
    expect(capacity.get_by_role("alert")).to_contain_text("Calls a minute: ")
    page.get_by_label("Period").select_option("30d")
    expect(page).to_have_url(re.compile("30d"))
    expect(page.locator("main")).not_to_have_attribute("aria-busy", "true")
    expect(capacity.get_by_label("Calls a minute")).to_have_value("-5")
    expect(capacity.get_by_role("table")).to_have_count(0)


@pytest.mark.parametrize("width", [360, 1024])
def test_no_page_scrolls_sideways(page, origin, width):
    page.set_viewport_size({"width": width, "height": 800})
    titles_by_fragment = {name.lower(): name for name in ("Overview", "Calls", "Planning", "Playground", "Curves")}
    for fragment, title in (titles_by_fragment | {"calls?id=many-cuts": LONG_MODEL}).items():
        page.goto(f"{origin}#{fragment}")
        expect(page.get_by_role("heading", level=1)).to_have_text(title)
        page.evaluate("new Promise((resolve) => requestAnimationFrame(() => requestAnimationFrame(resolve)))")
        assert page.evaluate(FIND_OVERFLOWS) == [], fragment


def test_an_empty_store_is_named_and_its_first_records_and_quotas_appear(page, tmp_path):
    (tmp_path / "windowfit.toml").write_text(QUOTA_TOML)
    with run_dashboard(tmp_path) as origin, Upstream() as upstream, Store(tmp_path / "calls.db") as store:
        page.goto(origin)
        expect(page.get_by_text(f'store="{tmp_path / "calls.db"}"')).to_be_visible()
        expect(page.get_by_text(f"--store {tmp_path / 'calls.db'}")).to_be_visible()
        expect(page.get_by_text("OPENAI_BASE_URL=http://127.0.0.1:8787/v1")).to_be_visible()

        sdk_client = OpenAI(base_url=f"{upstream.url}/v1", api_key="none")
        with wrap(sdk_client, Budget.load(tmp_path / "windowfit.toml"), store=store) as client, call(tenant="north"):
            usage = client.chat.completions.create(**SHORT_REQUEST).usage
            with pytest.raises(QuotaExceeded):
                client.chat.completions.create(**SHORT_REQUEST | {"max_tokens": 1900})
        expect(get_tile_value(page, "Calls")).to_be_visible()
        store.flush()
        page.reload()
        quota_row = get_card(page, "Quotas").get_by_role("row", name="Tenant north")
        expect(quota_row).to_contain_text(f"{usage.total_tokens:,}2,000")
        expect(quota_row).to_contain_text("1 refused")


def test_the_dashboard_of_a_proxy_names_its_base_url(page, tmp_path):
    with Upstream() as upstream:
        options = [f"--upstream={upstream.url}", "--store=calls.db", "--dashboard"]
        with run_proxy_process(*options, cwd=tmp_path) as proxy:
            page.goto(f"{proxy.url}/_windowfit/")
            expect(page.get_by_text(f"OPENAI_BASE_URL={proxy.url}/v1")).to_be_visible()
