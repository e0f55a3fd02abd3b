"""The official SDKs, through `wrap` and the proxy, against a real llama.cpp server with a window of 2,048 tokens."""

import anthropic
import openai
import pytest
from proxies import build_long_chat, run_proxy_process, wait_for_records

from windowfit import Budget, call, wrap
from windowfit.store import Store

HISTORY = build_long_chat(24)[:-1]
QUESTIONS = ["Which bed has leeks?", "And which has kale?", "Name one more plant."]
MAX_SUMMARY_ATTEMPTS = 5


def stream_reply(client, model, messages):
    chunks = client.chat.completions.create(
        model=model, messages=messages, max_tokens=8, temperature=0, stream=True, stream_options={"include_usage": True}
    )
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def iter_replies(client, model):
    """Continue a chat that already exceeds the window, and yield each reply."""
    messages = list(HISTORY)
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        reply = stream_reply(client, model, messages)
        assert reply.strip()
        messages.append({"role": "assistant", "content": reply})
        yield reply


def test_the_server_rejects_the_unfitted_chat(llama, llama_client):
    with pytest.raises(openai.BadRequestError, match="exceeds the available context size"):
        list(iter_replies(llama_client, llama.model))


def test_wrap_discovers_the_window_and_counts_as_the_server_does(llama, llama_client):
    client = wrap(llama_client, Budget(tokenizer=llama.tokenizer))
    with call() as scope:
        for _ in iter_replies(client, llama.model):
            assert (scope.report.window, scope.report.exact) == (llama.window, True)
            assert scope.report.input_tokens == scope.record.input_tokens > 900
            assert scope.record.retries == 0
    assert scope.record.cached_tokens > 900  # The cut point did not move, so the server reused its prefix cache.


def test_the_proxy_does_the_same_in_three_formats(llama, tmp_path):
    options = ("--upstream", llama.url, "--tokenizer", llama.tokenizer, "--store", tmp_path / "calls.db")
    with (
        run_proxy_process(*options) as proxy,
        openai.OpenAI(base_url=f"{proxy.url}/v1", api_key="none", max_retries=0) as gpt,
        anthropic.Anthropic(base_url=proxy.url, api_key="none", max_retries=0) as claude,
    ):
        list(iter_replies(gpt, llama.model))
        messages = [*HISTORY, {"role": "user", "content": QUESTIONS[0]}]
        assert claude.messages.create(model=llama.model, messages=messages, max_tokens=8).content[0].text
        items = [{"type": "message", **message} for message in messages]
        assert gpt.responses.create(model=llama.model, input=items, max_output_tokens=16).output_text
    with Store(tmp_path / "calls.db") as store:
        stored_records = wait_for_records(store)
    assert len(stored_records) == 5
    for record in stored_records:
        assert (record["outcome"], record["window"], record["retries"]) == ("answered", llama.window, 0)
        assert record["estimated_input"] == record["input_tokens"]


def test_the_real_model_writes_the_summary(llama, llama_client):
    client = wrap(llama_client, Budget(max_input=900, tokenizer=llama.tokenizer), summarize=llama.model)
    opening = [
        {"role": "user", "content": "I am Mika, and I keep a garden with eight beds in Saltmere."},
        {"role": "assistant", "content": "Tell me what grows there."},
    ]
    with call() as scope:
        for _ in range(MAX_SUMMARY_ATTEMPTS):  # A model this small sometimes writes a summary that fails validation.
            stream_reply(client, llama.model, [*opening, *build_long_chat(8)])
            if scope.fitted.summary:
                break
    summary = scope.fitted.summary["summary"]
    assert len(summary.split()) > 3
    assert summary in scope.fitted.request["messages"][0]["content"]
    assert scope.record.rounds > 1
    assert scope.record.input_tokens > scope.report.input_tokens  # The record includes the summary request.
