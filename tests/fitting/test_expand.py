"""`Budget(expand=True)`: every cut can be undone from the request itself."""

import json
import pickle
import re

import pytest
from conversations import (
    APIS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    build_tool_definition,
    generate_chinese,
    generate_log,
    generate_prose,
    generate_table,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from providers import collect_scalars, find_violations, get_turns, is_json, join_scalars

from windowfit import Budget, DoesNotFit, InvalidSetting, count, fit

each_api = pytest.mark.parametrize("api", APIS)
BUDGET = Budget(max_input=1500, expand=True)
SECRET = "The spare key lies beneath the green watering can."
REFERENCE = re.compile(r"ref (m\d+(?:[.-]\d+)?)")


def read_pages(fitted, reference):
    pieces = []
    heading = "more on page"
    while "more on page" in heading:
        result = fitted.expand({"ref": reference, "page": len(pieces) + 1})
        assert count(result, model=fitted.report.model).tokens <= 0.3 * fitted.report.input_budget
        heading, _, piece = result.partition("\n")
        pieces.append(piece)
    return "".join(pieces)


def can_fit(body, max_input):
    try:
        fit(body, Budget(max_input=max_input))
    except DoesNotFit:
        return False
    return True


def fit_handbook(api, **fields):
    results = [generate_prose(200, seed) for seed in range(30)]
    results[5] += f" {SECRET} {generate_prose(200)}"
    body = build_request_body(api, [User("Check the handbook."), *(ToolStep([text]) for text in results)], **fields)
    return fit(body, BUDGET, api=api)


seeds = st.integers(0, 999)
results = st.one_of(
    st.builds(generate_prose, st.sampled_from([20, 1500]), seeds),
    st.builds(generate_chinese, st.just(2000), seeds),
    st.builds(generate_table, st.just(200), seeds),
    st.builds(generate_log, st.just(120), seeds),
)
steps = st.builds(ToolStep, st.lists(results, min_size=1, max_size=2))


@each_api
@settings(derandomize=True, deadline=None, max_examples=15, database=None)
@given(st.integers(0, 12), st.lists(steps, min_size=1, max_size=4))
def test_the_references_give_back_all_that_was_omitted(api, pair_count, loop):
    body = build_request_body(api, [*build_chat_turns(pair_count), *loop], tools=[build_tool_definition()])
    fitted = fit(body, BUDGET, api=api)
    assert find_violations(api, body, fitted.request) == []
    assert count(fitted.request, api=api).upper <= 1500
    sent = join_scalars(get_turns(api, fitted.request))
    texts = [read_pages(fitted, reference) for reference in set(REFERENCE.findall(sent))]
    decoded = [join_scalars(json.loads(line)) for text in texts for line in text.split("\n") if is_json(line)]
    reachable = "\n".join([sent, *texts, *decoded])
    for step in loop:
        for result in step.results:
            assert result in reachable or join_scalars(json.loads(result)) in reachable
    assert all(turn.text in reachable for turn in build_chat_turns(pair_count))


@pytest.mark.parametrize("api", APIS[:3])
@pytest.mark.parametrize("result", [generate_table(400), generate_log(300), generate_chinese(4000)], ids=len)
def test_the_reference_of_an_excerpt_gives_exactly_its_source(api, result):
    fitted = fit(build_request_body(api, [User("Look."), ToolStep(["Short.", result])]), BUDGET, api=api)
    (excerpt,) = [text for text in collect_scalars(get_turns(api, fitted.request)) if REFERENCE.search(text)]
    assert is_json(excerpt) == is_json(result)
    assert read_pages(fitted, REFERENCE.search(excerpt)[1]) == result


@each_api
def test_only_a_request_that_was_cut_gets_the_tool(api):
    body = build_request_body(api, build_chat_turns(2))
    assert fit(body, BUDGET, api=api).request == body
    assert "expand_context" not in json.dumps(fit(body, BUDGET, api=api, documents=["Ferries run daily."]).request)
    request = fit_handbook(api).request
    assert "expand_context" in json.dumps(request.get("toolConfig", request)["tools"])


@pytest.mark.parametrize(
    "tool_choice", ["none", {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": []}}]
)
def test_a_request_that_may_call_no_other_tool_does_not_get_it(tool_choice):
    sent = fit_handbook("openai-chat", tools=[build_tool_definition()], tool_choice=tool_choice).request
    assert "expand_context" not in json.dumps(sent)
    assert not REFERENCE.search(json.dumps(sent))


@each_api
@pytest.mark.parametrize("query", ["GREEN  watering can", "where are spare keys?"])
def test_a_query_finds_exact_text_or_else_relevant_text(api, query):
    fitted = fit_handbook(api)
    assert SECRET not in join_scalars(fitted.request)
    result = fitted.expand(json.dumps({"query": query}))
    assert SECRET in result
    assert SECRET in read_pages(fitted, REFERENCE.search(result)[1])


def test_a_line_of_a_file_is_found_inside_call_arguments():
    write = ToolStep(["Saved."], arguments={"note": 'if name == "gull":\n    return {"a": 1}\n' + generate_prose(2000)})
    fitted = fit(
        build_request_body("openai-chat", [User("Go."), write, Assistant("Done."), *build_chat_turns(9)]), BUDGET
    )
    assert 'if name == "gull":\n    return {"a": 1}' in fitted.expand({"query": 'return {"a": 1}'})


def test_omitted_documents_and_dropped_tools_can_be_reached():
    tools = [build_tool_definition(f"tool_{index}", generate_prose(60, index)) for index in range(40)]
    documents = [{"id": f"page-{index}", "text": generate_prose(300, index), "whole": True} for index in range(20)]
    fitted = fit(build_request_body("openai-chat", [User("Hello.")], tools=tools), BUDGET, documents=documents)
    places = {cut.section: cut.place for cut in fitted.report.cuts if cut.action == "dropped"}
    expected = next(document["text"] for document in documents if document["id"] == places["documents"])
    assert read_pages(fitted, places["documents"]) == expected
    assert expected in read_pages(fitted, "documents")
    assert json.loads(read_pages(fitted, f"tool:{places['tools']}"))["function"] in tools


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{", "not valid JSON"),
        ([], "not an object"),
        ({}, "Neither `ref` nor `query`"),
        ({"ref": 12}, "must be strings"),
        ({"ref": "m9999"}, "No text has the ref 'm9999'"),
        ({"ref": "m3", "page": 0}, "`page` must be"),
        ({"ref": "m3", "page": 99}, "There is no page 99"),
        ({"query": "zeppelin"}, "No omitted text matches"),
    ],
)
def test_wrong_arguments_get_a_result_that_says_so(arguments, message):
    assert message in fit_handbook("openai-chat").expand(arguments)


def test_the_tool_is_left_out_where_only_the_protected_parts_fit():
    body = build_request_body("openai-chat", build_chat_turns(40))
    smallest_budget = next(tokens for tokens in range(20, 200, 5) if can_fit(body, tokens))
    assert "tools" not in fit(body, Budget(max_input=smallest_budget, expand=True)).request


@pytest.mark.parametrize("max_input", range(200, 800, 100))
def test_the_tool_does_not_displace_the_last_tool_of_the_caller(max_input):
    body = build_request_body("openai-chat", build_chat_turns(40), tools=[build_tool_definition()])
    assert "look_up" in json.dumps(fit(body, Budget(max_input=max_input, expand=True)).request["tools"])


def test_a_result_can_be_expanded_after_pickling():
    assert SECRET in pickle.loads(pickle.dumps(fit_handbook("openai-chat"))).expand({"query": "watering can"})


def test_expanding_needs_the_setting():
    with pytest.raises(InvalidSetting, match=r"Budget\(expand=True\)"):
        fit(build_request_body("openai-chat", build_chat_turns(40)), Budget(max_input=900)).expand({"ref": "m1"})
