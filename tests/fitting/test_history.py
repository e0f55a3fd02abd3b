"""The cut, and the pairs that must not be parted."""

import json
from itertools import pairwise

import pytest
from conversations import (
    APIS,
    TURN_FIELDS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    build_tool_definition,
    generate_png,
    generate_prose,
    generate_table,
)
from providers import find_violations, get_turns, join_scalars

from windowfit import Budget, count, fit

each_api = pytest.mark.parametrize("api", APIS)


def fit_and_check(api, body, max_input, **options):
    fitted = fit(body, Budget(max_input=max_input), api=api, **options)
    assert find_violations(api, body, fitted.request) == []
    assert count(fitted.request, api=api).upper <= max_input
    return fitted


@each_api
def test_the_prefix_keeps_its_bytes_for_many_turns(api):
    script = build_chat_turns(90, words=35)
    sent = [
        get_turns(api, fit_and_check(api, build_request_body(api, script[:end]), 3000).request)
        for end in range(101, 182, 2)
    ]
    moves = sum(old[:-1] != new[: len(old) - 1] for old, new in pairwise(sent))
    assert 2 <= moves <= 5


@pytest.mark.parametrize("sentence", ["Row {row} of bed {turn} has kale. ", "第{turn}块地的第{row}行种着豆子和韭菜。"])
@pytest.mark.parametrize("max_input", [1840, 4000])
def test_the_cut_of_a_token_dense_chat_only_advances_and_leaves_little_unused(sentence, max_input):
    messages = [
        {
            "role": "assistant" if turn % 2 else "user",
            "content": "".join(sentence.format(row=row, turn=turn) for row in range(1 + turn * 7 % 5)),
        }
        for turn in range(300)
    ]
    dropped_counts = []
    for end in range(151, 300, 2):
        fitted = fit({"model": "gpt-4o", "messages": messages[:end]}, Budget(max_input=max_input))
        dropped_counts.append(end - len(fitted.request["messages"]))
        assert fitted.report.input_tokens > 0.44 * max_input
    assert dropped_counts == sorted(dropped_counts)


@each_api
@pytest.mark.parametrize("max_input", range(150, 1500, 130))
def test_wherever_the_cut_falls_calls_keep_their_results_and_reasoning_its_place(api, max_input):
    exchange = [
        User(generate_prose(20)),
        ToolStep([generate_prose(30), generate_table(3)], "Two berths."),
        ToolStep([generate_prose(50)]),
        Assistant(generate_prose(20), "So."),
    ]
    assert fit_and_check(
        api,
        build_request_body(api, [*exchange * 8, User("And now?"), ToolStep([generate_prose(14)], "Look.")]),
        max_input,
    ).changed


@each_api
def test_a_long_tool_loop_keeps_its_only_question_which_carries_the_digest(api):
    loop = [ToolStep([generate_prose(60, index)], arguments={"file": f"berth_{index}.txt"}) for index in range(60)]
    sent = get_turns(
        api, fit_and_check(api, build_request_body(api, [User("Audit every berth."), *loop], system=""), 1200).request
    )
    assert "Audit every berth." in join_scalars(sent[0])
    assert "berth_5" in join_scalars(sent[0])
    assert generate_prose(60, 59) in join_scalars(sent[-1])


@pytest.mark.parametrize("api", APIS[:2])
def test_custom_tool_calls_pair_like_functions(api):
    body = build_request_body(
        api,
        [
            turn
            for _ in range(12)
            for turn in (User(generate_prose(30)), ToolStep([generate_prose(40)]), Assistant("So."))
        ]
        + build_chat_turns(0),
    )
    for item in body[TURN_FIELDS[api]]:
        for call in item.get("tool_calls") or ():
            call.update(type="custom", custom={"name": "shell", "input": "ls"})
            del call["function"]
        if item.get("type", "").startswith("function_call"):
            item["type"] = item["type"].replace("function_call", "custom_tool_call")
    assert all(fit_and_check(api, body, max_input).changed for max_input in range(120, 900, 60))


@each_api
def test_a_history_that_is_broken_already_is_cut_and_made_no_worse(api):
    body = build_request_body(
        api, [User("Look."), ToolStep(["Found."]), Assistant("Done."), *build_chat_turns(20)], system=""
    )
    del body[TURN_FIELDS[api]][2]  # The call is now unanswered.
    assert generate_prose(70, 39) in join_scalars(fit_and_check(api, body, 900).request)


