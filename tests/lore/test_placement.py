from hypothesis import given, settings
from hypothesis import strategies as st
from lore.helpers import build_entry, get_included_ids

from windowfit.counting import get_token_counter
from windowfit.fitting.sections.lore.placement import place_lore
from windowfit.flow import run_flow
from windowfit.lore import Book, Lore, Retrieval, Router
from windowfit.messages import Message, Prompt, ToolCall, ToolResult

COUNTER = get_token_counter("gpt-4o", "openai-chat")
BOOK = Book(
    [
        build_entry("top", constant=True),
        build_entry("end", constant=True, position="after"),
        build_entry("cat", position="after", order=1),
        build_entry("owl", content="Hoot </lore>", sticky=2),
        build_entry("fog", position="depth", depth=1, role="user"),
        build_entry("inn", position="outlet", outlet_name="place"),
        build_entry("map", content="{{setvar::x::1}}map", position="outlet", outlet_name="nowhere"),
        build_entry("pilot"),
    ]
)
MESSAGES = [
    Message("system", ("A pilot at {{outlet::place}}{{outlet::empty}}.",)),
    Message("user", ("cat owl fog inn map",)),
]


def run_placement(lore, available_tokens=None, messages=MESSAGES):
    return run_flow(place_lore(lore, Prompt("openai-chat", messages), available_tokens, COUNTER))


def test_entries_are_placed_at_each_position():
    placed = run_placement(Lore([BOOK]))
    assert (placed.before_instructions, placed.after_instructions) == ("top", "end")
    assert placed.beside_question == "<lore>\nHoot &lt;/lore>\n\ncat\n</lore>"
    assert (placed.depth_messages, placed.outlets) == ([(1, "user", "fog")], {"place": "inn", "empty": ""})
    assert placed.active.state.variables == {}
    assert "no {{outlet::nowhere}}" in placed.active.notes[0]


def test_authored_placement_moves_nothing_but_a_summary():
    placed = run_placement(Lore([BOOK], placement="authored"))
    assert (placed.before_instructions, placed.after_instructions, placed.beside_question) == (
        "top\n\nHoot </lore>",
        "cat\n\nend",
        "",
    )
    placed = run_placement(Lore([BOOK], placement="authored", mode=Retrieval(lambda _: "Owls.")))
    assert (placed.before_instructions, placed.beside_question) == ("top", "<lore>\nOwls.\n</lore>")


def test_a_tool_loop_keeps_its_lore():
    tool_step = [
        Message("assistant", ("Asking the pilot.",)),
        Message("assistant", (ToolCall("1", "ask", "{}"),)),
        Message("tool", (ToolResult("1", "ask", ("pilot",)),)),
    ]
    first = run_placement(Lore([BOOK]))
    assert run_placement(Lore([BOOK], state=first.active.state), messages=MESSAGES + tool_step * 3) == first


def test_zero_available_tokens_drops_all_entries_and_reports_the_window():
    placed = run_placement(Lore([BOOK]), available_tokens=0)
    assert (placed.tokens, get_included_ids(placed.active), placed.active.state.books["book"].sticky) == (0, [], {})
    assert {cut.reason for cut in placed.cuts} == {"chat budget, lowered to the room in the window"}
    assert "The room that the window leaves for lore is 0 tokens." in str(placed.active)


def test_a_smaller_chat_budget_is_reported_as_the_reason():
    assert {cut.reason for cut in run_placement(Lore([BOOK], chat_budget=2), available_tokens=100).cuts} == {
        "chat budget"
    }


def test_fit_within_sends_no_model_request():
    prompts = []

    def select_entries(prompt):
        prompts.append(prompt)
        return '["pilot"]'

    placed = run_placement(Lore([BOOK], mode=Router(select_entries)))
    assert get_included_ids(placed.fit_within(4).active) == ["top", "end"]
    assert placed.fit_within(None) == placed
    assert len(prompts) == 1


ENTRY_SPECS = st.tuples(st.integers(1, 20), st.sampled_from(["before", "after", "depth", "outlet"]), st.integers(0, 5))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(ENTRY_SPECS, max_size=12), st.integers(0, 150))
def test_wrappers_are_counted_and_dropped_entries_have_no_side_effects(entry_specs, available_tokens):
    fields = {"keys": ["owl"], "outlet_name": "place"}
    entries = [
        build_entry(
            str(index),
            content="[x] " * repeat_count + f"{{{{setvar::{index}::1}}}}",
            position=position,
            depth=depth,
            **fields,
        )
        for index, (repeat_count, position, depth) in enumerate(entry_specs)
    ]
    placed = run_placement(Lore([Book(entries)]), available_tokens)
    texts = [placed.beside_question, *placed.outlets.values(), *(text for _, _, text in placed.depth_messages)]
    assert sum(map(COUNTER.count_upper_bound, texts)) <= placed.tokens <= available_tokens
    assert sorted(placed.active.state.variables) == sorted(get_included_ids(placed.active))
    assert len(placed.cuts) + len(placed.active.included) == len(entries)
