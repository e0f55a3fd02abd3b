"""The one cache: its limit, its eviction, and what it counts."""

import base64
import gc
import random
import tracemalloc

import pytest
from conversations import (
    APIS,
    Assistant,
    ToolStep,
    User,
    build_chat_turns,
    build_request_body,
    generate_png,
    generate_prose,
)

from windowfit import Budget, InvalidSetting, cache, count, fit

MEGABYTE = 1 << 20


@pytest.fixture(autouse=True)
def empty_cache():
    max_bytes = cache.get_max_bytes()
    cache.clear()
    yield
    cache.set_max_bytes(max_bytes)


class RecordingTokenizer:
    def __init__(self):
        self.texts = []

    def __call__(self, text):
        self.texts.append(text)
        return len(text) // 4


def measure_retained_bytes(run, repeat_count):
    run(0)  # Loads modules and the vocabulary.
    tracemalloc.start()
    try:
        for seed in range(1, repeat_count + 1):
            run(seed)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("api", APIS)
def test_attachments_count_toward_the_limit(api):
    def fit_chat_with_image(seed):
        padding = random.Random(seed).randbytes(300_000)
        image = base64.b64encode(base64.b64decode(generate_png()) + padding).decode()
        fit(
            build_request_body(api, [User("What is this?", image), Assistant("A gull."), *build_chat_turns(20, 10)]),
            Budget(max_input=400),
        )

    cache.set_max_bytes(8 * MEGABYTE)
    retained_bytes = measure_retained_bytes(fit_chat_with_image, 60)
    assert retained_bytes <= cache.get_used_bytes() <= 8 * MEGABYTE


def test_model_names_count_toward_the_limit():
    def fit_for_long_name(seed):
        fit(
            build_request_body("openai-chat", build_chat_turns(1), model=f"model-{seed}-" + "x" * 100_000),
            Budget(max_input=1000),
        )

    cache.set_max_bytes(MEGABYTE)
    assert measure_retained_bytes(fit_for_long_name, 60) <= MEGABYTE


def test_eviction_releases_unused_entries_and_keeps_those_in_use():
    cache.set_max_bytes(MEGABYTE)
    budget = Budget(tokenizer=(tokenizer := RecordingTokenizer()))
    count("used once", budget)
    for seed in range(300):
        count("used often", budget)
        count(f"{seed}" + "x" * 10_000, budget)
        assert cache.get_used_bytes() <= MEGABYTE
    count("used once", budget)
    assert (tokenizer.texts.count("used once"), tokenizer.texts.count("used often")) == (2, 1)


def test_clear_releases_everything():
    budget = Budget(tokenizer=(tokenizer := RecordingTokenizer()))
    count("a text", budget)
    assert cache.get_used_bytes() > 0
    cache.clear()
    assert cache.get_used_bytes() == 0
    count("a text", budget)
    assert tokenizer.texts.count("a text") == 2


@pytest.mark.parametrize("max_bytes", [0, 20_000, 300_000])
def test_the_limit_does_not_change_a_result(max_bytes):
    body = build_request_body(
        "anthropic",
        [User("Find the ferry."), ToolStep([generate_prose(900)]), Assistant("Found."), *build_chat_turns(30)],
    )
    documents = [generate_prose(60, seed) for seed in range(8)]
    expected = fit(body, Budget(max_input=1500), documents=documents).request
    cache.set_max_bytes(max_bytes)
    assert fit(body, Budget(max_input=1500), documents=documents).request == expected
    assert cache.get_used_bytes() <= max_bytes


@pytest.mark.parametrize("max_bytes", [-1, 1.5, "1 GB", True])
def test_an_invalid_limit_is_rejected(max_bytes):
    with pytest.raises(InvalidSetting, match="max_bytes must be an integer"):
        cache.set_max_bytes(max_bytes)
