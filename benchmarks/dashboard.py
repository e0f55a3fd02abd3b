"""Time each page in Chromium, and measure the server's memory. Run: python benchmarks/dashboard.py [COUNT[=URL] ...]

A page's time is the minimum of three runs, from the start of a fresh load until its data is rendered. `e2e/setup`
installs Chromium.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from playwright.sync_api import sync_playwright
from records import format_peak_memory, iter_stores, print_table

from windowfit import insight
from windowfit.store import Store

RUN_COUNT = 3
RENDER_TIMEOUT_MS = 300_000
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
# Each page's URL fragment, and a selector that matches once the page is rendered.
PAGES = {
    "Overview, 7 days": ("overview", ".plot"),
    "Overview, 30 days": ("overview?since=30d", ".plot"),
    "Overview, one model and task": ("overview?since=30d&model=gpt-4o&tag=task=support", ".plot"),
    "Overview, one of 5,000 users": ("overview?since=30d&tag=user=u7", ".plot"),
    "Overview, grouped by 5,000 users": ("overview?since=30d&group=user", ".plot"),
    "Calls": ("calls", "tbody a"),
    "Calls, a filter that none matches": ("calls?since=all&stop=filter", ".empty"),
    "One call": ("calls?id={id}", "dl"),
    "Planning, 30 days": ("planning?since=30d", "tbody b"),
    "Playground": ("playground", ".outline"),
    "Lorebooks": ("lorebooks", "main [role=status]"),
    "Curves": ("curves", "main .card"),
}


def measure_load_seconds(browser, page_url, ready_selector):
    with browser.new_page() as page:
        start = time.perf_counter()
        page.goto(page_url)
        page.wait_for_function(
            "selector => document.querySelector(selector)", arg=ready_selector, timeout=RENDER_TIMEOUT_MS
        )
        return time.perf_counter() - start


def measure_pages(browser, store_url):
    with Store(store_url) as store:
        [latest_call] = insight.calls(store, limit=1)["calls"]
    command = [sys.executable, "-m", "windowfit.cli", "ui", "--port=0", f"--store={store_url}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            origin = server.stdout.readline().split()[-1]
            results = {}
            for label, (fragment, ready_selector) in PAGES.items():
                page_url = f"{origin}#{fragment.format(id=latest_call['id'])}"
                seconds = min(measure_load_seconds(browser, page_url, ready_selector) for _ in range(RUN_COUNT))
                results[label] = f"{seconds:.2f} s"
            return results | {"The server's peak memory": format_peak_memory(server.pid)}
        finally:
            server.terminate()


def main():
    search_path = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[1] / ".e2e" / "bin")])
    chromium_path = shutil.which("chromium", path=search_path)
    if not chromium_path:
        sys.exit("Chromium is missing. Run e2e/setup.")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path, args=OFFLINE_FLAGS)
        print_table({heading: measure_pages(browser, store_url) for heading, store_url in iter_stores()})


if __name__ == "__main__":
    main()
