"""Ollama's official client against a real Ollama that runs SmolLM2, through `wrap` and the proxy."""

import ollama
import pytest
from proxies import build_long_chat, run_proxy_thread

from windowfit import Budget, call, wrap
from windowfit.proxy import ProxySettings

MODEL = "smollm2"
DEFAULT_WINDOW = 512
TRAINING_WINDOW = 8192
# One thread: llama.cpp's threads busy-wait, and are very slow when they share cores with the tests.
OPTIONS = {"num_thread": 1, "temperature": 0, "num_predict": 8}
STORY_MESSAGES = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


@pytest.fixture
def client(ollama_url):
    with ollama.Client(ollama_url) as client:
        yield client


def test_a_long_chat_fits_the_window_that_the_server_runs(client):
    with call() as scope:
        reply = wrap(client).chat(MODEL, build_long_chat(), options=OPTIONS)
    assert scope.report.window == DEFAULT_WINDOW
    assert scope.report.cuts
    assert reply.prompt_eval_count <= scope.report.upper <= DEFAULT_WINDOW - OPTIONS["num_predict"]
    assert scope.record.input_tokens == reply.prompt_eval_count


def test_a_cut_stream_is_continued(client):
    budget = Budget(on_length="continue", max_rounds=2)
    with call() as scope:
        events = list(wrap(client, budget).chat(MODEL, STORY_MESSAGES, options=OPTIONS, stream=True))
    assert [event.done for event in events].count(True) == 1
    assert events[-1].eval_count == scope.record.output_tokens > OPTIONS["num_predict"]


def test_the_proxy_fits_a_stream_to_num_ctx(ollama_url, tmp_path):
    budget = Budget()
    settings = ProxySettings(upstream=ollama_url, budget=budget, port=0, store=str(tmp_path / "calls.db"))
    with run_proxy_thread(settings) as proxy, ollama.Client(proxy.url) as client:
        assert [entry.model for entry in client.list().models] == [f"{MODEL}:latest"]
        *_, end = client.chat(MODEL, build_long_chat(), options=OPTIONS | {"num_ctx": 768}, stream=True)
        [record] = proxy.wait_for_records()
    assert (record["window"], record["input_tokens"]) == (768, end.prompt_eval_count)
    assert end.prompt_eval_count <= 768 - OPTIONS["num_predict"] - budget.margin


def test_a_num_ctx_above_the_training_window_is_lowered(client):
    with call() as scope:
        wrap(client).chat(MODEL, STORY_MESSAGES, options=OPTIONS | {"num_ctx": 4 * TRAINING_WINDOW})
    assert scope.report.window == TRAINING_WINDOW


def test_an_error_of_the_server_reaches_the_client(client):
    with pytest.raises(ollama.ResponseError, match="not found"):
        wrap(client).chat("missing", STORY_MESSAGES, options={"num_ctx": 2048})
