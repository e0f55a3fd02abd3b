"""How a budget and a model become limits on input and output, and what happens when that runs out."""

import pickle
from decimal import Decimal

import pytest
from conversations import (
    APIS,
    Assistant,
    SystemMessage,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    build_tool_definition,
    generate_prose,
)
from providers import find_violations, join_scalars

from windowfit import Budget, DoesNotFit, InvalidSetting, Section, count, fit

each_api = pytest.mark.parametrize("api", APIS)
HELLO = [User("Hello.")]


def get_output_limit(body):
    settings = body.get("generationConfig") or body.get("inferenceConfig") or body.get("options") or body
    names = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens", "maxTokens", "num_predict")
    return next((settings[name] for name in names if name in settings), None)


@each_api
def test_the_input_budget_is_the_window_less_reserve_and_margin(api):
    assert fit(build_request_body(api, HELLO, limit=1200), Budget(window=8192)).report.input_budget == 6792
    assert (
        fit(build_request_body(api, HELLO, limit=1200), Budget(window=8192, max_input=500)).report.input_budget == 500
    )


@pytest.mark.parametrize(("tier", "size"), [("classify", 64), ("extract", 512), ("chat", 1000), ("code", 4000)])
def test_a_tier_is_written_as_the_limit_and_grows_for_a_model_that_reasons(tier, size):
    body = build_request_body("openai-chat", HELLO, limit=None)
    assert fit(body, Budget(output=tier)).request["max_completion_tokens"] == size
    assert fit(body | {"model": "gpt-5"}, Budget(output=tier)).request["max_completion_tokens"] == size + 4000


def test_a_limit_that_nobody_set_is_reserved_and_never_written():
    fitted = fit(build_request_body("openai-chat", build_chat_turns(60), limit=None), Budget(window=4000))
    assert (fitted.report.output_reserve, fitted.report.input_budget, get_output_limit(fitted.request)) == (
        1000,
        2800,
        None,
    )


def test_the_models_own_input_cap_holds_however_little_output_is_asked():
    assert fit(build_request_body("openai-chat", HELLO, model="gpt-5")).report.input_budget == 272_000 - 200


@each_api
def test_input_that_fits_alone_is_cut_to_fit_beside_the_output(api):
    body = build_request_body(api, build_chat_turns(12), limit=1500)
    window = count(body).upper + 1000
    fitted = fit(body, Budget(window=window))
    assert get_output_limit(fitted.request) == 1500
    assert count(fitted.request).upper + 1500 + 200 <= window


@each_api
def test_a_limit_of_the_whole_window_is_halved_before_any_input_goes(api):
    fitted = fit(build_request_body(api, build_chat_turns(6), limit=8000), Budget(window=8000))
    assert get_output_limit(fitted.request) == 4000
    assert [(cut.section, cut.before, cut.after) for cut in fitted.report.cuts] == [("output", 8000, 4000)]


def test_a_thinking_budget_stays_below_a_lowered_limit():
    body = build_request_body("anthropic", HELLO, limit=8000, thinking={"type": "enabled", "budget_tokens": 6000})
    sent = fit(body, Budget(window=8000)).request
    assert (sent["max_tokens"], sent["thinking"]["budget_tokens"]) == (4000, 3000)


@each_api
def test_the_output_is_lowered_last_and_never_below_its_min(api):
    body = build_request_body(api, build_chat_turns(3, question=generate_prose(1400)), limit=1000)
    needed = count(build_request_body(api, [User(generate_prose(1400))])).upper
    fitted = fit(body, Budget(window=needed + 800))
    assert [cut.section for cut in fitted.report.cuts] == ["history", "output"]
    assert 500 < get_output_limit(fitted.request) < 600
    with pytest.raises(DoesNotFit):
        fit(body, Budget(window=needed + 800, sections={"output": Section(min=700)}))


def test_max_cost_is_a_true_cap_over_all_choices():
    body = build_request_body("openai-chat", build_chat_turns(80), limit=None, n=3)
    fitted = fit(body, Budget(max_cost="0.04", prices=(2.5, 10)))
    spent = (count(fitted.request).upper * Decimal("2.5") + 3 * get_output_limit(fitted.request) * 10) / 10**6
    assert Decimal("0.035") < spent == fitted.report.cost <= Decimal("0.04")
    with pytest.raises(InvalidSetting, match="max_cost needs the prices of mine"):
        fit(body | {"model": "mine"}, Budget(window=8000, max_cost=1))


def test_a_fallback_model_is_counted_by_its_own_tokenizer():
    body = build_request_body("openai-chat", [User("灯塔守夜人每天修补绳索。" * 700)], model="gpt-4")
    fitted = fit(body, Budget(fallback_models=["gpt-4-0613", "gpt-4o"]))
    assert fitted.request == body | {"model": "gpt-4o"}
    assert fitted.report.input_tokens == count(fitted.request).tokens < count(body).tokens
    assert [(cut.section, cut.action) for cut in fitted.report.cuts] == [("model", "replaced")]


