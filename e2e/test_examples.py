"""The programs in examples/, against llama.cpp."""

from programs import run_example


def test_the_rag_bot(llama):
    result = run_example(llama.url, "rag_bot.py", llama.model, "How long do refunds take?")
    assert "6 working days" in result.stdout
    assert "a window of 2,048" in result.stderr


def test_the_agent(llama):
    result = run_example(llama.url, "agent.py", llama.model)
    assert result.stdout.strip()
    assert "tool results shortened" in result.stderr


def test_the_lore_chat(llama):
    result = run_example(llama.url, "lore_chat.py", llama.model, stdin="Who keeps the lighthouse?\nI ring the bell.\n")
    assert result.stdout.count("Tobin:") >= 2
    assert result.stderr.splitlines() == ["Lore: town lighthouse odile", "Lore: town lighthouse odile bell"]
