"""The limits and prices of hosted models, from a dated snapshot that `scripts/update_catalog.py` writes.

A wrong window is worse than an unknown one, so a name never matches partially.
"""

import math
from dataclasses import replace
from sys import getsizeof

from windowfit.cache import MemoizingCache
from windowfit.catalog.names import NameCandidate, list_interpretations
from windowfit.catalog.snapshot import Model, find_model, models, snapshot_date

__all__ = ["Model", "lookup", "models", "snapshot_date"]

_MAX_NAME_CHARACTERS = 2048  # The limit of a Bedrock ARN.
_MODEL_BYTES = 1500  # An estimate for a `Model` with its prices.


def lookup(name: str) -> Model | None:
    """Return the model that `name` refers to in a request, or None if that is not certain."""
    return _models_by_name[name] if len(name) <= _MAX_NAME_CHARACTERS else None


def _resolve_name(name: str) -> Model | None:
    matches = filter(None, map(_find_first_match, list_interpretations(name)))
    # `deepseek/deepseek-chat` is a name both at its vendor and at OpenRouter. The smaller window is safe for either.
    return min(matches, key=lambda model: model.window or math.inf, default=None)


def _find_first_match(candidates: list[NameCandidate]) -> Model | None:
    for candidate in candidates:
        if model := find_model(candidate.provider, candidate.name):
            return model if candidate.has_same_prices else replace(model, prices=None)
    return None


def _get_entry_size(name: str, model: Model | None) -> int:
    return getsizeof(name) + (_MODEL_BYTES if model else 0)


_models_by_name = MemoizingCache(_resolve_name, _get_entry_size)
