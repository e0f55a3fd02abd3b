"""Starts `windowfit ui`, and operates its pages through Playwright. Only the end-to-end tests import it."""

import contextlib
import os
import subprocess
import sys

from playwright.sync_api import expect

WINDOWFIT_COMMAND = [sys.executable, "-m", "windowfit.cli"]
TIMEOUT_MS = 15_000


@contextlib.contextmanager
def run_dashboard(directory, *options, **environment):
    """Run `windowfit ui` in `directory`, and yield its URL."""
    command = [*WINDOWFIT_COMMAND, "ui", "--port=0", "--store=calls.db", *options]
    with subprocess.Popen(
        command, cwd=directory, env=os.environ | environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()
    assert process.returncode == 0


@contextlib.contextmanager
def open_checked_page(browser):
    """Yield a page that fails the test on an exception, a content policy violation, a dialog or an external request."""
    errors = []

    def record_dialog(dialog):
        errors.append(dialog.message)
        dialog.dismiss()

    def record_console_error(message):
        if message.type == "error" and "status of 4" not in message.text:
            errors.append(message)

    def record_external_request(request):
        if "//127.0.0.1:" not in request.url:
            errors.append(request.url)

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        expect.set_options(timeout=TIMEOUT_MS)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", record_dialog)
        page.on("console", record_console_error)
        page.on("request", record_external_request)
        yield page
        expect(page.locator("main img")).to_have_count(0)
    assert not errors


def get_card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def get_tile_value(parent, label):
    return parent.get_by_role("group", name=label, exact=True).locator("strong")


def download_file(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path()


def copy_to_clipboard(page, name):
    page.evaluate("document.querySelector('#toast').replaceChildren()")
    page.get_by_role("button", name=f"Copy {name}").click()
    expect(page.locator("#toast")).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")
