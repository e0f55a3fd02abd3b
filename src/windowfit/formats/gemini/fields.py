"""Field access for Gemini, which accepts each name in camelCase or snake_case. Every `name` here is camelCase."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from windowfit.formats.json_fields import Json, get_object


@cache  # The names are literals, so the cache is bounded.
def _convert_to_snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda match: "_" + match.group().lower(), name)


def resolve_key(parent: Json, name: str) -> str:
    """Return the spelling of `name` that `parent` uses, or `name` if the field is missing."""
    if name not in parent and _convert_to_snake_case(name) in parent:
        return _convert_to_snake_case(name)
    return name


def get_field(parent: Json, name: str) -> Any:
    return parent.get(name) or parent.get(_convert_to_snake_case(name))


def get_object_field(parent: Json, name: str) -> Json:
    return get_object(parent, resolve_key(parent, name))


def ensure_list(value: Any) -> Sequence[Any]:
    """Return `value` as a sequence. Gemini accepts a single value in place of a list."""
    if isinstance(value, list | tuple):
        return value
    return [] if value is None else [value]
