import copy
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from windowfit.counting import get_token_counter
from windowfit.fitting.sections.tools.descriptions import find_boilerplate, shorten_descriptions
from windowfit.fitting.sections.tools.selector import find_protected_tools, select_tools
from windowfit.messages import Message, Prompt, Tool, ToolCall, ToolResult

COUNTER = get_token_counter("gpt-4o", "openai-chat")


def build_tool(name, description, **parameters):
    properties = {key: {"type": "string", "description": text} for key, text in parameters.items()}
    return Tool(name, description, {"type": "object", "properties": properties}, {"name": name})


TOOLS = (
    *(build_tool(f"widget_{index}", f"Polishes widget {index}.", serial="Stamped on its base.") for index in range(30)),
    build_tool(
        "getWeatherForecast", "Tells how the coming days will be in a city.", city="Where to look, such as Oslo."
    ),
    build_tool("book_flight", "Reserves a seat on a plane to an airport.", airport="Its IATA code, such as OSL."),
    build_tool("refund_order", "Gives a customer the money for a purchase back.", order="Its number, such as 1042."),
    build_tool("t1", "查询快递包裹现在运到了哪里，以及预计什么时候能够送达。", id="运单号码，例如 SF1042。"),
    build_tool("t2", "荷物の配達時間を変更して、新しい予定を運送会社に伝えます。", id="伝票の番号。"),
    build_tool("t3", "बिजली का बिल जमा करता है और उसकी रसीद ग्राहक को लौटाता है।", id="उपभोक्ता संख्या, जैसे 1042।"),
)
AVAILABLE_TOKENS = 130


def build_prompt(*turns, tools=TOOLS, **fields):
    roles = ("user", "assistant")
    messages = [
        turn if isinstance(turn, Message) else Message(roles[index % 2], (turn,)) for index, turn in enumerate(turns)
    ]
    return Prompt("openai-chat", messages, tools=tools, **fields)


def select_tool_names(*turns, available_tokens=AVAILABLE_TOKENS, scorer=None, **fields):
    return [
        tool.name
        for tool in select_tools(build_prompt(*turns, **fields), available_tokens, COUNTER, scorer).tools.values()
    ]


QUESTIONS_AND_TOOLS = [
    ("What's the weather in Oslo?", "getWeatherForecast"),
    ("I want my money back for that purchase.", "refund_order"),
    ("我的快递到哪里了？", "t1"),
    ("配達時間を変えたい。", "t2"),
    ("मुझे बिजली का बिल भरना है।", "t3"),
    ("明天的天气怎么样？", "getWeatherForecast"),
    ("フライトを予約して。", "book_flight"),
]


@pytest.mark.parametrize(("question", "expected_name"), QUESTIONS_AND_TOOLS)
def test_the_needed_tool_is_selected_on_the_first_or_a_later_turn(question, expected_name):
    assert expected_name in select_tool_names(question)
    assert expected_name not in select_tool_names("Polish widget 7.")
    assert expected_name in select_tool_names("Polish widget 7.", "Done.", question)


def test_a_misspelt_word_finds_its_tool():
    assert "getWeatherForecast" in select_tool_names("forcast?")


def test_each_of_several_requests_gets_its_tool():
    question = "Book a flight to the airport in Oslo, a seat by the window. Also, what about the weather?"
    assert {"book_flight", "getWeatherForecast"} <= set(select_tool_names(question))


@pytest.mark.parametrize("reply", ["Yes, please.", "ok thanks", "好的", "And the weather in Bergen?"])
def test_the_selection_is_stable_while_no_tool_is_missing(reply):
    first = select_tools(build_prompt("What's the weather in Oslo?"), AVAILABLE_TOKENS, COUNTER)
    assert (
        select_tools(build_prompt("What's the weather in Oslo?", "Shall I go ahead?", reply), AVAILABLE_TOKENS, COUNTER)
        == first
    )


