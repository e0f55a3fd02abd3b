"""The programs in examples/, against a scripted server. e2e/test_examples.py runs them against llama.cpp."""

from programs import run_example
from upstream import ScriptedReply, Upstream

from windowfit import count


def test_the_rag_bot_sends_the_relevant_page():
    with Upstream("Six days.") as server:
        assert run_example(server.url, "rag_bot.py", "gpt-4o", "How long do refunds take?").stdout == "Six days.\n"
    assert b"6 working days" in server.calls[0].body
    assert b"Helmets" not in server.calls[0].body


def test_the_agent_receives_the_error_at_each_step():
    with Upstream(ScriptedReply("", tool_call=("read_log", "{}")), "The disk is full.") as server:
        assert run_example(server.url, "agent.py", "gpt-4o").stdout == "The disk is full.\n"
    assert ["the disk is full" in request.json["messages"][-1]["content"] for request in server.calls] == [True, True]


def test_the_openai_agents_sdk_receives_the_error_within_the_budget():
    with Upstream(ScriptedReply("", tool_call=("read_log", "{}")), "The disk is full.") as server:
        assert run_example(server.url, "openai_agents.py", "gpt-4o").stdout == "The disk is full.\n"
    assert b"the disk is full" in server.calls[1].body
    assert count(server.calls[1].json).upper <= 700


def test_the_lore_chat_keeps_its_state():
    with Upstream() as server:
        run_example(server.url, "lore_chat.py", "gpt-4o", stdin="I ring the bell.\n\nI ring the bell again.\n")
    # The entry has a cooldown.
    assert [b"answered so far: 1" in request.body for request in server.calls] == [True, False]
