"""Selects the `TokenCounter` for a model and a `tokenizer` setting.

Other caches use a counter as a key, so all model names of one family share one counter. The names come from requests
and are held only in partitions of the bounded cache. `functools.cache` is used where the set of keys is finite.
"""

import os
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache, lru_cache
from numbers import Integral
from sys import getsizeof

from windowfit.cache import MemoizingCache, get_deep_size
from windowfit.counting import vocabulary
from windowfit.counting.counter import TextCounts, TokenCounter
from windowfit.counting.families import ModelFamily, resolve_family
from windowfit.counting.openai_counter import OpenAITokenCounter
from windowfit.errors import InvalidInput, InvalidSetting
from windowfit.messages import MAX_TEXT_BYTES, Api

type Tokenizer = str | os.PathLike[str] | Callable[[str], int]
type _ModelAndApi = tuple[str | None, Api]

# Each of these counters keeps a function of the application or a loaded tokenizer alive.
_MAX_CUSTOM_COUNTERS = 16


def get_token_counter(model: str | None, api: Api, tokenizer: Tokenizer | None = None) -> TokenCounter:
    """Return the counter for `model` in the wire format `api`.

    `tokenizer` overrides the model's vocabulary. It is the name of an OpenAI vocabulary, a function that counts a
    text, a Hugging Face repository id, or the path of a model directory. Raise `InvalidSetting` if it cannot be loaded.
    """
    if tokenizer is None:
        return _counters_by_model[model, api]
    family = _families_by_model[model, api]
    if isinstance(tokenizer, str) and tokenizer in vocabulary.PATTERNS:
        return _get_vocabulary_counter(family, tokenizer)
    if isinstance(tokenizer, Hashable):
        return _get_custom_counter(family, tokenizer)
    return _create_custom_counter(family, tokenizer)


def get_family_counter(family: ModelFamily) -> TokenCounter:
    """Return the counter that has the overheads and the vocabulary of `family`."""
    return _get_vocabulary_counter(family, family.vocabulary)


@cache
def _get_vocabulary_counter(family: ModelFamily, vocabulary_name: str) -> TokenCounter:
    if vocabulary_name != family.vocabulary:
        family = _override_tokenizer(family)
    return _create_counter(family, _get_vocabulary_counts(vocabulary_name), can_sum_lines=True)


def _create_custom_counter(family: ModelFamily, tokenizer: Tokenizer) -> TokenCounter:
    family = _override_tokenizer(family)
    if callable(tokenizer):
        return _create_counter(family, _create_text_counts(_add_result_validation(tokenizer)), can_sum_lines=False)
    from windowfit.counting.huggingface import load_tokenizer
    from windowfit.counting.template_counter import TemplateTokenCounter

    chat_tokenizer = load_tokenizer(tokenizer)
    return TemplateTokenCounter(family, _create_text_counts(chat_tokenizer.count_text), chat_tokenizer.count_prompt)


def _override_tokenizer(family: ModelFamily) -> ModelFamily:
    """Return `family` for use with the caller's tokenizer: text counts are trusted, and only framing has a margin."""
    return replace(family, is_verified=False, overheads=replace(family.overheads, error_factor=1))


def _create_counter(family: ModelFamily, text_counts: TextCounts, can_sum_lines: bool) -> TokenCounter:
    counter_class = OpenAITokenCounter if family.tool_layout.startswith("gpt") else TokenCounter
    return counter_class(family, text_counts, can_sum_lines)


@cache
def _get_vocabulary_counts(vocabulary_name: str) -> TextCounts:
    return _create_text_counts(vocabulary.create_text_counter(vocabulary_name))


def _create_text_counts(count_tokens: Callable[[str], float]) -> TextCounts:
    """Return a cache partition that memoises `count_tokens`, and raises `InvalidInput` for an oversized text."""

    def count_limited_text(text: str) -> float:
        if len(text) > MAX_TEXT_BYTES:
            raise InvalidInput(
                f"A text of {len(text):,} characters is past the limit of {MAX_TEXT_BYTES:,} characters. Split it."
            )
        return count_tokens(text)

    return MemoizingCache(count_limited_text, _get_text_entry_size)


def _get_text_entry_size(text: str, tokens: float) -> int:
    return getsizeof(text) + getsizeof(tokens)


def _add_result_validation(count_tokens: Callable[[str], int]) -> Callable[[str], float]:
    """Wrap `count_tokens` so that it raises `InvalidSetting` unless its result is a non-negative integer."""

    def count_and_validate(text: str) -> float:
        tokens: object = count_tokens(text)
        if not isinstance(tokens, Integral) or int(tokens) < 0:
            raise InvalidSetting(
                f"`tokenizer` must return a number of tokens, 0 or more; got a value of type {type(tokens).__name__}."
                " If it returns the tokens themselves, pass `lambda text: len(encode(text))`."
            )
        return int(tokens)

    return count_and_validate


def _get_family_entry_size(model_and_api: _ModelAndApi, family: ModelFamily) -> int:
    """Return the size of the key, of `family` and of its media rates. Its overheads are a shared constant."""
    return get_deep_size(model_and_api) + sum(map(getsizeof, (family, family.media_rates, family.media_rates.image)))


_get_custom_counter = lru_cache(_MAX_CUSTOM_COUNTERS)(_create_custom_counter)
_counters_by_model: MemoizingCache[_ModelAndApi, TokenCounter] = MemoizingCache(
    lambda model_and_api: get_family_counter(resolve_family(*model_and_api))
)
_families_by_model: MemoizingCache[_ModelAndApi, ModelFamily] = MemoizingCache(
    lambda model_and_api: resolve_family(*model_and_api), _get_family_entry_size
)