def test_a_new_selection_keeps_the_previously_needed_tool():
    assert {"getWeatherForecast", "book_flight"} <= set(
        select_tool_names("Weather in Oslo?", "Fine.", "Book a flight there.")
    )


def test_a_confirmation_selects_the_offered_tool():
    assert "refund_order" in select_tool_names(
        "Polish widget 7.", "It broke. Shall I refund your order?", "Yes, please."
    )


def test_a_tool_in_use_is_kept():
    tool_step = Message("assistant", (ToolCall("c", "t3", "{}"),)), Message("tool", (ToolResult("c", None, ("paid",)),))
    assert {"t3", "getWeatherForecast"} <= set(select_tool_names("Weather in Oslo?", *tool_step))


def test_the_selection_is_stable_in_a_long_conversation():
    turns = ["Weather in Oslo?", "Fine."] + ["Lovely.", "Indeed."] * 200
    assert all("getWeatherForecast" in select_tool_names(*turns[:end]) for end in (1, 101, 255, 257, 401))


def test_a_scorer_finds_a_paraphrase():
    def score_texts(question, texts):
        return [float("umbrella" in question and "Weather" in text) for text in texts]

    turns = "Polish widget 7.", "Done.", "Do I need an umbrella?"
    assert "getWeatherForecast" not in select_tool_names(*turns)
    assert "getWeatherForecast" in select_tool_names(*turns, scorer=score_texts)


def test_named_deferred_and_provider_tools_are_unchanged_even_over_budget():
    tools = (
        *TOOLS,
        replace(build_tool("later", "Found by search."), is_deferred=True),
        Tool("web", "", None, {}, "web_search"),
    )
    prompt = build_prompt("Weather in Oslo?", tools=tools, referenced_tool_names=("book_flight",))
    selection = select_tools(prompt, 0, COUNTER)
    assert list(selection.tools) == find_protected_tools(prompt) == [31, 36, 37]
    assert all(tool is tools[index] for index, tool in selection.tools.items())


def test_one_visible_tool_always_stays_and_is_the_best_if_that_fits():
    tools = (replace(TOOLS[0], is_deferred=True), *TOOLS[1:])
    prompt = build_prompt("Book a flight.", tools=tools)
    assert list(select_tools(prompt, 0, COUNTER).tools) == find_protected_tools(prompt) == [0, 34]
    assert list(select_tools(prompt, COUNTER.count_tool(tools[31]), COUNTER).tools) == [0, 31]
    assert find_protected_tools(build_prompt("Hi.", tools=())) == []


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.sampled_from([text for text, _ in QUESTIONS_AND_TOOLS] + ["", "\ud800"]), max_size=6),
    st.integers(50, 1500),
)
def test_the_selection_fits_keeps_the_order_and_reports_every_change(turns, available_tokens):
    selection = select_tools(build_prompt(*turns), available_tokens, COUNTER)
    assert 0 < selection.tokens == sum(map(COUNTER.count_tool, selection.tools.values())) <= available_tokens
    assert list(selection.tools) == sorted(selection.tools)
    assert [cut.place for cut in selection.cuts] == [
        tool.name for index, tool in enumerate(TOOLS) if selection.tools.get(index) is not tool
    ]
    assert (
        sum(cut.before - cut.after for cut in selection.cuts) == sum(map(COUNTER.count_tool, TOOLS)) - selection.tokens
    )


PROSE = "It was built by the platform team and it has served the company well. "


@pytest.mark.parametrize(
    "constraint",
    [
        "Write the date as YYYY-MM-DD.",
        "The weight is in kilograms.",
        "The level runs from 1 to 5.",
        "Pick from red, green or blue.",
        "The path must be absolute.",
        "Do not call this twice.",
        "金额以分为单位。",
        "Het bedrag staat altijd zonder belasting.",
    ],
)
def test_a_long_description_keeps_its_opening_and_its_constraints(constraint):
    tool = build_tool(
        "ship", f"Ships a parcel. {PROSE * 40}{constraint}", size=f"How big it is. {PROSE * 40}{constraint}"
    )
    shortened = shorten_descriptions(tool, frozenset())
    for text in (shortened.description, shortened.parameters["properties"]["size"]["description"]):
        assert text.startswith(("Ships a parcel.", "How big it is."))
        assert text.endswith(constraint)
        assert len(text) < 700


