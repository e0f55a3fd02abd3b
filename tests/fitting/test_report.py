import json
import logging
import pickle

import pytest
from conversations import (
    APIS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    build_tool_definition,
    generate_prose,
)

from windowfit import Budget, count, fit

SCRIPT = [User("My secret is swordfish."), ToolStep([generate_prose(300)]), Assistant("Done."), *build_chat_turns(20)]


@pytest.mark.parametrize("api", APIS)
def test_sections_add_up_before_and_after(api):
    body = build_request_body(api, SCRIPT, tools=[build_tool_definition()])
    fitted = fit(
        body, Budget(window=2400), documents=[generate_prose(90, index) for index in range(20)], facts=["It rains."]
    )
    report = json.loads(json.dumps(fitted.report.to_dict()))
    assert sum(size["after"] for size in report["sections"].values()) == count(fitted.request).tokens
    request_sizes = [size["before"] for name, size in report["sections"].items() if name not in ("documents", "facts")]
    assert sum(request_sizes) == count(body).tokens
    assert report["window_use"] == (report["input_tokens"] + 100) / 2400
    assert {cut["section"] for cut in report["cuts"]} == {"documents", "history"}
    assert "swordfish" not in json.dumps(report)


def test_it_prints_as_a_table_and_renders_in_a_notebook_with_names_as_text():
    named = {"id": "<b>\x1b[2J", "text": generate_prose(900), "whole": True}
    report = fit(build_request_body("openai-chat", SCRIPT), Budget(max_input=600), documents=[named]).report
    assert str(report).startswith(f"gpt-4o: {report.input_tokens} of 600 input tokens\n100 reserved for output")
    assert "\x1b" not in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert str(pickle.loads(pickle.dumps(report))) == str(report)


def test_an_unknown_price_is_no_price_of_zero():
    report = fit(build_request_body("openai-chat", build_chat_turns(1), model="mine"), Budget(window=4000)).report
    assert report.cost is None
    assert "cost unknown" in str(report)


def test_cuts_are_logged_without_their_text(caplog):
    with caplog.at_level(logging.INFO, "windowfit"):
        cuts = fit(build_request_body("openai-chat", SCRIPT), Budget(max_input=600)).report.cuts
    assert len(caplog.records) == len(cuts) > 0
    assert cuts[0].place in caplog.text
    assert "swordfish" not in caplog.text
