import copy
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
    generate_png,
    generate_table,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from windowfit import Budget, InvalidInput, WindowfitError, count, fit


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ([{"role": "user", "content": "Hi"}], "A request is an object"),
        ({"model": "gpt-4o", "prompt": "Hi"}, "no `messages`, `input` or `contents`"),
        ({"model": "gpt-4o", "messages": "Hi"}, "`messages` should be a list"),
        ({"model": "gpt-4o", "messages": [{"role": "human", "content": "Hi"}]}, "`messages[0].role` should be one of"),
        ({"model": "gpt-4o", "messages": [{"role": "user", "content": [7]}]}, "`messages[0].content[0]` should be"),
        ({"model": "gpt-4o", "messages": [], "max_tokens": "9"}, "`max_tokens` should be a whole number"),
        ({"contents": [{"role": "user", "content": "Hi"}]}, "`contents[0].content` should be `parts`"),
        ({"contents": "Hi", "systemInstruction": {"parts": [7]}}, "`systemInstruction.parts[0]` should be an object"),
    ],
)
def test_the_error_names_the_path_of_the_invalid_field(body, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        count(body)


@pytest.mark.parametrize("api", APIS)
def test_a_cyclic_schema_is_rejected(api):
    cyclic_tool = build_tool_definition()
    cyclic_tool["parameters"]["properties"]["again"] = cyclic_tool["parameters"]
    with pytest.raises(InvalidInput, match="nested"):
        fit(build_request_body(api, build_chat_turns(1), tools=[cyclic_tool]))


def iterate_locations(value):
    """Yield the container and the key or index of every nested value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from iterate_locations(value[key])


INVALID_VALUES = st.sampled_from(
    [None, True, -1, 10**30, float("nan"), "", "x", "\ud800", [], [None], [[]], {}, {"type": {}}, [{}]]
)
TURNS = [
    User("See.", generate_png()),
    ToolStep([generate_table(40), "Fine."], "Hm."),
    Assistant("So.", "Hm."),
    *build_chat_turns(4),
    ToolStep([generate_table(90)]),
]


@pytest.mark.parametrize("api", APIS)
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.data())
def test_a_mutated_request_fits_or_raises_a_windowfit_error(api, data):
    # The request shares its tool arguments with TURNS, which must be the same for every example.
    body = copy.deepcopy(
        build_request_body(api, TURNS, tools=[build_tool_definition(), build_tool_definition("other")])
    )
    parent, key = data.draw(st.sampled_from(list(iterate_locations(body))))
    parent[key] = copy.deepcopy(data.draw(INVALID_VALUES))
    try:
        fitted = fit(body, Budget(max_input=1400), api=api, facts=["It rains."])
    except WindowfitError:
        return
    assert count(fitted.request, api=api).upper <= 1400
    assert str(fitted.report)


@pytest.mark.parametrize("block", [[], {"type": "input_file", "file_data": 7}])
def test_the_content_of_an_unknown_item_is_not_read_as_attachments(block):
    body = build_request_body("openai-responses", build_chat_turns(20))
    item = {"type": "annotation", "role": "user", "content": [block]}
    body["input"].append(item)
    assert item in fit(body, Budget(max_input=600, inline_documents=["attachments"])).request["input"]