@each_api
def test_one_huge_earlier_message_does_not_push_out_its_neighbours(api):
    script = [
        User("My boat is the Petrel."),
        Assistant("Noted."),
        User(generate_prose(9000)),
        Assistant("Long."),
        *build_chat_turns(1),
    ]
    fitted = fit_and_check(api, build_request_body(api, script), 1500)
    assert [(cut.section, cut.action) for cut in fitted.report.cuts] == [("history", "shortened")]
    assert "Noted." in join_scalars(fitted.request)


@each_api
def test_an_old_attachment_goes_and_the_questions_stays(api):
    body = build_request_body(
        api, [User("This?", generate_png(900)), Assistant("A gull."), User("And this?", generate_png(64))]
    )
    sent = join_scalars(fit_and_check(api, body, count(body).upper - 100).request)
    assert (generate_png(900) in sent, generate_png(64) in sent) == (False, True)


@each_api
def test_keep_takes_indexes_or_a_test(api):
    body = build_request_body(api, build_chat_turns(30), system="")
    by_index = fit_and_check(api, body, 700, keep=[5]).request
    assert body[TURN_FIELDS[api]][5] in by_index[TURN_FIELDS[api]]
    assert (
        fit_and_check(api, body, 700, keep=lambda message: generate_prose(70, 5) in join_scalars(message)).request
        == by_index
    )


def test_thinking_that_is_bound_to_its_prefix_goes_with_any_edit():
    script = [
        turn
        for index in range(20)
        for turn in (User(generate_prose(60, index)), Assistant(generate_prose(30), f"Thought {index}."))
    ]
    body = build_request_body("anthropic", [*script, User("Now?")], model="claude-opus-5-5")
    assert fit(body, Budget(max_input=50_000)).request == body
    assert "Thought" not in join_scalars(fit_and_check("anthropic", body, 1500).request)
    assert "Thought 19." in join_scalars(
        fit_and_check("anthropic", body | {"model": "claude-sonnet-4-5"}, 1500).request
    )


def test_a_breakpoint_is_put_before_what_changes_with_each_question():
    body = build_request_body("anthropic", build_chat_turns(40), cache_control={"type": "ephemeral"})
    sent = fit_and_check("anthropic", body, 2000, documents=["The ferry leaves at noon."]).request["messages"]
    assert sent[-2]["content"][-1]["cache_control"] == {"type": "ephemeral"}


def test_a_result_whose_call_the_server_holds_is_shortened_and_never_dropped():
    output = {"type": "function_call_output", "call_id": "held", "output": generate_prose(5000)}
    body = {"model": "gpt-4.1", "previous_response_id": "resp_1", "input": [output]}
    fitted = fit_and_check("openai-responses", body, 500)
    assert [item["call_id"] for item in fitted.request["input"]] == ["held"]
    assert "previous_response_id" in fitted.report.notes[0]


def test_no_instruction_is_added_beside_cached_content():
    body = build_request_body("gemini", build_chat_turns(30), system="", cachedContent="cachedContents/1")
    assert fit_and_check("gemini", body, 800, facts=["It rains."]).request.keys() == body.keys()


def test_a_deferred_tool_that_the_history_names_stays_defined():
    tools = [
        build_tool_definition(),
        *(build_tool_definition(f"spare_{index}", generate_prose(80, index)) for index in range(20)),
    ]
    body = build_request_body("anthropic", [*build_chat_turns(10), ToolStep(["x"])], tools=tools)
    body["tools"][7]["defer_loading"] = True
    body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "spare_6"}]
    sent = fit_and_check("anthropic", body, 1500).request["tools"]
    assert body["tools"][7] in sent
    assert len(sent) < 21


def test_a_compaction_item_stays_whole():
    body = build_request_body("openai-responses", build_chat_turns(30))
    body["input"].insert(0, {"type": "compaction", "id": "cmp_1", "encrypted_content": "A" * 400})
    assert fit_and_check("openai-responses", body, 900).request["input"][0] == body["input"][0]


def test_only_about_what_is_kept_is_tokenised():
    seen = []

    def count_tokens(text):
        seen.append(len(text))
        return len(text) // 4

    body = build_request_body("openai-chat", build_chat_turns(2000, words=30))
    fit(body, Budget(max_input=2000, tokenizer=count_tokens))
    assert sum(seen) < 4 * 2000 * 4 < len(json.dumps(body)) / 20