def test_boilerplate_and_restated_names_are_removed():
    tools = [
        build_tool(
            name, f"Finds a {name}. Part of the Acme suite.", city_name="The name of the city.", price="Gross price."
        )
        for name in ("hotel", "museum", "garage")
    ]
    tools[0].parameters["properties"] |= {f"option_{index}": {"type": "boolean"} for index in range(4)}
    shortened = shorten_descriptions(tools[0], find_boilerplate(tool.description for tool in tools))
    assert shortened.description == "Finds a hotel."
    assert shortened.parameters["properties"]["city_name"] == {"type": "string"}
    assert shortened.parameters["properties"]["price"]["description"] == "Gross price."


@pytest.mark.parametrize("description", ["The city to fly from.", "The city to fly to.", "The other city."])
def test_a_description_with_a_distinguishing_stop_word_is_kept(description):
    tool = build_tool("fly", "Books a seat.", city=description, **dict.fromkeys("abcdef", "Unrelated."))
    assert shorten_descriptions(tool, frozenset()) is tool


LONG_DESCRIPTION = "A thing. " + PROSE * 8
KEYS = st.sampled_from(["description", "properties", "items", "city"])
VALUES = st.recursive(
    st.sampled_from([LONG_DESCRIPTION, "The city.", 1, None]),
    lambda inner: st.dictionaries(KEYS, inner, max_size=2) | st.lists(inner, max_size=2),
    max_leaves=4,
)
DESCRIPTION_KEYWORD = {"description": st.sampled_from([LONG_DESCRIPTION, "The city.", ""])}
VALUE_KEYWORDS = {"const": VALUES, "enum": st.lists(VALUES, min_size=1, max_size=2), "default": VALUES}


def build_nested_schemas(inner):
    keywords = dict.fromkeys(("items", "additionalProperties", "not"), inner) | {
        "properties": st.dictionaries(KEYS, inner, max_size=3),
        "anyOf": st.lists(inner, min_size=1, max_size=2),
        "required": st.lists(KEYS, max_size=1),
        "dependentRequired": st.dictionaries(KEYS, st.lists(KEYS, max_size=1), max_size=1),
    }
    return st.fixed_dictionaries(DESCRIPTION_KEYWORD, optional=keywords)


SCHEMAS = st.recursive(
    st.booleans() | st.fixed_dictionaries(DESCRIPTION_KEYWORD, optional=VALUE_KEYWORDS),
    build_nested_schemas,
    max_leaves=6,
)


def iter_literal_values(node):
    """Yield the values under const, enum and default, both bare and inside each kind of container."""
    if not isinstance(node, dict | list):
        return
    for key, item in node.items() if isinstance(node, dict) else enumerate(node):
        if key in VALUE_KEYWORDS:
            yield from item if key == "enum" else [item]
        else:
            for value in iter_literal_values(item):
                yield value
                yield [value] if key == "items" else {key: value}


@settings(derandomize=True, deadline=None, max_examples=150)
@given(SCHEMAS, st.lists(VALUES, max_size=4))
def test_a_shortened_schema_accepts_exactly_the_same_arguments(inner, values):
    schema = {"description": LONG_DESCRIPTION, "properties": {"description": inner}}
    original = copy.deepcopy(schema)
    shortened = shorten_descriptions(Tool("find", "Finds.", schema, {}), frozenset()).parameters
    assert shortened != schema == original
    assert list(iter_literal_values(shortened)) == list(iter_literal_values(schema))
    before, after = Draft202012Validator(schema), Draft202012Validator(shortened)
    for arguments in [*iter_literal_values(schema), *({"description": value} for value in values)]:
        assert before.is_valid(arguments) == after.is_valid(arguments)