def test_cutting_comes_before_a_fallback_unless_it_is_refused():
    body = build_request_body("openai-chat", build_chat_turns(80), model="gpt-4")
    assert fit(body, Budget(fallback_models=["gpt-4o"])).request["model"] == "gpt-4"
    assert fit(body, Budget(fallback_models=["gpt-4o"], overflow="refuse")).request == body | {"model": "gpt-4o"}


@each_api
def test_refuse_never_cuts(api):
    body = build_request_body(api, build_chat_turns(10))
    with pytest.raises(DoesNotFit, match='overflow="cut"') as error:
        fit(body, Budget(max_input=500, overflow="refuse"))
    assert (error.value.needed, error.value.available) == (count(body).upper, 500)
    with pytest.raises(DoesNotFit, match=r"sections\.history\.max"):
        fit(body, Budget(overflow="refuse", sections={"history": Section(max=300)}))


def test_before_a_router_has_chosen_the_request_fits_every_model():
    models = ["gpt-4o", "gpt-4", "claude-sonnet-4-5"]
    sent = fit(build_request_body("openai-chat", build_chat_turns(80)), Budget(max_input=3000), model=models).request
    assert all(1500 < count(sent, model=model, api="openai-chat").upper <= 3000 for model in models)


@each_api
@pytest.mark.parametrize("part", ["instructions", "question"])
def test_a_refusal_names_the_part_that_is_too_large(api, part):
    body = (
        build_request_body(api, HELLO, system=generate_prose(900))
        if part == "instructions"
        else build_request_body(api, build_chat_turns(2, question=generate_prose(900)))
    )
    with pytest.raises(DoesNotFit, match=f"(?i)shorten the {part}.* raise `max_input`") as error:
        fit(body, Budget(max_input=500))
    copied = pickle.loads(pickle.dumps(error.value))
    assert copied.needed > copied.parts[part] > 900 > copied.available == 500


@each_api
def test_a_section_max_holds_even_where_the_request_would_fit(api):
    body = build_request_body(
        api,
        [User("Look."), ToolStep([generate_prose(900)]), Assistant("Done."), *build_chat_turns(10)],
        tools=[build_tool_definition()],
    )
    sections = {"history": Section(max=600), "tool_results": Section(max=100)}
    fitted = fit(body, Budget(sections=sections))
    assert 200 < fitted.report.sections["history"] + fitted.report.sections.get("digest", 0) <= 600
    assert fitted.report.sections["tool_results"] <= 100
    assert find_violations(api, body, fitted.request) == []


@pytest.mark.parametrize(("order", "cut_section"), [(["examples"], "examples"), (["history"], "history")])
def test_the_cut_order_says_what_is_cut_first(order, cut_section):
    body, examples = (
        build_request_body("openai-chat", build_chat_turns(10)),
        [(generate_prose(50, index), "Yes.") for index in range(10)],
    )
    fitted = fit(body, Budget(max_input=count(body).upper + 400, cut_order=order), examples=examples)
    assert {cut.section for cut in fitted.report.cuts} == {cut_section}


@each_api
def test_examples_go_in_whole_pairs_least_relevant_first(api):
    examples = [(f"Where is berth {index}? " + generate_prose(40, index), f"Answer {index}.") for index in range(8)]
    examples[5] = ("When does the ferry leave? " + generate_prose(40), "At noon.")
    body = build_request_body(api, build_chat_turns(0))
    fitted = fit(body, Budget(max_input=250), examples=examples)
    sent = join_scalars(fitted.request)
    kept = [input_text in sent for input_text, _ in examples]
    assert kept == [answer in sent for _, answer in examples]
    assert kept[5]
    assert (
        [cut.place for cut in fitted.report.cuts]
        == [f"examples[{index}]" for index in range(8) if not kept[index]]
        != []
    )
    assert find_violations(api, body, fitted.request) == []


@each_api
def test_facts_arrive_whole_beside_the_question(api):
    sent = fit(
        build_request_body(api, build_chat_turns(30)),
        Budget(max_input=300),
        facts={"boat": "Petrel", "fee": "12.50 EUR"},
    ).request
    assert "<facts>\nboat: Petrel\nfee: 12.50 EUR\n</facts>" in join_scalars(
        sent.get("contents", sent.get("input", sent.get("messages")))[-1]
    )


def test_narration_in_system_messages_is_history_when_the_budget_says_so():
    body = build_request_body(
        "openai-chat",
        [
            turn
            for index in range(30)
            for turn in (User("On."), SystemMessage(generate_prose(60, index)), Assistant("Aye."))
        ]
        + HELLO,
    )
    with pytest.raises(DoesNotFit, match="late_instructions"):
        fit(body, Budget(max_input=800))
    assert fit(body, Budget(max_input=800, late_instructions="history")).request["messages"][0] == body["messages"][0]


def test_an_unknown_model_is_counted_but_needs_a_limit_to_be_fitted():
    body = build_request_body("openai-chat", HELLO, model="mine")
    assert count(body).upper > count(body | {"model": "gpt-4o"}).upper
    with pytest.raises(InvalidSetting, match=r"'mine' is unknown\. Set `window` or `max_input`"):
        fit(body)
