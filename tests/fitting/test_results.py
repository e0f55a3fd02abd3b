"""Long tool results, each shortened by its kind."""

import json

import pytest
from conversations import (
    APIS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    generate_log,
    generate_prose,
    generate_table,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from providers import find_violations, join_scalars

from windowfit import Budget, count, fit

each_api = pytest.mark.parametrize("api", APIS)


def shorten_result(result, max_input=400, question="Look."):
    body = build_request_body("openai-chat", [User(question), ToolStep([result])])
    fitted = fit(body, Budget(max_input=max_input))
    assert [(cut.section, cut.action) for cut in fitted.report.cuts] == [("tool_results", "shortened")]
    return fitted.request["messages"][-1]["content"]


def test_json_stays_valid_and_keeps_its_shape_and_its_spelling_of_numbers():
    result = generate_table(500)[:-1] + ', "total": 1.10, "next": null}'
    short = shorten_result(result)
    rows = json.loads(short)["rows"]
    assert rows[:3] == json.loads(result)["rows"][:3]
    assert "of 500 records omitted" in rows[-1]
    assert '"total":1.10,"next":null' in short


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(), inner, max_size=5)
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(values, st.integers(90, 500))
def test_any_json_still_parses(value, max_input):
    assert isinstance(
        json.loads(shorten_result(json.dumps({"a": value, "b": [value, generate_prose(60)] * 12}), max_input)), dict
    )


def test_a_log_keeps_its_ends_and_its_errors():
    lines = generate_log(900).split("\n")
    lines[400] = "09:40 ERROR berth 400 is flooded"
    short = shorten_result("\n".join(lines)).split("\n")
    assert {lines[0], lines[400], lines[-1]} <= set(short)
    assert sum("lines omitted]" in line for line in short) == 2


def test_prose_is_cut_at_sentences_and_keeps_what_was_asked_about():
    short = shorten_result(
        f"{generate_prose(2000, 1)} The ferry leaves at noon. {generate_prose(2000, 2)}", question="When is the ferry?"
    )
    assert " The ferry leaves at noon. " in short
    assert all(run.strip().endswith(".") for run in short.split("[… omitted]") if run)


@pytest.mark.parametrize("text", ["🦭👩‍👩‍👧" * 3000, "QUJD" * 9000, "灯" * 9000])
def test_a_text_with_nowhere_to_cut_keeps_whole_characters(text):
    short = shorten_result(text)
    assert text.startswith(short.encode().decode().partition("[…")[0])


@each_api
def test_the_newest_result_stays_whole_while_old_ones_are_shortened(api):
    body = build_request_body(api, [User("Look."), *(ToolStep([generate_prose(700, index)]) for index in range(4))])
    fitted = fit(body, Budget(max_input=count(body).upper * 2 // 3))
    assert generate_prose(700, 3) in join_scalars(fitted.request)
    assert {cut.section for cut in fitted.report.cuts} == {"tool_results"}
    assert find_violations(api, body, fitted.request) == []


@each_api
def test_parallel_results_share_the_budget_and_a_small_one_stays_whole(api):
    body = build_request_body(
        api,
        [
            User("Look."),
            ToolStep([generate_prose(800, 1), "Berth 4 is free.", generate_prose(800, 2), generate_prose(800, 3)]),
        ],
    )
    fitted = fit(body, Budget(max_input=1500))
    assert "Berth 4 is free." in join_scalars(fitted.request)
    assert [cut.after > 200 for cut in fitted.report.cuts] == [True] * 3
    assert find_violations(api, body, fitted.request) == []


@each_api
def test_a_huge_result_is_shortened_before_the_small_ones_around_it(api):
    script = [
        User("Look."),
        ToolStep(["Berth 1."]),
        ToolStep([generate_log(5000)]),
        ToolStep(["Berth 3."]),
        Assistant("Seen."),
        *build_chat_turns(1),
    ]
    fitted = fit(build_request_body(api, script), Budget(max_input=2000))
    assert [(cut.section, cut.action) for cut in fitted.report.cuts] == [("tool_results", "shortened")]


@each_api
def test_long_arguments_stay_an_object(api):
    body = build_request_body(
        api, [User("Write."), ToolStep(["Saved."], arguments={"path": "a.md", "text": generate_prose(4000)})]
    )
    sent = fit(body, Budget(max_input=700)).request
    assert "a.md" in join_scalars(sent)
    assert find_violations(api, body, sent) == []


def test_a_table_summary_does_not_give_a_count_as_the_value_of_an_id():
    records = [{"id": f"job_{number}", "owner": f"user_{number % 300}"} for number in range(500)]
    for record in records[::25]:
        record["ticket"] = f"ticket_{record['id']}"
    *_, summary = json.loads(shorten_result(json.dumps(records), max_input=800))
    assert "id:" not in summary
    assert "owner: 300 distinct values" in summary
    assert "ticket: present (in 20)" in summary
