"""Compares the capacity predicted from records with the timings that a llama.cpp server reports."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from openai import OpenAI

from windowfit import Budget, insight, wrap
from windowfit.store import Store

USER_COUNT = 4
CALL_PAIRS_PER_USER = 3


def test_recorded_calls_predict_the_concurrency_of_unrecorded_calls(llama_of_four_slots, tmp_path):
    """Recorded and unrecorded calls alternate, so that load on the machine affects both equally."""
    llama = llama_of_four_slots
    with (
        OpenAI(base_url=f"{llama.url}/v1", api_key="none") as plain_client,
        Store(tmp_path / "calls.db") as store,
        ThreadPoolExecutor(USER_COUNT) as pool,
    ):
        wrapped_client = wrap(plain_client, Budget(window=llama.window), store=store)

        def send_request(client, output_tokens):
            request = {"model": llama.model, "messages": [{"role": "user", "content": "Tell me a long story."}]}
            return client.chat.completions.create(**request, max_tokens=output_tokens, extra_body={"ignore_eos": True})

        def simulate_user(user_index):
            """Return the replies to the user's unrecorded calls."""
            rng = random.Random(user_index)
            # Half of the users start with each client, so that both see the low load at the start and at the end.
            clients = (wrapped_client, plain_client) if user_index % 2 else (plain_client, wrapped_client)
            replies = []
            for output_tokens in [rng.randint(40, 60) for _ in range(CALL_PAIRS_PER_USER)]:
                for client in clients:
                    time.sleep(rng.uniform(0, 1))
                    reply = send_request(client, output_tokens)
                    if client is plain_client:
                        replies.append(reply)
            return replies

        # Warm up: load the tokenizer and fill the cache of each slot.
        list(pool.map(send_request, [wrapped_client] * USER_COUNT, [1] * USER_COUNT))
        where = insight.Filter(since="0s")
        start_time = time.monotonic()
        unrecorded_replies = [reply for replies in pool.map(simulate_user, range(USER_COUNT)) for reply in replies]
        elapsed_minutes = (time.monotonic() - start_time) / 60
        store.flush()
        capacity = insight.capacity_from(store, where, per_minute=len(unrecorded_replies) / elapsed_minutes)

    predicted = capacity["levels"]["mean"]
    busy_milliseconds = sum(reply.timings["prompt_ms"] + reply.timings["predicted_ms"] for reply in unrecorded_replies)
    measured_concurrency = busy_milliseconds / 60_000 / elapsed_minutes
    measured_tokens_per_minute = sum(reply.usage.total_tokens for reply in unrecorded_replies) / elapsed_minutes
    print(f"Concurrency: predicted {predicted['concurrent']:.2f}, measured {measured_concurrency:.2f}")
    assert predicted["concurrent"] == pytest.approx(measured_concurrency, rel=0.25)
    assert predicted["tokens_per_minute"] == pytest.approx(measured_tokens_per_minute, rel=0.25)
