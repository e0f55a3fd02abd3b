"""The identity of counters, and the memory that selecting one keeps alive."""

import gc
import weakref

import pytest

from windowfit import cache
from windowfit.counting import get_token_counter

parametrize_tokenizers = pytest.mark.parametrize("tokenizer", [None, "o200k_base", "cl100k_base", len])


class ModelName(str):
    """A string that supports weak references."""


@parametrize_tokenizers
def test_models_of_one_family_share_a_counter_across_evictions(tokenizer):
    counter = get_token_counter("gpt-4o", "openai-chat", tokenizer)
    for index in range(20):
        assert get_token_counter(f"ft:gpt-4o:acme::{index}", "openai-chat", tokenizer) is counter
    cache.clear()
    assert get_token_counter("gpt-4o", "openai-chat", tokenizer) is counter
    assert get_token_counter("claude-sonnet-4-5", "anthropic", tokenizer) is not counter


@parametrize_tokenizers
def test_model_name_is_charged_to_the_cache_and_released_with_it(tokenizer):
    cache.clear()
    model = ModelName("gpt-4o-" + "x" * 100_000)
    reference = weakref.ref(model)
    get_token_counter(model, "openai-chat", tokenizer)
    assert cache.get_used_bytes() > len(model)
    del model
    cache.clear()
    gc.collect()
    assert reference() is None
